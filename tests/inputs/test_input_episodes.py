"""Shuffled episodes: the same windows as in stored order, well mixed, counted, and read sparingly."""

import itertools
import json
import random
import tracemalloc
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

import shardline as sl
from shardline.testing import check

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")


def table_of(lengths):
    return pa.table({"episode": np.repeat(np.arange(len(lengths)), lengths), "x": np.arange(sum(lengths))})


def write(folder, lengths, group=None, files=1):
    """Without `group`, each episode is a row group."""
    table, edges = table_of(lengths), np.cumsum([0, *lengths])
    edges = [*range(0, len(table), group), len(table)] if group else edges
    groups = list(itertools.pairwise(edges))
    for number, some in enumerate(np.array_split(groups, min(files, len(groups)))):
        with pq.ParquetWriter(folder / f"{number:04d}.parquet", table.schema) as writer:
            for start, stop in some:
                writer.write_table(table[start:stop])
    return str(folder / "*.parquet")


def write_shards(folder, lengths, max_count=37):
    """The key tells the episode, and so does a table."""
    table = table_of(lengths)
    keys = [f"{row['episode']}_{row['x']}" for row in table.to_pylist()]
    with sl.ShardWriter(f"{folder}/frames-%04d.tar", max_count=max_count) as writer:
        for number, key in enumerate(keys):
            writer.write({"__key__": key, "txt": str(number)})
    pq.write_table(table.select(["episode"]).append_column("key", pa.array(keys)), folder / "table.pq")
    return writer.urls, folder / "table.pq"


def from_key(sample):
    return {"episode": int(sample["__key__"].split("_")[0]), "x": int(sample["txt"])}


def plain(window):
    return json.dumps({name: getattr(value, "tolist", lambda v=value: v)() for name, value in window.items()})


def own(windows):
    """The numbers of the frames, for windows whose first offset is 0."""
    return [int(window["x"][0]) for window in windows]


@pytest.mark.parametrize("seed", range(36))
def test_shuffled_windows_are_the_stored_ones_on_any_ranks(tmp_path, seed):
    rng = random.Random(seed)
    lengths = [rng.choice([1, 2, 5, 9, 40]) for _ in range(rng.randint(1, 14))]
    offsets = {"x": sorted(rng.sample(range(-5, 6), rng.randint(1, 4)))}
    kind = ["parquet", "filtered", "joined", "key", "dataset", "renamed"][seed % 6]
    known = kind in ("parquet", "filtered", "joined")
    options = {"step": rng.choice([1, 3, 20]), "pad": rng.random() < 0.5} if known else {}
    if kind in ("joined", "key"):
        urls, table = write_shards(tmp_path, lengths)
    else:
        urls = write(tmp_path, lengths, rng.choice([None, 3, 16, 1000]), rng.choice([1, 3, 100]))

    def frames(**ranks):
        match kind:
            case "parquet":
                return sl.parquet(urls, **ranks)
            case "filtered":
                return sl.parquet(urls, **ranks).where(lambda columns: columns["x"] % 7 != 3)
            case "renamed":
                return sl.parquet(urls, **ranks).map(lambda row: {"run": f"run {row['episode']}", "x": row["x"]})
            case "joined":
                return sl.shards(urls, **ranks).join(table, on="key", columns=["episode"]).map(from_key)
            case "key":
                return sl.shards(urls, **ranks).map(from_key)
        return sl.dataset(table_of(lengths).to_pylist(), **ranks)

    options["episode"] = "run" if kind == "renamed" else "episode"
    wanted = sorted(map(plain, frames().windows(offsets, **options)))
    world_size, options["mix_bytes"] = rng.randint(1, 4), rng.choice([None, 1, 30_000, 100_000])
    ranks = [frames(rank=rank, world_size=world_size, seed=seed) for rank in range(world_size)]
    ranks = [each.shuffle_shards().windows(offsets, **options) for each in ranks]
    got = [list(map(plain, each)) for each in ranks]
    assert sorted(itertools.chain(*got)) == wanted
    assert list(map(len, ranks)) == list(map(len, got)) and max(map(len, got)) - min(map(len, got)) <= 1


