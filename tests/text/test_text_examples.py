import math
import runpy
from pathlib import Path
from statistics import fmean

import pytest
import torch


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


@pytest.fixture
def one_thread():
    """So small a model only loses time to threads that wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_the_language_model_learns_from_the_weighted_mixture(one_thread):
    losses, sources = example("language_model")["main"](["--steps", "60", "--length", "64", "--batch-size", "8"])
    assert len(losses) == 60
    assert losses[0] == pytest.approx(math.log(1024), abs=0.5)
    assert fmean(losses[-10:]) < losses[0] - 1
    assert sources.count("prose") / len(sources) == pytest.approx(0.75, abs=0.07)


def test_aspect_buckets_keep_discs_round_and_captions_with_their_images(tmp_path):
    script = example("aspect_buckets")
    counts = script["main"]([])
    assert (len(counts), sum(counts.values())) == (5, 200)
    for batch in script["make_batches"](script["draw_shards"](tmp_path, 40), 64, 4):
        for image, caption in zip(batch["jpg"], batch["txt"], strict=True):
            disc = image[["a red disc", "a lime disc", "a blue disc"].index(caption)] > 128
            assert disc.sum() > 200
            assert abs(disc.any(0).sum() - disc.any(1).sum()) <= 2
