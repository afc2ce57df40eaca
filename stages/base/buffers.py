"""Memory for batches of images: decoders write into it, and the collate finds them in place."""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.hashing import Seeds
from shardline.sources.limits import Limits
from shardline.stages.base.items import Items

_MOST_IDLE = 4
_WORTH_KEEPING = 1 << 20


class BufferPool:
    """Large buffers, reused because faulting in fresh pages costs as much as the resize that fills them.

    A buffer comes back only when the last view of it is gone, so a batch that is kept is never overwritten.
    """

    def __init__(self) -> None:
        self._idle: deque[NDArray[np.uint8]] = deque(maxlen=_MOST_IDLE)

    def take(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """An uninitialised array."""
        size = math.prod(shape)
        if size < _WORTH_KEEPING:
            return np.empty(shape, np.uint8)
        try:
            while not size <= len(owner := self._idle.pop()) < 2 * size:
                pass
        except IndexError:
            owner = np.empty(size, np.uint8)
        # Behind a memoryview, NumPy makes every later view refer to `lease` and not to `owner`.
        lease = np.frombuffer(owner.data, np.uint8, size)
        weakref.finalize(lease, _give_back, weakref.ref(self._idle), owner).atexit = False
        return lease.reshape(shape)

    def clear(self) -> None:
        """Free the idle buffers. Those that are out are freed when they are dropped."""
        self._idle = deque(maxlen=_MOST_IDLE)


def _give_back(idle: weakref.ref[deque[NDArray[np.uint8]]], owner: NDArray[np.uint8]) -> None:
    if (buffers := idle()) is not None:
        buffers.append(owner)


class BatchBuffers:
    """The image buffers of one batch of `count` samples, which several threads fill.

    Attributes:
        vacant: The rows whose own sample was lost, so that its replacement may be copied there.
    """

    def __init__(self, pool: BufferPool, count: int) -> None:
        self._pool, self._count = pool, count
        self._arrays: dict[tuple[str, tuple[int, ...]], NDArray[np.uint8]] = {}
        self._lock = threading.Lock()
        self.vacant: Sequence[int] = ()

    def part(self, field: str, shape: tuple[int, ...], start: int, count: int) -> NDArray[np.uint8]:
        """Where `count` samples' images go."""
        with self._lock:
            if (field, shape) not in self._arrays:
                self._arrays[field, shape] = self._pool.take((self._count, *shape))
            return self._arrays[field, shape][start : start + count]

    def holding(self, images: Sequence[Any]) -> NDArray[np.uint8] | None:
        """The (N, H, W, C) array, if these (C, H, W) tensors are exactly its images, in order."""
        for array in self._arrays.values():
            if array.ndim == 4 and len(array) == len(images):
                (_, height, width, channels), (size, row, pixel, _) = array.shape, array.strides
                layout, start = ((channels, height, width), (1, row, pixel)), array.ctypes.data
                if all(
                    (image.data_ptr() == start + number * size and (image.shape, image.stride()) == layout)
                    or (number in self.vacant and image.shape == layout[0] and image.dtype == images[0].dtype)
                    for number, image in enumerate(images)
                ):
                    for number in self.vacant:
                        array[number] = images[number].permute(1, 2, 0).numpy()
                    return array
        return None


class Work(NamedTuple):
    """What `apply_all` gets beside the values. Members of a batch begin at `start` of its `buffers`."""

    seeds: Seeds
    labels: Any
    limits: Limits
    buffers: BatchBuffers | None = None
    start: int = 0

    def allocate(self, name: str, count: int, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """Memory for `count` images of the field `name`: in their batch, if all the values have one."""
        if self.buffers is None or count != len(self.seeds):
            return np.empty((count, *shape), np.uint8)
        return self.buffers.part(name, shape, self.start, count)


class Group(NamedTuple):
    """The members of a batch whose images were decoded into `buffers`, ready to be collated."""

    members: Items
    buffers: BatchBuffers
