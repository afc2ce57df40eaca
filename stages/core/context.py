"""Everything that a stage may know when it is bound: which reader it serves, in which epoch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from shardline.sources.hashing import derive
from shardline.sources.limits import Limits
from shardline.stages.core.past import Past
from shardline.stages.planning.dealing import dealt_before, share

if TYPE_CHECKING:
    from shardline.stages.core.faults import OnError
    from shardline.stages.core.flow import Flow
    from shardline.stages.core.runtime import Runtime
    from shardline.stages.parallel import Parallel


class Layout(NamedTuple):
    """How an epoch is divided. `nodes` is above 1 only if each node keeps to its own shards."""

    world_size: int = 1
    lanes: int = 1
    nodes: int = 1


@dataclass(frozen=True)
class Context:
    """One reader's place in one epoch. A stage passes it upstream, changed with `but`.

    Attributes:
        group: The process group of the ranks, if the user gave one.
        lane: This reader's number among `lanes`. After a rank's lanes are merged, they are the
            rank and the world size.
        in_lane: Whether a later stage has split the rank into its lanes.
        worker: The DataLoader worker's number among `workers`.
        span: If set, the (start, stop) of the lane's items that this worker is to give.
        turn: The reader that is dealt the first item. It rotates, so that what is left over from
            several passes or sources does not pile up on the same readers.
        salt: Reshuffles within a rank's share, for DataLoader workers that never hear of an epoch.
        path: The sources and cycles that lead here. With `place`, it names the flow in its epoch.
        place: How many stages before this one fix the order.
        depth: How many per-sample stages lie between this one and the source. It sets their seeds apart.
        generation: How many layouts this epoch has had before this one.
        notes: JSON that is saved with a position that is not countable, under `name`.
        following: Gives the context in which a source will be read next, to read ahead into it.
        at_source: Wraps each source's flow, for a later stage that sets the samples' seeds and labels.
        parallel: The stage that covers this one.
        demand: How many items a later stage takes at a time.
        shuffled: Whether a later stage shuffles.
        settings_before: The `setting` of each earlier stage.
        dry: Yield where samples are, not samples.
        strict: Bind as if no error were skipped.
    """

    runtime: Runtime
    layout: Layout = field(default_factory=Layout)
    group: Any = None
    lane: int = 0
    lanes: int = 1
    in_lane: bool = False
    worker: int = 0
    workers: int = 1
    span: tuple[int, int] | None = None
    turn: int = 0
    seed: int = 0
    epoch: int = 0
    salt: int = 0
    path: tuple[int | str, ...] = ()
    place: int = 0
    depth: int = 0
    past: Past = field(default_factory=Past)
    generation: int = 0
    notes: dict[str, Any] = field(default_factory=dict)
    following: Callable[[Context], Context] | None = None
    at_source: Callable[[Flow], Flow] | None = None
    parallel: Parallel | None = None
    demand: int = 1
    shuffled: bool = False
    settings_before: Any = None
    on_error: OnError = "raise"
    limits: Limits = field(default_factory=Limits)
    dry: bool = False
    strict: bool = False

    def but(self, **changes: Any) -> Context:
        """A copy with some attributes changed."""
        return replace(self, **changes)

    def alone(self) -> Context:
        """The context of the whole lane, as if there were no DataLoader workers."""
        return self.but(worker=0, workers=1, span=None)

    @property
    def reader(self) -> int:
        """This reader's number among `readers`."""
        return self.worker * self.lanes + self.lane

    @property
    def readers(self) -> int:
        """Lanes times workers."""
        return self.lanes * self.workers

    @property
    def seat(self) -> int:
        """When this lane's turn comes, among the lanes."""
        return (self.lane - self.turn) % self.lanes

    @property
    def worker_seat(self) -> int:
        """When this worker's turn comes, among the lane's workers."""
        return (self.reader - self.turn) % self.readers // self.lanes

    @property
    def name(self) -> str:
        """Names this stage's flows in the epoch: the same for every reader."""
        return "/".join(map(str, (*self.path, self.place)))

    def share(self, total: int) -> int:
        """This reader's share of `total` items."""
        return share(total, (self.reader - self.turn) % self.readers, self.readers)

    def piece(self, count: int) -> tuple[int, int]:
        """The (start, stop) that this worker gives of a lane's `count` items."""
        seat = self.worker_seat
        return self.span or (
            dealt_before(count, seat, self.workers),
            dealt_before(count, seat + 1, self.workers),
        )

    def common_seed(self, *parts: int | str) -> int:
        """A seed for this stage and epoch on which all readers agree."""
        return derive(self.seed, self.epoch, *self.path, self.place, *parts)

    def own_seed(self, *parts: int | str) -> int:
        """A seed for this stage and epoch that is this reader's alone."""
        return self.common_seed(self.salt, self.lane, self.worker, *parts)
