"""Datasets that repeat a sample, or give another dataset a length. The last three also work as stages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from typing import Any

from torch.utils.data import IterableDataset

from shardline.webdataset.utils import PipelineStage, passes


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


class repeatedly(_Wrapper):
    """The source again and again, up to `nepochs` passes or `nbatches` items."""

    def __init__(
        self, source: Any, nepochs: int | None = None, nbatches: int | None = None, length: int | None = None
    ) -> None:
        super().__init__(source, length)
        self.nepochs, self.nbatches = nepochs, nbatches

    def invoke(self, dataset: Iterable[Any]) -> Iterator[Any]:
        return islice(passes(dataset.__iter__, self.nepochs), self.nbatches)


class with_epoch(_Wrapper):
    """`length` items in each iteration, which goes on where the last one stopped."""

    _rest: Iterator[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_rest": None}

    def invoke(self, dataset: Iterable[Any]) -> Iterator[Any]:
        self._rest = self._rest or passes(dataset.__iter__)
        return islice(self._rest, self.length)


class with_length(_Wrapper):
    """The dataset's items, with `length` as its `len()`."""

    def __len__(self) -> int:
        return int(self.length)
