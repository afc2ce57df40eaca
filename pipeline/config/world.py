"""The guard of a global batch size."""

from __future__ import annotations

from dataclasses import dataclass

from shardline.sources.errors import UsageError
from shardline.stages.core.context import Context
from shardline.stages.core.flow import Flow
from shardline.stages.core.stage import PipelineStage, Upstream


@dataclass(frozen=True, eq=False, repr=False)
class ExpectRanks(PipelineStage):
    """Refuse to run on another world size than the one that the batch size was worked out for."""

    world_size: int

    takes_span = True

    def signature(self) -> None:
        return None

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        # A strict context may replay the part of an epoch that ran on an earlier world size.
        if context.layout.world_size != self.world_size and not context.strict:
            raise UsageError(
                f"global_batch_size was divided for a world size of {self.world_size}, and now it is "
                f"{context.layout.world_size}. Call from_config after torch.distributed is initialised."
            )
        return upstream(context)
