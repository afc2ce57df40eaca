import itertools
import os
import queue
import random
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import shardline as sl

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")


def noise():
    while True:
        yield tuple(sl.reader()), sl.rng().random(), random.random(), torch.rand(1).item()


def loaded(pipeline):
    options = {"collate_fn": lambda item: item, "multiprocessing_context": "fork"}
    return list(DataLoader(pipeline, batch_size=None, num_workers=2, **options))


def test_each_reader_has_its_own_numbers_and_share():
    items = [item for rank in range(2) for item in loaded(sl.generate(noise, 10, rank=rank, world_size=2))]
    assert sorted(item[0] for item in items) == [(number, 4) for number in (0, 0, 0, 1, 1, 1, 2, 2, 3, 3)]
    assert len({number for item in items for number in item[1:]}) == 30


def test_numbers_follow_the_seed_and_epoch_and_leave_the_callers_alone():
    pipeline, before = sl.generate(noise, 3), random.getstate()
    first, second = list(pipeline), list(pipeline)
    assert first == list(sl.generate(noise, 3)) != second
    assert first != list(sl.generate(noise, 3, seed=1))
    assert random.getstate() == before


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("ending", ["whole", "break", "error"])
def test_a_resource_is_closed_however_the_pass_ends(ending, live):
    log = []

    @contextmanager
    def connect():
        log.append("open")
        try:
            yield 200
        finally:
            log.append("close")

    def rows(count):
        try:
            yield from range(count)
            if ending == "error":
                raise OSError("gone")
        finally:
            log.append("finished")

    pipeline = sl.generate(rows, resource=connect, live=live).batched(2)
    assert not log
    if ending == "error":
        with pytest.raises(sl.DataError, match=r"Generate\(.*rows.*OSError: gone"):
            list(pipeline)
    else:
        for _ in pipeline:
            if ending == "break":
                break
    assert log == ["open", "finished", "close"]


def test_each_worker_opens_and_closes_its_own_resource(tmp_path):
    class Connection:
        pid = property(lambda self: os.getpid())

        def close(self):
            (tmp_path / str(self.pid)).touch()

    pids = set(loaded(sl.generate(lambda connection: itertools.repeat(connection.pid), 6, resource=Connection)))
    assert len(pids) == 2
    assert pids == {int(path.name) for path in tmp_path.iterdir()}


def test_a_live_source_takes_only_what_is_delivered():
    messages = queue.SimpleQueue()
    for number in range(100):
        messages.put(number)
    pipeline = sl.generate(lambda: iter(messages.get_nowait, None), live=True).batched(4)
    assert [next(iter(pipeline)).tolist() for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert messages.qsize() == 92


def test_an_iterable_that_shuffles_itself_is_still_split_exactly():
    def shuffled():
        assert sl.reader() == (0, 1)
        return random.sample(range(20), 20)

    for make in (lambda: shuffled, lambda: (n for _ in [0] for n in shuffled())):
        shares = [list(sl.iterable(make(), rank=rank, world_size=3)) for rank in range(3)]
        assert sorted(itertools.chain(*shares)) == list(range(20))


def test_an_iterator_is_never_silently_empty():
    pipeline = sl.iterable(iter([1, 2]))
    assert list(pipeline) == [1, 2]
    with pytest.raises(sl.UsageError, match="only once"):
        list(pipeline)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: sl.generate(lambda: range(2), 3), sl.DataError, "after 2 items .* share of the count is 3"),
        (lambda: sl.iterable(lambda: range(2), 3), sl.DataError, "short of its count"),
        (lambda: sl.iterable(lambda: range(5), 4).batched(2), sl.DataError, "more items than its count"),
        (lambda: sl.generate(lambda: {"x": 1}, 3), sl.UsageError, "returned a dict"),
        (lambda: sl.generate(noise(), 3), sl.UsageError, "takes a function"),
        (lambda: sl.generate(range, resource=int), sl.UsageError, "context manager"),
        (lambda: sl.generate(noise, 3).subset(fraction=0.5), sl.UsageError, "select"),
        (lambda: sl.generate(noise, ordered=True, rank=0, world_size=2), sl.UsageError, "in order by one reader"),
        (lambda: sl.iterable({"a", "b"}), sl.UsageError, "Sort it"),
        (lambda: sl.iterable("a.txt"), sl.UsageError, "sl.lines"),
        (lambda: sl.iterable(5), sl.UsageError, "takes a function"),
        (lambda: sl.iterable(iter([1, 2]), lanes=2), sl.UsageError, "only once"),
        (sl.reader, sl.UsageError, "only inside"),
    ],
)
def test_misuse(make, error, message):
    with pytest.raises(error, match=message):
        list(make())


class SplitsItself(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        for number in range(info.id, 12, info.num_workers) if info else range(12):
            assert torch.utils.data.get_worker_info() is info
            yield np.full(2, number)


@pytest.mark.parametrize("items", [SplitsItself(), SplitsItself().__iter__])
def test_an_iterable_that_splits_itself_among_workers_is_not_split_twice(items):
    loader = torch.utils.data.DataLoader(sl.iterable(items), batch_size=None, num_workers=2)
    assert sorted(int(item[0]) for item in loader) == list(range(12))
    with pytest.raises(sl.UsageError, match="divides itself"):
        sl.iterable(sl.dataset(range(12)))


def test_a_live_source_loses_nothing_between_epochs_or_says_so():
    def live():
        queue = itertools.count()
        return sl.generate(lambda: (number for number in queue), live=True)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for sound in (live().with_epoch(4).batched(2).parallel(2), live().map(int).batched(2).with_epoch(2)):
            assert torch.cat([*sound, *sound]).tolist() == list(range(8))
    for lossy in (live().batched(2).with_epoch(2).parallel(2), live().shuffle(5).slice(2)):
        with pytest.warns(sl.ShardlineWarning, match="directly after the source"):
            list(lossy)
