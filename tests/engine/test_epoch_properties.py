"""Seeded properties of whole epochs, over shard sizes, knowledge, ranks, lanes, workers and stages."""

import random
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch.utils.data._utils.worker as torch_worker
from shardsets import flat, make_shards, numbers, seeds, stop_after, through_json

import shardline as sl

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")


@contextmanager
def as_worker(number, count):
    """What a DataLoader worker sees, without the cost of a process. Real ones are tested elsewhere."""
    info = SimpleNamespace(id=number, num_workers=count, seed=1234 + number) if count else None
    torch_worker._worker_info = info
    try:
        yield
    finally:
        torch_worker._worker_info = None


class Case:
    def __init__(self, seed, folder, known=("nothing", "counts", "offsets", "gzip", "indexed gzip")):
        self.random = r = random.Random(seed)
        self.sizes = [r.choice([0, 1, 2, 5, 9, 17, 30]) for _ in range(r.randint(1, 7))]
        self.total, self.known, self.seed = sum(self.sizes), r.choice(known), seed
        self.urls = make_shards(
            folder, self.sizes, index=self.known in ("offsets", "indexed gzip"), gzip="gzip" in self.known
        )
        self.window = r.choice([None, 1, 4, 13, 1000])
        self.nodes = r.random() < 0.2

    def pipeline(self, rank, world, lanes=None, epoch=0):
        options = {"counts": self.sizes} if self.known == "counts" else {}
        nodes = 2 if self.nodes and world % 2 == 0 else False
        pipeline = sl.shards(
            self.urls, seed=self.seed, rank=rank, world_size=world, lanes=lanes, nodes=nodes, **options
        )
        pipeline.set_epoch(epoch)
        return pipeline.shuffle(self.window) if self.window else pipeline


COUNTED = ("counts", "offsets", "indexed gzip")


def read_with_workers(make, workers):
    """One rank's items, in the order in which a DataLoader would take them from its workers."""
    hands = []
    for worker in range(max(workers, 1)):
        pipeline = make()
        with as_worker(worker, workers):
            hands.append(list(pipeline))
    return [hand[step] for step in range(max(map(len, hands))) for hand in hands if step < len(hand)]


@pytest.mark.parametrize("seed", seeds(60))
def test_every_sample_once_and_equal_steps(tmp_path, seed):
    case = Case(seed, tmp_path)
    r = case.random
    world, workers, size = r.randint(1, 5), r.choice([0, 0, 2, 3]), r.randint(1, 7)
    lanes = world * r.choice([1, 1, 2, 3])
    makers = [lambda rank=rank: case.pipeline(rank, world, lanes, seed).batched(size) for rank in range(world)]
    ranks = [read_with_workers(make, workers) for make in makers]
    assert sorted(number for batches in ranks for number in flat(batches)) == list(range(case.total))
    assert all(1 <= len(numbers(batch)) <= size for batches in ranks for batch in batches)
    if case.known in COUNTED:
        assert [len(batches) for batches in ranks] == [len(make()) for make in makers]
        if size > 1 and case.total >= world:
            assert len({len(batches) for batches in ranks}) == 1


@pytest.mark.parametrize("seed", seeds(30))
def test_drop_last_and_padding_give_equal_full_batches(tmp_path, seed):
    case = Case(seed, tmp_path, COUNTED)
    world, workers, size = case.random.randint(1, 6), case.random.choice([0, 2]), case.random.randint(1, 5)
    for option in ("drop_last", "pad"):
        ranks = [
            read_with_workers(lambda: case.pipeline(rank, world).decode().batched(size, **{option: True}), workers)  # noqa: B023
            for rank in range(world)
        ]
        batches = [batch for batches in ranks for batch in batches]
        steps = case.total // (size * world) if option == "drop_last" else -(-case.total // (size * world))
        assert [len(batches) for batches in ranks] == [steps] * world
        assert all(len(batch["cls"]) == size for batch in batches)
        if option == "pad":
            real = [number for batch in batches for number in batch["cls"][~batch["__pad__"]].tolist()]
            assert sorted(real) == list(range(case.total))
        else:
            assert len(set(flat(batches))) == steps * size * world


