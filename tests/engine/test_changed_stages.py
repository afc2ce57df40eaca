"""A resume after a stage has changed is exact, or is refused by the stage's name."""

import random
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from shardsets import make_shards, seeds, stop_after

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


@pytest.mark.parametrize("seed", seeds(12))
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
KEYED = NUMBERS.map(lambda n: {"__key__": str(n)})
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
    "Generate, of paths": lambda v: sl.generate(lambda: (Path(f"{n + v}.jpg") for n in range(99))),
    "Generate, of objects": lambda v: sl.generate(lambda: (SimpleNamespace(n=n + v) for n in range(99))),
    "Generate, of rows of tokens": lambda v: sl.generate(lambda: (("web", np.full((1, 4), n + v)) for n in range(99))),
    "Compose, with shared keys": lambda v: KEYED.compose(
        lambda items: ({**s, "c": c} for s in items for c in (v, 1 - v))
    ),
    "Map, between batches and samples": lambda v: (
        KEYED.batched(9, collate=list).map(lambda b: b[:: 1 - 2 * v]).unbatched()
    ),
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


def resumed(before, after, steps, **options):
    head, state = stop_after(before, steps)
    after.load_state_dict(state, **options)
    return head + list(after)


def test_without_strictness_a_changed_filter_is_accepted():
    before, after = (NUMBERS.select(lambda n, m=m: n % m).shuffle(20) for m in (5, 2))
    assert len(set(range(1, 100, 2)) - set(resumed(before, after, 5, strict=False))) <= 5


@pytest.mark.parametrize("steps", [3, 6])
def test_a_crash_among_the_parts_of_one_item_is_mended_and_resumed(steps):
    def build(bad):
        return sl.dataset([0, 10]).flat_map(lambda n: range(n, n + 10)).map(lambda n: 1 / 0 if n == bad else n)

    assert resumed(build(6), build(None), steps) == list(range(20))


def test_what_later_stages_change_in_place_is_not_held_against_a_resume():
    def measure(sample):
        sample["n"] = len(sample["text"])
        return sample

    def twice(items):
        return (each for item in items for each in (item, item))

    for start in (
        lambda data: sl.dataset(data).compose(twice),
        lambda data: sl.iterable(tuple(data)),
        lambda data: sl.dataset(data).flat_map(lambda sample: [sample, sample]),
        lambda data: sl.dataset(data).compose(Reverse()),
    ):
        used, fresh = (start([{"text": text} for text in TEXTS]).map(measure) for _ in range(2))
        whole = list(used)
        assert resumed(used, fresh, 7) == whole


def test_outputs_with_keys_of_their_own_may_be_random():
    def build():
        return NUMBERS.flat_map(
            lambda n: [{"__key__": f"{n}-{k}", "roll": random.SystemRandom().getrandbits(30)} for k in "ab"]
        )

    assert len({sample["__key__"] for sample in resumed(build().shuffle(9), build().shuffle(9), 5)}) == 200


def test_looking_at_a_value_never_raises_or_loads_it(tmp_path):
    class Attributes(dict):
        def __init__(self):
            super().__init__(values=np.zeros(3), keys=1)
            self.__dict__ = self

    np.savez(tmp_path / "a.npz", objects=np.array([{}]))
    with np.load(tmp_path / "a.npz") as lazy:
        assert len(list(sl.dataset(range(9)).flat_map(lambda _: [Attributes(), lazy]).compose(in_sevens))) == 18


def test_a_stage_may_have_attributes_of_any_name():
    class Mine(sl.stages.SampleStage):
        counted, on_members, leaves_holes, seeded = Counter(), print, True, False

        def apply(self, value):
            return 1 // value, random.random()

    random.seed(5)
    first = list(sl.dataset(range(3)).compose(Mine(on_error="skip")))
    random.seed(5)
    assert first == [(1, random.random()), (0, random.random())]


@pytest.mark.parametrize("later", [lambda p: p.shuffle(9).select(bool), lambda p: sl.mix([p, NUMBERS]).select(bool)])
def test_a_change_of_on_error_that_would_misread_the_position_is_refused(tmp_path, later):
    urls = make_shards(tmp_path, [30])
    with pytest.raises(sl.StateError, match="on_error has changed"):
        resumed(later(sl.shards(urls)), later(sl.shards(urls, on_error="skip")), 5)


LARGE = np.zeros(5_000_000, np.uint8)


@pytest.mark.parametrize("bad", [100, 130, 203])
@pytest.mark.parametrize("shape", ["batches", "parts"])
def test_a_fault_in_a_task_that_runs_out_of_room_loses_nothing(shape, bad):
    def build(broken):
        def check(number):
            return 1 // 0 if number == broken else number

        def load(number):
            return number, LARGE if number > bad - 20 * (shape == "parts") else None

        if shape == "batches":
            return sl.dataset(range(300)).map(check).map(load).batched(2, collate=lambda rows: [n for n, _ in rows])
        parts = sl.dataset(range(75)).flat_map(lambda n: range(4 * n, 4 * n + 4))
        return parts.map(check).map(load).batched(1, collate=lambda rows: [rows[0][0]])

    first, second, seen = build(bad), build(None), []
    with pytest.raises(sl.DataError):
        for batch in first:
            seen += batch
            state = first.state_dict()
    second.load_state_dict(state)
    assert seen + [number for batch in second for number in batch] == list(range(300))


class Row(Mapping):
    def __init__(self, number):
        self._fields = {"__key__": str(number)}

    def __getitem__(self, name):
        return self._fields[name]

    def __iter__(self):
        return iter(self._fields)

    def __len__(self):
        return 1


@pytest.mark.parametrize(
    "make",
    [
        Row,
        lambda n: MappingProxyType({"id": n}),
        lambda n: np.array([str(n)]),
        lambda n: {"adjacent": torch.eye(3, dtype=torch.int64).to_sparse(), "id": n},
    ],
)
def test_a_changed_generator_is_noticed_whatever_it_gives(make):
    with pytest.raises(sl.StateError, match="Generate"):
        resumed(*(sl.generate(lambda step=step: map(make, range(0, 40, step))) for step in (1, 2)), 6)


def test_objects_that_samples_share_do_not_cost_a_resume():
    def echo(items):
        for number in items:
            yield from [{"__key__": str(number)}] * 3

    def label(sample):
        sample["seen"] = 1
        return sample

    prompts = [f"prompt {number}" for number in range(7)]
    shared = sl.dataset(range(200)).map(lambda number: prompts[number % 7])
    for before, after in (
        (shared.compose(Reverse()), shared.parallel(1).compose(Reverse())),
        [sl.dataset(range(300)).compose(echo).map(label) for _ in range(2)],
    ):
        after.load_state_dict(stop_after(before, 150)[1])
        assert len(list(after)) in (50, 750)


def test_an_endless_mixture_takes_a_weight_of_zero_at_a_resume():
    def build(weights):
        return sl.mix([sl.mock("a", 50), sl.mock("b", 50)], weights, until="never").select(bool).with_epoch(2000)

    after = build([1, 0])
    after.load_state_dict(stop_after(build([1, 1]), 100)[1])
    assert list(after)[-500:] == ["a"] * 500
