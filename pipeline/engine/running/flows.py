"""Long generators of `flat_map`, which are taken a piece at a time.

A short one is drained, like a list. Where the pieces of a long one end changes no item, seed, id or position.
"""

from __future__ import annotations

import os
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sized
from contextlib import nullcontext, suppress
from contextvars import Context, copy_context
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.hashing import Seeds, spread
from shardline.stages.base.randomness import Scope
from shardline.stages.base.values import fingerprint, size_of

# A generator is long if it gives more items or bytes than these. States rest on them.
SHORT_ITEMS, _SHORT_BYTES = 1024, 16 << 20
_MOST_LEFT_BEHIND = 128
_OLD_NUMPY = np.__version__.startswith("1.")  # Its error state belongs to the thread, not to the context.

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

    def __init__(self, items: Iterator[Any], scope: Scope, outside: Any, context: Context) -> None:
        self._outside, self._context = outside, context
        self._items, self.scope, self.given, self._mark = items, scope, 0, np.zeros(1, np.uint64)
        self._ahead: list[Any] = []
        self._error: Exception | None = None
        self._numpy_errors = np.geterr()

    def __del__(self) -> None:
        with suppress(RuntimeError):  # A generator that is dropped leaves its `with` blocks in their own context.
            self._context.run(setattr, self, "_items", iter(()))

    def take(self, most: float, room: float) -> Piece:
        """The next items. An error is raised only after those that came before it."""
        before = self._outside or _modes()
        try:
            with np.errstate(**self._numpy_errors):
                return self._context.run(self._take, most, room)
        finally:
            if before and _modes()[0] != before[0]:  # It has left a block that it entered under other modes.
                sys.modules["torch"].set_grad_enabled(before[0])

    def _take(self, most: float, room: float) -> Piece:
        if self._error:
            raise self._error
        piece, ahead, outside = Piece(), self._ahead, self._outside or _modes()
        self._outside = None
        try:
            for item in chain([ahead.pop()] if ahead else [], self._items):
                if (len(piece) >= most or room < 0) and _modes() == outside:
                    ahead.append(item)
                    break
                piece.append(item)
                room -= size_of(item)
        except Exception as error:
            self._error = error
        piece.before, piece.rest = self.given, self if ahead or self._error else None
        piece.marks = self._marked(map(fingerprint, piece))
        return piece

    def pass_over(self, count: int) -> None:
        """Go past the first items, which were given before."""
        self._marked(map(fingerprint, islice(self._items, count)))

    def _marked(self, fingerprints: Iterable[int]) -> Seeds:
        own = np.fromiter(fingerprints, np.uint64)
        marks = np.cumsum(np.concatenate([self._mark, spread(own, np.arange(self.given, self.given + len(own)))]))
        self.given, self._mark, self._numpy_errors = self.given + len(own), marks[-1:], np.geterr()
        return marks[1:]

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
    """All the results if they are a collection or short, and otherwise their flow, after the first `passed`.

    A generator has context variables of its own, so that its `np.errstate` does not reach the loop while it waits.
    """
    if isinstance(results, Sized):
        return list(results)
    with np.errstate(**np.geterr()) if _OLD_NUMPY else nullcontext():
        return (context := copy_context()).run(_begun, results, scope, passed, context)


def _begun(results: Iterable[Any], scope: Scope, passed: int, context: Context) -> list[Any] | Flow:
    items, head, room, outside = iter(results), [], _SHORT_BYTES, _modes()
    for item in items:
        head.append(item)
        if len(head) > SHORT_ITEMS or (room := room - size_of(item)) < 0:
            flow = Flow(chain(_emptying(head), items), scope, outside, context)
            flow.pass_over(passed)
            return flow
    return head


def _modes() -> tuple[bool, ...]:
    """Torch's modes, gradients first. A generator that waited inside `torch.no_grad()` would impose it on the loop."""
    if (torch := sys.modules.get("torch")) is None:
        return ()
    casts = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *casts


def _emptying(items: list[Any]) -> Iterator[Any]:
    items.reverse()
    while items:
        yield items.pop()
