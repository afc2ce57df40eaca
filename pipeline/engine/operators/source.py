"""Reads a `Listed` source: one lane of its catalog, read ahead if it is files."""

from __future__ import annotations

import copy
import time
from collections.abc import Hashable
from contextlib import closing
from functools import partial

from shardline.engine.operators.asked import Asked
from shardline.engine.operators.base import Operator, carry_key
from shardline.engine.operators.counted import COPIES_NEED, counted_lane
from shardline.engine.operators.parts import Parts
from shardline.engine.operators.planned import PlannedGroups, planned_lane
from shardline.engine.operators.reader import Reader
from shardline.engine.operators.scanned import resampled_lane, scanned_lane, untouched_portions
from shardline.engine.ordering.carry import Leftovers
from shardline.engine.ordering.epoch import lane_range
from shardline.engine.planning.plan import Node
from shardline.engine.planning.promises import POSITION, RESHARD
from shardline.engine.running.chunks import Chunk, Chunks, Position
from shardline.engine.running.prefetch import ReadAhead
from shardline.sources.errors import UsageError
from shardline.stages.base.source import RepeatSamples, ResampleShards
from shardline.stages.planned import PlannedBy


class Read(Operator):
    """A position is the lane's. Reading ahead goes on to its end, and then into the next epoch or cycle."""

    def __init__(self, node: Node, reader: Reader) -> None:
        self._parts = Parts(node, reader)
        super().__init__(node, reader, _lane(self._parts))
        # A counted lane that skips has holes, which are left out here.
        self._has_holes = self.countable and not node.promises.holds(POSITION)
        if self._has_holes:
            self.count, self.total, self.countable = None, None, False

    def leave(self, at: Position, left: Leftovers) -> None:
        left.obstacle = left.obstacle or self.node.promises.why_not(RESHARD)
        super().leave(at, left)

    def leave_untouched(self, lanes: list[int], left: Leftovers) -> None:
        """`leave` at the start for each of several lanes, without binding them. Only for a layout without nodes."""
        parts, reader, key = self._parts, self.reader, carry_key(self.node, self.reader)
        parts.leave_editions(left)
        if parts.catalog.counts is None:
            left.records.append(["portions", key, untouched_portions(parts, lanes)])
        else:
            total = self.upstream.total or 0
            edges = [
                edge for lane in lanes for edge in lane_range(total, reader.layout, lane, reader.lanes, reader.rotation)
            ]
            left.records.append(["spans", key, edges])

    def _key(self, reader: Reader) -> Hashable:
        start = (reader.epoch, reader.path, reader.rotation % reader.readers, reader.span, reader.loader_seed)
        earlier = len(reader.history.earlier), reader.carry is None, str(self._parts.editions)
        return self.node.number, reader.layout, reader.number, reader.readers, *earlier, *start

    def _start(self, reader: Reader) -> ReadAhead:
        parts = Parts(self.node, reader)
        return reader.runtime.prefetcher.start(_samples(_lane(parts), None), parts.item_bytes)

    def chunks(self, at: Position) -> Chunks:
        direct = self._parts.storage is None or self.reader.plan.dry
        if isinstance(self.upstream, PlannedGroups) and not direct:  # Its samples are read ahead, and then grouped.
            lane = copy.copy(self.upstream)
            lane.fetch = self._read_ahead
            given = lane.open(at).rest()
        else:
            given = super().chunks(at) if direct else self._read_ahead(at)
        with closing(given):
            yield from map(Chunk.without_holes, given) if self._has_holes else given
        self.reader.runtime.reached.setdefault(self.node.number, "end")

    def _read_ahead(self, at: Position) -> Chunks:
        reader, parts, prefetcher = self.reader, self._parts, self.reader.runtime.prefetcher
        ahead = None if at else prefetcher.claim(self._key(reader))
        ahead = ahead or prefetcher.start(_samples(self.upstream, at), parts.item_bytes)
        # What may never be delivered must not be counted as skipped, or be taken from a pipe. A worker's span of the
        # next cycle is not known yet.
        foreseeable = self.node.placement.on_error == "raise" and parts.catalog.resumable and not reader.span
        following = reader.following if foreseeable else None
        try:
            while True:
                start = time.perf_counter()
                chunk = ahead.take()
                parts.meter.blocked += time.perf_counter() - start
                if following and ahead.finished:
                    coming, following = following(reader), None
                    prefetcher.park(self._key(coming), coming.epoch, coming.lane, partial(self._start, coming))
                if chunk is None:
                    return
                yield chunk
                del chunk
        finally:
            ahead.close()


def _samples(lane: Operator, at: Position) -> Chunks:
    return lane.samples(at) if isinstance(lane, PlannedGroups) else lane.open(at).rest()


def _lane(parts: Parts) -> Operator:
    """The reader's samples, read by whichever thread asks for them."""
    catalog, reader, source = parts.catalog, parts.reader, parts.node.stage
    if reader.readers > 1 and not catalog.resumable:
        raise UsageError(
            f"{catalog.names[0]} can be read only once, so {reader.readers} readers cannot share it. Read it "
            "without DataLoader workers, and with .split_by_rank(False) if each rank has its own."
        )
    if source.find(RepeatSamples) and catalog.counts is None:
        raise UsageError(COPIES_NEED)
    if reader.asks:
        return Asked(parts, reader.asks)
    if planned := source.find(PlannedBy):
        return planned_lane(parts, planned)
    if not source.find(ResampleShards):
        return scanned_lane(parts) if catalog.counts is None else counted_lane(parts)
    if catalog.counts is not None:
        raise UsageError(f"{source!r} has no shards to resample. Use .shuffle_shards().repeat().")
    return resampled_lane(parts)
