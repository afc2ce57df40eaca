"""A little memory that a pipeline shares with its copies in DataLoader workers.

Persistent workers keep their first copy of a dataset, so the epoch must reach them some other way, and
their counts must come back.
"""

from __future__ import annotations

import os
import weakref
from multiprocessing import RawArray
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

_EPOCH, _EPOCH_WAS_SET, _WORKERS_RAN, _HEADER = range(4)
_SLOTS = 64

_living: weakref.WeakSet[Mailbox] = weakref.WeakSet()


class Mailbox:
    """Plain memory until a worker is about to be forked or spawned. `size` numbers come from each worker."""

    def __init__(self, size: int, header: Any = (0, 0, 0), shared: Any = None, owner: int = 0) -> None:
        self._size, self._shared, self._owner = size, shared, owner
        self._cells: NDArray[np.float64] = np.array(header, float) if shared is None else np.frombuffer(shared)
        _living.add(self)

    def share(self) -> None:
        """Move to shared memory of this process's own. A rank that was forked must not use its parent's."""
        if self._owner != os.getpid() and get_worker_info() is None:
            header, self._owner = self._cells[:_HEADER], os.getpid()
            self._shared = RawArray("d", _HEADER + _SLOTS * self._size)
            self._cells = np.frombuffer(self._shared)
            self._cells[:_HEADER] = header

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return Mailbox, (self._size, (self.epoch, self.epoch_was_set, 0))
        self.share()
        return Mailbox, (self._size, None, self._shared, self._owner)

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


def _share_all() -> None:
    for mailbox in list(_living):
        mailbox.share()


os.register_at_fork(before=_share_all)
