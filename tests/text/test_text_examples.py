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
    pipeline = script["make_batches"](*script["draw_shards"](tmp_path, 40), 64, 4)
    batches = list(pipeline)
    assert len(batches) == len(pipeline)
    assert sorted(int(key) for batch in batches for key in batch["__key__"]) == list(range(40))
    for batch in batches:
        for image, caption in zip(batch["jpg"], batch["txt"], strict=True):
            disc = image[["a red disc", "a lime disc", "a blue disc"].index(caption)] > 128
            assert disc.sum() > 200
            assert abs(disc.any(0).sum() - disc.any(1).sum()) <= 2


def test_fine_tuning_learns_and_its_schedule_ends_with_its_data(one_thread):
    losses, rates = example("fine_tune")["main"](["--epochs", "2"])
    assert fmean(losses[-5:]) < losses[0] / 3
    assert rates[-1] == 0 < min(rates[:-1])


def test_fine_tuning_packs_each_chat_once_with_labels_on_the_answers_alone(tmp_path):
    script = example("fine_tune")
    chats = script["make_chats"](60)
    tokenizer = script["train_tokenizer"](chats)
    pipeline = script["make_batches"](*script["write_shards"](tmp_path, chats, tokenizer), tokenizer, 128, 2)
    batches, came = list(pipeline), []
    assert len(batches) == len(pipeline)
    for batch in batches:
        real = batch["attention_mask"]
        assert (batch["labels"][~real] == -100).all()
        starts = (batch["position_ids"][real] == 0).nonzero()[1:, 0]
        for ids, labels in zip(*(batch[name][real].tensor_split(starts) for name in ("input_ids", "labels"))):
            learnt = labels != -100
            assert torch.equal(labels[learnt], ids[learnt])
            came.append(tuple(tokenizer.decode(part.tolist(), False) for part in (ids, ids[learnt])))
    assert sorted(came) == sorted(
        (
            "".join(f"<|{turn['role']}|>{turn['content']}<|end|>" for turn in chat),
            "".join(f"{turn['content']}<|end|>" for turn in chat if turn["role"] == "assistant"),
        )
        for chat in chats
    )
