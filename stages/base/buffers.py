"""Memory for batches of images: decoders write into it, and the collate finds them in place."""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.codecs.stacks import Form, Room, Row, Stack
from shardline.sources.hashing import Seeds
from shardline.sources.limits import Limits
from shardline.stages.base.items import Items, PlannedLabel

_MOST_IDLE = 4
_WORTH_KEEPING = 1 << 20


class BufferPool:
    """Large buffers, reused because faulting in fresh pages costs as much as the resize that fills them.

    A buffer comes back only when the last view of it is gone, so a batch that is kept is never overwritten.
    """

    def __init__(self) -> None:
        self._idle: deque[NDArray[np.uint8]] = deque(maxlen=_MOST_IDLE)

    def take(self, shape: tuple[int, ...], dtype: type = np.uint8) -> NDArray[Any]:
        """An uninitialised array."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _WORTH_KEEPING:
            return np.empty(shape, dtype)
        owner = self._reused(size)
        # Behind a memoryview, NumPy makes every later view refer to `lease` and not to `owner`.
        lease = np.frombuffer(owner.data, np.uint8, size)
        weakref.finalize(lease, _give_back, weakref.ref(self._idle), owner).atexit = False
        return lease.view(dtype).reshape(shape)

    def _reused(self, size: int) -> NDArray[np.uint8]:
        """An idle buffer that fits, or a new one. Those that do not fit stay, for a batch's other views."""
        with suppress(IndexError):
            for _ in range(len(self._idle)):
                if size <= len(owner := self._idle.pop()) < 2 * size:
                    return owner
                self._idle.appendleft(owner)
        return np.empty(size, np.uint8)

    def expect(self, stacks: int) -> None:
        """Keep enough idle buffers for batches that have so many."""
        if stacks + _MOST_IDLE - 1 > (self._idle.maxlen or 0):
            self._idle = deque(maxlen=stacks + _MOST_IDLE - 1)

    def clear(self) -> None:
        """Free the idle buffers. Those that are out are freed when they are dropped."""
        self._idle = deque(maxlen=_MOST_IDLE)


def _give_back(idle: weakref.ref[deque[NDArray[np.uint8]]], owner: NDArray[np.uint8]) -> None:
    if (buffers := idle()) is not None:
        buffers.append(owner)


class BatchBuffers:
    """The stacks of one batch of `count` samples, which several threads fill.

    Attributes:
        unfinished: Whether normalising is left to a `to_device` that follows.
        vacant: The rows whose own sample was lost, so that its replacement may be copied there.
    """

    def __init__(self, pool: BufferPool, count: int, unfinished: bool = False) -> None:
        self._pool, self._count, self.unfinished = pool, count, unfinished
        self.stacks: dict[Hashable, Stack] = {}
        self._sounds: dict[Hashable, NDArray[np.float32]] = {}
        self._lock = threading.Lock()
        self.vacant: Sequence[int] = ()

    def stack(self, name: Hashable, form: Form) -> Stack:
        """Where the images with this name and form go."""
        with self._lock:
            if (name, form) not in self.stacks:
                self.stacks[name, form] = Stack.empty(self._count, form, self.unfinished, self._pool.take)
                self._pool.expect(len(self.stacks))
            return self.stacks[name, form]

    def sounds(self, name: Hashable, width: int) -> NDArray[np.float32]:
        """Where the sounds with this name go, each at the start of its row, in a batch that is padded to `width`."""
        with self._lock:
            if name not in self._sounds:
                self._sounds[name] = self._pool.take((self._count, width), np.float32)
            return self._sounds[name]

    def padded(self, rows: Sequence[NDArray[Any]], shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
        """Memory for rows that are to be padded: that which they were decoded into, if it has the right shape."""
        for name, array in self._sounds.items():
            fits = len(array) == shape[0] and array.size == math.prod(shape) and array.dtype == dtype
            if fits and any(map(np.may_share_memory, rows, array)):
                return self._sounds.pop(name).reshape(shape)
        return self._pool.take(shape, dtype)

    def whole(self, rows: Sequence[Row]) -> Stack | None:
        """The stack, if these are exactly its images, in order, once the vacant rows are filled."""
        stack = rows[0].stack
        strays = [(number, row) for number, row in enumerate(rows) if row.number != number or row.stack is not stack]
        if len(rows) != self._count or any(row.stack is not stack or n not in self.vacant for n, row in strays):
            return None
        for number, row in strays:
            stack.array[number] = stack.array[row.number]
            stack.patches[number] = stack.patches.get(row.number, [])
        return stack


class _RoomInBatch(Room):
    def __init__(self, buffers: BatchBuffers, name: Hashable, start: int, width: int) -> None:
        self._buffers, self._name, self._start, self._width = buffers, name, start, width

    def sound(self, number: int, length: int) -> NDArray[np.float32]:
        if length > self._width:
            return super().sound(number, length)
        return self._buffers.sounds(self._name, self._width)[self._start + number, :length]

    def stack(self, count: int, form: Form, view: int) -> tuple[Stack, int]:
        return self._buffers.stack((self._name, view), form), self._start

    def values(self, stack: Stack, rows: range) -> list[Row]:
        return [Row(stack, number) for number in rows]


class Work(NamedTuple):
    """What `apply_all` gets beside the values.

    It has `buffers` if the values are members of a batch, from its row `start` on, and nothing but the default collate
    will look at their images. `call` then tells this use of a stage from others on the same batch.
    """

    seeds: Seeds
    labels: Any
    limits: Limits
    buffers: BatchBuffers | None = None
    start: int = 0
    call: Hashable = 0

    def part(self, start: int, stop: int) -> Work:
        """That for some of the values."""
        return self._replace(seeds=self.seeds[start:stop], labels=self.labels[start:stop], start=self.start + start)

    def room(self, name: str, count: int) -> Room:
        """For `count` images of the field `name`: in their batch, if all the values have one."""
        if self.buffers is None or count != len(self.seeds):
            return Room()
        form = self.labels[0].form if isinstance(self.labels[0], PlannedLabel) else None
        return _RoomInBatch(self.buffers, (self.call, name), self.start, form if isinstance(form, int) else 0)


class Group(NamedTuple):
    """The members of a batch whose images were decoded into `buffers`, ready to be collated."""

    members: Items
    buffers: BatchBuffers
