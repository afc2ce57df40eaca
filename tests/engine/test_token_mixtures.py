"""Weights in tokens, what has been consumed, the documents of a block, and repeated augmentation."""

import json
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from shardsets import make_shards, stop_after
from token_pipelines import leg

import shardline as sl

QUIET = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")


def documents(token, count, mean, **options):
    sizes = np.random.default_rng(token).geometric(1 / mean, count)
    return sl.dataset([{"input_ids": [token] * size} for size in sizes.tolist()], **options)


def shares(ranks):
    counts = Counter(token for items in ranks for item in items for token in np.ravel(item["input_ids"]).tolist())
    return [counts[token] / counts.total() for token in range(4)]


@QUIET
@pytest.mark.slow
def test_weights_in_tokens_hold_within_a_hundredth_through_a_resize_and_a_change():
    def make(weights=(0.7, 0.25, 0.05), **ranks):
        parts = {"long": documents(1, 50, 200), "short": documents(2, 999, 4), "rare": documents(3, 20, 30)}
        return sl.mix(parts, weights, until="never", by="input_ids").shuffle(10).pack(512).split_by_rank(**ranks)

    first, state = leg(make, 2, None, 300)
    second, state = leg(make, 3, state, 200)
    assert shares(first + second)[1:] == pytest.approx([0.7, 0.25, 0.05], rel=0.01)
    third, _ = leg(lambda **ranks: make((0.5, 0, 0.5), **ranks), 3, state, 400)
    assert shares([items[10:] for items in third])[1:] == pytest.approx([0.5, 0, 0.5], abs=0.005)


def test_sizes_may_come_from_a_function_and_follow_a_schedule():
    parts = [sl.mock("a", 9), sl.mock("bbb", 9)]
    mixed = sl.mix(parts, [1, 1], schedule={600: [0, 1]}, until="never", by=len)
    items = list(islice(mixed, 500))
    assert items.count("a") == pytest.approx(300, abs=2) and set(items[402:]) == {"bbb"}
    for steps in range(395, 405):
        again = sl.mix(parts, [1, 1], schedule={600: [0, 1]}, until="never", by=len)
        again.load_state_dict(stop_after(mixed, steps)[1])
        assert list(islice(again, 500 - steps)) == items[steps:]
    with pytest.raises(sl.UsageError, match="count the fields"):
        next(iter(sl.mix([sl.mock({"input_ids": [1]}, 1)], by=len)))
    with pytest.raises(sl.DataError, match="no field 'tokens'"):
        next(iter(sl.mix([sl.mock({"text": ""}, 1)], by="tokens")))


@pytest.mark.parametrize("elastic", [True, False])
def test_a_tiny_packed_source_pads_no_cycle_under_elastic_and_warns_otherwise(elastic):
    parts = [documents(1, 400, 60).pack(128), documents(2, 8, 20).pack(128)]
    mixed = sl.mix(parts, [1, 1], until="never").split_by_rank(lanes=4, elastic=elastic)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        padding, _, tiny, _ = shares([islice(mixed, 2048)])
    assert (padding == 0 and tiny == pytest.approx(0.5, rel=0.01) and not seen) if elastic else padding > 0.2
    assert elastic or any("elastic=True" in str(warning.message) for warning in seen)


