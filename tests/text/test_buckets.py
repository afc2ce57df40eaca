import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from shardsets import jpeg
from token_data import FIRST, check_resumes, documents, listed, plain, read, tokens, write

import shardline as sl

SIZES = [size * 7 % 23 for size in range(40)]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(0, 24), max_size=60),
    st.sampled_from([{"max_tokens": 50}, {"size": 3}, {"max_tokens": 64, "size": 5}]),
    st.sampled_from([{}, {"multiple": 8}, {"lengths": [24, 4, 10]}]),
    st.integers(1, 30),
)
def test_batches_keep_their_budget_and_every_token(sizes, budget, widths, window):
    docs = documents(sizes)
    samples = listed([{"input_ids": doc.tolist(), "labels": -doc, "cls": n} for n, doc in enumerate(docs)])
    seen = []
    for batch in samples.bucket(**budget, **widths, window=window, pad_id=3, pad_fields={"labels": -1}):
        rows, width = batch["input_ids"].shape
        assert rows <= budget.get("size", rows) and rows * width <= budget.get("max_tokens", rows * width)
        assert batch["input_ids"].dtype == batch["labels"].dtype == torch.int64
        own = [docs[number].tolist() for number in batch["cls"]]
        assert batch["input_ids"].tolist() == [doc + [3] * (width - len(doc)) for doc in own]
        assert batch["labels"].tolist() == [[-t for t in doc] + [-1] * (width - len(doc)) for doc in own]
        assert torch.equal(batch["attention_mask"], batch["input_ids"] != 3)
        if "lengths" in widths:
            assert {min(length for length in widths["lengths"] if length >= len(doc)) for doc in own} == {width}
        else:
            step = widths.get("multiple", 1)
            assert width % step == 0 and width - step < max(1, *map(len, own))
        seen += batch["cls"].tolist()
    assert sorted(seen) == list(range(len(docs)))


def test_sorting_leaves_little_padding_and_no_order_by_length():
    sizes = np.random.default_rng(0).integers(1, 200, 2000)
    masks = [batch["attention_mask"] for batch in listed(documents(sizes)).bucket(2000)]
    assert sum(mask.numel() for mask in masks) < 1.02 * sizes.sum()
    assert abs(np.corrcoef([mask.shape[1] for mask in masks], range(len(masks)))[0, 1]) < 0.4


def test_features_keep_their_type_and_targets_their_own_length():
    samples = [{"mel": np.ones((n, 2), np.float16), "labels": [7] * (9 - n)} for n in (3, 4)]
    (batch,) = listed(samples).bucket(size=2, field="mel", pad_id=-1.5, pad_fields={"labels": -100})
    assert batch["mel"].dtype == torch.float16 and batch["mel"][:, :, 0].tolist() == [[1] * 4, [1, 1, 1, -1.5]]
    assert batch["labels"].tolist() == [[7] * 5 + [-100], [7] * 6]
    with pytest.raises(sl.DataError, match="Only the first axis"):
        list(listed([np.ones((1, 5)), np.ones((1, 6))]).bucket(size=2))


@pytest.mark.parametrize("options", [{"max_tokens": 8}, {"size": 4, "lengths": [8]}])
def test_a_sample_that_fits_no_batch_is_an_error_or_a_counted_skip(tmp_path, options):
    samples = read(write(tmp_path, [3, 9, 4]))
    with pytest.raises(sl.DataError, match=r"000001.*its length is 9.*on_error"):
        list(samples.bucket(**options, pad_fields={"labels": 0}))
    skipping = samples.bucket(**options, pad_fields={"labels": 0}, on_error="skip")
    assert sorted(number for batch in skipping for number in batch["cls"].tolist()) == [0, 2]
    assert skipping.skipped == 1


