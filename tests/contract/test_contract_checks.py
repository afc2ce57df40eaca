"""Each check fails on a pipeline that breaks its promise, and says which and where."""

import itertools
import os
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

import shardline as sl
from shardline.engine.operators import binding
from shardline.engine.operators.delivery import OnDevice
from shardline.testing import BrokenPromise, check, leaks
from shardline.testing.frozen import freeze

COUNT = 12


def numbers(*stages, extend=lambda pipeline: pipeline):
    return lambda **ranks: extend(sl.dataset(range(COUNT), **ranks).compose(*stages))


def fails(name, make, message, **options):
    with pytest.raises(BrokenPromise, match=message) as caught:
        check(make, only=name, **options)
    assert caught.value.check == name
    assert f"The check {name!r} failed" in str(caught.value)


@pytest.fixture
def faulty(monkeypatch):
    """Gives a pipeline whose last operator, which would change nothing, has some attributes replaced."""

    def make(**attributes):
        monkeypatch.setitem(binding.OPERATORS, "device", type("Faulty", (OnDevice,), attributes))
        return numbers(sl.stages.ToDevice("cpu"))

    return make


def test_a_lost_remainder():
    def pairs(items):
        for pair in zip(items, items):
            yield from pair

    check(numbers(pairs), only="once", world_sizes=[2, 3])
    fails("once", numbers(pairs), "world size 4, epoch 0: of 12 samples, 4 lost, such as 2", world_sizes=[4])
    check(numbers(pairs), only="once", world_sizes=[4], drops=True)


def test_a_sample_that_every_reader_loses_needs_expected():
    make = numbers(extend=lambda pipeline: pipeline.select(lambda n: n != 5))
    check(make, only="once")
    fails("once", make, "1 lost, such as 5", expected=range(COUNT))
    fails("once", make, "1 not expected, such as 11", expected=range(COUNT - 1), drops=True)


def test_ranks_that_are_ignored():
    def make(rank, world_size):
        return sl.dataset(range(COUNT))

    fails("once", make, "world size 2.*12 repeated")
    fails("once", make, "12 repeated", drops=True)
    check(make, only="once", repeats=True)


def test_an_empty_pipeline_proves_nothing():
    fails("once", lambda **ranks: sl.dataset([], **ranks), "empty")


def test_declarations_must_be_kept():
    fails("once", numbers(), "should raise UsageError", splittable=False)
    fails("loader", numbers(), "should raise UsageError", splittable=False)
    fails("resume", numbers(), "should raise StateError", resumable=False)
    fails("resume", lambda **ranks: sl.generate(lambda: range(3), live=True, **ranks), "after 1 steps.*is live")


def test_a_wrong_length(faulty):
    fails("length", faulty(length=13), r"len\(\) is 13, and a pass gives 12")


def test_unequal_steps_in_silence(faulty):
    check(numbers(), only="length", world_sizes=[5])
    assuring = faulty(total=property(lambda self: 15, lambda self, total: None))
    fails("length", assuring, r"\[3, 3, 2, 2, 2\] steps", world_sizes=[5])


def test_a_seed_from_the_system():
    def noisy(pipeline):
        return pipeline.map(lambda n: n + random.SystemRandom().random())

    fails("order", numbers(extend=noisy), "built again: step 0 is")


def test_work_that_depends_on_its_thread():
    class Threaded(sl.stages.SampleStage):
        def apply_all(self, values, work):
            return [threading.current_thread() is threading.main_thread()] * len(values)

    fails("order", numbers(Threaded()), "mode='threads'.*step 0 is False")


def test_work_that_depends_on_its_process():
    here = os.getpid()
    make = numbers(extend=lambda pipeline: pipeline.map(lambda n: (n, os.getpid() == here)))
    fails("processes", make, r"step 0 is \(0, False\)")


def test_state_that_a_stage_keeps_to_itself():
    def make(**ranks):
        counter = itertools.count()
        return sl.dataset(range(COUNT), **ranks).map(lambda n: (n, next(counter)))

    fails("resume", make, r"resumed after 1 steps: step 1 is \(1, 0\), and in a plain pass it is \(1, 1\)")


def test_a_position_that_is_not_json(faulty):
    def chunks(self, at):
        return (chunk._replace(after=lambda taken: {taken}) for chunk in self.upstream.open().rest())

    opaque = faulty(chunks=chunks, countable=property(lambda self: False, lambda self, countable: None))
    fails("resume", opaque, "saving on rank 0 of 1.*TypeError")


def test_delivered_items_that_are_forgotten(faulty):
    forgetting = faulty(mark_delivered=lambda self, taken: self.upstream.mark_delivered(taken[:0]))
    fails("reshard", forgetting, "1 steps on 2 ranks, and the rest on 3: .*2 repeated")


def test_a_lock_in_a_stage():
    lock = threading.Lock()
    fails(
        "pickling", numbers(extend=lambda pipeline: pipeline.map(lambda n: lock and n)), "before its first pass.*lock"
    )


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_something_left_running(kind, monkeypatch):
    monkeypatch.setattr(leaks, "_GRACE_SECONDS", 0.05)
    done, children = threading.Event(), []

    def leaking(items):
        if kind == "thread":
            threading.Thread(target=done.wait, name="forgotten").start()
        else:
            children.append(subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE))
        yield from items

    try:
        fails("early_exit", numbers(leaking), f"a break after the first item: it left behind the {kind}")
    finally:
        done.set()
        for child in children:
            child.communicate(b"\n")


def test_a_second_split_among_workers():
    def splitting(items):
        info = get_worker_info()
        return itertools.islice(items, info.id, None, info.num_workers) if info else items

    fails("loader", numbers(splitting), "num_workers=2: of 12 samples, 6 lost")


def test_bad_arguments():
    with pytest.raises(sl.UsageError, match="A check must be one of"):
        check(numbers(), skip=["workers"])
    with pytest.raises(BrokenPromise, match="must return a Pipeline"):
        check(lambda **ranks: [1, 2])
    with pytest.raises(BrokenPromise, match="with_epoch"):
        check(numbers(extend=lambda pipeline: pipeline.repeat()))


def test_values_are_compared_bit_for_bit():
    big = np.arange(100, dtype=np.float32)
    nudged = big.copy()
    nudged[50] = np.nextafter(nudged[50], np.float32(99))
    different = [big, nudged, big.astype(np.float64), big.reshape(10, 10), torch.from_numpy(big).bfloat16(), {"a": big}]
    assert len(set(map(freeze, different))) == len(different)
    assert freeze([big, float("nan"), np.int64(3)]) == freeze((torch.from_numpy(big), float("nan"), torch.tensor(3)))
