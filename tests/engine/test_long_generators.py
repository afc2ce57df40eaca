"""`flat_map` streams a long generator, with the items, seeds and promises that a list would have."""

import random
from collections import Counter
from itertools import count, islice

import numpy as np
import pytest
import torch
from shardsets import seeds, stop_after
from token_pipelines import leg

import shardline as sl
from shardline.engine.running import flows

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
SIZES = [3, 9000, 0, 1024, 1025, 2, 2500]
ALL = [(size, n) for size in SIZES for n in range(size)]


def numbered(size):
    return ((size, n) for n in range(size))


def noisy(size):
    return ((size, n, random.random(), sl.rng().random()) for n in range(size))


def seeded(item):
    return *item, sl.rng().integers(1 << 30)


def test_the_first_batch_does_not_wait_for_the_end():
    made = count()

    def endless(_):
        return (next(made) for _ in count())

    assert next(iter(sl.dataset([0]).flat_map(endless).batched(8))).tolist() == list(range(8))
    assert next(made) < 3000
    large = sl.dataset([0]).flat_map(lambda _: (bytes(1 << 20) + bytes(next(made)) for _ in count()))
    before = next(made)
    assert len(next(iter(large))) > 1 << 20 and next(made) - before < 40


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_items_seeds_and_positions_are_those_of_a_list(workers):
    def make(function, workers):
        return sl.dataset(SIZES).flat_map(function, stream=True).map(seeded).parallel(workers, mode="processes")

    whole, pipeline = list(make(lambda size: list(noisy(size)), 0)), make(noisy, workers)
    assert list(pipeline) == whole and pipeline.consumed()["source"].samples == len(SIZES) - 1
    for steps in (1027, 9003, 11_051):
        pipeline.load_state_dict(stop_after(make(noisy, 0), steps)[1])
        assert list(pipeline) == whole[steps:]
    pipeline.close()


@pytest.mark.slow
def test_a_worker_process_goes_on_with_its_generator(tmp_path):
    def logged(size):
        with open(tmp_path / "log", "a") as log:
            log.write("x")
        return numbered(size)

    assert len(list(sl.dataset([40_000] * 3).flat_map(logged, stream=True).parallel(2, mode="processes"))) == 120_000
    assert (tmp_path / "log").read_text() == "xxx"


@pytest.mark.parametrize("make", [sl.dataset, lambda items: sl.dataset(items, lanes=4)])
def test_by_default_generators_may_share_a_file(make):
    shared = {}

    def read(start):
        shared["at"] = start
        for _ in range(3000):
            shared["at"] += 1
            yield shared["at"]

    assert sorted(make(range(0, 24_000, 3000)).flat_map(read)) == list(range(1, 24_001))


def test_a_generator_leaves_the_loop_its_gradients_and_may_reuse_a_dict():
    def rows(_):
        row = {}
        for start in (0, 3000):
            with torch.no_grad():
                for row["n"] in range(start, start + 3000):
                    yield row

    given = [(row["n"], torch.is_grad_enabled()) for row in sl.dataset([0]).flat_map(rows)]
    assert given == [(n, True) for n in range(6000)]


def test_a_generator_keeps_its_error_state_to_itself():
    def endless(_):
        with np.errstate(divide="raise"):
            yield from count()

    assert {np.geterr()["divide"] for _ in islice(sl.dataset([0]).flat_map(endless), 3000)} == {"warn"}


def failing(size):
    yield from numbered(size)
    if size in (2, 2500, 9000):
        raise ValueError("broken")


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_comes_after_what_a_long_generator_gave(workers):
    def make(**options):
        return sl.dataset(SIZES).flat_map(failing, stream=True, **options).parallel(workers, mode="threads")

    given = []
    with pytest.raises(sl.DataError, match="broken"):
        given.extend(make())
    assert given == ALL[:9003]
    skipping = make(on_error="skip")
    assert list(skipping) == [item for item in ALL if item[0] != 2] and skipping.skipped == 3
    skipping.load_state_dict(stop_after(make(on_error="skip"), 9003)[1])
    assert list(skipping) == [item for item in ALL[9003:] if item[0] != 2]


def test_a_resume_notices_a_change_anywhere_in_what_was_given():
    _, state = stop_after(sl.dataset([9000]).flat_map(numbered), 5000)
    for other in (lambda size: (item for item in numbered(size) if item[1] != 3000), lambda _: numbered(4000)):
        changed = sl.dataset([9000]).flat_map(other)
        changed.load_state_dict(state)
        with pytest.raises(sl.StateError, match="item that was open"):
            list(islice(changed, 1))


@pytest.mark.parametrize("seed", seeds(60, quick=8))
def test_each_item_comes_once_over_several_resizes(seed, monkeypatch):
    monkeypatch.setattr(flows, "SHORT_ITEMS", 4)
    monkeypatch.setattr("shardline.engine.operators.samples.SHORT_ITEMS", 3)
    rng = random.Random(seed)
    sizes, window, twice = rng.sample(range(40), 9), rng.choice([None, 5, 30]), rng.random() < 0.3
    options, stream = rng.choice([{}, {"lanes": 4, "elastic": True}]), rng.choice([None, True, True, False])

    def make(**ranks):
        pipeline = sl.dataset(sizes, **ranks, **options).flat_map(numbered, stream=stream).map(lambda item: item)
        pipeline = pipeline.repeat(2) if twice else pipeline
        return pipeline.shuffle(window) if window else pipeline

    state, seen = None, Counter()
    for number in range(6):
        world_size = rng.choice([1, 2, 3, 4])
        ranks, state = leg(make, world_size, state, None if number == 5 else rng.choices(range(9), k=world_size))
        seen.update(item for items in ranks for item in items)
        if state["epoch"]:
            break
    assert seen == {item: 1 + twice for size in sizes for item in numbered(size)}
