"""Every rank's position in one state, for frameworks that keep only rank 0's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from shardline.pipeline import Pipeline
from shardline.sources.errors import StateError, UsageError
from shardline.stages.launchers import distributed

VERSION = 1


class AllRanks:
    """A pipeline whose `state_dict()` holds the positions of all ranks.

    Lightning and Accelerate save rank 0's state and load it everywhere. That is enough for a countable
    pipeline. Give them any other inside this wrapper. Its `state_dict()` is a collective: all ranks must call it.

    >>> batches = sl.trainers.AllRanks(sl.shards("data/train-{0000..0003}.tar", index=False).batched(64))
    >>> first = next(iter(batches))
    >>> batches.load_state_dict(batches.state_dict())
    >>> sum(1 for _ in batches)
    3
    """

    batch_sampler = None  # Lightning reads it from whatever has a sampler.

    def __init__(self, pipeline: Pipeline) -> None:
        if not isinstance(pipeline, Pipeline):
            raise UsageError(f"AllRanks takes a pipeline, not a {type(pipeline).__name__}.")
        self._pipeline = pipeline

    def __iter__(self) -> Iterator[Any]:
        return iter(self._pipeline)

    def __len__(self) -> int:
        return len(self._pipeline)

    def __bool__(self) -> bool:
        return True

    @property
    def sampler(self) -> AllRanks:
        """See `Pipeline.sampler`."""
        return self

    @property
    def epoch(self) -> int:
        """See `Pipeline.epoch`."""
        return self._pipeline.epoch

    def set_epoch(self, epoch: int) -> None:
        """See `Pipeline.set_epoch`."""
        self._pipeline.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The states of all ranks, as plain JSON, and the same on each."""
        states = [self._pipeline.state_dict()]
        if dist := distributed():
            own, states = states[0], states * dist.get_world_size()
            dist.all_gather_object(states, own)
        return {"version": VERSION, "ranks": states}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load this rank's own state. On another world size that is rank 0's, if the pipeline accepts it."""
        states = state_dict.get("ranks") if isinstance(state_dict, Mapping) else None
        if states is None:
            self._pipeline.load_state_dict(state_dict)
            return
        if state_dict.get("version") != VERSION or not isinstance(states, list) or not states:
            raise StateError(f"This is not a state of AllRanks in version {VERSION}. It is damaged, or newer.")
        dist = distributed()
        self._pipeline.load_state_dict(states[dist.get_rank() if dist and dist.get_world_size() == len(states) else 0])
