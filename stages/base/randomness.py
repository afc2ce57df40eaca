"""The random numbers that user code sees while the engine calls it."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from zlib import crc32

import numpy as np

from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.sources.hashing import derive
from shardline.sources.limits import Limits
from shardline.sources.scope import GlobalGenerators, current
from shardline.sources.storage.lazy import Encoded, LazyFile
from shardline.sources.storage.lending import Lenders
from shardline.stages.base.buffers import Group
from shardline.stages.base.items import Items


class Scope:
    """The seed and label of the sample in hand. Entering it makes it this thread's current scope.

    With `seeds_globals`, the global generators of `random`, NumPy and torch (on the CPU) follow the
    seed while the scope is entered, and the caller gets its own back afterwards. A scope that is
    entered again goes on where it was.

    Attributes:
        item: What the user's code was given. With `grouped`, it is a batch or a window of samples.
        lenders: The storages for the lazy files that it makes.
    """

    def __init__(self, seeds_globals: bool, limits: Limits, reader: tuple[int, int]) -> None:
        self.seed, self.limits, self.reader = 0, limits, reader
        self.label: Any = None
        self.item: Any = None
        self.lenders: Lenders | None = None
        self.grouped, self._turn = False, 0
        self._draws: _Draws | None = None
        self.generator: np.random.Generator | None = None
        self.seeds_globals, self._globals = seeds_globals, GlobalGenerators() if seeds_globals else None
        self._own: Any = None

    def reseed(self, seed: int) -> None:
        """Start on the sample that has this seed."""
        self.seed, self.generator, self._draws = seed, None, None
        if self._globals:
            self._globals.seed(seed)

    def next_turn(self) -> None:
        """A generator, which has one seed for all its samples, has taken or given one."""
        self._turn, self._draws = self._turn + 1, None

    def seed_for(self, decoder: Any, data: Encoded) -> int:
        """A new seed at each call on the same field. The n-th calls on the fields of one sample share theirs."""
        self._draws = self._draws or _Draws(self.item, self.grouped)
        draw = self._turn, *self._draws.take(type(decoder), data)
        if draw[2] and self._draws.holders[id(data), draw[1]] > 1 and decoder.is_random:
            message = (
                "A random decoder was called again on bytes that two fields of the sample hold, and made a new draw. "
                "If those fields are to share one, use map_dict or decode."
            )
            warnings.warn(message, ShardlineWarning, stacklevel=3)
        if self.grouped and not draw[1] and decoder.is_random:
            message = (
                "A random decoder was called on bytes that are no field of the batch or window in hand, and cannot "
                "tell which sample they belong to, so all such bytes share a draw. "
                "Call it before batching, or pass seed=."
            )
            warnings.warn(message, ShardlineWarning, stacklevel=3)
        # A sample's first draw is the one that `decode` gives its other fields.
        return derive(self.seed, *draw) if any(draw) else self.seed

    @contextmanager
    def entered(self, again: bool = False) -> Iterator[Scope]:
        """Be the current scope. `again` says that it will be entered once more."""
        outer, current.scope = current.scope, self
        callers = self._states()
        self._restore(self._own)
        try:
            yield self
        finally:
            current.scope = outer
            self._own = self._states() if again else None
            self._restore(callers)

    def _states(self) -> Any:
        return self._globals and self._globals.states()

    def _restore(self, states: Any) -> None:
        if self._globals and states:
            self._globals.restore(states)


class _Draws:
    """Counts the calls of decoders on each field of an item."""

    def __init__(self, item: Any, grouped: bool) -> None:
        self._calls: Counter[Any] = Counter()
        # By a field's id: the row of its sample, from 1, and the field, which keeps the id from being reused.
        self._fields: dict[int, tuple[int, Encoded]] = {}
        self.holders: Counter[tuple[int, int]] = Counter()  # How many fields of a row hold one object.
        self._find(
            item, 0, grouped or (isinstance(item, list) and all(isinstance(each, Mapping) for each in item)), depth=5
        )

    def _find(self, value: Any, row: int, grouped: bool, depth: int) -> None:
        value = value.members if isinstance(value, Group) else value
        value = value.values if isinstance(value, Items) else value
        if isinstance(value, (bytes, LazyFile)):
            self._fields.setdefault(id(value), (row, value))
            self.holders[id(value), row] += 1
        elif depth and isinstance(value, Mapping):
            for name, inner in value.items():  # A packed block has its samples in a list, as a batch has.
                self._find(inner, row, grouped or (name == "samples" and "attention_mask" in value), depth - 1)
        elif depth and isinstance(value, (tuple, list)):
            rows = grouped and not row and isinstance(value, list)
            for number, inner in enumerate(value, 1):
                self._find(inner, number if rows else row, grouped, depth - 1)

    def take(self, decoder: type, data: Encoded) -> tuple[int, int]:
        """The row of the sample that `data` belongs to, and how often such a decoder was called on it before."""
        row, field = self._fields.get(id(data), (0, None))
        key = decoder, id(data) if field is data else data if isinstance(data, LazyFile) else (len(data), crc32(data))
        self._calls[key] += 1
        return row, self._calls[key] - 1


def next_field() -> None:
    """A stage turns to another field of the sample, whose decoders count their calls from the start."""
    if isinstance(current.scope, Scope):
        current.scope._draws = None


def current_scope(asker: str = "This") -> Scope:
    """The scope in which the engine has called the running code."""
    if not isinstance(current.scope, Scope):
        raise UsageError(f"{asker} works only inside a function that a pipeline is calling, such as a map.")
    return current.scope


def rng() -> np.random.Generator:
    """A NumPy generator for the sample in hand, inside a function that a pipeline calls.

    It depends on the seed, the epoch, the sample and the stage, and on nothing else: not on the rank,
    the worker or the thread.

    >>> noisy = sl.mock(0.0, 3).map(lambda value: value + sl.rng().random())
    >>> first = list(noisy)
    >>> noisy.set_epoch(0)
    >>> list(noisy) == first
    True
    """
    scope = current_scope("sl.rng()")
    if scope.generator is None:
        scope.generator = np.random.Generator(np.random.PCG64(scope.seed))
    return scope.generator
