"""Every rank's position in one state, for frameworks that keep only rank 0's."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from shardline.adapters.checkpoint import stored_ranks
from shardline.engine.merging import merge_states
from shardline.pipeline import Pipeline
from shardline.sources.errors import StateError, UsageError
from shardline.stages.launchers import distributed

VERSION = 2
_EACH = "the state of each process"


class AllRanks:
    """A pipeline whose `state_dict()` is that of all ranks, merged, and loads on any world size.

    Lightning, Accelerate and torch.distributed.checkpoint save rank 0's state and load it everywhere. That is enough
    for a countable pipeline. Give them any other inside this wrapper. Its `state_dict()` is a collective: all ranks
    must call it.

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
        """The merged state of all ranks, as plain JSON, and the same on each."""
        states = [self._pipeline.state_dict()]
        if dist := distributed():
            own, states = states[0], states * dist.get_world_size()
            dist.all_gather_object(states, own)
        # torch.distributed.checkpoint loads the keys that it finds here, so they must not depend on the world size.
        if count := stored_ranks():
            return {"version": VERSION, "ranks": [dict(states[0]) for _ in range(count)]}
        try:
            return {"version": VERSION, "ranks": [merge_states(states)]}
        except StateError:  # Each process has data of its own, or is a DataLoader's.
            return {"version": VERSION, "ranks": [states[0] | {"notes": [[_EACH, json.dumps(states)]]}]}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Go on from the state of all ranks, on any world size. `strict` is that of `Pipeline.load_state_dict`."""
        states = state_dict.get("ranks") if isinstance(state_dict, Mapping) else None
        if states is None:
            self._pipeline.load_state_dict(state_dict, strict)
            return
        if state_dict.get("version") not in (1, VERSION) or not isinstance(states, list) or not states:
            raise StateError(f"This is not a state of AllRanks in version {VERSION}. It is damaged, or newer.")
        states, dist = json.loads(dict(states[0].get("notes", ())).get(_EACH, "null")) or states, distributed()
        if dist and dist.get_world_size() == len(states):
            self._pipeline.load_state_dict(states[dist.get_rank()], strict)
            return
        with suppress(StateError):  # Version 1 lists the states. If they cannot be merged, the first may do.
            states = [merge_states(states)] if len(states) > 1 else states
        self._pipeline.load_state_dict(states[0], strict)
