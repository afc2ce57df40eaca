"""Seeded properties of nested mixtures that look alike: the same seeds, the same names, the same shapes."""

import json
import random
import warnings
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from shardsets import seeds, stop_after

import shardline as sl

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")


class Tree:
    """A full tree of mixtures of two. A sample is (its leaf, its number)."""

    def __init__(self, seed, folder, varying):
        self.random = r = random.Random(seed)
        self.depth, self.folder = r.choice([2, 2, 3]), folder
        self.kind = r.choice(["list", "text", "filtered", *["varying"] * 2 * varying])
        self.sizes = [r.choice([3, 20, 150]) for _ in range(2**self.depth)]
        self.weights = [r.choice([[9, 1], [1, 9], [1, 1], [1, 3]]) for _ in range(2**self.depth)]
        for leaf, size in enumerate(self.sizes):
            (folder / f"{leaf}.jsonl").write_text("".join(f"[{leaf}, {n}]\n" for n in range(size)))

    def leaf(self, number, ranks):
        if self.kind == "text":
            return sl.jsonl(self.folder / f"{number}.jsonl", **ranks).map(tuple)
        samples = sl.dataset([(number, n) for n in range(self.sizes[number])], **ranks)
        if self.kind == "varying":
            return samples.select(lambda _: sl.rng().random() < 0.4)
        return samples.select(bool) if self.kind == "filtered" else samples

    def build(self, until, node=1, **ranks):
        if node >= 2**self.depth:
            return self.leaf(node - 2**self.depth, ranks)
        sources = {"left": self.build(until, 2 * node, **ranks), "right": self.build(until, 2 * node + 1, **ranks)}
        return sl.mix(sources, self.weights[node], until=until)

    def share(self, leaf):
        node, share = leaf + 2**self.depth, 1.0
        while node > 1:
            share, node = share * self.weights[node // 2][node % 2] / sum(self.weights[node // 2]), node // 2
        return share


@pytest.mark.parametrize("seed", seeds(14))
def test_each_source_keeps_its_share_through_cycles_and_resumes(seed, tmp_path):
    tree, seen, state = Tree(seed, tmp_path, varying=True), [], None
    world = tree.random.choice([1, 2])

    def make():
        return tree.build("never", rank=world - 1, world_size=world).shuffle(50)

    for steps in (70, 330, 800):
        pipeline = make()
        if state:
            pipeline.load_state_dict(state)
        head, state = stop_after(pipeline, steps)
        seen += head
    assert seen == list(islice(make(), 1200))
    counts = Counter(leaf for leaf, _ in seen)
    assert all(abs(counts[leaf] / 1200 - tree.share(leaf)) < 0.04 for leaf in range(len(tree.sizes)))


@pytest.mark.parametrize("seed", seeds(14))
def test_every_sample_comes_once_although_one_mixture_changes_its_weights(seed, tmp_path):
    tree, seen = Tree(seed, tmp_path, varying=False), []
    world, weights = tree.random.choice([1, 2]), list(tree.weights)
    for rank in range(world):
        tree.weights = list(weights)
        pipeline = tree.build("last", rank=rank, world_size=world).select(bool).shuffle(30)
        head, state = stop_after(pipeline, tree.random.randint(1, sum(tree.sizes) // world // 2))
        tree.weights[tree.random.choice([2, 3])] = [2, 7]
        resumed = tree.build("last", rank=rank, world_size=world).select(bool).shuffle(30)
        resumed.load_state_dict(state)
        seen += head + list(resumed)
    assert sorted(seen) == [(leaf, n) for leaf, size in enumerate(tree.sizes) for n in range(size)]


def siblings(weights=(9, 1), until="last"):
    a, b, c, d = (sl.iterable([f"{name}{n}" for n in range(40)]) for name in "abcd")
    return sl.mix([sl.mix([a, b], weights), sl.mix([c, d], [1, 9])], [1, 1], until=until).shuffle(20)


def test_a_released_state_in_which_siblings_shared_a_note():
    stored = json.loads((Path(__file__).with_name("golden") / "siblings-1.json").read_text())
    pipeline = siblings()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pipeline.load_state_dict(stored["once"]["state"])
    assert stored["once"]["head"] + list(pipeline) == list(siblings())
    with pytest.raises(sl.StateError, match="weights cannot change now"):
        siblings([1, 1]).load_state_dict(stored["once"]["state"])
    with pytest.warns(sl.ShardlineWarning, match="a sibling's weights"):
        siblings(until="never").load_state_dict(stored["endless"]["state"])


def test_a_map_may_be_added_when_the_weights_change():
    def build(weights, first=lambda pipeline: pipeline):
        return sl.mix([first(sl.dataset(range(1, 1000))), sl.dataset(range(1000, 2000))], weights).select(bool)

    head, state = stop_after(build([9, 1]), 400)
    (resumed := build([1, 9], lambda pipeline: pipeline.map(int))).load_state_dict(state)
    assert sorted(head + list(resumed)) == list(range(1, 2000))


def test_new_weights_that_would_change_the_length_of_a_cycle_are_refused():
    def build(weights):
        return sl.mix([sl.mock(1, 50), sl.mock(2, 300)], weights, until="first").repeat(3).select(bool)

    with pytest.raises(sl.StateError, match="only between epochs"):
        build([1, 5]).load_state_dict(stop_after(build([1, 1]), 9)[1])


def test_until_first_ends_with_a_counted_source_among_others():
    counts = Counter(sl.mix([sl.mock("a", 200), sl.mock("b", 900).select(bool)], [1, 1], until="first"))
    assert counts["a"] == 200 and 170 < counts["b"] < 230
