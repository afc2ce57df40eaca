"""Takes from a mixture's sources as its draws say."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from shardline.engine.operators.base import Input, Operator, Stream, carry_key, common_seed, history_key, own_seed
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.carry import Leftovers
from shardline.engine.ordering.dealing import ENDLESS
from shardline.engine.ordering.draws import OUTLASTS_COUNTS, DrawSchedule, WeightChanges, phases_of, source_totals
from shardline.engine.ordering.spans import Spans, measure, union
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import After, Chunk, Chunks, Position
from shardline.engine.running.program import TASK_BYTES
from shardline.sources.errors import UsageError
from shardline.sources.hashing import Numbers
from shardline.stages.base.items import Items
from shardline.stages.base.stage import walk

_DRAWN_AT_ONCE = 128
_ENDED, _FULL = (None, 0, None, 0, 0), object()
Loaded = tuple[int, After]
"""A source's chunk: how many items came before it, and its `after`."""


class Mixture(Operator):
    """A position is [the round, the draws made in it, each source's position]."""

    def __init__(self, node: Node, reader: Reader, *sources: Input) -> None:
        super().__init__(node, reader)
        mix, earlier = node.stage, reader.history.before(history_key(node, reader))
        by_slot = sum((Counter(record) for records in earlier for record in records), Counter[int]())
        fact: Any = reader.carry and reader.carry.facts.get(carry_key(node, reader))
        self._carried: int = fact[0] if fact else 0
        quotas = fact[1] if fact else []
        drawn, trials = by_slot.total() + self._carried, dict[int, Operator]()

        def find_totals() -> list[int | None]:
            trials.update(enumerate(source(reader) for source in sources))
            return [trial.total for trial in trials.values()]

        found = reader.history.common(history_key(node, reader, "totals"), find_totals)
        sizes = _sizes(node, found, by_slot, dict(quotas) if reader.carry else None)
        self._changes = changes = WeightChanges(
            mix, reader.notes, reader.plan.mixture_index(node), reader.lane, reader.path
        )
        # Who gets which samples was settled under the first weights, and must stay so.
        totals = source_totals(changes.first, sizes, drawn, reader.lanes)
        rotations = np.cumsum([reader.rotation % reader.readers, *np.where(totals < ENDLESS, totals, 1)]).tolist()
        readers = [reader._replace(rotation=rotation) for rotation in rotations[:-1]]
        same = [not (own.rotation - reader.rotation) % (reader.layout.lanes * reader.workers) for own in readers]
        self._inputs = [(same[n] and trials.get(n)) or source(readers[n]) for n, source in enumerate(sources)]
        known = sizes.min() >= 0 and changes.first.ends_predictably()
        caps = totals if known and mix.until == "first" else np.where(sizes < 0, ENDLESS, sizes)
        self._limits = np.array([own.share(int(cap)) for own, cap in zip(readers, caps)], np.int64)
        self._stop_at_first = mix.until == "first" and not known
        # With a batch from each source, all ranks take the same source at the same step.
        batches = any(stage.level == "rank" for stage in walk([mix])[:-1])
        for name, size in zip(mix.names, sizes.tolist()):
            if batches and 0 < size < ENDLESS and size % reader.lanes:
                reader.runtime.warn_once(
                    f"The {size} batches of source {name!r} do not divide among {reader.lanes} ranks, so the ranks "
                    "take different sources at some steps. Batch each source yourself, with pad=True or drop_last=True."
                )
        self._at_once = node.placement.demand if batches else max(_DRAWN_AT_ONCE, 4 * len(sources))
        seed = common_seed(node, reader, "draws", reader.worker) if batches else own_seed(node, reader, "draws")
        phases = changes.phases(partial(phases_of, sizes=sizes, drawn=drawn, readers=reader.readers))
        self._draws = DrawSchedule(phases, mix.exact or max(256, 8 * len(sources)), seed, exact=bool(mix.exact))
        if known or mix.until == "never":
            self.total = min(sum(totals.tolist()), ENDLESS)
            self.count, self.countable = reader.share(self.total), all(each.countable for each in self._inputs)

    def seek(self, taken: int) -> Position:
        round_, made, counts = self._draws.locate(taken, self._limits)
        return [round_, made, counts.tolist()]

    def mark_delivered(self, taken: Spans) -> None:
        edges = [self._draws.locate(edge, self._limits)[2] for edge in taken.ravel().tolist()]
        by_source = np.array(edges, np.int64).reshape(-1, 2, len(self._inputs))
        given = [union([by_source[..., number]]) for number in range(len(self._inputs))]
        self.reader.history.add(history_key(self.node, self.reader), dict(zip(self.node.slots, map(measure, given))))
        for source, spans in zip(self._inputs, given):
            source.mark_delivered(spans)

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return list(zip(self._inputs, at[2] if at else [None] * len(self._inputs)))

    def leave(self, at: Position, left: Leftovers) -> None:
        (round_, made), mix, quotas = at[:2] if at else (0, 0), self.node.stage, []
        if mix.until != "never" and any(factor % 1 for factor in mix.repeats or ()):
            counts = self._draws.before(round_) + np.bincount(
                self._draws.draws(round_)[:made], minlength=len(mix.names)
            )
            quotas = list(map(list, zip(self.node.slots, (self._limits - counts).clip(0).tolist())))
        drawn = self._carried + (self._draws.start(round_) + made) * self.reader.lanes
        left.records.append(["mix", carry_key(self.node, self.reader), [drawn, quotas]])
        super().leave(at, left)

    def chunks(self, at: Position) -> Chunks:
        (round_, made, positions), schedule = at or (0, 0, [None] * len(self._inputs)), self._draws
        with ExitStack() as stack:
            streams = [stack.enter_context(source.open(at)) for source, at in zip(self._inputs, positions)]
            sources = _Sources(streams, TASK_BYTES * self.node.placement.share)
            while not (sources.ended | schedule.retired(round_) | (schedule.before(round_) >= self._limits)).all():
                self._changes.reach(schedule.start(round_ + 1))
                draws, allowed = schedule.allowed(round_, self._limits)
                # A source with a count has run out at the first draw that its limit forbids.
                last = self._stop_at_first and len(allowed) < len(draws) and OUTLASTS_COUNTS not in self.reader.notes
                allowed = allowed[(allowed >= made) & ((allowed == np.arange(len(allowed))) | (not last))]
                while len(allowed):
                    items, found, tried, after = sources.draw(draws[allowed[: self._at_once]], self._stop_at_first)
                    yield Chunk(items, partial(_after, round_, allowed[found], after))
                    if self._stop_at_first and sources.ended.any():
                        return
                    allowed = allowed[tried:]
                if last:
                    return
                round_, made = round_ + 1, 0


