import os
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from distill_kit import COUNT, CROP, SIZES, assert_replays, record, record_all
from faulty_http import serve
from shardsets import make_shards, stop_after

import shardline as sl
from shardline.sources.teacher import Facts, Recording
from shardline.sources.teacher.keys import KeyIndex
from shardline.sources.teacher.store import open_epoch

KILLED = """
import os, signal, sys
import shardline as sl
from distill_kit import CROP, teacher

store, *paths = sys.argv[1:]
batches = sl.shards(paths, rank=1, world_size=2).shuffle(8).record(CROP).batched(4)
with sl.distill.Writer(store, batches, epoch=0, k=3, commit_seconds=0) as writer:
    for step, batch in enumerate(writer):
        if step == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        writer.write(batch["__key__"], batch["__seed__"], teacher(batch["jpg"]))
        print(*batch["__key__"], flush=True)
"""


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("shards"), SIZES, images=True)


@pytest.fixture
def make(paths):
    return lambda **options: sl.shards(paths, **options).record(CROP).batched(5)


def replayed(paths, store):
    return sl.shards(paths).replay(store, CROP).batched(8)


def test_a_killed_recording_resumes_on_another_world_size(paths, make, tmp_path):
    store, environment = tmp_path / "store", os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    killed = subprocess.run([sys.executable, "-c", KILLED, store, *paths], env=environment, capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    committed = killed.stdout.decode().split()
    assert len(committed) == 12
    shown = []
    for rank in range(3):
        with pytest.raises(sl.UsageError, match="unfinished"):
            list(replayed(paths, store))
        shown += [key for key, _ in record(store, make(rank=rank, world_size=3))]
    assert sorted(committed + shown) == [f"{n:06}" for n in range(COUNT)]
    assert_replays(replayed(paths, store), record_all(tmp_path / "unbroken", make))
    assert os.listdir(store) == ["epoch-0000.teacher"]
    assert record(store, make()) == []


def test_only_a_whole_pass_on_every_rank_of_one_plan_makes_an_epoch(paths, make, tmp_path):
    store = sl.distill.Store(tmp_path)
    record(store, make(), stop_after=1)
    record(store, make(rank=0, world_size=2))
    record(store, sl.shards(paths, rank=1, world_size=2).shuffle(30).record(CROP).batched(5))
    with pytest.raises(sl.UsageError, match="never written"), sl.distill.Writer(store, make(), epoch=0, k=3) as writer:
        list(writer)
    assert store.epochs() == []
    loaded = make()
    loaded.load_state_dict(stop_after(make(), 7)[1])
    record(store, loaded)
    assert store.epochs() == [0]
    assert sum(len(batch["cls"]) for batch in replayed(paths, store)) == COUNT


def test_ranks_that_finish_together_make_one_epoch(paths, make, tmp_path):
    for epoch in range(4):
        with ThreadPoolExecutor(4) as pool:
            ranks = [make(rank=rank, world_size=4) for rank in range(4)]
            seen = dict(pair for pairs in pool.map(partial(record, tmp_path, epoch=epoch), ranks) for pair in pairs)
        pipeline = replayed(paths, tmp_path)
        pipeline.set_epoch(epoch)
        assert_replays(pipeline, seen)


def test_a_resume_with_other_settings_is_refused(paths, make, tmp_path):
    record(tmp_path, make(), stop_after=2)
    with pytest.raises(sl.UsageError, match=r"k=3.*k=4"):
        record(tmp_path, make(), k=4)
    with pytest.raises(sl.UsageError, match="seed or data changed"):
        record(tmp_path, make(seed=1))
    with pytest.raises(sl.UsageError, match="augmentation has changed"):
        record(tmp_path, sl.shards(paths).record(dict, CROP).batched(5))


@pytest.mark.parametrize(("world_size", "size"), [(1, 8), (1, 2), (2, 2)])
def test_keys_that_are_not_unique(tmp_path, world_size, size):
    paths = [make_shards(tmp_path / str(first), [4], images=True, first=first)[0] for first in (0, 3)]
    with pytest.raises(sl.UsageError, match="'000003' is not unique"):
        record_all(tmp_path, lambda **r: sl.shards(paths, counts=4, **r).record(CROP).batched(size), world_size)
    assert sl.distill.Store(tmp_path).epochs() == []


@pytest.mark.parametrize("size", [1, 2])
def test_two_samples_made_of_one_are_not_taken_for_padding(paths, tmp_path, size):
    twice = sl.shards(paths).subset(keep=["000003"]).decode(jpg=sl.image.center_crop(12))
    twice = twice.flat_map(lambda sample: [sample, {**sample, "jpg": ~sample["jpg"]}])
    with pytest.raises(sl.UsageError, match="'000003' is not unique"):
        record(tmp_path, twice.record().batched(size))


@pytest.mark.parametrize(("classes", "index"), [(32_767, "<i2"), (32_768, "<i4"), (70_000, "<i4")])
def test_the_bytes_of_a_record(paths, tmp_path, classes, index):
    data, expected = sl.shards(paths).subset(keep=["000001", "000020"]), b""
    with sl.distill.Writer(tmp_path, data.record().batched(2), epoch=0, k=2) as writer:
        for batch in writer:
            outputs = torch.zeros(2, classes)
            outputs[:, -1], outputs[:, 5] = 0.5, 0.25
            writer.write(batch["__key__"], batch["__seed__"], outputs, probabilities=True)
    for seed in batch["__seed__"].tolist():
        expected += np.array(seed, "<i4").tobytes() + np.array([classes - 1, 5], index).tobytes() + b"\0\x38\0\x34"
    assert (tmp_path / "epoch-0000.teacher").read_bytes().endswith(expected)
    assert [sample["__indices__"].tolist() for sample in data.replay(tmp_path)] == [[classes - 1, 5]] * 2


def test_bad_outputs_are_refused(make, tmp_path):
    with sl.distill.Writer(tmp_path, make(), epoch=0, k=3) as writer:
        batch = next(iter(writer))
        keys, seeds = batch["__key__"], batch["__seed__"]
        for arguments, probabilities, message in [
            ((keys, seeds, torch.zeros(4, 9)), False, "5 keys"),
            ((keys, seeds, torch.zeros(5, 2)), False, "k=3"),
            ((keys[::-1], seeds, torch.zeros(5, 9)), False, "awaits no key"),
            ((keys, seeds, torch.full((5, 9), torch.nan)), False, "NaN"),
            ((keys, seeds, torch.full((5, 9), 3.0)), True, "no probability"),
        ]:
            with pytest.raises(sl.UsageError, match=message):
                writer.write(*arguments, probabilities=probabilities)
    assert not list(tmp_path.iterdir())


def test_a_damaged_or_newer_file_is_named(paths, make, tmp_path):
    record(tmp_path, make())
    file = tmp_path / "epoch-0000.teacher"
    data = file.read_bytes()
    for changed, message in [
        (data[:-16], "records need"),
        (b"", "not a file of teacher outputs"),
        (b"<html>" + data, "not a file of teacher outputs"),
        (data.replace(b'"version": 1', b'"version": 2'), "version 2"),
    ]:
        file.unlink()
        file.write_bytes(changed)
        with pytest.raises(sl.ShardlineError, match=message):
            list(sl.shards(paths, on_error="skip").replay(tmp_path, CROP))


def test_a_store_at_an_fsspec_url(paths, make, tmp_path):
    url = f"memory://teacher/{tmp_path.name}"
    seen = dict(record(url, make(), stop_after=2)) | record_all(url, make, 2)
    assert_replays(replayed(paths, url), seen)


def test_a_remote_store_is_fetched_once(paths, make, tmp_path):
    seen = record_all(tmp_path, make)
    with serve(tmp_path) as server:
        pipeline = sl.shards(paths, lanes=4).replay(server.url, CROP, cycle=1).batched(2)
        assert_replays(pipeline, seen)
        (tmp_path / "epoch-0000.teacher").unlink()
        assert_replays(pipeline, seen)
        with pytest.raises(sl.UsageError, match="no epoch 0"):
            list(replayed(paths, server.url))


def test_hashes_that_share_a_half_are_told_apart():
    generator = np.random.default_rng(0)
    for count in (0, 1, 5, 200):
        hashes = generator.integers(12, size=(count, 2)).astype(np.uint64)
        sought, listed = [[a, b] for a in range(13) for b in range(13)], hashes.tolist()
        index = KeyIndex.of(hashes)
        found = index.find(np.array(sought, np.uint64))
        assert found.tolist() == [listed.index(pair) if pair in listed else -1 for pair in sought]
        assert len(index.repeats()) == count - len(set(map(tuple, listed)))


def test_opening_and_searching_copy_nothing(tmp_path):
    store, facts, count = sl.distill.Store(tmp_path), Facts(1, 10), 60_001
    records = np.zeros(count, facts.record)
    records["seed"] = range(count)
    recording = Recording(store, 0, 0, 1, "plan")
    recording.add(facts, range(count), records, np.zeros((count, 1), np.uint32))
    recording.finish()
    recording.close()
    tracemalloc.start()
    try:
        found, rows, _ = open_epoch(store, 0).look_up([7, "60000", "x"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (found.tolist(), rows.view(facts.record)["seed"].ravel().tolist()) == ([True, True, False], [7, 60_000, 0])
    assert peak < 2 * count