@pytest.mark.parametrize(
    ("options", "then"),
    [
        pytest.param({}, "batched", marks=pytest.mark.slow),
        pytest.param({"pad": False, "step": 2}, "shuffled"),
        pytest.param({}, "filtered", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_promises_hold(tmp_path, options, then):
    urls = write(tmp_path, [7, 1, 9, 4, 8], group=6)

    def make(**ranks):
        windows = sl.parquet(urls, **ranks).shuffle_shards()
        windows = windows.windows([-1, 0, 2], episode="episode", mix_bytes=10_000, **options)
        if then == "filtered":
            return windows.select(lambda window: True).shuffle(3).map(plain)
        return windows.shuffle(3).map(plain) if then == "shuffled" else windows.map(plain).batched(2)

    expected = list(map(plain, sl.parquet(urls).windows([-1, 0, 2], episode="episode", **options)))
    samples = list if then == "batched" else lambda window: [window]
    check(make, expected=expected, samples=samples, skip=["processes", *["loader"] * (then != "batched")])


def test_the_rest_goes_to_other_world_sizes_again_and_again(tmp_path):
    urls, got, state = write(tmp_path, [30] * 20, group=50), [], None
    for world_size, steps in [(3, 7), (2, 11), (5, None)]:
        for rank in range(world_size):
            source = sl.parquet(urls, rank=rank, world_size=world_size).shuffle_shards()
            batches = source.windows(3, episode="episode", mix_bytes=80_000).batched(4)
            if state:
                batches.load_state_dict(state)
            for batch in itertools.islice(running := iter(batches), steps):
                got += batch["x"][:, 0].tolist()
            saved = batches.state_dict()
            del running
        state = saved
        assert len(json.dumps(state)) < 700
    assert sorted(got) == list(range(600))


def test_the_seed_and_the_epoch_fix_the_order(tmp_path):
    urls = write(tmp_path, [10] * 30, group=25)
    for source, data, pinned in [
        (sl.parquet, urls, [71, 283, 228, 8, 120, 178]),
        (sl.dataset, table_of([10] * 30).to_pylist(), [3, 106, 238, 165, 52, 276]),
    ]:
        shares = []
        for seed in (0, 1):
            windows = source(data, seed=seed, rank=0, world_size=4).shuffle_shards().windows(2, episode="episode")
            shares += [own(windows), own(windows)]
        assert len({frozenset(share) for share in shares}) == 4
        assert shares[0][:6] == pinned


def test_lanes_give_the_same_global_batches(tmp_path):
    urls, seen = write(tmp_path, [12] * 8), []
    for world_size in (1, 2, 4):
        sources = [sl.parquet(urls, rank=rank, world_size=world_size, lanes=4) for rank in range(world_size)]
        ranks = [each.shuffle_shards().windows(2, episode="episode").batched(8 // world_size) for each in sources]
        seen.append([sorted(x for batch in step for x in batch["x"][:, 0].tolist()) for step in zip(*ranks)])
    assert seen[0] == seen[1] == seen[2] and len(seen[0]) == 12


def test_keys_and_skip_follow_the_order():
    windows = sl.dataset(table_of([20] * 5).to_pylist(), shuffle=True).windows(2, episode="episode", mix_bytes=30_000)
    order = own(windows.map(lambda window: window))
    assert [windows.keys(step)[0] for step in (0, 41, 99)] == [order[step] for step in (0, 41, 99)]


@pytest.mark.slow
def test_workers_that_hear_of_no_epoch_still_reshuffle(tmp_path):
    windows = sl.parquet(write(tmp_path, [20] * 10)).shuffle_shards().windows(2, episode="episode", mix_bytes=50_000)
    loader = DataLoader(windows, batch_size=None, num_workers=2)
    first, second = own(loader), own(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(200))


def share_of_perfect(windows, lengths, batches=12):
    weights = np.array(lengths) / sum(lengths)
    distinct = [len(set(batch["episode"].tolist())) for batch in itertools.islice(windows.batched(64), batches)]
    return np.mean(distinct) / (1 - (1 - weights) ** 64).sum()


@pytest.mark.parametrize("layout", ["a group each", "across groups", "one group", "shards"])
def test_a_batch_has_nearly_as_many_episodes_as_a_perfect_shuffle_gives(tmp_path, layout):
    lengths = np.random.default_rng(0).integers(10, 40, 400).tolist()
    if layout == "shards":
        frames = sl.shards(write_shards(tmp_path, lengths, 2000)[0], rank=1, world_size=2).map(from_key)
    else:
        group = {"a group each": None, "across groups": 100, "one group": 10**6}[layout]
        frames = sl.parquet(write(tmp_path, lengths, group, 4), rank=1, world_size=2)
    assert share_of_perfect(frames.shuffle_shards().windows({"x": [-1, 0, 3]}, episode="episode"), lengths) > 0.9


@pytest.mark.slow
def test_long_episodes_are_mixed_in_bounded_memory(tmp_path):
    lengths = [300] * 500
    frames = sl.parquet(write(tmp_path, lengths)).shuffle_shards()
    windows = frames.windows({"x": 4}, episode="episode", mix_bytes=8 << 20)
    len(windows)
    tracemalloc.start()
    try:
        assert share_of_perfect(windows, lengths, 200) > 0.9
        assert tracemalloc.get_traced_memory()[1] < (16 + 16) << 20  # with the read-ahead
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "most"), [("parquet", 1.0), ("dataset", 1.3)])
def test_a_frame_is_read_about_once(tmp_path, kind, most):
    lengths, read = [20] * 450, []
    frames = sl.parquet(write(tmp_path, lengths)) if kind == "parquet" else sl.dataset(table_of(lengths).to_pylist())
    windows = frames.map(lambda frame: read.append(1) or frame).shuffle_shards().windows(8, episode="episode")
    assert sum(1 for _ in windows) == 9000 <= len(read) <= 9000 * most


def test_it_mixes_and_repeats(tmp_path):
    one = sl.parquet(write(tmp_path, [5] * 6)).shuffle_shards().windows(2, episode="episode")
    cycles = own(one.repeat(2))
    assert cycles[:30] != cycles[30:] and sorted(cycles[:30]) == sorted(cycles[30:]) == list(range(30))
    assert sorted(own(sl.mix([one, one]).shuffle(4))) == sorted([*range(30)] * 2)


def test_a_source_without_windows_is_empty(tmp_path):
    frames = sl.parquet(write(tmp_path, [3, 2])).shuffle_shards()
    assert list(frames.windows(4, episode="episode", pad=False)) == []
    for pad in (True, False):
        assert list(frames.where(lambda columns: columns["x"] < 0).windows(2, episode="episode", pad=pad)) == []


def test_what_is_not_shuffled_or_barely_mixed_is_pointed_out(tmp_path):
    frames = sl.parquet(write(tmp_path, [40] * 5))
    for windows, message in [
        (frames.windows(2, episode="episode").shuffle(10), r"not shuffled.*Add \.shuffle_shards\(\)"),
        (sl.mix([frames.windows(2, episode="episode")]).shuffle(10), "not shuffled"),
        (frames.windows(2, episode="episode", mix_bytes=1000), "mix_bytes has no effect"),
        (frames.shuffle_shards().windows(2, episode="episode", mix_bytes=20_000), "only about 2 episodes.*mix_bytes"),
    ]:
        with pytest.warns(sl.ShardlineWarning, match=message):
            next(iter(windows))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert own(frames.windows(2, episode="episode")) == list(range(200))
        list(frames.shuffle_shards(False).windows(2, episode="episode").shuffle(10))
        list(frames.windows(2, episode="episode").shuffle(10).shuffle_shards())


MISUSES = {
    "filter": (lambda p: p.select(bool).windows(2, episode="episode"), r"counted before.*\.where\(\)"),
    "slice": (lambda p: p.slice(5).windows(2, episode="episode"), "one sample into one"),
    "shuffle": (lambda p: p.shuffle(5).windows(2, episode="episode"), "stored order"),
    "copies": (lambda p: p.repeat_samples(2).windows(2, episode="episode"), "stored order"),
    "replace": (lambda p: p.map(dict, on_error="replace").windows(2, episode="episode"), "another frame"),
    "no column": (lambda p: p.windows(2, episode="run", pad=False), r"no column 'run'.*\.join\("),
    "no field": (lambda p: p.windows(2, episode="run"), "needs the field 'run'"),
    "changed": (lambda p: p.map(lambda f: f | {"episode": 0}).windows(2, episode="episode"), "changed that field"),
    "budget": (lambda p: p.windows(2, episode="episode", mix_bytes=0), "mix_bytes"),
    "no episode": (lambda p: p.windows(2, mix_bytes=10), "goes with episode="),
}


@pytest.mark.parametrize("name", MISUSES)
def test_misuse(tmp_path, name):
    make, message = MISUSES[name]
    with pytest.raises(sl.ShardlineError, match=message):
        list(make(sl.parquet(write(tmp_path, [4, 4, 4])).shuffle_shards()))


@pytest.mark.parametrize(("values", "message"), [([0, 1, 0], "0 comes again at key 2"), ([0, None, 1], "no value")])
def test_a_bad_column_is_found_before_anything_is_read(tmp_path, values, message):
    pq.write_table(pa.table({"episode": values, "x": [1, 2, 3]}), tmp_path / "bad.parquet")
    with pytest.raises(sl.ShardlineError, match=message):
        len(sl.parquet(tmp_path / "bad.parquet").shuffle_shards().windows(2, episode="episode"))


@pytest.mark.parametrize("shuffled", [True, False])
@pytest.mark.parametrize("countable", [True, False])
def test_a_state_of_other_frames_is_refused(tmp_path, shuffled, countable):
    def make(frames):
        windows = frames.shuffle_shards(shuffled).windows(2, episode="episode")
        return windows if countable else windows.select(bool)

    frames = sl.parquet(write(tmp_path, [10] * 4))
    before, after = make(frames), make(frames.where(lambda columns: columns["episode"] != 0))
    list(itertools.islice(running := iter(before), 15))
    with pytest.raises(sl.StateError, match="has changed in this epoch"):
        after.load_state_dict(before.state_dict(), strict=False)
        list(after)
    del running


def test_a_table_with_other_episodes_does_not_claim_to_keep_the_place(tmp_path):
    urls = write(tmp_path, [60], group=10)

    def make(length, score):
        table = pa.table({"x": np.arange(60), "run": np.arange(60) // length, "score": [score] * 60})
        pq.write_table(table, path := tmp_path / f"{length}-{score}.pq")
        return sl.parquet(urls).join(path, on="x").shuffle_shards().windows({"x": 2}, episode="run", mix_bytes=20_000)

    before, rescored = make(5, 0), make(5, 1)
    first = own(itertools.islice(running := iter(before), 25))
    with pytest.warns(sl.ShardlineWarning, match="may repeat or go unseen"):
        make(12, 0).load_state_dict(before.state_dict(), strict=False)
    with pytest.warns(sl.ShardlineWarning, match="keeps its place"):
        rescored.load_state_dict(before.state_dict(), strict=False)
    assert sorted(first + own(rescored)) == list(range(60))
    del running


@pytest.mark.parametrize("options", [{}, {"pad": False}, {"step": 2}], ids=str)
def test_frames_that_are_shuffled_within_a_concatenation_are_refused(options):
    frames = sl.dataset(table_of([9]).to_pylist(), shuffle=True)
    with pytest.raises(sl.UsageError, match="stored order"):
        list(sl.concat([frames]).windows(2, episode="episode", **options))