def _after(round_: int, draws: Numbers, after: Callable[[int], list[Position]], taken: int) -> Position:
    return [round_, int(draws[taken - 1]) + 1, after(taken)]


def _sizes(node: Node, totals: list[int | None], drawn: Counter[int], quotas: dict[int, int] | None) -> Numbers:
    """How many items each source has left for all readers, with its repeats. -1 if that is unknown.

    By each source's slot, earlier layouts have `drawn` some, or else have left `quotas`.
    """
    mix, sizes = node.stage, []
    for number, (name, total, slot) in enumerate(zip(mix.names, totals, node.slots)):
        factor = mix.repeats[number] if mix.repeats else 1
        if total == 0 and mix.until == "never" and quotas is None:
            raise UsageError(f"Source {name!r} is empty, so it cannot have its share of an endless mixture.")
        if factor % 1 and mix.until != "never":
            if total is None or total >= ENDLESS:
                raise UsageError(f"Source {name!r} has no count, so it cannot repeat {factor} times. Index it.")
            whole = (total + drawn[slot]) // math.ceil(factor)
            left = max(math.floor(whole * factor + 1e-6) - drawn[slot], 0)
            total = left if quotas is None else min(total, quotas.get(slot, left))
        sizes.append(-1 if total is None else total)
    return np.array(sizes, np.int64)


class _Sources:
    """The sources' streams as iterators of single items, so that a draw costs the same for 2 sources or 100.

    One call of `draw` stops pulling chunks from them when those hold `room` bytes.
    """

    def __init__(self, streams: Sequence[Stream], room: float) -> None:
        self.ended = np.zeros(len(streams), bool)
        self._counts = np.zeros(len(streams), np.int64)
        self._current: list[Loaded] = [(0, partial(_constant, stream.mark())) for stream in streams]
        self._loads: list[tuple[int, Loaded]] = []
        self._room, self._loaded_bytes = room, 0
        self._next = [chain.from_iterable(self._chunks(*entry)) for entry in enumerate(streams)]

    def _chunks(self, number: int, stream: Stream) -> Iterator[Iterator[Any]]:
        before = 0
        while True:
            while self._loaded_bytes > self._room:
                yield repeat(_FULL, 1)
            if not (chunk := stream.pull()):
                break
            items = chunk.items
            self._loads.append((number, (before, chunk.after)))
            before, self._loaded_bytes = before + len(items), self._loaded_bytes + items.nbytes
            yield items.rows()
        self.ended[number] = True
        yield repeat(_ENDED)

    def draw(
        self, sources: Numbers, stop_at_first: bool
    ) -> tuple[Items, Numbers, int, Callable[[int], list[Position]]]:
        """An item from each of `sources`, which draws found one, how many were tried, and the sources' positions."""
        self._loads, self._loaded_bytes = [], 0
        drawn = list(iter(map(next, map(self._next.__getitem__, sources.tolist())).__next__, _FULL))
        found, tried = np.arange(len(drawn)), len(drawn)
        if self.ended.any():
            present = np.array([item is not _ENDED for item in drawn])
            found = np.flatnonzero(np.logical_and.accumulate(present) if stop_at_first else present)
            drawn = [drawn[at] for at in found.tolist()]
        after = partial(_positions, self._counts, list(self._current), self._loads, sources[found])
        self._counts = self._counts + np.bincount(sources[found], minlength=len(self._counts))
        for number, loaded in self._loads:
            self._current[number] = loaded
        return Items.of_rows(drawn), found, tried, after


def _constant(position: Position, taken: int) -> Position:
    return position


def _positions(
    before: Numbers, current: list[Loaded], loads: list[tuple[int, Loaded]], sources: Numbers, taken: int
) -> list[Position]:
    counts, current = (before + np.bincount(sources[:taken], minlength=len(before))).tolist(), list(current)
    for number, loaded in loads:
        if loaded[0] < counts[number]:
            current[number] = loaded
    return [after(count - start) for count, (start, after) in zip(counts, current)]
