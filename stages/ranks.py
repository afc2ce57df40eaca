"""Which rank this process is."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.stages.base.arguments import check_count
from shardline.stages.base.source import Directive
from shardline.stages.base.stage import PipelineStage
from shardline.stages.launchers import all_ranks, distributed, launched, ranks_on_node


class Layout(NamedTuple):
    """How an epoch is divided. `nodes` is above 1 only if each node keeps to its own shards."""

    world_size: int = 1
    lanes: int = 1
    nodes: int = 1


@dataclass(frozen=True, eq=False, repr=False)
class SplitByRank(Directive):
    """Divide each epoch among the ranks. See `Pipeline.split_by_rank`."""

    enabled: bool = True
    rank: int | None = None
    world_size: int | None = None
    lanes: int | None = None
    group: Any = field(default=None, repr=False)
    nodes: int | bool = False
    elastic: bool = False

    def __post_init__(self) -> None:
        if (self.rank is None) != (self.world_size is None) and self.world_size != 1:
            raise UsageError("Give both rank= and world_size=, or neither, to have them found.")
        if self.world_size is not None:
            if self.group is not None:
                raise UsageError("Give group=, or rank= and world_size=, but not both.")
            _check(self.rank or 0, self.world_size)
        check_count("lanes", 1 if self.lanes is None else self.lanes)
        if self.elastic and (self.lanes is None or self.nodes):
            raise UsageError(
                "elastic=True needs lanes=, a multiple of the usual world sizes, and does not go with nodes=."
            )

    def find(self) -> tuple[int, Layout]:
        """This process's rank, and the layout of all."""
        rank, world_size = self._place()
        _check(rank, world_size)
        lanes = int(self.lanes or world_size)
        if lanes % world_size and self.elastic:
            lanes = world_size * max(round(lanes / world_size), 1)
            warnings.warn(
                f"The world size, {world_size}, does not divide lanes={self.lanes}, so this run has {lanes} lanes. "
                "No sample is lost or repeated, but the batches are others than on a world size that does.",
                ShardlineWarning,
                stacklevel=1,
            )
        if lanes % world_size:
            raise UsageError(f"lanes={lanes} is not a multiple of the world size, {world_size}. Make it one.")
        nodes = int(self.nodes or 1) if self.enabled else 1
        if self.nodes is True and world_size > 1:
            if (local := ranks_on_node()) is None:
                raise UsageError("The launcher does not say how many ranks a node has. Pass nodes=<their number>.")
            nodes = min(max(max(all_ranks(), world_size) // local[0], 1), world_size)
        if world_size % nodes:
            raise UsageError(f"{world_size} ranks do not divide among nodes={nodes}.")
        return rank, Layout(world_size, lanes, nodes)

    def _place(self) -> tuple[int, int]:
        if not self.enabled:
            return 0, 1
        if self.world_size is not None:
            return int(self.rank or 0), int(self.world_size)
        if dist := distributed():
            return dist.get_rank(self.group), dist.get_world_size(self.group)
        if self.group is not None:
            raise UsageError("group= was given, but torch.distributed is not initialised in this process.")
        rank, world_size, launcher = launched()
        if launcher and launcher.scheduler and world_size > 1:
            warnings.warn(
                f"This process reads one share in {world_size} of the data, because {launcher.scheduler}'s "
                f"{launcher.world_size} says so. If the other tasks do not read the rest, use .split_by_rank(False). "
                "If they do, pass rank= and world_size=, or initialise torch.distributed first.",
                ShardlineWarning,
                stacklevel=1,
            )
        return rank, world_size

    def pinned(self) -> SplitByRank:
        """The same split for a helper process, which has no process group to ask."""
        rank, layout = self.find()
        return replace(self, rank=rank, world_size=layout.world_size, group=None, nodes=layout.nodes)


@dataclass(frozen=True, eq=False, repr=False)
class ExpectRanks(PipelineStage):
    """Refuse to run on another world size than the one that a config's batch size was worked out for."""

    world_size: int

    def signature(self) -> None:
        return None


def _check(rank: int, world_size: int) -> None:
    check_count("world_size", world_size)
    check_count("rank", rank, 0)
    if rank >= world_size:
        raise UsageError(f"Rank {rank} does not exist in a world of size {world_size}.")
