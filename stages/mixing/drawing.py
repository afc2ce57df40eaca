"""The flow of a mixture: it takes from its sources as a rota says."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from shardline.sources.hashing import Numbers
from shardline.stages.core.context import Context
from shardline.stages.core.flow import Chunk, Chunks, Flow, Position, Stream
from shardline.stages.core.items import Items, as_list
from shardline.stages.mixing.rota import Rota
from shardline.stages.planning.spans import Spans, measure, union

_ENDED = (None, 0, None)
Loaded = tuple[int, Callable[[int], Position]]
"""A source's chunk: how many items came before it, and its `after`."""


class Drawn(Flow):
    """A position is [the round, the draws made in it, each source's position].

    Args:
        limits: The most items to take from each source.
        stop_at_first: End when any source does, and not when all have.
        piece: The most items to draw at a time.
        on_round: Hears where each round that is begun will end.
    """

    def __init__(
        self,
        flows: Sequence[Flow],
        rota: Rota,
        limits: Numbers,
        context: Context,
        *,
        stop_at_first: bool,
        piece: int,
        on_round: Callable[[int], None],
    ) -> None:
        self._flows, self._rota, self._limits, self._context = flows, rota, limits, context
        self._stop_at_first, self._piece, self._on_round = stop_at_first, piece, on_round

    def seek(self, taken: int) -> Position:
        round_, made, counts = self._rota.locate(taken, self._limits)
        return [round_, made, counts.tolist()]

    def retire(self, taken: Spans) -> None:
        edges = [self._rota.locate(edge, self._limits)[2] for edge in taken.ravel().tolist()]
        by_source = np.array(edges, np.int64).reshape(-1, 2, len(self._flows))
        given = [union([by_source[..., number]]) for number in range(len(self._flows))]
        self._context.past.add(f"{self._context.name}:mix", self._context.generation, list(map(measure, given)))
        for flow, spans in zip(self._flows, given):
            flow.retire(spans)

    def chunks(self, at: Position) -> Chunks:
        round_, made, positions = at or (0, 0, [None] * len(self._flows))
        with ExitStack() as stack:
            taps = _Taps([stack.enter_context(flow.open(at)) for flow, at in zip(self._flows, positions)])
            while not (taps.ended | self._rota.retired(round_) | (self._rota.before(round_) >= self._limits)).all():
                self._on_round(self._rota.start(round_ + 1))
                draws, places = self._rota.allowed(round_, self._limits)
                places = places[places >= made]
                for start in range(0, len(places), self._piece):
                    piece = places[start : start + self._piece]
                    items, found, after = taps.draw(draws[piece], self._stop_at_first)
                    if items:
                        yield Chunk(items, partial(_after, round_, piece[found], after))
                    if self._stop_at_first and taps.ended.any():
                        return
                round_, made = round_ + 1, 0


def _after(round_: int, places: Numbers, after: Callable[[int], list[Position]], taken: int) -> Position:
    return [round_, int(places[taken - 1]) + 1, after(taken)]


class _Taps:
    """The sources' streams as iterators of single items, so that a draw costs the same for 2 sources or 100."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self.ended = np.zeros(len(streams), bool)
        self._counts = np.zeros(len(streams), np.int64)
        self._current: list[Loaded] = [(0, partial(_constant, stream.mark())) for stream in streams]
        self._loads: list[tuple[int, Loaded]] = []
        self._next = [chain.from_iterable(self._chunks(*entry)) for entry in enumerate(streams)]

    def _chunks(self, number: int, stream: Stream) -> Iterator[Iterator[tuple[Any, int, Any]]]:
        before = 0
        while chunk := stream.pull():
            self._loads.append((number, (before, chunk.after)))
            before += len(chunk.items)
            yield zip(as_list(chunk.items.values), chunk.items.seeds.tolist(), as_list(chunk.items.labels))
        self.ended[number] = True
        yield repeat(_ENDED)

    def draw(self, sources: Numbers, stop_at_first: bool) -> tuple[Items, Numbers, Callable[[int], list[Position]]]:
        """An item from each of `sources`, which draws found one, and the sources' positions after each."""
        self._loads = []
        drawn = list(map(next, map(self._next.__getitem__, sources.tolist())))
        found = np.arange(len(drawn))
        if self.ended.any():
            present = np.array([item is not _ENDED for item in drawn])
            found = np.flatnonzero(np.logical_and.accumulate(present) if stop_at_first else present)
            drawn, sources = [drawn[place] for place in found.tolist()], sources[found]
        after = partial(_positions, self._counts, list(self._current), self._loads, sources)
        self._counts = self._counts + np.bincount(sources, minlength=len(self._counts))
        for number, loaded in self._loads:
            self._current[number] = loaded
        values, seeds, labels = zip(*drawn) if drawn else ((), (), ())
        return Items(list(values), np.array(seeds, np.uint64), list(labels)), found, after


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
