import itertools
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from token_data import BOS, EOS, FIRST, PAD, check_resumes, documents, listed, plain, read, tokens, write

import shardline as sl

SIZES = [3, 0, 16, 70, 1, 0, 0, 5, 14, 2, 33, 8, 8, 1, 12, 4, 9, 0, 21, 6]
SHORT = [size % 14 + 1 for size in range(0, 200, 5)]


def by_hand(docs, length, bos, eos):
    """Blocks made a token at a time."""
    stream = []
    for number, doc in enumerate(docs):
        cells = [(bos, -1)] * (bos is not None) + [(t, -t) for t in doc.tolist()] + [(eos, -2)] * (eos is not None)
        stream += [(token, label, number) for token, label in cells]
    stream += [(PAD, -3, None)] * (-len(stream) % length)
    for start in range(0, len(stream), length):
        ids, labels, owners = map(list, zip(*stream[start : start + length]))
        runs = [len(list(run)) for _, run in itertools.groupby(owners)]
        yield {
            "input_ids": ids,
            "labels": labels,
            "attention_mask": [owner is not None for owner in owners],
            "position_ids": [position for run in runs for position in range(run)],
            "cu_seqlens": [0, *itertools.accumulate(runs)] + [length] * (length - len(runs)),
        }


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 40)), st.integers(1, 17), st.sampled_from([None, BOS]), st.sampled_from([None, EOS]))
def test_blocks_are_those_made_by_hand(sizes, length, bos, eos):
    docs = documents(sizes)
    samples = listed([{"input_ids": doc.tolist(), "labels": -doc} for doc in docs])
    options = {"bos": bos, "eos": eos, "boundaries": True, "per_token": {"labels": (-1, -2, -3)}}
    expected = list(by_hand(docs, length, bos, eos))
    assert list(map(plain, samples.pack(length, **options))) == expected
    full = [block for block in expected if all(block["attention_mask"])]
    assert list(map(plain, samples.pack(length, last="drop", **options))) == full


@pytest.mark.parametrize("index", [True, False])
def test_resume_at_every_block_keeps_tokens_and_seeds(tmp_path, index):
    urls = write(tmp_path, SIZES, index)

    def make():
        blocks = read(urls).shuffle(6).select(lambda sample: sample["cls"] != 4).pack(16, boundaries=True)
        return blocks.map(lambda block: block | {"noise": sl.rng().random()})

    blocks = check_resumes(make)
    kept = [token for number, doc in enumerate(documents(SIZES)) if number != 4 for token in doc.tolist()]
    assert sorted(token for block in blocks for token in tokens(block)) == kept
    assert len({block["noise"] for block in blocks}) == len(blocks)


def test_a_document_of_many_chunks_resumes_inside():
    def make():
        return listed(documents([5, 400_000, 7])).pack(1000, eos=EOS)

    pipeline = make()
    blocks = iter(pipeline)
    seen = [token for block in itertools.islice(blocks, 200) for token in tokens(block)]
    resumed = make()
    resumed.load_state_dict(pipeline.state_dict())
    assert seen + [token for block in resumed for token in tokens(block)] == list(range(FIRST, FIRST + 400_012))


def test_a_resume_into_a_document_that_shrank_is_refused():
    pipeline, changed = (sl.mock(np.ones(size, int), 2).pack(8) for size in (30, 5))
    next(blocks := iter(pipeline))
    changed.load_state_dict(pipeline.state_dict())
    blocks.close()
    with pytest.raises(sl.StateError, match=r"the document of which Pack\(8\) had given 8 tokens"):
        list(changed)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("index", [True, False])
def test_the_contract(tmp_path, whole, index):
    sizes = SHORT if whole else SIZES
    urls = write(tmp_path, sizes, index)

    def make(rank, world_size):
        samples = read(urls, rank=rank, world_size=world_size).shuffle(8)
        blocks = samples.pack(16, bos=BOS, eos=EOS, boundaries=True, per_token={"labels": 0}, whole=whole, window=9)
        return blocks.shuffle(3).batched(2).varlen()

    expected = range(FIRST, FIRST + sum(sizes))
    sl.testing.check(make, expected=expected, samples=tokens, skip=["processes", *["loader"] * (whole == index)])


def test_varlen_bounds_cut_the_flat_batch_into_its_documents():
    docs = documents([5, 3, 7, 2, 6, 4])
    batch = next(iter(listed(docs).pack(8, whole=True, boundaries=True).batched(9).varlen()))
    bounds, flat = batch["cu_seqlens"], batch["input_ids"].flatten()
    assert (bounds.dtype, flat.dtype, bounds[-1], batch["max_seqlen"]) == (torch.int32, torch.int64, len(flat), 7)
    parts = [flat[start:stop].tolist() for start, stop in itertools.pairwise(bounds.tolist())]
    assert sorted(part for part in parts if any(part)) == [doc.tolist() for doc in docs]
    assert torch.equal(torch.nonzero(batch["position_ids"].flatten() == 0)[:, 0], bounds[:-1].long())
    with pytest.raises(sl.UsageError, match="boundaries=True"):
        list(listed(docs).pack(8).batched(2).varlen())


