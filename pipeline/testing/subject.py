"""The pipeline under test: how to build it, read it, and judge what it gave."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from shardline.engine.driver import Driver
from shardline.engine.planning.promises import RESHARD
from shardline.pipeline import Pipeline, assembly_of
from shardline.sources.errors import ShardlineError, UsageError
from shardline.stages.batch import Collating, Unbatch
from shardline.stages.collate import PAD, uncollate
from shardline.testing.frozen import freeze, show

_MOST_ITEMS = 20_000


class BrokenPromise(AssertionError):
    """A pipeline failed a check. `check` is the check's name; the message says where and how."""

    check: str = ""


class Step(NamedTuple):
    """One item that a pipeline gave, and the samples in it."""

    item: Hashable
    samples: list[Hashable]


@dataclass
class Subject:
    """The arguments of `check`, and the unbroken passes that the checks compare with."""

    make: Callable[..., Pipeline]
    expected: Counter[Hashable] | None
    samples: Callable[[Any], Iterable[Any]] | None
    drops: bool
    repeats: bool
    resumable: bool
    splittable: bool
    world_sizes: Sequence[int]
    _passes: dict[tuple[int, int, int], list[Step]] = field(default_factory=dict)

    def build(self, rank: int = 0, world_size: int = 1, epoch: int | None = None) -> Pipeline:
        """A new pipeline."""
        pipeline = self.make(rank=rank, world_size=world_size)
        if not isinstance(pipeline, Pipeline):
            raise UsageError(f"make(rank=, world_size=) must return a Pipeline, not a {type(pipeline).__name__}.")
        if epoch is not None:
            pipeline.set_epoch(epoch)
        return pipeline

    def read(self, pipeline: Pipeline, items: Iterable[Any] | None = None) -> list[Step]:
        """A whole pass over `pipeline`, or over `items` that come from it."""
        samples, steps = self.samples or _default_samples(pipeline), []
        try:
            for item in pipeline if items is None else items:
                steps.append(Step(freeze(item), [freeze(sample) for sample in samples(item)]))
                if len(steps) > _MOST_ITEMS:
                    raise UsageError(
                        f"The pipeline gave over {_MOST_ITEMS:,} items. Check it on a few dozen samples, "
                        "and end an endless one with .with_epoch(n)."
                    )
        finally:
            pipeline.close()
        return steps

    def unbroken(self, rank: int = 0, world_size: int = 1, epoch: int = 0) -> list[Step]:
        """What a rank gives when nothing disturbs it."""
        if (key := (rank, world_size, epoch)) not in self._passes:
            with at(f"rank {rank} of {world_size} in epoch {epoch}"):
                self._passes[key] = self.read(self.build(*key))
        return self._passes[key]

    def can_be_dealt_afresh(self) -> bool:
        """Whether its plan promises that of the rest of an epoch."""
        driver = Driver(assembly_of(self.build()))
        return driver.plan(driver.fresh(0).layout).root.promises.holds(RESHARD)

    def states(self, rank: int, world_size: int) -> list[dict[str, Any]]:
        """The state, by way of JSON, before the first item, after each, and after the loop."""
        pipeline = self.build(rank, world_size)
        try:
            return [saved(pipeline), *(saved(pipeline) for _ in pipeline), saved(pipeline)]
        finally:
            pipeline.close()

    def covers(self, steps: Iterable[Step], epoch: int = 0) -> None:
        """Fail unless these steps hold every sample once, as far as the pipeline is meant to."""
        got = _count(steps)
        wanted = _count(self.unbroken(epoch=epoch)) if self.expected is None else self.expected
        # A lone reader that drops samples does not show all that there are.
        whole = self.expected is not None or not self.drops
        faults = {
            "lost": [] if self.drops else [s for s in wanted if got[s] < (1 if self.repeats else wanted[s])],
            "repeated": [] if self.repeats else [s for s in got if got[s] > max(wanted[s], 1)],
            "not expected": [s for s in got if s not in wanted] if whole else [],
        }
        if found := [f"{len(some)} {how}, such as {show(some[0])}" for how, some in faults.items() if some]:
            raise BrokenPromise(f"of {wanted.total()} samples, {'; '.join(found)}")
        if wanted and not got:
            raise BrokenPromise("no sample came at all")


def saved(pipeline: Pipeline) -> dict[str, Any]:
    """The pipeline's state, as a checkpoint file would give it back."""
    state: dict[str, Any] = json.loads(json.dumps(pipeline.state_dict()))
    return state


def same(got: Sequence[Step], wanted: Sequence[Step], first: int = 0) -> None:
    """Fail unless two passes gave the same items. They begin at step `first`."""
    for number, (ours, theirs) in enumerate(zip_longest(got, wanted), first):
        if ours is None or theirs is None or ours.item != theirs.item:
            ours, theirs = ("the end" if step is None else show(step.item) for step in (ours, theirs))
            raise BrokenPromise(f"step {number} is {ours}, and in a plain pass it is {theirs}")


@contextmanager
def at(where: str) -> Iterator[None]:
    """Say where a failure happened, whether a check or the pipeline raised it."""
    try:
        yield
    except BrokenPromise as error:
        raise BrokenPromise(f"{where}: {error}") from error.__cause__
    except Exception as error:
        raise BrokenPromise(f"{where}: it raised {type(error).__name__}: {error}") from error


def _count(steps: Iterable[Step]) -> Counter[Hashable]:
    return Counter(sample for step in steps for sample in step.samples)


def _default_samples(pipeline: Pipeline) -> Callable[[Any], Iterable[Any]]:
    last = next((stage for stage in reversed(pipeline.stages) if isinstance(stage, (Collating, Unbatch))), None)

    def samples(item: Any) -> Iterable[Any]:
        try:
            members = uncollate(item) if isinstance(last, Collating) else [item]
        except ShardlineError as error:
            raise UsageError(f"check cannot split a batch ({error}) Pass samples=, a function that does.") from error
        if isinstance(item, tuple) and getattr(last, "pad", False) is True:
            members = [member[0] if len(member) == 2 else member[:-1] for member in members if not member[-1]]
        for member in members:
            if not isinstance(member, Mapping):
                yield member
            elif not member.get(PAD, False):
                yield member.get("__key__", {name: value for name, value in member.items() if name != PAD})

    return samples
