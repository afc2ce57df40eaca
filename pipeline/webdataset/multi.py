"""Run a dataset in several processes."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from shardline.webdataset.pipeline import DataPipeline
from shardline.webdataset.utils import identity


class MultiLoader:
    """The items of a copy of `dataset` in each of `workers` DataLoader workers, which `split_by_worker` tells apart.

    A new iteration ends the earlier ones, unless `nokill`. `verbose` and `prefix` have no effect.
    """

    def __init__(
        self, dataset: Iterable[Any], workers: int = 4, verbose: bool = False, nokill: bool = False, prefix: str = ""
    ) -> None:
        self.dataset, self.workers, self.nokill = dataset, workers, nokill
        self._running: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

    def _items(self) -> Generator[Any, None, None]:
        source = DataPipeline([self.dataset])
        yield from DataLoader(source, batch_size=None, num_workers=self.workers, collate_fn=identity)

    def __iter__(self) -> Iterator[Any]:
        if not self.nokill:
            self.kill()
        self._running.add(items := self._items())
        return items

    def kill(self) -> None:
        """End the iterations that are under way, and their processes."""
        for items in list(self._running):
            items.close()
