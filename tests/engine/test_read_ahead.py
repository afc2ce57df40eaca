"""Who reads, how far ahead, and what that holds."""

import json
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from faulty_http import serve
from shardsets import flat, make_shards

import shardline as sl
from shardline.engine.running import heaps, prefetch
from shardline.engine.running.chunks import Chunk
from shardline.sources.tar import archive
from shardline.sources.threads import join
from shardline.stages.base.items import Items


def chunks(count, readers, seconds=0.0):
    for number in range(count):
        readers.append(threading.current_thread().name)
        time.sleep(seconds)
        yield Chunk(Items([number], np.zeros(1, np.uint64), [number]), int)


def test_a_starving_consumer_reads_for_itself_and_a_busy_one_is_read_for():
    prefetcher, readers = prefetch.Prefetcher(), []
    lane = prefetcher.start(chunks(50, readers), lambda: 1000)
    assert lane.take().items.values == [0] and readers == [threading.current_thread().name]
    prefetcher.note_pace(waited=0.001, worked=0.1)
    assert lane.take().items.values == [1]
    join([lane.thread], 2)
    assert readers[1:] == [heaps.READER] * 49


def test_slow_reads_go_to_a_thread_although_the_consumer_starves():
    prefetcher, readers = prefetch.Prefetcher(), []
    lane = prefetcher.start(chunks(8, readers, 0.02), lambda: 1000)
    assert [chunk.items.values[0] for chunk in iter(lane.take, None)] == list(range(8))
    assert readers[4:] == [heaps.READER] * 4


@pytest.mark.parametrize("seed", range(5))
def test_changing_the_reader_loses_nothing_and_never_waits_for_an_idle_thread(seed, monkeypatch):
    monkeypatch.setattr(prefetch, "_LINGER_SECONDS", 600)
    prefetcher, readers, rng = prefetch.Prefetcher(), [], np.random.default_rng(seed)
    lane, taken = prefetcher.start(chunks(2000, readers), lambda: 2 << 20), []
    while chunk := lane.take():
        taken += chunk.items.values
        if rng.random() < 0.1:
            prefetcher.note_pace(*rng.permutation([0, 1]))
    assert taken == list(range(2000)) and len(set(readers)) == 2


def test_the_first_shard_is_not_starved_by_the_heads_of_later_ones(tmp_path):
    make_shards(tmp_path, [40] * 12, index=False, filler=50_000)
    asked = []

    def note(handler):
        asked.extend([handler.path] * (handler.command == "GET"))

    with serve(tmp_path, latency=0.02, intercept=note) as server:
        transport = sl.Transport(read_ahead=2 << 20, connections=8)
        assert flat(sl.shards(f"{server.url}/s-{{000..011}}.tar", index=False, transport=transport)) == [*range(480)]
    last_of_the_first = max(at for at, path in enumerate(asked) if path == "/s-000.tar")
    assert len(set(asked[:last_of_the_first])) <= 3


def test_open_tars_share_one_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_ALL_RUNS", 4 << 20)
    paths = make_shards(tmp_path, [40] * 32, index=False, filler=50_000)
    mixed = sl.interleave([sl.shards(path) for path in paths])
    samples = iter(mixed)
    next(samples)
    read = sum(value for name, value in mixed.stats().as_dict().items() if name.endswith("/bytes"))
    assert 0 < read < 20e6  # of 64 MB
    samples.close()


HAND_OVER = """
import json, sys, time, psutil, shardline as sl
from shardline.engine.running import prefetch
prefetch._QUICK_SECONDS = 600
samples, resident = iter(sl.shards(sys.argv[1:], index=False).repeat().shuffle(1000)), []
for number in range(3500):
    next(samples)
    time.sleep(0.0005 * (number > 1200))  # A busy consumer: a thread takes over.
    resident += [psutil.Process().memory_info().rss] * (number % 50 == 0)
print(json.dumps(max(resident) - resident[0]))
"""


@pytest.mark.skipif(heaps.trim_heaps is None, reason="only glibc keeps a heap for each thread")
def test_a_window_is_not_held_twice_when_a_thread_takes_over(tmp_path):
    paths = make_shards(tmp_path, [200], index=False, filler=150_000)
    growth = json.loads(subprocess.check_output([sys.executable, "-c", HAND_OVER, *paths]))
    assert growth < 75e6  # The window is 150 MB.


@pytest.mark.parametrize("idle_seconds", [30, 0.001])
def test_behind_a_large_window_a_thread_reads_again_until_it_is_closed(tmp_path, monkeypatch, idle_seconds):
    monkeypatch.setattr(heaps, "_CHEAP_WINDOW_BYTES", 0)
    monkeypatch.setattr(heaps, "_IDLE_SECONDS", idle_seconds)
    monkeypatch.setattr(prefetch, "_SLACK_SECONDS", 0)  # No read is quick enough for the caller.
    readers, note = set(), heaps.Heaps.note
    monkeypatch.setattr(heaps.Heaps, "note", lambda *given: readers.add(threading.current_thread()) or note(*given))
    samples = sl.shards(make_shards(tmp_path, [20, 13])).shuffle(10)
    for _ in range(30):
        assert len({sample["__key__"] for sample in samples}) == 33
        time.sleep(0.001)
    readers.discard(threading.current_thread())
    assert readers and (len(readers) < 6 or idle_seconds < 1)
    samples.close()
    join(readers, 5)
    assert not any(thread.is_alive() for thread in readers)


def test_joined_chunks_keep_every_position():
    parts = [
        Chunk(Items([0] * size, np.zeros(size, np.uint64), [0] * size), lambda taken, name=name: (name, taken))
        for name, size in (("a", 2), ("b", 1), ("c", 2))
    ]
    assert list(map(Chunk.join(parts).after, range(6))) == [("a", 0), ("a", 1), ("a", 2), ("b", 1), ("c", 1), ("c", 2)]
