import gc
import multiprocessing
import os
import pickle
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from faulty_http import serve
from storage_kit import KB, MB, descriptors, fetch_threads, put, report, small

from shardline.sources.errors import NotFoundError, ReadError, UsageError
from shardline.sources.storage import Storage, Transport


def until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def test_a_local_stream(tmp_path):
    data = put(tmp_path / "a", 5000)
    storage = Storage()
    with storage.open(str(tmp_path / "a"), 10, 4000) as stream:
        assert os.pread(stream.descriptor, 5, 0) == data[:5] and stream.size == 5000
        stream.skip(90)
        assert stream.piece() == data[100:4000] and not stream.piece()
    missing = storage.open(str(tmp_path / "none"))
    with pytest.raises(NotFoundError, match="none"):
        missing.piece()
    with pytest.raises(ReadError, match="directory"):
        storage.read(str(tmp_path))


def test_a_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with ThreadPoolExecutor(1) as pool:
        pool.submit((tmp_path / "fifo").write_bytes, b"0123456789")
        assert Storage().read(str(tmp_path / "fifo"), 3) == b"3456789"


@pytest.mark.parametrize(("read_ahead", "connections", "ranges"), [(1, 1, True), (256 * KB, 4, True), (MB, 2, False)])
def test_many_streams_in_any_order_never_deadlock(tmp_path, read_ahead, connections, ranges):
    data, rng = put(tmp_path / "a", 200_000), random.Random(0)

    def consume(streams):
        rng = random.Random(len(streams))
        while streams:
            entry = stream, at, stop = rng.choice(streams)
            skip = rng.choice([0, 0, 0, rng.randrange(30_000)])
            stream.skip(skip)
            at += skip
            piece = stream.piece()
            assert piece == data[at : min(stop, at + len(piece))] and (piece or at >= stop)
            entry[1] = at + len(piece)
            if not piece or rng.random() < 0.02:
                streams.remove(entry)
                stream.close()

    with (
        serve(tmp_path, ranges=ranges) as server,
        small(read_ahead=read_ahead, connections=connections) as storage,
    ):
        spans = [(start := rng.randrange(150_000), start + rng.randrange(50_000)) for _ in range(256 if ranges else 30)]
        streams = [[storage.open(f"{server.url}/a", *span), *span] for span in spans]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(consume, [streams[:11], streams[11:]]))
        assert storage.has_room()


def test_one_object_is_fetched_on_many_connections(tmp_path):
    data, together = put(tmp_path / "a", 17 * 64 * KB), threading.Barrier(16)

    def intercept(request):
        if not request.headers["Range"].startswith("bytes=0-"):
            together.wait(30)

    with serve(tmp_path, intercept=intercept) as server, small(read_ahead=2 * MB, connections=32) as storage:
        assert storage.read(f"{server.url}/a") == data and not together.broken


def test_the_first_bytes_do_not_wait_for_the_rest(tmp_path):
    data = put(tmp_path / "a", MB)
    with (
        serve(tmp_path, stall=1, fault_at=40 * KB) as server,
        Storage(transport=Transport(timeout=999)) as storage,
    ):
        assert storage.open(f"{server.url}/a").read(100) == data[:100]


def test_storages_share_one_budget_and_keep_their_options(tmp_path):
    data, seen = put(tmp_path / "a", 2 * MB), set()
    with serve(tmp_path, intercept=lambda r: seen.add((r.path, r.headers["Who"]))) as server:
        first = small()
        group = [Storage({"headers": {"Who": str(i)}}, shared=first) for i in range(100)]
        group, before = pickle.loads(pickle.dumps(group)), fetch_threads()
        streams = [storage.open(f"{server.url}/a?{i}") for i, storage in enumerate(group)]
        until(lambda: sum(storage.counters["bytes"] for storage in group) >= 256 * KB)
        assert not group[50].has_room() and len(fetch_threads() - before) <= 4
        assert server.bytes_sent == 256 * KB
        group[0].close()
        assert streams[99].read() == data
        assert all(path == f"/a?{who}" for path, who in seen)
        for storage in group:
            storage.close()
        assert fetch_threads() <= before


def test_read_ahead_stays_within_the_budget(tmp_path):
    data = put(tmp_path / "a", 4 * MB)
    with serve(tmp_path) as server, small() as storage, storage.open(f"{server.url}/a") as stream:
        consumed = 0
        while piece := stream.piece():
            consumed += len(piece)
            assert server.bytes_sent <= consumed + 256 * KB
        assert consumed == server.bytes_sent == len(data)