@pytest.mark.parametrize(
    "options",
    [{}, {"size": 0}, {"size": 2, "drop_short": True}, {"max_tokens": 8, "lengths": [9]}, {"size": 2, "lengths": 4}],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(sl.UsageError):
        sl.mock([1], 1).bucket(**options)


@pytest.mark.parametrize("index", [True, False])
def test_the_contract_of_bucket(tmp_path, index):
    urls = write(tmp_path, SIZES, index)

    def make(rank, world_size):
        return read(urls, rank=rank, world_size=world_size).shuffle(9).bucket(48, window=11, pad_fields={"labels": 0})

    sl.testing.check(
        make, expected=range(FIRST, FIRST + sum(SIZES)), samples=tokens, skip=["processes", *["loader"] * index]
    )


def keyed(count):
    return listed([{"n": n, "kind": n % 3} for n in range(count)])


@pytest.mark.parametrize("key", ["kind", lambda s: torch.tensor(s["kind"]), lambda s: [np.int8(s["kind"]), None]])
def test_a_batch_has_one_key_and_nothing_is_dropped(key):
    batches = plain(list(keyed(40).batched_by(key, 4, window=30)))
    assert all(len(set(batch["kind"])) == 1 for batch in batches)
    assert sorted(n for batch in batches for n in batch["n"]) == list(range(40))
    assert sorted(len(batch["n"]) for batch in batches) == [2, 2, 2, 3, 3] + [4] * 7


def test_sizes_by_key_and_dropping_short_batches():
    batches = plain(list(keyed(30).batched_by("kind", lambda kind: kind + 3, drop_short=True)))
    assert sorted(batch["kind"] for batch in batches) == [[0] * 3] * 3 + [[1] * 4] * 2 + [[2] * 5] * 2
    with pytest.raises(sl.ShardlineError, match="gave nothing for 100 windows"):
        next(iter(keyed(6).repeat().batched_by("n", 2, window=3, drop_short=True)))
    with pytest.raises(sl.UsageError, match="larger window"):
        keyed(3).batched_by("n", 8, window=4)


def test_a_key_function_is_seeded_and_leaves_the_callers_generator_alone(tmp_path):
    urls, before = write(tmp_path, SIZES[:20]), random.getstate()

    def key(sample):
        return random.random() < 0.5, sl.rng().random() < 0.5

    batches = check_resumes(lambda: sl.shards(urls).batched_by(key, 5, window=10))
    assert len(batches) > 4 and random.getstate() == before


def test_a_failing_key_names_its_sample(tmp_path):
    samples = sl.shards(write(tmp_path, SIZES[:6]))
    with pytest.raises(sl.DataError, match=r"key '000004' of .*d-000.tar: ZeroDivisionError"):
        list(samples.batched_by(lambda sample: 1 / (int(sample["cls"]) - 4), 2))
    with pytest.raises(sl.DataError, match="unhashable"):
        list(samples.batched_by(lambda sample: sample, 2))


def shape_of(sample):
    width, height = sl.image.size(sample["jpg"])
    return (8, 16) if width > height else (16, 8)


def pictures(folder, cut=()):
    with sl.ShardWriter(folder / "p-%d.tar", max_count=5) as writer:
        for n in range(18):
            data = jpeg(n, *((24, 40 + n) if n % 3 else (40 + n, 24)))
            writer.write({"__key__": f"{n:06d}", "jpg": data[:-40] if n in cut else data, "cls": n})
    return writer.urls


def test_each_group_is_decoded_to_its_own_shape(tmp_path):
    samples = sl.shards(pictures(tmp_path))
    encoded = {int(sample["cls"]): sample["jpg"] for sample in samples}
    for batch in samples.batched_by(shape_of, 4, decode=lambda shape: {"jpg": sl.image.resize(shape)}):
        for number, image in zip(batch["cls"].tolist(), batch["jpg"]):
            assert torch.equal(image, sl.image.resize((8, 16) if number % 3 else (16, 8))(encoded.pop(number)))
    assert not encoded
    with pytest.raises(sl.UsageError, match="built-in decoders"):
        list(samples.batched_by(shape_of, 4, decode=lambda shape: {"jpg": len}))


def test_an_image_that_does_not_decode_is_named(tmp_path):
    samples = sl.shards(pictures(tmp_path, cut=[4]))
    with pytest.raises(sl.DataError, match=r"failed on key '000004'.*'jpg' does not decode"):
        list(samples.batched_by(shape_of, 4, decode=lambda shape: {"jpg": sl.image.resize(shape)}))


@pytest.mark.parametrize(("on_error", "cut"), [("raise", []), ("skip", [0, 3, 4, 6, 9, 12])])
def test_the_contract_of_batched_by(tmp_path, on_error, cut):
    urls = pictures(tmp_path, cut)

    def make(rank, world_size):
        samples = sl.shards(urls, rank=rank, world_size=world_size, on_error=on_error).shuffle(6)
        return samples.batched_by(shape_of, 3, window=7, decode=lambda s: {"jpg": sl.image.random_resized_crop(s)})

    expected = [f"{n:06d}" for n in range(18) if n not in cut]
    sl.testing.check(make, expected=expected, skip=["loader", *["processes"] * (not cut)])
    pipeline = make(0, 1)
    assert sum(len(batch["cls"]) for batch in pipeline) == len(expected)
    assert pipeline.skipped == len(cut)


def test_an_endless_source_of_which_nothing_decodes_is_an_error():
    samples = sl.mock({"jpg": b"no image", "kind": 0}, 50).repeat()
    with pytest.raises(sl.ShardlineError, match="in a row were skipped"):
        next(iter(samples.batched_by("kind", 8, window=16, decode=lambda _: {}, on_error="skip")))


@pytest.mark.parametrize("pad_fields", [None, {"attention_mask": 0}])
def test_a_samples_own_padding_stays_masked(pad_fields):
    samples = [{"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]}, {"input_ids": [7], "attention_mask": [1]}]
    (batch,) = listed(samples).bucket(8, multiple=4, pad_fields=pad_fields)
    assert batch["attention_mask"].tolist() == [[False, True, True, False], [True, False, False, False]]
