"""A resume after a stage has changed is exact, or is refused by the stage's name."""

import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from shardsets import make_shards, stop_after

import shardline as sl

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
COUNT = 90


class Reverse(sl.stages.WindowStage):
    window = 11

    def run(self, items):
        return items[::-1]


def in_sevens(items):
    while held := list(islice(items, 7)):
        yield from reversed(held)


def as_document(sample):
    return {"input_ids": [sample + 1] * 3}


def numbers(item):
    """The sample numbers in anything that the stages below make. A packed one has its number three times."""
    if isinstance(item, dict):
        return [token - 1 for token in np.ravel(item["input_ids"]).tolist() if token]
    return [number for each in item for number in numbers(each)] if isinstance(item, list) else [item] * 3


HOLDING = {
    "shuffle": lambda p: p.shuffle(16),
    "window": lambda p: p.compose(Reverse()),
    "generator": lambda p: p.compose(in_sevens),
    "rebatch": lambda p: p.batched(5, collate=list).unbatched(),
    "shuffled batches": lambda p: p.batched(3, collate=list).shuffle(4),
    "mixed": lambda p: sl.mix([p, sl.dataset([[]] * 30)]).shuffle(16),
}
PACKING = {
    "nothing": lambda p: p,
    "pack": lambda p: p.map(as_document).pack(8),
    "shuffled blocks": lambda p: p.map(as_document).pack(10).shuffle(5),
    "whole": lambda p: p.map(as_document).pack(7, whole=True, window=13),
    "bucket": lambda p: p.map(as_document).bucket(size=3, window=13),
}


@pytest.mark.parametrize("seed", range(12))
def test_a_changed_filter(seed):
    r, outcomes = random.Random(seed), Counter()
    for _ in range(25):
        holding = r.sample(sorted(HOLDING), r.randint(0, 2))
        packing = "nothing" if {"shuffled batches", "mixed"} & set(holding) else r.choice(sorted(PACKING))
        before = set(r.sample(range(COUNT), 9))
        after = before ^ set(r.sample(range(COUNT), r.choice([1, 2, 2, 9])))

        def build(dropped):
            def wanted(number):
                return number not in dropped

            pipeline = sl.dataset(range(COUNT)).select(wanted)
            for name in holding:  # noqa: B023
                pipeline = HOLDING[name](pipeline)
            return PACKING[packing](pipeline)  # noqa: B023

        head, state = stop_after(build(before), r.randint(1, len(list(build(before)))))
        resumed = build(after)
        resumed.load_state_dict(state)
        try:
            seen = Counter(numbers(head + list(resumed)))
        except sl.StateError as error:
            assert "Select(wanted)" in str(error)
            outcomes["refused"] += 1
            continue
        outcomes["exact"] += 1
        assert all(seen[n] == 3 if n not in before | after else seen[n] in (0, 3) for n in range(COUNT)), (
            holding,
            packing,
        )
    assert outcomes["refused"] and outcomes["exact"]


def reverse_in(size):
    def reverse(items):
        while held := list(islice(items, size)):
            yield from reversed(held)

    return reverse


def sort_by(key):
    return type("Sort", (sl.stages.WindowStage,), {"window": 20, "run": lambda self, items: sorted(items, key=key)})()


def episodes(dropped):
    frames = sl.dataset([{"episode": n // 4, "x": n} for n in range(80)], rank=0, world_size=2)
    return frames.select(lambda frame: frame["episode"] != dropped).windows(2, episode="episode")


TEXTS = [f"text number {n}" for n in range(40)]
NUMBERS = sl.dataset(range(100))
CHANGES = {
    "Tokenize": lambda v: sl.dataset(TEXTS).tokenize(lambda text: [1] * (len(text) + v)).pack(7),
    "Tokenize, buckets": lambda v: sl.dataset(TEXTS).tokenize(lambda t: [1] * (1 + int(t[-1]) % (3 + v))).bucket(9),
    "FlatMap": lambda v: NUMBERS.flat_map(lambda n: [(n, part) for part in range(4)][:: 1 - 2 * v]),
    "FlatMap, in a window": lambda v: NUMBERS.flat_map(lambda n: [(n, v), (n, 1 - v)]).shuffle(30),
    "Compose": lambda v: NUMBERS.compose(reverse_in(20 + v)),
    "Compose, the same lookahead": lambda v: NUMBERS.compose(lambda items: sorted(items, reverse=bool(v))),
    "Compose, in a window": lambda v: NUMBERS.compose(lambda items: sorted(items, reverse=bool(v))).shuffle(30),
    "Sort": lambda v: NUMBERS.compose(sort_by(lambda n: n % (3 + v))),
    "Generate": lambda v: sl.generate(lambda: range(v, 99)),
    "Generate, of arrays": lambda v: sl.generate(lambda: (np.full((3, 9, 9), n + v / 2) for n in range(99))),
    "Iterate": lambda v: sl.iterable(lambda: (f"line {n + v}" for n in range(99))),
    "Select, among readers of episodes": lambda v: episodes(1 if v else 99),
    "Map, whose errors are skipped": lambda v: NUMBERS.map(lambda n: n // (n - 3 - v), on_error="skip").shuffle(30),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_would_lose_samples_is_refused_by_name(name):
    head, state = stop_after(CHANGES[name](0), 5)
    same, changed = CHANGES[name](0), CHANGES[name](1)
    same.load_state_dict(state)
    assert len(head) + len(list(same)) == len(list(CHANGES[name](0)))
    changed.load_state_dict(state)
    with pytest.raises(sl.StateError, match=rf"one of these stages: .*{name.partition(',')[0]}\("):
        next(iter(changed))


@pytest.mark.parametrize(
    "later", [lambda p: p.shuffle(9), lambda p: p.compose(in_sevens), lambda p: p.compose(Reverse())]
)
@pytest.mark.parametrize("keyed", [True, False])
def test_the_data_may_move_and_an_augmentation_may_change(tmp_path, later, keyed):
    def build(folder, noise):
        samples = sl.shards(make_shards(tmp_path / folder, [30], index=False)).decode()
        samples = samples.map(lambda sample: {**sample, "pixels": np.full((3, 4, 4), noise)})
        return later(samples if keyed else samples.to_tuple("pixels", "cls"))

    head, state = stop_after(build("here", 0.5), 12)
    resumed = build("there", 0.25)
    resumed.load_state_dict(state)
    assert sorted(item["cls" if keyed else 1] for item in head + list(resumed)) == list(range(30))