@pytest.mark.parametrize("seed", seeds(25))
def test_lanes_give_the_same_global_batches_on_any_world_size(tmp_path, seed):
    case = Case(seed, tmp_path, COUNTED)
    case.nodes, whole, workers = False, 6 * case.random.randint(2, 3), case.random.choice([0, 0, 2])

    def augment(sample):
        return (sample["__key__"], random.random(), sl.rng().random())

    def global_batches(world):
        ranks = [
            read_with_workers(
                lambda rank=rank: case.pipeline(rank, world, 6).map(augment).batched(whole // world, collate=list),
                workers,
            )
            for rank in range(world)
        ]
        steps = max(map(len, ranks))
        return [
            sorted(s for batches in ranks for batch in batches[step : step + 1] for s in batch) for step in range(steps)
        ]

    assert global_batches(1) == global_batches(2) == global_batches(3) == global_batches(6)


def twice(items):
    for item in items:
        yield item
        if random.random() < 0.5:
            yield item


STAGES = {
    "map": lambda p: p.map(lambda s: {**s, "noise": random.random()}),
    "select": lambda p: p.select(lambda s: int(s["__key__"]) % 3),
    "flat_map": lambda p: p.flat_map(lambda s: [s] * (int(s["__key__"]) % 4)),
    "skip": lambda p: p.map(lambda s: s if int(s["__key__"]) % 5 != 2 else 1 / 0, on_error="skip"),
    "shuffle": lambda p: p.shuffle(6),
    "slice": lambda p: p.slice(1, 40, 2),
    "repeat": lambda p: p.repeat(2),
    "with_epoch": lambda p: p.with_epoch(23),
    "endless": lambda p: p.repeat().shuffle(5).slice(19),
    "compose": lambda p: p.compose(twice),
    "rebatch": lambda p: p.batched(4, collate=list).unbatched(),
    "concat": lambda p: sl.concat([p, p]),
    "interleave": lambda p: sl.interleave([p, p.slice(3)]),
    "mix": lambda p: sl.mix([p, p], [3, 1], repeats=[1, 2]),
    "mix first": lambda p: sl.mix([p, p], [3, 1], until="first"),
}


@pytest.mark.parametrize("seed", seeds(90))
def test_resume_at_any_step_gives_the_same_batches(tmp_path, seed):
    case = Case(seed, tmp_path)
    r = case.random
    world, workers, names = r.randint(1, 3), r.choice([0, 0, 0, 2]), r.sample(sorted(STAGES), r.randint(0, 3))
    rank, lanes, size, worker = r.randrange(world), world * r.choice([1, 2]), r.choice([0, 1, 3, 4]), r.randrange(2)

    def make(threads=0):
        pipeline = case.pipeline(rank, world, lanes, epoch=2)
        for name in names:
            pipeline = STAGES[name](pipeline)
        pipeline = pipeline.batched(size, collate=list) if size else pipeline
        return pipeline if "map" in names else pipeline.parallel(threads, mode="threads")

    pipeline, expected, states = make(r.choice([0, 2])), [], []
    with as_worker(worker, workers):
        try:
            for item in pipeline:
                expected.append(item)
                states.append(through_json(pipeline.state_dict()))
        except sl.ShardlineError as error:
            assert "skipped" in str(error) and "skip" in names
            return
    for step in sorted({*r.sample(range(len(states)), min(5, len(states))), *range(len(states))[-2:]}):
        resumed = make(r.choice([0, 2]))
        with as_worker(worker, workers):
            resumed.load_state_dict(states[step])
            again = r.randint(0, len(expected) - step - 1)
            head, state = stop_after(resumed, again)
            resumed.load_state_dict(state)
            assert head + list(resumed) == expected[step + 1 :], (names, step)


ELASTIC = {
    "plain": (lambda p: p, 1),
    "shuffled twice": (lambda p: p.decode().shuffle(5), 1),
    "repeat": (lambda p: p.repeat(3).shuffle(7), 3),
    "concat": (lambda p: sl.concat([p, p]), 2),
    "interleave": (lambda p: sl.interleave([p, p.repeat(2)]), 3),
    "mix": (lambda p: sl.mix([p, p], [1, 2], repeats=[2, 1]).shuffle(9), 3),
}


@pytest.mark.parametrize("seed", seeds(48))
def test_the_rest_of_an_epoch_comes_once_on_other_worlds_and_batch_sizes(tmp_path, seed):
    case = Case(seed, tmp_path, COUNTED)
    r = case.random
    (build, copies), lanes, batches_repeat = ELASTIC[r.choice(sorted(ELASTIC))], r.choice([None, 12]), r.random() < 0.2
    seen, state = [], None
    for last in (False, False, False, True):
        world, size = r.choice([1, 2, 3, 4]), r.randint(2, 5)
        ranks = [build(case.pipeline(rank, world, lanes, epoch=1)).batched(size) for rank in range(world)]
        ranks = [pipeline.repeat(2) if batches_repeat else pipeline for pipeline in ranks]
        rests = []
        for pipeline in ranks:
            if state:
                pipeline.load_state_dict(state)
            start = pipeline.state_dict()
            rests.append(list(pipeline))
            pipeline.load_state_dict(start)
        if sum(len(flat(rest)) for rest in rests) >= world and not batches_repeat:
            assert len(set(map(len, rests))) == 1
        steps = len(rests[0]) if last else r.randint(0, min(len(rests[0]), 4))
        seen += [number for rest in rests for number in flat(rest[:steps])]
        state = stop_after(ranks[0], steps)[1]
    assert Counter(seen) == Counter(list(range(case.total)) * copies * (1 + batches_repeat))


@pytest.mark.parametrize("seed", seeds(10))
def test_the_same_lanes_keep_the_global_batches_over_a_new_world_size(tmp_path, seed):
    case = Case(seed, tmp_path, COUNTED)
    case.nodes = False
    unbroken = [sorted(numbers(batch)) for batch in case.pipeline(0, 1, 4).batched(8)]
    steps = case.random.randint(0, len(unbroken))
    state = stop_after(case.pipeline(0, 1, 4).batched(8), steps)[1]
    ranks = [case.pipeline(rank, 2, 4).batched(4) for rank in range(2)]
    for pipeline in ranks:
        pipeline.load_state_dict(state)
    first, second = map(list, ranks)
    assert [sorted(flat([batch, *second[step : step + 1]])) for step, batch in enumerate(first)] == unbroken[steps:]


@pytest.mark.parametrize("seed", seeds(20))
def test_keys_and_skip_agree_with_the_batches(tmp_path, seed):
    case = Case(seed, tmp_path, ("offsets",))
    build, workers = ELASTIC[case.random.choice(sorted(ELASTIC))][0], case.random.choice([0, 0, 2])

    def make():
        pipeline = build(case.pipeline(1, 2)).batched(3)
        pipeline.set_epoch(3)
        return pipeline

    batches, other = read_with_workers(make, workers), build(case.pipeline(0, 2)).batched(3)
    assert [other.keys(step, epoch=3, rank=1, workers=workers) for step in range(len(batches))] == [
        batch["__key__"] for batch in batches
    ]
    skipping = make()
    skipping.skip(2)
    assert flat(skipping) == flat(list(make())[2:])


@pytest.mark.parametrize("seed", seeds(20))
def test_with_epoch_gives_n_items_per_rank_whatever_the_workers(tmp_path, seed):
    case = Case(seed, tmp_path)
    world, workers, length = case.random.randint(1, 4), case.random.choice([0, 2, 3]), case.random.randint(0, 25)
    for rank in range(world):
        samples = read_with_workers(lambda: case.pipeline(rank, world).with_epoch(length), workers)  # noqa: B023
        batches = read_with_workers(lambda: case.pipeline(rank, world).with_epoch(length).batched(4), workers)  # noqa: B023
        assert len(samples) == len(flat(batches)) == (length if case.total else 0)
        assert len(batches) == -(-len(samples) // 4)
