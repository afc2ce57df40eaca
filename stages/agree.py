"""Making ranks agree on the end of an epoch whose length is unknown."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Literal

from shardline.sources.errors import ShardlineError, UsageError
from shardline.stages.collate import marked
from shardline.stages.core.context import Context
from shardline.stages.core.flow import Chunk, Chunks, Flow, Mark, Position
from shardline.stages.core.items import Items, as_list
from shardline.stages.core.stage import PipelineStage, Upstream, check_choice
from shardline.stages.reading.ranks import distributed


@dataclass(frozen=True, eq=False, repr=False)
class EndTogether(PipelineStage):
    """End every rank's epoch at the same step. See `Pipeline.end_together`."""

    until: Literal["first", "last"] = "first"
    timeout: float = 600.0

    level = "rank"

    def __post_init__(self) -> None:
        check_choice("until", self.until, ("first", "last"))

    def signature(self) -> str:
        return f"EndTogether({self.until!r})"

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        return _Together(upstream, self, context)


class _Together(Flow):
    """A position is [upstream's, upstream's before its latest item]."""

    even = True

    def __init__(self, upstream: Upstream, stage: EndTogether, context: Context) -> None:
        self._bind, self._upstream, self._stage, self._context = upstream, upstream(context), stage, context

    def chunks(self, at: Position) -> Chunks:
        position, before = at or (None, None)
        latest: Mark = partial(_given, before)
        filler = None
        with self._upstream.open(position) as stream:
            while True:
                mark, chunk = stream.mark, stream.pull(1)
                ready = self._ranks_with_an_item(chunk is not None)
                if ready < (self._context.lanes if self._stage.until == "first" else 1):
                    return
                if chunk:
                    items, latest = chunk.items, mark
                else:
                    filler = filler or self._filler(latest())
                    items = filler.holding(copy.deepcopy(filler.values))
                if self._stage.until == "last":
                    items = items.holding([marked(as_list(items.values)[0], chunk is None)])
                yield Chunk(items, partial(_after, stream.mark, latest))

    def _filler(self, latest: Position) -> Items:
        """This rank's last item, read again, or another rank's first if it had none."""
        others = (self._bind(self._context.but(lane=rank)) for rank in range(self._context.lanes))
        with self._upstream.open(latest) as stream:
            items = stream.take(1)
        while not items:
            with next(others).open() as stream:
                items = stream.take(1)
        return items

    def _ranks_with_an_item(self, mine: bool) -> int:
        import torch

        if self._context.lanes == 1:
            return int(mine)
        dist, group = distributed(), self._context.group
        if torch.utils.data.get_worker_info():
            raise UsageError("end_together cannot run in a DataLoader's worker. Use .parallel() in their place.")
        if dist is None or dist.get_world_size(group) != self._context.lanes:
            raise UsageError(
                f"end_together needs a process group of the {self._context.lanes} ranks that share the data. "
                "Call torch.distributed.init_process_group first, and pass group= if they are not all the ranks."
            )
        backend = str(dist.get_backend(group))
        votes = torch.tensor([int(mine)], device="cuda" if "nccl" in backend and "gloo" not in backend else "cpu")
        try:
            dist.all_reduce(votes, group=group, async_op=True).wait(timedelta(seconds=self._stage.timeout))
        except RuntimeError as error:
            raise ShardlineError(
                f"end_together lost a rank, or did not hear from every rank within {self._stage.timeout:g} s. One "
                "has failed, or has left its loop early; every rank must take the same steps."
            ) from error
        return int(votes.item())


def _given(position: Any) -> Position:
    return position


def _after(now: Mark, latest: Mark, taken: int) -> Position:
    return [now(), latest()]
