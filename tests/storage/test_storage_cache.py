import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from faulty_http import serve
from storage_kit import KB, MB, put, small

from shardline.sources.errors import ShardlineWarning
from shardline.sources.storage import Cache, Storage

READ = """
import resource, sys
from shardline.sources.storage import Cache, Storage, Transport
folder, limit, largest_file, *urls = sys.argv[1:]
if int(largest_file):
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(largest_file),) * 2)
storage = Storage(cache=Cache(folder, int(limit)), transport=Transport(read_ahead=1 << 20, connections=4))
for url in urls:
    sys.stdout.buffer.write(storage.read(url))
"""


def reader(folder, urls, limit=1 << 30, largest_file=0):
    command = [sys.executable, "-c", READ, folder, str(limit), str(largest_file), *urls]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def extents(folder):
    return [path for path in folder.rglob("[0-9]*-[0-9]*") if path.is_file()]


def held(folder):
    return sum(path.stat().st_size for path in extents(folder))


@pytest.fixture
def server(tmp_path):
    with serve(tmp_path) as server:
        yield server


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.mark.parametrize("trouble", [{}, {"ranges": False}, {"reset": 0.2, "early_close": 0.2}])
def test_blocks_with_other_boundaries_are_not_downloaded_again(tmp_path, folder, trouble):
    data, rng = put(tmp_path / "a.tar", 1_500_001), random.Random(0)
    with serve(tmp_path, **trouble) as server:
        for epoch in range(3):
            cuts = [0, *sorted(rng.sample(range(len(data)), 9)), len(data)]
            with small(cache=folder) as storage:
                blocks = rng.sample(list(pairwise(cuts)), 10)
                streams = [storage.open(f"{server.url}/a.tar", *block) for block in blocks]
                assert [stream.read() for stream in streams] == [data[a:b] for a, b in blocks]
                assert not epoch or (storage.counters["bytes"], storage.counters["cache_bytes"]) == (
                    0,
                    len(data),
                )


def test_a_block_costs_little_more_than_itself_even_across_regions(tmp_path, folder, server):
    with open(tmp_path / "a.tar", "wb") as file:
        file.seek(start := 31 * MB + 12_345)
        file.write(data := random.Random(0).randbytes(2 * MB))
        file.truncate(64 * MB)
    for _ in range(2):
        with (
            Storage(cache=folder) as storage,
            storage.open(f"{server.url}/a.tar", start, start + 2 * MB) as stream,
        ):
            assert stream.read() == data
    assert server.bytes_sent <= 2 * MB + 64 * KB


def test_the_key_is_path_query_and_version_but_no_signature(tmp_path, folder, server):
    train, val = put(tmp_path / "train/0.tar", 9000, 1), put(tmp_path / "val/0.tar", 9000, 2)

    def read(path):
        with small(cache=folder) as storage:
            return storage.read(f"{server.url}/{path}"), storage.counters["bytes"]

    assert read("train/0.tar?X-Amz-Signature=one&X-Amz-Date=1") == (train, 9000)
    assert read("val/0.tar") == (val, 9000)
    assert read("train/0.tar?X-Amz-Signature=two&X-Amz-Date=2") == (train, 0)
    new = put(tmp_path / "val/0.tar", 9000, 3)
    assert read("val/0.tar") == (new, 9000) and held(folder) == 18_000
    assert read("val/0.tar?part=2") == (new, 9000)


@pytest.mark.parametrize("limit", [40 * KB, 512 * KB])
def test_a_small_cache_saves_its_size_in_every_epoch(tmp_path, folder, server, limit):
    shards = {f"{server.url}/{i}.tar": put(tmp_path / f"{i}.tar", 256 * KB, i) for i in range(6)}
    for epoch in range(3):
        with small(cache=Cache(folder, limit)) as storage:
            for url in random.Random(epoch).sample(list(shards), 6):
                assert storage.read(url) == shards[url] and held(folder) <= limit
            assert storage.counters["cache_bytes"] >= (0.8 * limit if epoch else 0)


