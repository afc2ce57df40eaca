"""A source and its directives, folded into the one stage that is bound."""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from shardline.sources.catalog import Catalog, Known
from shardline.sources.errors import UsageError
from shardline.sources.storage import Storage
from shardline.stages.core.context import Context
from shardline.stages.core.flow import Chunks, Flow, Passing, Position
from shardline.stages.core.stage import PipelineStage, Upstream
from shardline.stages.reading.counted import WithoutLost, counted_lane
from shardline.stages.reading.feed import Feed
from shardline.stages.reading.reader import Reader
from shardline.stages.reading.scanned import resampled_lane, scanned_lane
from shardline.stages.reading.source import Directive, ResampleShards, ShuffleShards, Source
from shardline.stages.reading.subset import Selection, Subset

if TYPE_CHECKING:
    from shardline.stages.core.runtime import Runtime

Kind = TypeVar("Kind", bound=Directive)


@dataclass(frozen=True, eq=False, repr=False)
class Read(PipelineStage):
    """Plans and reads a source of blocks."""

    source: Source
    directives: tuple[Directive, ...]

    level = "lane"
    takes_span = True

    def __repr__(self) -> str:
        return repr(self.source)

    def find(self, kind: type[Kind]) -> Kind | None:
        """The directive of this kind, if there is one."""
        return next((directive for directive in self.directives if isinstance(directive, kind)), None)

    def shuffles(self, implied: bool = False) -> bool:
        """Whether blocks are shuffled. `implied` decides if no directive does."""
        directive = self.find(ShuffleShards)
        return implied if directive is None else directive.enabled

    def signature(self) -> str:
        manner = "resampled" if self.find(ResampleShards) else "shuffled" if self.shuffles() else "in order"
        return f"{self.source.signature()}, {manner}"

    def storage(self, runtime: Runtime) -> Storage | None:
        """What the source reads through."""
        settings = self.source.storage_settings()
        return None if settings is None else runtime.storage(self, **settings)

    def open(self, runtime: Runtime, known: Known | None) -> Catalog:
        """List the data."""
        subsets = tuple(directive for directive in self.directives if isinstance(directive, Subset))
        if self.find(ResampleShards):
            if subsets:
                raise UsageError("Resampling reads whole shards, so it cannot keep to a subset. Use .repeat().")
            known = "nothing"
        catalog = self.source.catalog(self.storage(runtime), known, self)
        return Selection(catalog, subsets) if subsets else catalog

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        reader, lane = self.lane(context)
        if self.source.storage_settings() is None or context.dry:
            return lane
        fed = _Fed(lane, self, reader)
        return WithoutLost(fed) if lane.countable and reader.on_error != "raise" else fed

    def lane(self, context: Context) -> tuple[Reader, Flow]:
        """The reader's samples, read by whichever thread asks for them."""
        runtime, shuffled = context.runtime, self.shuffles(context.shuffled)
        catalog = runtime.catalog(self)
        reader = Reader(self, catalog, self.storage(runtime), context)
        if context.readers > 1 and not catalog.resumable:
            raise UsageError(
                f"{catalog.names[0]} can be read only once, so {context.readers} readers cannot share it. Read it "
                "without DataLoader workers, and with .split_by_rank(False) if each rank has its own."
            )
        if self.find(ResampleShards):
            if catalog.counts is not None:
                raise UsageError(f"{self!r} has no shards to resample. Use .shuffle_shards().repeat().")
            return reader, resampled_lane(reader)
        if catalog.counts is None:
            return reader, scanned_lane(reader, shuffled)
        bounds = np.concatenate([[0], np.cumsum(catalog.counts)]).astype(np.int64)
        order = context.past.remaining(
            context.name, context.generation, lambda: self.source.order(bounds, catalog, shuffled, context)
        )
        return reader, counted_lane(reader, bounds, order, shuffled)


class _Fed(Passing):
    """A lane that is read ahead: to its end, and then on into the next epoch or cycle."""

    def __init__(self, lane: Flow, read: Read, reader: Reader) -> None:
        super().__init__(lane)
        self._read, self._reader = read, reader

    def _key(self, context: Context) -> Hashable:
        place = (context.epoch, context.path, context.turn % context.readers, context.span, context.salt)
        return (id(self._read), context.layout, context.reader, context.readers, context.generation, *place)

    def _start(self, context: Context) -> Feed:
        reader, lane = self._read.lane(context)
        return context.runtime.feeds.start(lane.open().rest(), reader.item_bytes)

    def chunks(self, at: Position) -> Chunks:
        context, reader = self._reader.context, self._reader
        feeds, meter = context.runtime.feeds, context.runtime.meter(self._read)
        feed = None if at else feeds.claim(self._key(context))
        feed = feed or feeds.start(self.upstream.open(at).rest(), reader.item_bytes)
        # What may never be delivered must not be counted as skipped, or be taken from a pipe.
        following = context.following if reader.on_error == "raise" and reader.catalog.resumable else None
        try:
            while True:
                start = time.perf_counter()
                chunk = feed.take()
                meter.blocked += time.perf_counter() - start
                if following and feed.finished:
                    coming, following = following(context), None
                    feeds.park(self._key(coming), coming.epoch, coming.lane, lambda: self._start(coming))  # noqa: B023
                if chunk is None:
                    return
                yield chunk
        finally:
            feed.close()
