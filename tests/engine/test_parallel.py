import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback

import psutil
import pytest
import torch
from shardsets import flat, make_shards

import shardline as sl
from shardline.stages.parallel import usable_cores


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("parallel"), [20, 13], images=True)


def workers(pid=None):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        try:
            found += [child] * ("shardline.workers.serve" in " ".join(child.cmdline()))
        except psutil.Error:
            continue
    return found


def ours():
    return [thread for thread in threading.enumerate() if thread.name.startswith("shardline")]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_processes_give_the_same_batches_keep_their_workers_and_see_changed_functions(urls, tmp_path):
    offset = [0]

    def augment(sample):
        noise = torch.rand(()) + random.random() + sl.rng().random()
        return sample["jpg"], noise + offset[0], os.getpid()

    def init(number):
        with open(tmp_path / "started", "a") as file:
            file.write(f"{number}\n")

    base = sl.shards(urls).shuffle(9).decode(jpg=sl.image.random_resized_crop(16, flip=True)).map(augment).batched(4)
    pooled, pids = base.parallel(2, init=init), set()
    for _ in range(2):
        for expected, batch in zip(base, pooled, strict=True):
            assert torch.equal(expected[0], batch[0]) and torch.equal(expected[1], batch[1])
            assert expected[0].stride() == batch[0].stride()
            pids |= set(batch[2].tolist())
    assert os.getpid() not in pids and len(pids) <= 2
    assert sorted((tmp_path / "started").read_text().split()) == ["0", "1"]
    offset[0] = 100
    assert next(iter(pooled))[1].min() >= 100
    assert not workers()


def test_built_in_stages_run_on_threads_and_leave_none(urls):
    gc.collect()
    before, started = set(ours()), []
    base = sl.shards(urls).shuffle(9).decode(jpg=sl.image.random_resized_crop(16)).batched(10)
    pooled = base.parallel(3, init=lambda: started.append(threading.get_ident()))
    for expected, batch in zip(base, pooled, strict=True):
        assert torch.equal(expected["jpg"], batch["jpg"]) and not workers()
    assert eventually(lambda: len(set(started)) == 3)
    del pooled
    assert eventually(lambda: set(ours()) <= before)


def test_errors_in_workers_keep_their_traceback_and_a_death_raises_at_once(urls):
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def work(sample):
        if sample["__key__"] == "000001":
            raise Odd("this", "that")
        if sample["__key__"] == "000025":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600 if sample["__key__"] == "000023" else 0.03)  # slow enough that each is a task of its own
        return sample

    heard = []
    with pytest.raises(sl.WorkerError, match="killed by SIGKILL"):
        batches = sl.shards(urls).map(work, on_error=lambda error: heard.append(error)).batched(1)
        list(batches.parallel(2, mode="processes"))
    assert "this and that" in str(heard[0]) and 'raise Odd("this"' in "".join(traceback.format_exception(heard[0]))
    assert not workers()


def test_what_cannot_be_sent_or_started_is_named(urls):
    lock = threading.Lock()
    with pytest.raises(sl.UsageError, match='mode="threads"'):
        list(sl.shards(urls).map(lambda sample: lock and sample).parallel(2))
    assert len(flat(sl.shards(urls).map(lambda sample: lock and sample).parallel(2, mode="threads"))) == 33
    with pytest.raises(ZeroDivisionError):
        list(sl.shards(urls).decode().parallel(2, init=lambda: 1 / 0))


def test_a_script_without_a_main_guard_leaves_nothing_when_killed(urls):
    script = f"""
import time, shardline as sl
for key in sl.shards({urls!r}).map(lambda sample: sample["__key__"]).parallel(2):
    print(key, flush=True)
    time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "000000\n"
            eventually(lambda: len(workers(process.pid)) == 3)  # The first may answer before the second is forked.
            left = workers(process.pid)
            maps = [entry.path for worker in left for entry in getattr(worker, "memory_maps", list)()]
        finally:
            process.kill()
    assert len(left) == 3 and not any(path.startswith("/dev/shm") for path in maps)
    assert eventually(lambda: all(not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in left))


@pytest.mark.parametrize(
    ("files", "ranks", "allowed", "expected"),
    [
        ({}, None, 64, 64),
        ({}, None, 6, 6),
        ({}, ("LOCAL_WORLD_SIZE", "8"), 64, 8),
        ({}, ("LOCAL_WORLD_SIZE", "2"), 16, 8),
        ({}, ("SLURM_STEP_TASKS_PER_NODE", "8(x4)"), 8, 8),
        ({"cpu.max": "max 100000", "job/cpu.max": "1200000 100000"}, ("LOCAL_WORLD_SIZE", "4"), 64, 3),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, None, 64, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None, 64, 64),
    ],
)
def test_the_default_is_the_cores_that_this_rank_has(tmp_path, monkeypatch, files, ranks, allowed, expected):
    for name, text in {**files, "own": "0::/job/step"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    if ranks:
        monkeypatch.setenv(*ranks)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    assert usable_cores(tmp_path, tmp_path / "own") == expected


class SlowToLoad:
    """Takes long to load in any process but the one that made it, until a file exists."""

    def __init__(self, release):
        self.release, self.home, self.calls = release, os.getpid(), 0

    def __setstate__(self, state):
        vars(self).update(state)
        while os.getpid() != self.home and not self.release.exists():
            time.sleep(0.01)

    def __call__(self, value):
        self.calls += 1
        time.sleep(0.002)
        return value, random.random(), os.getpid()


def test_the_caller_works_until_the_processes_have_started(tmp_path):
    function, state = SlowToLoad(tmp_path / "release"), random.getstate()
    items, got = iter(sl.dataset(range(100_000)).map(function).parallel(2)), []
    while len(got) < 30 or got[-1][2] == os.getpid():
        got.append(next(items))
        if len(got) == 20:
            function.release.touch()
    got += [next(items) for _ in range(50)]
    assert {pid for *_, pid in got[:20]} == {os.getpid()} and os.getpid() not in {pid for *_, pid in got[-50:]}
    assert function.calls == 0 and random.getstate() == state
    alone = sl.dataset(range(100_000)).map(lambda value: (value, random.random()))
    assert [item[:2] for item in got] == [item for item, _ in zip(alone, got)]


@pytest.mark.parametrize("options", [{"mode": "processes"}, {"init": print}], ids=["mode", "init"])
def test_it_does_not_where_processes_were_asked_for(options):
    assert os.getpid() not in set(sl.mock(None, 4).map(lambda _: os.getpid()).parallel(1, **options))


def test_it_does_not_under_autocast():
    with torch.autocast("cpu"):
        products = sl.mock(None, 4).map(lambda _: (torch.ones(2, 2) @ torch.ones(2, 2)).dtype)
        assert set(products.parallel(1)) == {torch.float32}


def test_a_scripts_own_class_is_left_alone_and_a_thread_may_outlive_the_main_one():
    script = """
import threading, torch, shardline as sl

class Scale:
    def __call__(self, value):
        return value * SCALE

SCALE, scaled = 1, sl.dataset([2]).map(Scale()).parallel(1)
first = list(scaled)
SCALE = 10
print(first, Scale()(2), flush=True)
scaled.close()
batches = sl.mock(torch.zeros(3, 2, 2, dtype=torch.uint8), 4).batched(2).parallel(1).to_device("cpu", normalize="unit")
len(list(batches))
threading.Thread(target=lambda: (threading.main_thread().join(), print(len(list(batches))))).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[2] 20\n2\n"