@pytest.mark.parametrize(
    "trouble", [{"stall": 1, "fault_at": 0}, {"latency": 999}, {"unavailable": 1, "retry_after": 50}]
)
@pytest.mark.parametrize("stop", [None, 10])
def test_close_ends_a_read_that_is_stuck(tmp_path, trouble, stop):
    put(tmp_path / "a", MB)
    before = fetch_threads()
    with serve(tmp_path, **trouble) as server, ThreadPoolExecutor(1) as pool:
        storage = small(timeout=999)
        reading = pool.submit(storage.read, f"{server.url}/a", 0, stop)
        until(lambda: server.requests)
        storage.close()
        assert isinstance(reading.exception(20), UsageError) and fetch_threads() <= before


@pytest.mark.parametrize("cached", [False, True])
def test_200_abandoned_streams_leave_nothing(tmp_path, cached):
    put(tmp_path / "a", 8 * MB)
    gc.collect()
    threads, opened = fetch_threads(), descriptors()
    with serve(tmp_path) as server, small(cache=tmp_path / "cache" if cached else None) as storage:
        for i in range(200):
            assert storage.open(f"{server.url}/a", i * 40_000).read(1)
        until(lambda: storage.has_room() and len(fetch_threads() - threads) <= 5)
    assert fetch_threads() <= threads and descriptors() <= opened
    assert not list(tmp_path.rglob("*.tmp"))


def read_and_compare(storage, urls, data):
    sys.exit(any(storage.read(url) != data for url in urls))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_after_the_parent_has_read(tmp_path, method):
    pytest.importorskip("aiohttp")
    data = put(tmp_path / "a", MB)
    with serve(tmp_path) as server, small({"simplecache": {}}) as storage:
        urls = [f"{server.url}/a", f"simplecache::{server.url}/a"]
        assert fsspec.filesystem("http").cat(urls[0]) == storage.read(urls[1]) == data
        stream = storage.open(urls[0])
        head = stream.read(10)
        worker = multiprocessing.get_context(method).Process(
            target=read_and_compare, args=(storage, urls, data), daemon=True
        )
        worker.start()
        worker.join(60)
        assert worker.exitcode == 0 and head + stream.read() == data


def test_an_fsspec_filesystem_is_read_and_its_version_checked(tmp_path):
    url, data = f"memory://{tmp_path}/a", random.Random(0).randbytes(300_000)
    fsspec.filesystem("memory").pipe(url, data)
    with small() as storage:
        assert storage.read(url) == data and storage.read(url, 299_990, 400_000) == data[-10:]
        assert not storage.exists(url + "x")
        fsspec.filesystem("memory").pipe(url, data[::-1])
        with pytest.raises(ReadError, match="replaced"):
            storage.read(url, 0, 5)


def test_fsspec_does_not_pass_off_a_503_as_a_missing_file(tmp_path):
    pytest.importorskip("aiohttp")
    with serve(tmp_path, intercept=lambda r: r.answer(503)) as server, small(deadline=0) as storage:
        with pytest.raises(ReadError) as caught:
            storage.exists(f"simplecache::{server.url}/a?t=" + "SECRET".lower())
        assert caught.value.status == 503 and "secret" not in report(caught.value)


def test_a_command(tmp_path):
    data, secret = put(tmp_path / "a", 300_000), "hidden-word"
    with small() as storage:
        assert storage.read(f"pipe:cat {tmp_path}/a") == data
        assert storage.read(f"pipe:cat {tmp_path}/a", 100_000, 100_009) == data[100_000:100_009]
        with pytest.raises(ReadError, match="status 3") as caught:
            storage.read(f"pipe:cat {tmp_path}/a; exit 3 # {secret}")
        assert secret not in report(caught.value)
        with storage.open("pipe:echo $$; exec sleep 999") as stream:
            process = int(bytes(stream.piece()))
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


def test_standard_input_and_no_heavy_import():
    code = """
import sys
from shardline.sources.storage import Storage
storage = Storage()
unread = storage.open("-")
print(len(storage.read("-")), {"torch", "fsspec", "aiohttp"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", code], input=bytes(5 * MB), capture_output=True, check=True)
    assert done.stdout.decode() == f"{5 * MB} set()\n"