@pytest.mark.parametrize("elastic", [True, False])
def test_unequal_files_go_round_evenly_under_elastic_and_warn_otherwise(tmp_path, elastic):
    sizes = [100, 1000, 230, 870, 360, 740, 490, 610]
    for file, size in enumerate(sizes):
        (tmp_path / f"{file}.jsonl").write_text("".join(f'"{file}-{n:04}"\n' for n in range(size)))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        ranks = [sl.jsonl(tmp_path, rank=rank, world_size=8, lanes=8, elastic=elastic).repeat() for rank in range(8)]
        counts = Counter(line for rank in ranks for line in islice(rank, sum(sizes) // 8 * 11 // 10))
    assert (len(counts) == sum(sizes)) == elastic and (max(counts.values()) == 2 or not elastic)
    assert any("deals them by size" in str(warning.message) for warning in seen) != elastic


@QUIET
@pytest.mark.parametrize("ending", ["pack", "whole", "bucket"])
def test_consumption_is_what_was_delivered_through_resumes_resizes_and_epochs(ending):
    def make(**ranks):
        inner = sl.mix({"x": documents(2, 30, 3), "y": documents(3, 10, 5)})
        mixed = sl.mix({"a": documents(1, 60, 4), "b": inner}).shuffle(7).split_by_rank(**ranks)
        if ending == "bucket":
            return mixed.bucket(64, window=9)
        return mixed.pack(32, whole=ending == "whole", window=9).shuffle(3).batched(2, pad=False)

    names, state, delivered = ["a", "b/x", "b/y"], None, Counter()
    for world_size, steps in [(2, 1), (2, 1), (3, None), (1, 2), (2, None)]:
        ranks, state = leg(make, world_size, state, steps)
        delivered.update(token for items in ranks for item in items for token in item["input_ids"].flatten().tolist())
        consumed = make().consumed(state)
        assert [consumed[name].tokens for name in names] == [delivered[token] for token in (1, 2, 3)]
    assert [consumed[name].samples for name in names] == [120, 60, 20]
    assert [consumed[name].passes for name in names] == pytest.approx([2, 2, 2])


@QUIET
@pytest.mark.parametrize("index", [True, False])
def test_passes_count_what_a_filter_dropped_and_a_peek_counts_for_nothing(tmp_path, index):
    urls = make_shards(tmp_path, [50] * 8, index=index, filler=3000)

    def make(**ranks):
        return sl.shards(urls, **ranks).select(lambda sample: int(sample["cls"]) % 2).repeat()

    _, state = leg(make, 2, None, 125)
    _, state = leg(make, 3, state, 100)
    assert make().consumed(state) == {"source": (550, 0, pytest.approx(2.75, abs=0.05))}
    counted = sl.dataset(range(40)).batched(8, pad=True).unbatched().batched(5)
    next(iter(counted)), list(counted), next(iter(counted))
    assert counted.consumed() == {"source": (45, 0, 1.2)}  # A batch of 8 has been read.


@pytest.mark.parametrize("whole", [False, True])
def test_a_block_names_its_documents(tmp_path, whole):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps([n + 1] * (1 + n % 7)) + "\n" for n in range(40)))
    numbered = sl.dataset([[n + 1] * (1 + n % 7) for n in range(40)]).shuffle(9).pack(8, whole=whole, documents=True)
    for block in numbered:
        assert [n + 1 for n in block["__documents__"]] == list(
            dict.fromkeys(block["input_ids"][block["attention_mask"]])
        )
    block = next(iter(sl.jsonl(tmp_path / "a.jsonl").pack(8, whole=whole, documents=True)))
    file, offset = block["__documents__"][0]
    assert (
        file.endswith("a.jsonl")
        and json.loads((tmp_path / "a.jsonl").read_text()[offset:].split("\n")[0])[0] == block["input_ids"][0]
    )


@pytest.mark.parametrize("world_size", [3, 4, 8])
@pytest.mark.parametrize("shorten", [True, False])
def test_copies_go_to_different_ranks_with_different_seeds(tmp_path, world_size, shorten):
    urls = make_shards(tmp_path, [100, 140], filler=500)

    def make(**ranks):
        samples = sl.shards(urls, block_bytes=6000, **ranks).repeat_samples(3, shorten=shorten).shuffle(16)
        return samples.map(lambda sample: (sample["__key__"], sl.rng().random())).batched(10, collate=list)

    ranks, _ = leg(make, world_size, None, None)
    assert {len(batches) for batches in ranks} == {len(make(rank=0, world_size=world_size))}
    rows = [
        (*row, rank, step) for rank, batches in enumerate(ranks) for step, batch in enumerate(batches) for row in batch
    ]
    assert set(Counter(key for key, *_ in rows).values()) == {3} and len(rows) == (240 if shorten else 720)
    assert len({noise for _, noise, _, _ in rows}) == len({(key, rank) for key, _, rank, _ in rows}) == len(rows)
    assert len({(key, step) for key, _, _, step in rows}) < len(rows) * (0.34 if world_size == 3 else 0.5)
    head, state = leg(make, world_size, None, 1)
    resized = [row for batches in head + leg(make, 5, state, None)[0] for batch in batches for row in batch]
    assert Counter(key for key, _ in resized) == Counter(key for key, *_ in rows)
    with pytest.raises(sl.UsageError, match="needs an index"):
        list(sl.shards(urls, index=False).repeat_samples(3))


def test_merging_refuses_states_that_are_not_one_runs_and_what_must_be_replayed():
    def state(rank, seed=0, steps=1, stage=lambda p: p.select(bool)):
        return stop_after(stage(sl.dataset(range(1, 30), rank=rank, world_size=2, seed=seed)), steps)[1]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for states, cause in [
            ([state(0)], "lacks rank 1's"),
            ([state(0), state(1, seed=1)], "the seed is 0 on rank 0"),
            ([state(0), state(0, steps=2), state(1)], "both those of rank 0"),
        ]:
            with pytest.raises(sl.StateError, match=cause):
                sl.merge_states(states)
        replayed = sl.merge_states([state(rank, stage=lambda p: p.compose(iter)) for rank in (1, 0, 1)])
    with pytest.raises(sl.StateError, match=r"Compose\(iter\) must be replayed.*WindowStage"):
        sl.dataset(range(1, 30)).compose(iter).load_state_dict(replayed)
