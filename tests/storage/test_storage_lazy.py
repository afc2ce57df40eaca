"""Lazy files by themselves: reads, requests, versions, the cache and remembered headers."""

import os
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from faulty_http import serve

import shardline as sl
from shardline.sources.storage import Storage, turns
from shardline.sources.storage.lazy import expect_head, read_ranges, remembered
from shardline.sources.storage.lending import Lenders
from shardline.sources.storage.recent import Recent

DATA = random.Random(0).randbytes(5 << 20)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "a.bin").write_bytes(DATA)
    return tmp_path


@pytest.mark.parametrize("remote", [False, True])
def test_reads_are_slices_whatever_the_faults(root, remote):
    with serve(root, seed=1, reset=0.2, early_close=0.2) as server:
        file = sl.LazyFile(f"{server.url if remote else root}/a.bin")
        ranges = [(0, 0), (7, 3), (100, 90_000), (len(DATA) - 5, len(DATA) + 5), (9 << 20, 10 << 20), (1, 9 << 20)]
        assert read_ranges(file, ranges) == [DATA[start:stop] for start, stop in ranges]
        with pickle.loads(pickle.dumps(file)).open() as opened:
            assert (opened.seek(-10, 2), opened.read(20), opened.read(1)) == (len(DATA) - 10, DATA[-10:], b"")
            assert (opened.seek(300), opened.read(4), opened.tell()) == (300, DATA[300:304], 304)
        assert bool(server.faults) == remote
        with pytest.raises(sl.UsageError, match="no byte -1"):
            file.read(-1)


def test_bad_names(root):
    with pytest.raises(sl.UsageError, match="pipe"):
        sl.LazyFile("pipe:cat a.bin")
    with pytest.raises(sl.UsageError, match="not NoneType"):
        sl.LazyFile(None)
    with pytest.raises(sl.UsageError, match="no size"):
        sl.LazyFile(root).read()
    with pytest.raises(sl.NotFoundError, match=r"b\.bin"):
        sl.LazyFile(root / "b.bin").read()


def test_ranges_are_in_flight_together(root):
    barrier = threading.Barrier(8, timeout=20)
    with serve(root, intercept=lambda handler: handler.command == "GET" and barrier.wait() is None) as server:
        assert read_ranges(sl.LazyFile(f"{server.url}/a.bin"), [(n, n + 1) for n in range(8)])[7] == DATA[7:8]
    assert not barrier.broken


def test_new_objects_in_a_pass_share_the_size_and_the_connection(root):
    with serve(root) as server:
        for n in sl.dataset(range(10)):
            file = sl.LazyFile(f"{server.url}/a.bin", storage_options={"headers": {"A": "b"}})
            assert (file.size, pickle.loads(pickle.dumps(file)).read(n, n + 1)) == (len(DATA), DATA[n : n + 1])
        assert (server.requests, server.accepted) == (11, 1)


@pytest.mark.parametrize("remote", [False, True])
def test_a_replaced_file_raises_and_a_new_object_sees_the_new_one(root, remote):
    with serve(root) as server:
        url = f"{server.url if remote else root}/a.bin"
        old = sl.LazyFile(url)
        assert remembered(old, "head", lambda: old.read(0, 4)) == DATA[:4]
        assert remembered(sl.LazyFile(url), "head", lambda: 1 / 0) == DATA[:4]
        (root / "a.bin").write_bytes(b"other bytes")
        new = sl.LazyFile(url)
        assert new.read() == b"other bytes"
        assert remembered(new, "head", lambda: new.read(0, 4)) == b"othe"
        with pytest.raises(sl.ReadError, match="replaced"):
            old.read(0, 4)


