"""Sources that draw from other pipelines."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from shardline.sources.errors import UsageError
from shardline.sources.hashing import derive, digest
from shardline.stages.base.arguments import check_choice, check_count, check_function
from shardline.stages.base.buffers import Work
from shardline.stages.base.source import Directive, RepeatSamples, ResampleShards, ShuffleShards, Source
from shardline.stages.base.stage import Composite, Part, PipelineStage
from shardline.stages.collate import marked
from shardline.stages.samples import fields_of
from shardline.stages.selection import CHOOSING
from shardline.stages.text.fields import name_in

Branch = tuple[PipelineStage, ...]
Schedule = tuple[tuple[int, tuple[float, ...] | None], ...]
"""(items of all ranks, the weights from then on), from 0 up. None weighs the sources by their sizes."""


@dataclass(frozen=True, eq=False, repr=False)
class Combination(Source, Composite):
    """The stages of some pipelines, each with a name, which `tag` adds to its items."""

    pipelines: tuple[Branch, ...] = field(repr=False)
    names: tuple[str | int, ...]
    tag: str | None = field(default=None, kw_only=True)
    shuffled: bool = field(default=False, kw_only=True)

    def branches(self) -> tuple[Branch, ...]:
        return self.pipelines

    def sources(self) -> list[Source]:
        """The first stage of each pipeline."""
        sources = [branch[0] for branch in self.pipelines if isinstance(branch[0], Source)]
        if len(sources) != len(self.pipelines):
            raise UsageError(f"Each pipeline of {self!r} must start with a source.")
        return sources

    def parts(self) -> tuple[PipelineStage, ...]:
        """The stage that tags each pipeline's items."""
        return tuple(_Tag(self, name) for name in self.names) if self.tag is not None else ()

    def directed(self, directives: tuple[Directive, ...]) -> Combination:
        for directive in directives:
            if isinstance(directive, (*CHOOSING, ResampleShards, RepeatSamples)):
                raise UsageError(f"{directive!r} directs one source. Apply it to each pipeline before combining them.")
        return replace(self, shuffled=any(isinstance(d, ShuffleShards) and d.enabled for d in directives))

    def signature(self) -> str:
        seeds = derive(*(source.seed for source in self.sources()))
        return f"{type(self).__name__} of {len(self.names)}, seeds {seeds:x}{', shuffled' * self.shuffled}"


@dataclass(frozen=True, eq=False, repr=False)
class _Tag(Part):
    name: str | int

    role, pooled, skippable = "tag", False, False

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        if any(isinstance(value, Mapping) and self.owner.tag in value for value in values):
            raise UsageError(f"Source {self.name!r} has a field {self.owner.tag!r} already. Choose another tag=.")
        return [marked(value, self.name, self.owner.tag) for value in values]


class Interleave(Combination):
    """One item from each pipeline in turn. See `sl.interleave`."""


class Concat(Combination):
    """One pipeline after another. See `sl.concat`."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Mix(Combination):
    """Draw from several pipelines by weight. See `sl.mix`."""

    schedule: Schedule = ((0, None),)
    until: Literal["first", "last", "never"] = "last"
    repeats: tuple[float, ...] | None = None
    exact: int | None = None
    by: str | Callable[[Any], int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("until", self.until, ("first", "last", "never"))
        check_count("exact", 1 if self.exact is None else self.exact)
        for start, weights in self.schedule:
            check_count("A point of the schedule", start, 0)
            self._check("weights", weights)
            shares = normalised(weights or [1] * len(self.names)) * (self.exact or 0)
            if np.abs(shares - shares.round()).max() > 1e-6:
                raise UsageError(
                    f"exact={self.exact} would give the sources {shares.round(2).tolist()} items of each batch. "
                    "Choose weights that make those whole numbers."
                )
        self._check("repeats", self.repeats)
        if self.by is not None:
            check_function("by, unless it is a field's name,", print if isinstance(self.by, str) else self.by)
            if self.exact or any(factor % 1 for factor in self.repeats or ()):
                raise UsageError("exact= and a fraction in repeats= count items, so they do not go with by=.")

    def size_of(self, sample: Any) -> int:
        """What the sample counts for against the weights: at least 1, so that every source's turn ends."""
        if self.by is len and isinstance(sample, Mapping):
            raise UsageError('by=len would count the fields of a dict. Name the one to measure, as in by="input_ids".')
        size: Any = self.by(sample) if callable(self.by) else sample[name_in(fields_of(sample), str(self.by))]
        size = size if getattr(size, "ndim", None) == 0 or isinstance(size, (int, float)) else len(size)
        if not 0 <= size < math.inf or size % 1:
            raise UsageError(
                f"by= must give a whole number, not {size!r}. Count in a small unit, such as milliseconds."
            )
        return max(int(size), 1)

    def _check(self, name: str, numbers: tuple[float, ...] | None) -> None:
        if numbers is not None and (
            len(numbers) != len(self.names) or not all(0 <= number < math.inf for number in numbers) or not any(numbers)
        ):
            raise UsageError(
                f"{name} needs a number for each of the {len(self.names)} pipelines, none negative and not all "
                f"zero, not {list(numbers)}."
            )

    @property
    def level(self) -> Literal["lane", "rank"]:  # type: ignore[override]
        """Exact shares are those of a rank's batch."""
        return "rank" if self.exact else "lane"

    def signature(self) -> str:
        repeats = f", repeats {digest(self.repeats)}" if self.repeats else ""
        return f"{super().signature()}, until {self.until}{repeats}{', by size' * (self.by is not None)}"

    def setting(self) -> Any:
        return [self.exact, [[start, weights and list(weights)] for start, weights in self.schedule]]

    def with_setting(self, setting: Any) -> Mix:
        schedule = tuple((start, weights and tuple(weights)) for start, weights in setting[1])
        return replace(self, exact=setting[0], schedule=schedule)

    def cycles(self, number: int) -> int | None:
        """How many cycles through a source are begun. None is for ever."""
        return None if self.until == "never" else math.ceil(self.repeats[number]) if self.repeats else 1

    def ends_predictably(self) -> bool:
        """False if the schedule stops drawing from a source, since readers then stop at different items of it."""
        drawn = [np.array(weights or [1] * len(self.names)) > 0 for _, weights in self.schedule]
        return bool((drawn[-1] == np.any(drawn, axis=0)).all())

    def greatest_shares(self) -> list[float]:
        """The largest share of the draws that each source ever has. Weights by size are taken as equal."""
        return [*np.max([normalised(weights or [1] * len(self.names)) for _, weights in self.schedule], axis=0)]


def normalised(weights: Any) -> Any:
    """The weights as an array that sums to 1."""
    return np.array(weights, float) / math.fsum(weights)