def test_a_new_dataset_replaces_an_old_one_but_no_file_of_the_user(tmp_path, folder, server):
    mine, shards = [], {name: put(tmp_path / f"{name}-0.tar", 512 * KB, name) for name in ("old", "new")}
    for name in ("old", "new", "new"):
        with small(cache=Cache(folder, 512 * KB)) as storage:
            assert storage.read(f"{server.url}/{name}-0.tar") == shards[name]
        mine += [folder / f"{name}.txt", extents(folder)[0].with_name("notes")]
        for path in mine[-2:]:
            path.write_text("mine")
    assert storage.counters["bytes"] == 0 and held(folder) <= 512 * KB
    assert all(path.read_text() == "mine" for path in mine)


def test_a_slow_mount_is_cached_on_request(tmp_path, folder):
    data = put(tmp_path / "a.tar", 100_000)
    for local, served in [(False, 0), (False, 0), (True, 0), (True, len(data))]:
        with small(cache=Cache(folder, local=local)) as storage:
            assert storage.read(str(tmp_path / "a.tar")) == data and storage.counters["cache_bytes"] == served


def test_a_cut_or_deleted_entry_is_fetched_again(tmp_path, folder, server):
    data = put(tmp_path / "a.tar", 300_000)
    with small(cache=folder) as storage:
        storage.read(f"{server.url}/a.tar")
        cut, gone, *_ = extents(folder)
        os.truncate(cut, 100)
        gone.unlink()
        assert storage.read(f"{server.url}/a.tar") == data and held(folder) == len(data)


def test_a_kill_leaves_nothing_that_reads_as_whole(tmp_path, folder):
    data = put(tmp_path / "a.tar", 256 * KB)
    with serve(tmp_path, stall=1, fault_at=100 * KB, max_faults=1) as server:
        with reader(folder, [f"{server.url}/a.tar"]) as process:
            while not held(folder) and process.poll() is None:
                time.sleep(0.01)
            process.kill()
        assert [path.suffix for path in extents(folder)] == [".tmp"]
        with small(cache=Cache(folder, len(data))) as storage:
            assert storage.read(f"{server.url}/a.tar") == data and storage.counters["cache_bytes"] == 0
    assert held(folder) == len(data) and not list(folder.rglob("*.tmp"))


def test_a_full_disk_stops_nothing(tmp_path, folder, server):
    data = put(tmp_path / "a.tar", MB)
    output, errors = reader(folder, [f"{server.url}/a.tar"] * 2, largest_file=100_000).communicate()
    assert output == data * 2 and errors.count(b"cannot be written") == 1 and not extents(folder)


def test_a_folder_that_cannot_be_made_stops_nothing(tmp_path, server):
    data = put(tmp_path / "a.tar", 9000)
    with (
        small(cache=tmp_path / "a.tar") as storage,
        pytest.warns(ShardlineWarning, match="cannot be written"),
    ):
        assert storage.read(f"{server.url}/a.tar") == data


def test_an_object_without_a_version_is_not_cached(tmp_path, folder):
    with (
        serve(tmp_path, intercept=lambda r: r.answer(200, body=b"abc")) as server,
        small(cache=folder) as storage,
    ):
        with pytest.warns(ShardlineWarning, match="not cached"):
            assert storage.read(f"{server.url}/a.tar") == b"abc"
        assert not extents(folder)


@pytest.mark.parametrize("limit", [MB, 100 * MB])
def test_processes_share_one_cache(tmp_path, folder, server, limit):
    shards = {f"{server.url}/{i}.tar": put(tmp_path / f"{i}.tar", 700_001, i) for i in range(4)}
    orders = [random.Random(rank).sample(list(shards) * 2, 8) for rank in range(3)]
    processes = [reader(folder, order, limit) for order in orders]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(subprocess.Popen.communicate, processes))
    assert results == [(b"".join(map(shards.get, order)), b"") for order in orders]
    assert 0 < held(folder) <= limit
    if limit > MB:
        with small(cache=folder) as storage:
            assert all(storage.read(url) == data for url, data in shards.items())
            assert storage.counters["bytes"] == 0
