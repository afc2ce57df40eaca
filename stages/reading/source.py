"""The stage that a pipeline starts with, and the stages that say how it is to be read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from shardline.sources.catalog import Catalog, Known
from shardline.sources.errors import UsageError
from shardline.sources.hashing import Numbers
from shardline.sources.limits import Limits
from shardline.sources.storage import Storage
from shardline.stages.core.context import Context
from shardline.stages.core.faults import OnError, check_on_error
from shardline.stages.core.stage import PipelineStage, check_count
from shardline.stages.core.watchdog import HANG_SECONDS, check_hang_seconds
from shardline.stages.planning.epoch import order_samples
from shardline.stages.planning.order import Order

if TYPE_CHECKING:
    from shardline.stages.reading.read import Read


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Source(PipelineStage):
    """A pipeline's first stage. A source of blocks defines `catalog`; any other, `flow` and `directed`.

    Attributes:
        seed: Fixes every order and random number of the pipeline.
        on_error: For the source, and the default for every later stage.
        limits: For the source and the decoders.
        hang_seconds: Work that stands still for so long is reported. None switches that off.
    """

    seed: int = 0
    on_error: OnError = "raise"
    limits: Limits = field(default=Limits())
    hang_seconds: float | None = field(default=HANG_SECONDS, repr=False)

    level = "lane"
    # False for a source that must be read in order by one reader.
    splittable: ClassVar[bool] = True
    # False for a source whose items cannot be had a second time.
    resumable: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("seed", self.seed, -(1 << 63))
        check_on_error(self.on_error)
        check_hang_seconds(self.hang_seconds)

    def storage_settings(self) -> dict[str, Any] | None:
        """The arguments of the `Storage` that the source reads through, or None if it is in memory."""
        return None

    def catalog(self, storage: Storage | None, known: Known | None, read: Read) -> Catalog:
        """List the data, using no more than `known`. `read` has the stages that direct the reading."""
        raise NotImplementedError

    def order(self, bounds: Numbers, catalog: Catalog, shuffled: bool, context: Context) -> Order:
        """The epoch's sample numbers, for a catalog with counts."""
        return order_samples(bounds, catalog.block, shuffled, context)

    def implied(self) -> tuple[Directive, ...]:
        """The directives that the source has unless they are written out."""
        return ()

    def directed(self, directives: tuple[Directive, ...]) -> PipelineStage:
        """The stage that is bound in place of the source and its directives."""
        from shardline.stages.reading.read import Read

        return Read(self, directives)


class Directive(PipelineStage):
    """A stage that directs the planner. Wherever it is written, it takes effect at the source."""

    def flow(self, upstream: Any, context: Context) -> Any:
        raise UsageError(f"{self!r} directs a source, and this pipeline has none that it can direct.")


@dataclass(frozen=True, eq=False, repr=False)
class ShuffleShards(Directive):
    """Shuffle the source's blocks by seed and epoch. See `Pipeline.shuffle_shards`."""

    enabled: bool = True


@dataclass(frozen=True, eq=False, repr=False)
class ResampleShards(Directive):
    """Draw shards with replacement, for ever. See `Pipeline.resample_shards`."""


@dataclass(frozen=True, eq=False, repr=False)
class SplitByWorker(Directive):
    """Divide a rank's share among its DataLoader workers. See `Pipeline.split_by_worker`."""

    enabled: bool = True
