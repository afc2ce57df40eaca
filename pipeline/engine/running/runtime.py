"""What a pipeline holds in one process between passes: catalogs, read-ahead, executors and counts."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from shardline.engine.ordering.editions import Edition, Grown
from shardline.engine.running.counters import METERED, STORED, Meter
from shardline.engine.running.pools import Executors
from shardline.engine.running.prefetch import Prefetcher
from shardline.engine.running.watchdog import Watchdog, hang_seconds
from shardline.sources.catalog import Catalog, Known
from shardline.sources.errors import ShardlineWarning, StateError, UsageError
from shardline.sources.storage import Storage, lending
from shardline.sources.storage.cache.unused import unused_caches
from shardline.sources.storage.commits import Commits
from shardline.sources.threads import join
from shardline.stages.base.source import Files, Listed, Narrowing, ResampleShards
from shardline.stages.base.stage import PipelineStage, walk
from shardline.stages.selection import CHOOSING, Selection


class Runtime:
    """The living side of a pipeline. It never crosses a process boundary.

    Attributes:
        stages: Every stage, by its number. `sources` has those that can be listed.
        group: The process group of the ranks, if the user gave one.
        commits: Where each branch on the Hub is held, for all sources and DataLoader workers.
        known: For each source's number, the most that its catalog may use: what a loaded state knew.
        listings: Goes up whenever a source's catalog is made or dropped.
        reached: For a source's number, "end" once it was read to its end, or "anywhere" if its order can get there.
        records: What each replay of a teacher has open.
        waited: Seconds that the consumer spent waiting for items.
        consumed: Seconds that the consumer spent on its own work between items.
    """

    def __init__(self, stages: Sequence[PipelineStage], group: Any, commits: Commits | None = None) -> None:
        self.stages, self.group, self.pid = walk(stages), group, os.getpid()
        self.commits = commits or Commits()
        self.sources = {number: stage for number, stage in enumerate(self.stages) if isinstance(stage, Listed)}
        self.known, self.reached, self.records = dict[int, Known](), dict[int, str](), dict[int, dict[int, Any]]()
        self.meters = [Meter() for _ in self.stages]
        self.waited = self.consumed = 0.0
        self.watchdog = Watchdog(self.stages, hang_seconds(self.stages), self.meters)
        self.prefetcher, self.executors = Prefetcher(), Executors(self.stages)
        self._storages, self._catalogs, self._warned = dict[int, Storage](), dict[int, Catalog](), set[str]()
        self._editions, self._present = dict[tuple[int, str], Catalog](), dict[int, Edition]()
        self._passes = self.listings = 0

    def storage(self, number: int) -> Storage | None:
        """What a source reads through, if it is files. All of a pipeline's share one read-ahead budget."""
        if number not in self._storages and isinstance(source := self.sources[number], Files):
            self._storages[number] = Storage(
                **source.storage_settings(), shared=next(iter(self._storages.values()), None), commits=self.commits
            )
        return self._storages.get(number)

    def lenders(self) -> lending.Lenders:
        """The sources' storages, for the lazy files that user code makes."""
        pairs = []
        for number, source in self.sources.items():
            if isinstance(source, Files) and (storage := self.storage(number)):
                urls = [source.urls] if isinstance(source.urls, (str, os.PathLike)) else list(source.urls)[:1]
                pairs += [(os.fspath(url), storage) for url in urls]
        return lending.Lenders(pairs)

    def catalog(self, number: int, editions: Sequence[Edition] = ()) -> Catalog:
        """A source's catalog. It is listed once, so every epoch sees the same data.

        With `editions`, it is the first of them, and after it the parts that each other one adds.
        """
        if number not in self._catalogs:
            self._catalogs[number], self.listings = self._listed(number, self.sources[number]), self.listings + 1
            self._editions = {key: catalog for key, catalog in self._editions.items() if key[0] != number}
            subsets = [each.summary() for each in self.sources[number].directives if isinstance(each, Narrowing)]
            self._present[number] = [
                len(self._catalogs[number].urls),
                subsets,
                *filter(None, [_check(self._catalogs[number])]),
            ]
        if not editions or list(editions) == [self._present[number]]:
            return self._catalogs[number]
        if (key := (number, str(editions))) not in self._editions:
            each = [self.catalog(number, [edition]) for edition in editions] if len(editions) > 1 else None
            self._editions[key] = Grown(each) if each else self._as_it_was(number, *editions[0])
        return self._editions[key]

    def edition(self, number: int) -> Edition:
        """That of a source's data as it is now."""
        self.catalog(number)
        return self._present[number]

    def _listed(self, number: int, source: Listed) -> Catalog:
        choosing = [directive for directive in source.directives if isinstance(directive, CHOOSING)]
        if (resampled := source.find(ResampleShards)) and choosing:
            raise UsageError("Resampling reads whole shards, so it cannot keep to a subset or a table. Use .repeat().")
        catalog = source.catalog(self.storage(number), "nothing" if resampled else self.known.get(number))
        return Selection(catalog, self.storage(number), choosing) if choosing else catalog

    def _as_it_was(self, number: int, files: int, summaries: list[Any], check: str = "") -> Catalog:
        """An earlier edition, as far as today's directives and tables can give it."""
        source, urls, then = self.sources[number], self._catalogs[number].urls, list(summaries)

        def earlier(directive: Narrowing) -> Narrowing | None:
            at = next((at for at, summary in enumerate(then) if directive.gave(summary)), None)
            return directive.as_it_was(None if at is None else then.pop(at))

        directives = [earlier(each) if isinstance(each, Narrowing) else each for each in source.directives]
        source = source.directed(tuple(filter(None, directives)))
        source = source.limited_to(urls[:files]) if isinstance(source, Files) and files < len(urls) else source
        catalog = self._listed(number, source)
        if _check(catalog) != check:
            catalog.close()
            raise StateError(
                f"Earlier in this epoch, {source!r} kept other samples than its first subsets, filters and tables keep "
                "now, so it is not known which were delivered. Keep those as they were until the epoch ends, with "
                "further ones after them, or start the epoch afresh with set_epoch."
            )
        return catalog

    def limit_knowledge(self, known: dict[int, Known]) -> None:
        """Plan with no more than `known` from now on."""
        self.prefetcher.drop_parked()
        self.known = known
        for number, catalog in list(self._catalogs.items()):
            if catalog.known != known.get(number):
                self._catalogs.pop(number).close()
                self.listings += 1

    def hold_commits(self, chosen: Mapping[str, str] | None = None) -> bool:
        """Read these commits from now on. Return whether the data must be listed again.

        By default they are the latest: the training process or one of its workers may have loaded a state.
        """
        if get_worker_info() is None:
            self.commits.leave_parent()
        before = self.commits.held
        if chosen is None and not before:
            return False
        after = self.commits.latest() if chosen is None else dict(chosen)
        moved = any(after.get(branch) != commit for branch, commit in before.items())
        if moved:
            self._stop_reading()
            earlier, self._storages, self._catalogs = self._storages, {}, {}
            self.listings += 1
            for number, storage in earlier.items():
                storage.commits = Commits(before)  # A pass that is still open keeps to what it listed.
                if successor := self.storage(number):
                    successor.counters = storage.counters
        if chosen is None:
            self.commits.held = after
        else:
            self.commits.choose(after)
        return moved

    @cached_property
    def cache_warnings(self) -> list[str]:
        """One for each cache that none of the sources can use."""
        storages = {number: storage for number in self.sources if (storage := self.storage(number))}
        return unused_caches((storage, self.catalog(number).names) for number, storage in storages.items())

    def warn_once(self, message: str) -> None:
        """Warn, unless this pipeline already has."""
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, ShardlineWarning, stacklevel=2)

    def counts(self, in_worker: bool) -> NDArray[np.float64]:
        """The counts so far, as the array that `counters` describes."""
        counts = [0, 0, self.waited, self.consumed] if in_worker else [self.waited, self.consumed, 0, 0]
        for number, meter in enumerate(self.meters):
            counts += [getattr(meter, name) for name in METERED]
            counts += [self._storages[number].counters[name] if number in self._storages else 0 for name in STORED]
        return np.array(counts, float)

    def begin_pass(self) -> None:
        """Count a pass as running."""
        self._passes += 1
        self.watchdog.start()
        if self._passes == 1:
            lending.begin_pass(self)
            self.executors.refresh()
            self.prefetcher.begin_pass()

    def end_pass(self, next_epoch: int | None) -> None:
        """After a whole pass, keep the pools and what was read ahead for `next_epoch`; else nothing."""
        self._passes -= 1
        if self._passes or self.pid != os.getpid():
            return
        lending.end_pass(self)
        self.watchdog.stop()
        if next_epoch is None:
            self.close()
        elif not self.prefetcher.drop_parked(unless_epoch=next_epoch):
            self._stop_reading()

    def close(self) -> None:
        """End every thread, process and connection. The runtime can be used again."""
        if self.pid == os.getpid():
            self.watchdog.stop()
            self.executors.close()
            self._stop_reading()

    def _stop_reading(self) -> None:
        threads = self.prefetcher.close()
        self._close_sources()
        if threads:
            join(threads, 2)  # A read of stdin may never return.
            self._close_sources()  # A thread that was between two reads may have opened one more.

    def _close_sources(self) -> None:
        for catalog in (*self._catalogs.values(), *self._editions.values()):
            catalog.close()
        for storage in self._storages.values():
            storage.close()


def _check(catalog: Catalog) -> str:
    return catalog.check if isinstance(catalog, Selection) else ""
