"""A little memory that a pipeline shares with its copies in DataLoader workers.

Persistent workers keep their first copy of a dataset, so the epoch must reach them some other way, and
their counts must come back.
"""

from __future__ import annotations

import os
import weakref
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import BufferWrapper
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

_EPOCH, _EPOCH_WAS_SET, _WORKERS_RAN, _PASS, _PASS_EPOCH, _PASS_WAS_SET, _HEADER = range(7)
_SLOTS = 64

_living: weakref.WeakSet[Mailbox] = weakref.WeakSet()


class Mailbox:
    """Plain memory until a worker is about to be forked or spawned. `size` numbers come from each worker."""

    def __init__(self, size: int, posted: tuple[int, bool] = (0, False), shared: Any = None, owner: int = 0) -> None:
        self._size, self._shared, self._owner = size, shared, owner
        # The last post of this process, or of its parent until the worker was started.
        self._posted: tuple[int, bool] | None = posted
        self._cells = _view(shared) if shared else np.array([*posted, *[0] * (_HEADER - 2)], float)
        _living.add(self)

    def share(self) -> None:
        """Move to shared memory of this process's own. A rank that was forked must not use its parent's."""
        if self._owner != os.getpid() and get_worker_info() is None:
            header, self._owner = self._cells[:_HEADER], os.getpid()
            self._shared = BufferWrapper(8 * (_HEADER + _SLOTS * self._size))
            self._cells = _view(self._shared)
            self._cells[:_HEADER], self._cells[_HEADER:] = header, 0

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return Mailbox, (self._size, (self.epoch, self.epoch_was_set))
        self.share()
        return Mailbox, (self._size, (self.epoch, self.epoch_was_set), self._shared, self._owner)

    def _own(self) -> NDArray[np.float64]:
        if self._shared is not None:
            self.share()
        return self._cells

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return int(self._own()[_EPOCH])

    @property
    def epoch_was_set(self) -> bool:
        """Whether `set_epoch` was ever called."""
        return bool(self._own()[_EPOCH_WAS_SET])

    def post_epoch(self, epoch: int, explicit: bool = False) -> None:
        """Set the epoch of the next pass, here and in the workers."""
        cells = self._own()
        cells[_EPOCH], cells[_EPOCH_WAS_SET] = epoch, explicit or cells[_EPOCH_WAS_SET]
        self._posted = epoch, bool(cells[_EPOCH_WAS_SET])

    def epoch_of_pass(self, name: int) -> tuple[int, bool]:
        """In a worker: `epoch` and `epoch_was_set` for the pass that it begins, the same for all its workers.

        They begin at different moments, and `set_epoch` may come between. So a first pass has the epoch in which
        the workers were started, and a later one the epoch that its quickest worker found.
        """
        cells, posted, self._posted = self._cells, self._posted, None
        if posted is not None:
            cells[_PASS] = -1
            return posted
        if cells[_PASS] != name:
            cells[_PASS_EPOCH], cells[_PASS_WAS_SET], cells[_PASS] = cells[_EPOCH], cells[_EPOCH_WAS_SET], name
        return int(cells[_PASS_EPOCH]), bool(cells[_PASS_WAS_SET])

    @property
    def workers_ran(self) -> bool:
        """Whether the latest pass was made by workers."""
        return bool(self._own()[_WORKERS_RAN])

    @workers_ran.setter
    def workers_ran(self, ran: bool) -> None:
        self._own()[_WORKERS_RAN] = ran

    def post_counts(self, worker: int, counts: NDArray[np.float64]) -> None:
        """Add to a worker's counts."""
        if self._shared is not None:
            self._cells[_HEADER:].reshape(_SLOTS, -1)[worker % _SLOTS] += counts

    def counts(self) -> NDArray[np.float64]:
        """The sum of all workers' counts."""
        total: NDArray[np.float64] = self._own()[_HEADER:].reshape(-1, self._size).sum(axis=0)
        return total


def _view(shared: BufferWrapper) -> NDArray[np.float64]:
    return np.frombuffer(shared.create_memoryview())


def _share_all() -> None:
    for mailbox in list(_living):
        mailbox.share()


os.register_at_fork(before=_share_all)
