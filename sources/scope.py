"""Which call of user code the engine is making on this thread, and the global generators that such code draws from."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from shardline.sources.limits import Limits


class Caller(Protocol):
    """What decoders and lazy files need of `stages.base.randomness.Scope`."""

    limits: Limits
    seeds_globals: bool
    lenders: Any

    def seed_for(self, decoder: Any, data: Any) -> int:
        """The seed for one more call of such a decoder on `data`."""


class _Current(threading.local):
    scope: Caller | None = None


current = _Current()


class GlobalGenerators:
    """Those of `random`, NumPy, and torch on the CPU."""

    def __init__(self) -> None:
        import torch

        self._torch = torch.default_generator

    def seed(self, seed: int) -> None:
        """All three are Mersenne Twisters: one seed for them all would give one stream."""
        random.seed(seed)
        np.random.seed(seed >> 32)
        self._torch.manual_seed(seed & 0xFFFFFFFF)

    def states(self) -> Any:
        """What `restore` takes."""
        return random.getstate(), np.random.get_state(legacy=False), self._torch.get_state()

    def restore(self, states: Any) -> None:
        """Go back to earlier states."""
        random.setstate(states[0])
        np.random.set_state(states[1])
        self._torch.set_state(states[2])


@contextmanager
def globals_seeded(seed: int) -> Iterator[None]:
    """Let the global generators follow `seed` for a while, unless that would disturb another thread's draws."""
    if not (current.scope.seeds_globals if current.scope else threading.current_thread() is threading.main_thread()):
        yield
        return
    generators = GlobalGenerators()
    states = generators.states()
    generators.seed(seed)
    try:
        yield
    finally:
        generators.restore(states)
