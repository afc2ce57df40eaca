"""The random numbers that user code sees while the engine calls it."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from shardline.sources.errors import UsageError
from shardline.sources.limits import Limits


class Scope:
    """The seed and label of the sample in hand. Entering it makes it this thread's current scope.

    With `seeds_globals`, the global generators of `random`, NumPy and torch (on the CPU) follow the
    seed while the scope is entered, and the caller gets its own back afterwards. A scope that is
    entered again goes on where it was.
    """

    def __init__(self, seeds_globals: bool, limits: Limits, reader: tuple[int, int]) -> None:
        self.seed, self.limits, self.reader = 0, limits, reader
        self.label: Any = None
        self.generator: np.random.Generator | None = None
        self._torch: Any = None
        self._own: Any = None
        if seeds_globals:
            import torch

            self._torch = torch.default_generator

    def reseed(self, seed: int) -> None:
        """Start on the sample that has this seed."""
        self.seed, self.generator = seed, None
        if self._torch is not None:
            # All three are Mersenne Twisters: one seed for them all would give one stream.
            random.seed(seed)
            np.random.seed(seed >> 32)
            self._torch.manual_seed(seed & 0xFFFFFFFF)

    @contextmanager
    def entered(self, again: bool = False) -> Iterator[Scope]:
        """Be the current scope. `again` says that it will be entered once more."""
        outer, _current.scope = _current.scope, self
        callers = self._states()
        self._restore(self._own)
        try:
            yield self
        finally:
            _current.scope = outer
            self._own = self._states() if again else None
            self._restore(callers)

    def _states(self) -> Any:
        return self._torch and (random.getstate(), np.random.get_state(legacy=False), self._torch.get_state())

    def _restore(self, states: Any) -> None:
        if states:
            random.setstate(states[0])
            np.random.set_state(states[1])
            self._torch.set_state(states[2])


class _Current(threading.local):
    scope: Scope | None = None


_current = _Current()


def current_scope(asker: str = "This") -> Scope:
    """The scope in which the engine has called the running code."""
    if _current.scope is None:
        raise UsageError(f"{asker} works only inside a function that a pipeline is calling, such as a map.")
    return _current.scope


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
