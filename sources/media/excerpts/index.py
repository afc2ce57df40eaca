"""What is remembered of a sound file, so that any part of it can be decoded alone."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from shardline.sources.limits import Limits
from shardline.sources.storage.lazy import Encoded

Samples = NDArray[np.float32]
"""As (time, channels)."""


class Irregular(Exception):
    """Seeking might give other samples than a whole decode. The message says why, as a clause about the file."""


class Index(Protocol):
    """The facts of a whole decode, found without making one."""

    rate: int
    channels: int
    length: int
    nbytes: int

    def read(self, data: Encoded, first: int, stop: int, limits: Limits) -> Samples:
        """The samples `[first, stop)` of a whole decode, where `0 <= first < stop <= length`."""
        ...
