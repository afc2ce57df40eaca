"""Datasets that repeat a sample, or give another dataset a length. The last two also work as stages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from typing import Any

from torch.utils.data import IterableDataset

from shardline.webdataset.utils import PipelineStage, passes
from shardline.webdataset.utils import repeatedly as repeatedly


class MockDataset(IterableDataset[Any]):
    """One sample, `length` times."""

    def __init__(self, sample: Any, length: int) -> None:
        self.sample, self.length = sample, length

    def __iter__(self) -> Iterator[Any]:
        return repeat(self.sample, self.length)


class _Wrapper(IterableDataset[Any], PipelineStage):
    def __init__(self, dataset: Any, length: Any) -> None:
        self.dataset, self.length = dataset, length

    def invoke(self, dataset: Iterable[Any]) -> Iterator[Any]:
        return iter(dataset)

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        return self.invoke(source)

    def __iter__(self) -> Iterator[Any]:
        return self.invoke(self.dataset)


class with_epoch(_Wrapper):
    """`length` items in each iteration, from the start of the dataset, which is repeated if need be."""

    def invoke(self, dataset: Iterable[Any]) -> Iterator[Any]:
        return islice(passes(dataset.__iter__), self.length)


class with_length(_Wrapper):
    """The dataset's items, with `length` as its `len()`."""

    def __len__(self) -> int:
        return int(self.length)
