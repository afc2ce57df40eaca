"""A lane of a source whose groups are planned from a table. Its position is the number of groups taken."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardline.engine.operators.base import Operator, common_seed, history_key
from shardline.engine.operators.counted import (
    SORTED_BYTES,
    CarriedPositions,
    Positions,
    Request,
    remaining_order,
    whole_order,
)
from shardline.engine.operators.parts import Parts
from shardline.engine.ordering.epoch import lane_range
from shardline.engine.ordering.order import Blocks, Composed, Order, Runs
from shardline.engine.ordering.schedule import Schedule, Windows
from shardline.engine.ordering.spans import Spans, span
from shardline.engine.running.chunks import Chunk, Chunks, Position
from shardline.sources.errors import StateError
from shardline.sources.hashing import Numbers
from shardline.stages.base.credits import with_tokens
from shardline.stages.base.items import HOLE, Items, PlannedLabel, as_list
from shardline.stages.grouping import Groups
from shardline.stages.planned import Keys, PlannedBy

_ATTEMPTS = 16  # Orders rest on it.
# Samples from this size up are worth a read each, so a few groups are read at a time, and not a whole window.
_LARGE = 512 << 10
_PIECES = 16


class _Cycle(Order):
    """The groups of one epoch or cycle. Their number is known at once, and the rest is worked out when it is wanted.

    Every whole cycle has the same number, so that `len()` holds for all epochs: what the first epoch's order needs,
    and a margin. An order that would need more is drawn again.
    """

    def __init__(self, parts: Parts, planned: PlannedBy) -> None:
        self._parts, self._planned, self.keys = parts, planned, _keys_of(parts)
        reader, lanes = parts.reader, parts.layout.lanes
        self._stripes, self._is_rest = (
            lanes if planned.stage.same_shape else 1,
            bool(reader.history.before(history_key(parts.node, reader))),
        )
        if self._is_rest:
            rest = remaining_order(parts)
            first = self.keys.plan((id(rest), lanes), lambda: Windows(rest, self.keys, planned, self._stripes))
        else:
            first = self._windows(parts.reseeded(reader._replace(epoch=0, path=(), loader_seed=0)))
        steps = int(first.steps.sum())
        margin = 0 if self._is_rest else self._margin(first) * (-1 if planned.stage.drop_short else 1)
        unit = lanes // first.stripes if planned.stage.makes_batches else 1
        self._first, self._steps = first, first.nearest(steps + margin, unit)
        self.size, self.per_window = self._steps * first.stripes, max(steps // max(len(first.steps), 1), 1)

    def _windows(self, parts: Parts) -> Windows:
        name = (parts.layout, parts.seeds, parts.catalog.drawing and parts.draws_seed)
        return self.keys.plan(
            name, lambda: Windows(whole_order(parts, parts.catalog.bounds), self.keys, self._planned, self._stripes)
        )

    def _margin(self, first: Windows) -> int:
        """About as many steps as another order may need more. Each key leaves a part of a group empty in a window."""
        steps, keys = (
            int(first.steps.sum()),
            len(self.keys.names or getattr(self._planned.stage, "lengths", None) or ()),
        )
        if self._parts.catalog.drawing:
            return math.isqrt(steps)
        return (
            min(math.isqrt((len(first.steps) - 1) * max(keys, 4)), steps // 100)
            if self._parts.shuffled and steps
            else 0
        )

    @cached_property
    def schedule(self) -> Schedule:
        """The groups themselves."""
        parts, reader, windows = self._parts, self._parts.reader, self._first
        for attempt in range(0 if self._is_rest else _ATTEMPTS):
            own = self._windows(parts.reseeded(reader._replace(path=reader.path + (-1,) * attempt)))
            if own.reaches(self._steps):
                windows = own
                break
        seed, shuffled = common_seed(parts.node, reader, "groups"), parts.shuffled or self._planned.shuffles
        return self.keys.plan((id(windows), seed), lambda: Schedule(windows, self._steps, seed, shuffled))

    def select(self, spans: Spans) -> Order:
        return self.schedule.select(spans)


def _keys_of(parts: Parts) -> Keys:
    keys: Keys = getattr(parts.catalog, "planned")  # noqa: B009
    return keys


def planned_lane(parts: Parts, planned: PlannedBy) -> Operator:
    """The reader's groups of what is left of the epoch."""
    node, reader, stage = parts.node, parts.reader, planned.stage
    if reader.carry and len(parts.editions) > 1:
        raise StateError(
            f"The data before {stage!r} has changed in this epoch, and the pipeline is not countable, so its planned "
            'groups cannot be dealt afresh. Use on_error="replace" and .where(), or change the data between epochs.'
        )
    cycle, carried, warn = _Cycle(parts, planned), CarriedPositions(node, reader), reader.runtime.warn_once
    if reader.carry is None:
        lane = Runs(span(*lane_range(cycle.size, reader.layout, reader.lane, reader.lanes, reader.rotation)))
        total = cycle.size
    else:
        lane, total = carried.deal(lambda spans: spans)
    if stage.same_shape and reader.carry:
        warn(f"{stage!r} is in a pipeline that is not countable, so the ranks' shapes differ until this epoch ends.")
    seed = reader.loader_seed if parts.shuffled and not parts.catalog.drawing else 0
    if reader.loader_seed and stage.same_shape:
        warn(f"Under DataLoader workers, {stage!r} needs set_epoch to shuffle each epoch alike on all ranks.")
    reordered: Order = (
        Composed(lane, Blocks(lane.size, cycle.per_window, seed)) if seed and not stage.same_shape else lane
    )
    if parts.catalog.block and parts.shuffled:
        reader.runtime.reached[node.number] = "anywhere"
    operator = PlannedGroups(parts, planned, cycle, reordered.select(span(*reader.piece(lane.size))), carried)
    operator.total = total
    return operator