def test_whole_samples_keep_their_tokens_together_and_their_fields(tmp_path):
    urls, docs = write(tmp_path, SHORT), documents(SHORT)
    blocks = check_resumes(lambda: read(urls).pack(32, eos=EOS, whole=True, window=15, per_token={"labels": -100}))
    for block in blocks:
        ids = [token for sample in block["samples"] for token in (*docs[sample["cls"]].tolist(), EOS)]
        assert block["input_ids"] == ids + [PAD] * (32 - len(ids))
        assert block["labels"] == [-token if token >= FIRST else -100 for token in block["input_ids"]]
        assert sum(block["attention_mask"]) == len(ids)
    assert sorted(int(sample["__key__"]) for block in blocks for sample in block["samples"]) == list(range(len(SHORT)))


def test_whole_real_documents_leave_little_padding():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    sizes = [len(part.split()) for file in files for part in file.read_bytes().split(b"\n\n\n")]
    docs = documents([size for size in sizes if 0 < size <= 1024])
    masks = np.array([block["attention_mask"] for block in listed(docs).pack(1024, whole=True)])
    assert len(docs) > 1000 and masks.sum() == sum(map(len, docs))
    assert masks.mean() > 0.98


def test_a_sample_too_long_for_a_block_is_an_error_or_a_counted_skip(tmp_path):
    samples = read(write(tmp_path, [3, 8, 4]))
    with pytest.raises(sl.DataError, match=r"000001.*takes 9 tokens, and a block holds 8.*on_error"):
        list(samples.pack(8, eos=EOS, whole=True))
    skipping = samples.pack(8, eos=EOS, whole=True, on_error="skip")
    assert sorted(sample["cls"] for block in skipping for sample in block["samples"]) == [0, 2]
    assert skipping.skipped == 1


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"text": "x"}, "no field 'input_ids'"),
        ({"input_ids": "x"}, "Tokenize"),
        ({"input_ids": [0.5]}, "flat sequence of token ids"),
        ({"input_ids": [[1]]}, "flat sequence of token ids"),
        ({"input_ids": None}, "sequence of numbers"),
        ({"input_ids": [1, 2], "labels": [1]}, r"2 tokens.*'labels' has the shape \(1,\)"),
        ({"input_ids": [1], "labels": [0.5]}, "same kind of number"),
    ],
)
def test_bad_samples_are_named(sample, message):
    with pytest.raises(sl.ShardlineError, match=message):
        list(sl.mock(sample, 1).pack(4, per_token={"labels": -100}))


@pytest.mark.parametrize(
    "options",
    [
        {"eos": "</s>"},
        {"last": "keep"},
        {"last": "drop", "whole": True},
        {"per_token": ["labels"]},
        {"per_token": {"labels": (1, 2)}},
        {"per_token": {"attention_mask": 0}},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(sl.UsageError):
        sl.mock([1], 1).pack(4, **options)


def test_per_token_fields_take_the_type_of_their_fill():
    sample = {"input_ids": [7], "weight": [1], "trained": [True]}
    (block,) = sl.mock(sample, 1).pack(2, per_token={"weight": 0.5, "trained": False})
    assert (block["weight"].dtype, block["trained"].dtype) == (np.float32, bool)
    assert (block["weight"].tolist(), block["trained"].tolist()) == ([1, 0.5], [True, False])


@pytest.mark.parametrize("whole", [False, True])
def test_an_endless_source_gives_an_epoch_of_full_batches(tmp_path, whole):
    urls = write(tmp_path, SHORT)
    batches = check_resumes(lambda: read(urls).repeat().pack(64, whole=whole, window=20).batched(2).with_epoch(5))
    assert [np.shape(batch["input_ids"]) for batch in batches] == [(2, 64)] * 5


@pytest.mark.parametrize("whole", [False, True])
def test_a_samples_own_padding_is_not_taken_for_text(whole):
    def packed(mask):
        return list(sl.mock({"input_ids": [5, 6, 0], "attention_mask": mask}, 1).pack(4, whole=whole, on_error="skip"))

    assert packed([1, 1, 1])[0]["attention_mask"].tolist() == [True, True, True, False]
    with pytest.raises(sl.UsageError, match="marks padding"):
        packed([1, 1, 0])