def test_the_cache_keeps_only_what_was_read(root, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    with serve(root) as server:
        for _ in range(2):
            assert (
                sl.LazyFile(f"{server.url}/a.bin", cache=cache).read(2_000_000, 2_050_000) == DATA[2_000_000:2_050_000]
            )
        assert server.requests == 3
        assert server.bytes_sent < 120_000


def test_recent_builds_once_and_keeps_to_its_budget():
    recent, built, gate = Recent(25_000), [], threading.Event()

    def get(key):
        return recent.get(key, lambda: (built.append(key), gate.wait(20), np.zeros(10_000, np.uint8))[2])

    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(get, "a") for _ in range(8)]
        gate.set()
    assert len({id(future.result()) for future in futures}) == 1
    for key in "bacab":
        get(key)
    assert built == list("abcb")
    with pytest.raises(ZeroDivisionError):
        recent.get("d", lambda: 1 / 0)
    assert recent.get("d", lambda: 4) == 4


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_thread(root):
    file, begun, done = sl.LazyFile(root / "a.bin"), threading.Event(), threading.Event()
    thread = threading.Thread(target=remembered, args=(file, "slow", lambda: (begun.set(), done.wait(20))))
    thread.start()
    begun.wait(20)
    if (pid := os.fork()) == 0:
        threading.Timer(10, os._exit, [1]).start()
        os._exit(remembered(file, "slow", lambda: 7))
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    done.set()
    thread.join()
    assert code == 7


def test_outside_a_pass_a_new_object_never_has_an_old_size_or_header(root):
    with serve(root) as server:
        for transport in (None, sl.Transport(version_by="size")):
            for data in (b"one", b"three", b"seven"):
                (root / "a.bin").write_bytes(data)
                os.utime(root / "a.bin", (data[0], data[0]))
                file = sl.LazyFile(f"{server.url}/a.bin", transport=transport)
                assert (file.size, file.read(3, 5)) == (len(data), data[3:])
                assert remembered(file, "all", file.read) == data


def test_a_chain_borrows_only_from_a_chain_with_the_same_hosts():
    lenders = Lenders([("zip://in/a.csv::https://one.invalid/a.zip", storage := Storage())])
    assert lenders.get("zip://in/b.mp4::https://one.invalid/b.zip") is storage
    assert lenders.get("zip://in/b.mp4::https://two.invalid/b.zip") is None


def test_large_headers_are_held_a_few_at_a_time():
    held, most = [], []

    def open_one(size):
        with turns.room_for_header() as reserve:
            reserve(size)
            reserve(size)  # A call that holds some goes on, or all would wait for each other.
            held.append(size)
            most.append(len(held))
            with turns.waiting():
                time.sleep(0.01)
            held.pop()
        return size

    for size, limit in ((4 << 20, 3), (100 << 20, 1), (1000, 16)):
        most.clear()
        assert turns.Turns(2).each(open_one, [size] * 16) == [size] * 16
        assert limit // 2 <= max(most) <= limit


def test_the_first_bytes_bring_the_size_and_no_other_version_gets_them(root):
    with serve(root) as server:
        for _ in sl.dataset([0]):
            file, other = (sl.LazyFile(f"{server.url}/a.bin") for _ in range(2))
            expect_head(file, 100)
            expect_head(other, 100)
            assert (file.size, other.size, server.requests) == (len(DATA), len(DATA), 1)
            assert read_ranges(file, [(5, 100), (90, 110)]) == [DATA[5:100], DATA[90:110]]
            assert server.requests == 2
        for _ in sl.dataset([0]):
            expect_head(file := sl.LazyFile(f"{server.url}/a.bin"), 100)
            (root / "a.bin").write_bytes(b"newer")
            with pytest.raises(sl.ReadError, match="replaced"):
                read_ranges(other, [(0, 1)])
            assert file.read() == b"newer"


@pytest.mark.parametrize("settings", [{"connections": 1}, {"lazy_connections": 4}], ids=str)
def test_requests_in_flight_are_capped(root, settings):
    barrier = threading.Barrier(4, timeout=20)
    with serve(root, intercept=lambda handler: handler.command == "GET" and barrier.wait() is None) as server:
        file = sl.LazyFile(f"{server.url}/a.bin", transport=sl.Transport(**settings))
        assert b"".join(read_ranges(file, [(n, n + 1) for n in range(12)])) == DATA[:12]
        assert (barrier.broken, server.accepted) == (False, 4)
