"""Each example learns, which it can only do if its inputs and labels arrive together."""

import json
import runpy
from pathlib import Path

import pytest
import torch


def example(name, function="main"):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))[function]


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_speech():
    errors = example("speech")([])
    assert errors[0] > 0.8 and errors[-1] < 0.2


def test_speech_batches_are_counted_and_hold_each_utterance_once(tmp_path):
    urls, manifest = example("speech", "make_shards")(tmp_path, 60)
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    pipeline = example("speech", "make_batches")(urls, manifest, 200)
    for _ in range(2):
        batches = list(pipeline)
        assert len(batches) == len(pipeline) and max(batch["attention_mask"].numel() for batch in batches) <= 200
        came = [pair for batch in batches for pair in zip(batch["text"], batch["attention_mask"].sum(1).tolist())]
        assert sorted(came) == sorted((row["text"], 5 * len(row["text"])) for row in rows)  # 100 ms a letter


def test_video_clips():
    accuracies = example("video_clips")([])
    assert accuracies[0] < 0.6 and accuracies[-1] > 0.8


def test_graph_minibatches():
    # A node's own features alone give about 55%.
    assert example("graph_minibatches")(["--nodes", "4000", "--batch-size", "128"])[-1] > 0.85
