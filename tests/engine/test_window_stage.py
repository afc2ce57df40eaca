import random

import pytest
from shardsets import stop_after

import shardline as sl


class Reverse(sl.stages.WindowStage):
    window = 5

    def run(self, items):
        yield from reversed(items)


class Sums(sl.stages.WindowStage):
    """Gives new items, in a number that varies, and draws from both kinds of generator."""

    window = 4

    def run(self, items):
        return [(sum(items), random.random(), sl.rng().random()) for _ in range(sum(items) % 3)]


def test_the_built_in_window_stages_keep_the_same_contract():
    stages = sl.stages
    assert all(
        issubclass(k, stages.WindowStage) for k in (stages.Shuffle, stages.Bucket, stages.BatchBy, stages.PackWhole)
    )


def test_the_contract():
    sl.testing.check(
        lambda **ranks: sl.dataset(range(23), **ranks).shuffle(7).compose(Reverse()).batched(3),
        expected=range(23),
        skip=["processes"],
    )
    sl.testing.check(
        lambda **ranks: sl.dataset(range(40), **ranks).compose(Sums()), only=["order", "resume", "pickling"]
    )


def test_a_resume_reads_only_the_open_window():
    loaded = []
    pipeline = sl.dataset(range(10_000)).map(lambda n: loaded.append(n) or n).compose(Reverse())
    pipeline.load_state_dict(stop_after(pipeline, 9002)[1])
    loaded.clear()
    assert next(iter(pipeline)) == 9002 and min(loaded) == 9000


def test_each_window_and_each_output_has_its_own_random_numbers():
    draws = [item[1:] for item in sl.mock(1, 40).compose(Sums())]
    assert len({number for pair in draws for number in pair}) == 20
    assert len(set(sl.mock(1, 40).compose(Reverse()).map(lambda _: sl.rng().random()))) == 40


def test_a_sample_keeps_its_key_for_messages_and_the_stage_is_counted():
    pipeline = sl.dataset([{"n": n} for n in range(10)]).compose(Reverse()).map(lambda sample: 1 / (sample["n"] - 6))
    with pytest.raises(sl.DataError, match="item 6"):
        list(pipeline)
    assert pipeline.stats().as_dict()["data/Reverse/items"] == 10


def test_mistakes_are_named():
    def stage(**attributes):
        return sl.dataset(range(9)).compose(type("Mine", (sl.stages.WindowStage,), attributes)())

    with pytest.raises(sl.UsageError, match="`window` of Mine"):
        stage()
    with pytest.raises(sl.UsageError, match="must define run"):
        list(stage(window=3))
    with pytest.raises(sl.UsageError, match="not one NoneType"):
        list(stage(window=3, run=lambda self, items: items.sort()))
    with pytest.raises(sl.DataError, match=r"Mine\(\) failed on a window that begins with item 3: ZeroDivisionError"):
        list(stage(window=3, run=lambda self, items: [1 / (n - 4) for n in items]))
