"""Every stage keeps the contract, over a source that is countable and one that is not.

The stages for text and distillation need data of their own, and are checked in their folders.
"""

import random

import numpy as np
import pytest
import torch

import shardline as sl
from shardline.testing import check

COUNT = 14
KEYS = [f"{n:03d}" for n in range(COUNT)]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    root = tmp_path_factory.mktemp("stages")
    with sl.ShardWriter(root / "%d.tar", max_count=4) as writer:
        for n, key in enumerate(KEYS):
            writer.write({"__key__": key, "cls": n, "npy": np.arange(2) + n, "txt": "abc"[n // 5]})
    return root


def noisy(value):
    return value, random.random(), np.random.rand(), torch.rand(1), sl.rng().random()


def failing(sample):
    if sample["__key__"] in ("003", "004"):
        raise ValueError("no")
    return sample


def reversed_threes(items):
    held = []
    for item in items:
        held.append(item)
        if len(held) == 3:
            yield from reversed(held)
            held = []
    yield from held


def per_sample(pipeline):
    decoded = pipeline.decode().map(lambda sample: sample | {"noise": noisy(0)}).map_dict(cls=noisy)
    return decoded.rename(label="cls").to_tuple("__key__", "label", "noise").map_tuple(None, noisy)


def mixed(combine, **options):
    """The samples below 5 and the others, as two sources. Only a subset keeps them countable."""

    def extend(pipeline):
        if pipeline.stages[0].index:
            parts = [pipeline.subset(keep=KEYS[:5]), pipeline.subset(drop=KEYS[:5])]
        else:
            parts = [pipeline.select(lambda s: int(s["cls"]) < 5), pipeline.select(lambda s: int(s["cls"]) >= 5)]
        return combine(parts, **options).shuffle(3).batched(3)

    return extend


FIRST = {"samples": lambda item: [item[0]]}
STAGES = {
    "per sample": (per_sample, FIRST),
    "threads": (lambda p: per_sample(p).map(lambda t: t[:1]).parallel(2, mode="threads"), FIRST),
    "select": (lambda p: p.select(lambda s: s["cls"] != b"3").batched(2), {"expected": KEYS[:3] + KEYS[4:]}),
    "skip": (lambda p: p.map(failing, on_error="skip").batched(2), {"expected": KEYS[:3] + KEYS[5:]}),
    "flat_map": (lambda p: p.flat_map(lambda s: [s, s]).batched(3), {"expected": KEYS * 2}),
    "compose": (lambda p: p.compose(reversed_threes).batched(2), {}),
    "shuffle_shards": (lambda p: p.shuffle_shards().batched(2), {}),
    "two shuffles": (lambda p: p.shuffle(3).batched(2).shuffle(2), {}),
    "drop_last": (lambda p: p.batched(3, drop_last=True), {"drops": True}),
    "pad": (lambda p: p.batched(3, pad=True), {}),
    "collate": (lambda p: p.batched(3, collate=list), {}),
    "unbatched": (lambda p: p.batched(3).unbatched().batched(2), {}),
    "slice": (lambda p: p.slice(1, 9, 2), {"drops": True}),
    "repeat": (lambda p: p.shuffle(3).repeat(2).batched(4), {"expected": KEYS * 2}),
    "with_epoch": (lambda p: p.shuffle(3).batched(4).with_epoch(5), {"drops": True, "repeats": True}),
    "with_length": (lambda p: p.batched(3).with_length(99), {}),
    "end_together": (lambda p: p.batched(3).end_together(), {"world_sizes": []}),
    "to_device": (lambda p: p.decode().batched(3).to_device("cpu"), {}),
    "windows": (lambda p: p.decode().windows([-1, 0]).batched(4), {"expected": KEYS * 2}),
    "episode windows": (lambda p: p.decode().windows([-1, 0, 2], episode="txt").shuffle(3).batched(2), {}),
    "mix": (mixed(sl.mix, weights=[1, 2]), {}),
    "mix until first": (mixed(sl.mix, weights=[1, 1], until="first"), {"drops": True}),
    "mix for ever": (lambda p: mixed(sl.mix, until="never")(p).with_epoch(4), {"drops": True, "repeats": True}),
    "mix by size": (mixed(sl.mix, by="txt"), {}),
    "replace": (lambda p: p.map(failing, on_error="replace").shuffle(3).batched(3, pad=True), {"drops": True}),
    "interleave": (mixed(sl.interleave), {}),
    "concat": (mixed(sl.concat), {}),
    "batched_by": (lambda p: p.batched_by("txt", 3, window=6), {}),
}
# Starting workers is most of the cost, so it is spent on the stages that take part in dividing among them.
UNDER_LOADER = {
    True: {"flat_map", "drop_last", "pad", "slice", "repeat", "with_epoch", "mix", "interleave"},
    False: {"compose", "with_epoch", "mix", "batched_by"},
}


@pytest.mark.parametrize(
    ("name", "index"),
    [
        pytest.param(name, index, marks=[pytest.mark.slow] * (name in UNDER_LOADER[index] and name != "mix"))
        for name in STAGES
        for index in (True, False)
    ],
)
def test_stage(shards, name, index):
    extend, options = STAGES[name]
    skip = ["processes"] if name in UNDER_LOADER[index] else ["processes", "loader"]
    options = {"expected": KEYS, "skip": skip, "world_sizes": [2] if name in UNDER_LOADER[index] else [3], **options}
    check(lambda **ranks: extend(sl.shards(shards, index=index, seed=1, **ranks)), **options)


@pytest.mark.parametrize("index", [True, False], ids=["countable", "not countable"])
def test_elastic_lanes(shards, index):
    def make(**ranks):
        source = sl.shards(shards, index=index, lanes=4, elastic=True, **ranks)
        return source.shuffle(3).flat_map(lambda sample: [sample, sample]).batched(4, pad=True)

    check(make, expected=KEYS * 2, skip=["processes", "loader"])


def test_repeated_samples(shards):
    def make(**ranks):
        return sl.shards(shards, **ranks).repeat_samples(2, shorten=False).shuffle(3).batched(3)

    check(make, expected=KEYS * 2, skip=["processes"], world_sizes=[2])


def test_subset(shards):
    check(
        lambda **r: sl.shards(shards, **r).subset(drop=KEYS[:3]).shuffle(3).batched(2),
        expected=KEYS[3:],
        skip="processes",
    )


def test_the_stages_that_a_pool_of_processes_runs(shards):
    def make(**ranks):
        source = sl.shards(shards, **ranks).map(failing, on_error="skip").select(lambda sample: sample["cls"] != b"7")
        framed = source.flat_map(lambda sample: [sample, dict(sample)]).decode().windows(2).map_dict(cls=noisy)
        return framed.batched(3).unbatched().to_tuple("cls", "npy").map_tuple(noisy).batched(4, pad=True)

    check(make, only=["processes"])
