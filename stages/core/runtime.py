"""What a pipeline holds in one process between passes: catalogs, read-ahead, pools and counts."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shardline.sources.catalog import Catalog, Known
from shardline.sources.errors import ShardlineWarning
from shardline.sources.storage import Storage
from shardline.stages.core.meter import Meter
from shardline.stages.core.stage import PipelineStage
from shardline.stages.core.watchdog import Watchdog, hang_seconds
from shardline.stages.reading.feed import Feeds
from shardline.stages.work.pools import Pools
from shardline.stages.work.room import Slabs

if TYPE_CHECKING:
    from shardline.stages.reading.read import Read


def walk(stages: Sequence[PipelineStage]) -> list[PipelineStage]:
    """Every stage, those of a mixture's pipelines before the mixture."""
    return [inner for stage in stages for inner in (*walk(sum(stage.branches(), ())), stage)]


class Runtime:
    """The living side of a pipeline. It never crosses a process boundary.

    Attributes:
        stages: Every bound stage. A stage's index here is its number.
        known: For each source's number, the most that its catalog may use: what a loaded state knew.
        waited: Seconds that the consumer spent waiting for items.
        consumed: Seconds that the consumer spent on its own work between items.
    """

    def __init__(self, stages: Sequence[PipelineStage]) -> None:
        self.stages = walk(stages)
        self.pid = os.getpid()
        self.known: dict[int, Known] = {}
        self.storages: dict[int, Storage] = {}
        self.meters = [Meter() for _ in self.stages]
        self.waited = self.consumed = 0.0
        self.watchdog = Watchdog(self.stages, hang_seconds(self.stages), self.meters)
        self.feeds, self.slabs = Feeds(), Slabs()
        self.pools = Pools(self.stages, self.slabs)
        self._numbers = {id(stage): number for number, stage in enumerate(self.stages)}
        self._catalogs: dict[int, Catalog] = {}
        self._said: set[str] = set()
        self._passes = 0

    def number(self, stage: PipelineStage) -> int:
        """The number of a stage."""
        return self._numbers[id(stage)]

    def meter(self, stage: PipelineStage) -> Meter:
        """The counts of a stage."""
        return self.meters[self.number(stage)]

    def storage(self, stage: PipelineStage, **settings: Any) -> Storage:
        """The storage through which a stage reads. All of a pipeline's share one read-ahead budget."""
        number = self.number(stage)
        if number not in self.storages:
            self.storages[number] = Storage(**settings, shared=next(iter(self.storages.values()), None))
        return self.storages[number]

    def catalog(self, read: Read) -> Catalog:
        """A source's catalog. It is listed once, so every epoch sees the same data."""
        number = self.number(read)
        if number not in self._catalogs:
            self._catalogs[number] = read.open(self, self.known.get(number))
        return self._catalogs[number]

    def limit_knowledge(self, known: dict[int, Known]) -> None:
        """Plan with no more than `known` from now on."""
        self.feeds.drop_parked()
        self.known = known
        for number, catalog in list(self._catalogs.items()):
            if catalog.known != known.get(number):
                self._catalogs.pop(number).close()

    def say_once(self, message: str) -> None:
        """Warn, unless this pipeline already has."""
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, ShardlineWarning, stacklevel=2)

    def begin_pass(self) -> None:
        """Count a pass as running."""
        self._passes += 1
        self.watchdog.start()
        if self._passes == 1:
            self.pools.refresh()
            self.feeds.begin_pass()

    def end_pass(self, next_epoch: int | None) -> None:
        """After a whole pass, keep the pools and what was read ahead for `next_epoch`; else nothing."""
        self._passes -= 1
        if self._passes or self.pid != os.getpid():
            return
        self.watchdog.stop()
        if next_epoch is None:
            self.close()
        elif not self.feeds.drop_parked(unless_epoch=next_epoch):
            self._stop_reading()

    def close(self) -> None:
        """End every thread, process and connection. The runtime can be used again."""
        if self.pid == os.getpid():
            self.watchdog.stop()
            self.pools.close()
            self._stop_reading()
            self.slabs.clear()

    def _stop_reading(self) -> None:
        threads = self.feeds.close()
        self._close_sources()
        if self.feeds.join(threads):
            self._close_sources()  # A thread that was between two reads may have opened one more.

    def _close_sources(self) -> None:
        for catalog in self._catalogs.values():
            catalog.close()
        for storage in self.storages.values():
            storage.close()
