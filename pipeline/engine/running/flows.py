"""Long generators of `flat_map`, which are taken a piece at a time.

A short one is drained, like a list. Where the pieces of a long one end changes no item, seed, id or position.
"""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.hashing import Seeds, spread
from shardline.stages.base.randomness import Scope
from shardline.stages.base.values import fingerprint, size_of

# A generator is long if it gives more items or bytes than these. States rest on them.
SHORT_ITEMS, _SHORT_BYTES = 1024, 16 << 20
_MOST_LEFT_BEHIND = 128

_left_behind = OrderedDict[int, "Flow"]()
_numbers = count()


class Piece(list[Any]):
    """Some items of a long generator, of which `before` came earlier. Each mark is a hash of all items so far."""

    before: int
    marks: Seeds
    rest: Flow | None


class Place(NamedTuple):
    """Says that an outcome's items of this `origin` are a piece."""

    origin: int
    before: int
    is_last: bool


class Flow:
    """A long generator that is under way, with the scope that it runs in. It looks one item ahead, to know its end."""

    def __init__(self, items: Iterator[Any], scope: Scope) -> None:
        self._items, self.scope, self.given, self._mark = items, scope, 0, np.zeros(1, np.uint64)
        self._ahead: list[Any] = []
        self._error: Exception | None = None

    def take(self, most: int, room: int) -> Piece:
        """The next items. An error is raised only after those that came before it."""
        if self._error:
            raise self._error
        piece, ahead = Piece(), self._ahead
        try:
            for item in chain([ahead.pop()] if ahead else [], self._items):
                if len(piece) >= most or room < 0:
                    ahead.append(item)
                    break
                piece.append(item)
                room -= size_of(item)
        except Exception as error:
            self._error = error
        own = spread(np.fromiter(map(fingerprint, piece), np.uint64), np.arange(self.given, self.given + len(piece)))
        marks = np.cumsum(np.concatenate([self._mark, own]))
        piece.before, piece.marks, piece.rest = self.given, marks[1:], self if ahead or self._error else None
        self.given, self._mark = self.given + len(piece), marks[-1:]
        return piece

    def __reduce__(self) -> tuple[Any, ...]:
        """A generator cannot be sent, so it stays in its process, and a note of where it is goes in its place."""
        _left_behind[number := next(_numbers)] = self
        if len(_left_behind) > _MOST_LEFT_BEHIND:  # Nobody says so when a loop has left a generator for good.
            _left_behind.popitem(last=False)
        return Elsewhere, (os.getpid(), number, self.given)


class Elsewhere(NamedTuple):
    """A `Flow` that was left in some process. That is the pool's `worker`, if it is known."""

    process: int
    number: int
    given: int
    worker: int | None = None

    def flow(self) -> Flow | None:
        """The flow, if it is here. If not, the generator must be run again up to `given`."""
        return _left_behind.pop(self.number, None) if self.process == os.getpid() else None


def begun(results: Iterable[Any], scope: Scope, passed: int) -> list[Any] | Flow:
    """All the results if they are a collection or short, and otherwise their flow, after the first `passed`."""
    if isinstance(results, Sized):
        return list(results)
    items, head, room = iter(results), [], _SHORT_BYTES
    for item in items:
        head.append(item)
        if len(head) > SHORT_ITEMS or (room := room - size_of(item)) < 0:
            flow = Flow(chain(_emptying(head), items), scope)
            while flow.given < passed and flow.take(min(passed - flow.given, SHORT_ITEMS), _SHORT_BYTES).rest:
                pass
            return flow
    return head


def _emptying(items: list[Any]) -> Iterator[Any]:
    items.reverse()
    while items:
        yield items.pop()