class _Stint(NamedTuple):
    """Groups whose members are read together, in the order in which they lie. `groups` has their places in that."""

    groups: Groups
    values: Numbers
    greatest: Numbers


class PlannedGroups(Positions):
    """An item is the `Items` of a group's members. The next stint is read as fast as this one is given.

    Attributes:
        fetch: Gives what `samples` gives, read ahead.
    """

    fetch: Callable[[Position], Chunks] | None = None

    def __init__(
        self, parts: Parts, planned: PlannedBy, cycle: _Cycle, positions: Order, carried: CarriedPositions
    ) -> None:
        super().__init__(parts, cycle, positions, carried, 1)
        self._planned, self._cycle, self._whole_size = planned, cycle, max(cycle.size, 1)

    def _stints(self, start: int) -> Iterator[tuple[_Stint, Numbers]]:
        """Each with its samples' numbers."""
        schedule, catalog, stage = self._cycle.schedule, self._parts.catalog, self._planned.stage
        if stage.same_shape and not catalog.block and self._bounds[-1] > 2 * self._planned.window * len(catalog.names):
            self.reader.runtime.warn_once(
                f"{stage!r} reads around in files or row groups that can be read only from their start, which is slow. "
                "Use uncompressed shards with an index, or a window that is as large as one of those."
            )
        windows, places = schedule.locate(self._positions.at(np.arange(start, self._positions.size)))
        for first, stop in pairwise([*np.flatnonzero(np.diff(windows, prepend=-1)).tolist(), len(windows)]):
            window = schedule.window(int(windows[first]))
            if window.is_mixed:
                self.reader.runtime.warn_once(
                    f"{stage!r} has keys that are too rare to give each of {schedule.windows.stripes} lanes a sample, "
                    "so at some steps the ranks have different keys. Pass drop_short=True, or a larger window."
                )
            sizes = window.groups.sizes[places[first:stop]]
            begins = np.diff((np.cumsum(sizes) - sizes) // self._samples_at_once(), prepend=-1)
            for chosen in np.split(places[first:stop], np.flatnonzero(begins)[1:]):
                members, sizes = window.groups.picked(chosen)
                scattered = catalog.drawing and catalog.block
                forwards = np.argsort(schedule.windows.order.at(members) % self._bounds[-1] if scattered else members)
                positions, groups = members[forwards], Groups(np.argsort(forwards), sizes)
                stint = _Stint(groups, schedule.windows.values(positions), window.greatest[chosen])
                yield stint, schedule.windows.order.at(positions)

    def _samples_at_once(self) -> int:
        block, each = self._parts.catalog.block, self._parts.catalog.sample_bytes
        return max(SORTED_BYTES // each, 1) if block and each >= _LARGE else 1 << 62

    def samples(self, at: Position) -> Chunks:
        """The members of the groups from `at` on, stint by stint."""
        requests = (request for _, numbers in self._stints(at or 0) for request in self.requests_for(numbers))
        return self.read(requests if self._parts.catalog.block else _joined(requests))

    def chunks(self, at: Position) -> Chunks:
        prefetcher, due = self.reader.runtime.prefetcher, deque[Items]()
        with self.stream((self.fetch or self.samples)(at)) as stream:
            for stint, _ in self._stints(at or 0):
                coming, missing = list[Items](), len(stint.values)
                prefetcher.heaps.window = max(prefetcher.heaps.window, missing)
                try:
                    while due:
                        yield Chunk(due.popleft())
                        coming.append(stream.take(missing // (len(due) + 1)))
                        missing -= len(coming[-1])
                    coming.append(stream.take(missing))
                except Exception:
                    yield from map(Chunk, due)  # They come before the sample that failed.
                    raise
                due = self._formed(stint, Items.join([piece for piece in coming if piece]))
                del coming
            stream.ready()  # Its end starts the reading of the next epoch, which grows as this stint is given.
            while due:
                count = sum(len(group) for group in due[0].values if group is not HOLE)
                yield Chunk(due.popleft())
                prefetcher.lend(self.reader.lane, count)

    def _formed(self, stint: _Stint, samples: Items) -> deque[Items]:
        """The stint's groups, in a few pieces."""
        stage, names, reader = self._planned.stage, self._cycle.keys.names, self.reader
        values, greatest = stint.values.tolist(), stint.greatest.tolist()
        if stage.has_lengths:
            samples = samples.crediting(list(map(with_tokens, as_list(samples.credits), values)))
        forms = {value: stage.form(value, names) for value in set(greatest)}
        groups, closes_up = list[Any](), not self.node.promises.holes
        for members, value in zip(stint.groups.each(), greatest):
            group = samples.pick(members)
            if not reader.plan.dry:
                group.labels = [
                    PlannedLabel(shard, key, values[n], forms[value])
                    for (shard, key), n in zip(group.labels, members.tolist())
                ]
            groups.append(group)
        items = Items.grouping(groups)
        for number, group in enumerate(groups if closes_up and samples.holes() else ()):
            items.values[number] = group.pick(group.present()) or HOLE
        size = -(-len(items) // _PIECES)
        return deque(items[start : start + size] for start in range(0, len(items), size))


def _joined(requests: Iterator[Request]) -> Iterator[Request]:
    """One request for all that goes forwards through a part, since each would read it from its start."""
    held: list[Request] = []
    for request in requests:
        if held and (request[0] != held[-1][0] or request[1][0] < held[-1][1][-1]):
            yield _as_one(held)
            held = []
        held.append(request)
    if held:
        yield _as_one(held)


def _as_one(requests: list[Request]) -> Request:
    parts, rows, numbers = zip(*requests)
    return parts[0], np.concatenate(rows), np.concatenate(numbers)
