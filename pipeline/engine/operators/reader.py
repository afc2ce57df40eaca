"""Who reads, and in which epoch and cycle."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardline.engine.ordering.carry import Carry
from shardline.engine.ordering.dealing import dealt_before, share
from shardline.engine.ordering.history import History
from shardline.engine.planning.plan import Plan
from shardline.engine.running.runtime import Runtime
from shardline.sources.hashing import Numbers
from shardline.stages.ranks import Layout


class Reader(NamedTuple):
    """One lane in one DataLoader worker. An operator passes it to its inputs, changed with `_replace`.

    Attributes:
        lane: Its number among `lanes`. Where a rank's lanes are merged, these are the rank and the world size.
        worker: The DataLoader worker's number among `workers`.
        span: If set, the (start, stop) of the lane's items that this worker is to give.
        rotation: The reader that is dealt the first item. It moves on, so that what is left over from several
            cycles or sources does not pile up on the same readers.
        loader_seed: Reshuffles within a rank's share, for DataLoader workers that never hear of an epoch.
        path: The mixed sources and the cycles that lead here.
        notes: JSON that mixtures save beside a position that is not countable.
        carry: What an earlier layout left, if this cycle was begun there and is not countable.
        following: Gives the reader that will read a source next, to read ahead for it.
        asks: If set, it gives the numbers of the samples that the source is to read, some at a time.
    """

    runtime: Runtime
    plan: Plan
    layout: Layout
    history: History
    epoch: int
    lane: int
    lanes: int
    worker: int = 0
    workers: int = 1
    span: tuple[int, int] | None = None
    rotation: int = 0
    loader_seed: int = 0
    path: tuple[int, ...] = ()
    notes: dict[str, Any] = {}  # noqa: RUF012
    following: Callable[[Reader], Reader] | None = None
    carry: Carry | None = None
    asks: Callable[[], Iterator[Numbers]] | None = None

    def alone(self) -> Reader:
        """The reader of the whole lane, as if there were no DataLoader workers."""
        return self._replace(worker=0, workers=1, span=None)

    def afresh(self) -> Reader:
        """The reader of all the data, whatever earlier layouts have delivered."""
        return self._replace(history=History(), carry=None, notes={}, following=None)

    @property
    def number(self) -> int:
        """This reader's number among `readers`."""
        return self.worker * self.lanes + self.lane

    @property
    def readers(self) -> int:
        """Lanes times workers."""
        return self.lanes * self.workers

    @property
    def first_item(self) -> int:
        """The first item that this reader gets, when items are dealt to all readers in turn."""
        return (self.number - self.rotation) % self.readers

    @property
    def lane_index(self) -> int:
        """How many lanes are dealt an item before this one."""
        return self.first_item % self.lanes

    @property
    def worker_index(self) -> int:
        """How many of the lane's workers are dealt an item before this one."""
        return self.first_item // self.lanes

    def share(self, total: int) -> int:
        """This reader's share of `total` items."""
        return share(total, self.first_item, self.readers)

    def piece(self, count: int) -> tuple[int, int]:
        """The (start, stop) that this worker gives of a lane's `count` items."""
        index = self.worker_index
        return self.span or (dealt_before(count, index, self.workers), dealt_before(count, index + 1, self.workers))
