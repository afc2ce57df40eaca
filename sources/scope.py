"""Which call of user code the engine is making on this thread, for the decoders that such code calls."""

from __future__ import annotations

import threading
from typing import Any, Protocol

from shardline.sources.limits import Limits


class Caller(Protocol):
    """What a decoder needs of `stages.base.randomness.Scope`."""

    limits: Limits

    def seed_for(self, decoder: Any, data: bytes) -> int:
        """The seed for one more call of such a decoder on `data`."""


class _Current(threading.local):
    scope: Caller | None = None


current = _Current()
