"""A list of stages, each of which is given the iterator of the one before."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from shardline.sources.errors import UsageError
from shardline.webdataset import filters, shardlists
from shardline.webdataset.currying import FilterFunction
from shardline.webdataset.reading import Foreseeable
from shardline.webdataset.utils import PipelineStage, passes

P = TypeVar("P", bound="DataPipeline")

_QUIET_TYPES = (shardlists.SimpleShardList, shardlists.ResampledShards, shardlists.MultiShardSample, filters.detshuffle)
_QUIET_FUNCTIONS = (shardlists.split_by_node, shardlists.split_by_worker, shardlists.single_node_only)


def _is_quiet(stage: Any) -> bool:
    """Whether running the stage early cannot be seen: it calls no user's code and shares no generator."""
    if isinstance(stage, FilterFunction):
        own_generator = stage.f is filters._shuffle and len(stage.args) < 3 and stage.kw.get("rng") is None
        return own_generator or stage.f in (islice, shardlists.resampled_)
    return type(stage) in _QUIET_TYPES or any(stage is function for function in _QUIET_FUNCTIONS)


@cache
def _sized(base: Any) -> Any:
    """The subclass with a length. Trainers ask `hasattr(dataset, "__len__")`, so the base must have none."""
    methods = {
        "__len__": lambda self: self.size,
        "__reduce_ex__": lambda self, protocol: (_new_sized, (base,), self.__dict__),
        "_has_length": True,
    }
    return type(base.__name__, (base,), methods)


def _new_sized(base: Any) -> Any:
    return object.__new__(_sized(base))


def add_length_method(obj: Any) -> Any:
    """Make `len(obj)` give `obj.size`."""
    if not getattr(obj, "_has_length", False):
        obj.__class__ = _sized(obj.__class__)
    return obj


class DataPipeline(IterableDataset[Any], PipelineStage):
    """A source and its stages: functions of an iterator, or `PipelineStage`s. Lists are flattened, None left out.

    `append`, `with_epoch`, `with_length` and `repeat` change the pipeline; `compose` makes a new one.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.pipeline = [s for arg in args if arg is not None for s in (arg if isinstance(arg, list) else [arg])]
        self.length, self.repetitions, self.nsamples = -1, 1, -1

    def invoke(self, f: Any, *args: Any, **kwargs: Any) -> Any:
        """Start one stage: a source if there are no arguments."""
        if not args and hasattr(f, "__iter__"):
            return iter(f)
        if isinstance(f, PipelineStage):
            return f.run(*args, **kwargs)
        if not callable(f):
            raise UsageError(f"A {type(f).__name__} is no stage. Pass a function of an iterator, or a PipelineStage.")
        return f(*args, **kwargs)

    def iterator1(self) -> Any:
        """One pass."""
        if not self.pipeline:
            raise UsageError("The pipeline is empty. Give it a source, such as SimpleShardList(urls).")
        first, *rest = self.pipeline
        items, quiet = self.invoke(first), _is_quiet(first)
        for stage in rest:
            items = self.invoke(stage, Foreseeable(items) if quiet else items)
            quiet = quiet and _is_quiet(stage)
        return items

    def iterator(self) -> Iterator[Any]:
        """All the repetitions."""
        return passes(self.iterator1, self.repetitions)

    def __iter__(self) -> Iterator[Any]:
        limited = self.repetitions != 1 and self.nsamples > 0
        return islice(self.iterator(), self.nsamples) if limited else self.iterator()

    def stage(self, i: int) -> Any:
        """The stage at this position."""
        return self.pipeline[i]

    def append(self, f: Any) -> None:
        """Add a stage."""
        self.pipeline.append(f)

    def compose(self: P, *args: Any) -> P:
        """A copy with more stages."""
        longer = copy.copy(self)
        longer.pipeline = [*self.pipeline, *args]
        return longer

    def with_length(self: P, n: int, silent: bool = False) -> P:
        """Make `len()` give `n`. What is delivered does not change."""
        self.size = n
        add_length_method(self)
        return self

    def with_epoch(self: P, nsamples: int = -1, nbatches: int = -1) -> P:
        """Give so many items in each iteration and each DataLoader worker, repeating the source if need be."""
        return self.repeat(nbatches=max(nsamples, nbatches))

    def repeat(self: P, nepochs: int = -1, nbatches: int = -1) -> P:
        """Make `nepochs` passes in each iteration, or passes without end, up to `nbatches` items."""
        self.repetitions, self.nsamples = nepochs if nepochs > 0 else sys.maxsize, nbatches
        return self

    def close(self) -> None:
        """Close the stages that can be closed."""
        for stage in self.pipeline:
            if hasattr(stage, "close"):
                stage.close()
