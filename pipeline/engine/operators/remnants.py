"""Gives the items that a stage held, and had not given, under an earlier layout."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from shardline.engine.operators.base import OPEN_ENDED, Input, Operator, carry_key
from shardline.engine.operators.lanes import Concatenated
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.carry import LOSSY, Carry, Leftovers
from shardline.engine.ordering.dealing import dealt_before
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import Chunk, Chunks, Position
from shardline.stages.base.items import Items


def after_remnants(node: Node, reader: Reader, rest: Input) -> Operator:
    """The reader's share of the node's remnants, if it has any, and then the `rest`."""
    carry, kinds = reader.carry, {carry_key(node, reader, "held"): _Remnants, carry_key(node, reader, "open"): _Flows}
    own = [partial(kind, node, carry, key) for key, kind in kinds.items() if carry and key in carry.facts]
    return Concatenated(node, reader, *own, rest) if own else rest(reader)


class _Remnants(Operator):
    """A share is a list of [a remnant, the first of its items to give, the one to stop at].

    A position is the number of those items that are behind.
    """

    def __init__(self, node: Node, carry: Carry, key: str, reader: Reader) -> None:
        super().__init__(node, reader)
        self._carry, self._key, self.total = carry, key, carry.facts[key]
        self.count, self.countable = reader.share(carry.facts[key]), LOSSY not in carry.facts
        self._name, self._pieces = carry.share(key, reader.lane, self._deal)

    def _deal(self) -> list[Any]:
        pieces, ends = self._carry.pooled(self._key, lambda all_: (all_, [*accumulate(b - a for _, a, b in all_)]))
        start = dealt_before(ends[-1], self.reader.lane_index, self.reader.lanes)
        first = int(np.searchsorted(ends, start, "right"))
        return list(_between(pieces[first:], start - (ends[first - 1] if first else 0), self.count or 0))

    def _after(self, at: Position) -> Iterator[list[Any]]:
        return _between(self._pieces or [], at or 0, (self.count or 0) - (at or 0))

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return []

    def share_at(self, at: Position) -> dict[str, Any]:
        # A piece that is behind keeps only its length.
        ends = accumulate(stop - start for _, start, stop in self._pieces or [])
        pieces = [[piece[0] if end > (at or 0) else None, *piece[1:]] for piece, end in zip(self._pieces or [], ends)]
        return {self._name: pieces} if (at or 0) < (self.count or 0) else {}

    def leave(self, at: Position, left: Leftovers) -> None:
        left.records += [["held", self._key, piece] for piece in self._after(at)]

    def leave_nothing(self, left: Leftovers) -> None:
        pass

    def chunks(self, at: Position) -> Chunks:
        given = at or 0
        for remnant, start, stop in self._after(at):
            chunk = Chunk(Items.join(list(self._carry.reread(remnant)))[start:stop], given.__add__)
            yield chunk.without_holes() if not self.countable else chunk
            given += stop - start
            del chunk


class _Flows(_Remnants):
    """The rests of long generators, each dealt whole. A position is [how many are behind, items given of the next]."""

    def __init__(self, node: Node, carry: Carry, key: str, reader: Reader) -> None:
        super().__init__(node, carry, key, reader)
        self._dealt, self.count, self.total, self.countable = self.count or 0, None, None, False

    def _after(self, at: Position) -> Iterator[list[Any]]:
        behind, given = at or (0, 0)
        for (where, position, *more), *edges in _between(self._pieces or [], behind, self._dealt - behind):
            # The old position's check is of fewer items.
            yield [[where, [position[0], position[1] + given, OPEN_ENDED] if given else position, *more], *edges]
            given = 0

    def share_at(self, at: Position) -> dict[str, Any]:
        behind = at[0] if at else 0
        pieces = [[piece[0] if n >= behind else None, *piece[1:]] for n, piece in enumerate(self._pieces or [])]
        return {self._name: pieces} if behind < self._dealt else {}

    def chunks(self, at: Position) -> Chunks:
        behind, given = at or (0, 0)
        for remnant, _, _ in self._after(at):
            for items in self._carry.reread(remnant):
                yield Chunk(items, given.__add__).under(behind).without_holes()
                given += len(items)
            behind, given = behind + 1, 0


def _between(pieces: list[Any], skipped: int, count: int) -> Iterator[list[Any]]:
    """The pieces that hold `count` items after the first `skipped`."""
    for remnant, start, stop in pieces:
        if count <= 0:
            return
        first, skipped = min(start + skipped, stop), max(skipped - (stop - start), 0)
        if taken := min(stop - first, count):
            yield [remnant, first, first + taken]
        count -= taken
