"""The stage that a pipeline starts with, and the directives that say how it is to be read."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from shardline.sources.catalog import Catalog, Known
from shardline.sources.errors import UsageError
from shardline.sources.limits import Limits
from shardline.sources.storage import Cache, Storage, Transport, Urls, redact
from shardline.stages.base.arguments import OnError, check_count, check_on_error
from shardline.stages.base.stage import PipelineStage

HANG_SECONDS = 300.0


class Directive(PipelineStage):
    """A stage that directs the planner. Wherever it is written, it takes effect at the source."""


class Narrowing(Directive):
    """A directive that can leave samples out. A pipeline may have several, and gain more in the middle of an epoch."""

    def summary(self) -> list[Any]:
        """For a state: [how many keys it drops by name, what tells it from others], and but for a subset, its kind."""
        return [0, "", type(self).__name__]

    def gave(self, summary: list[Any]) -> bool:
        """Whether an earlier `summary` may be this directive's. Those for which it may are told apart by order."""
        return summary[2:] == self.summary()[2:]

    def as_it_was(self, summary: list[Any] | None) -> Narrowing | None:
        """The directive as it was when it gave this `summary`. None stands for a time before it was added."""
        return None if summary is None else self


Kind = TypeVar("Kind", bound=Directive)


@dataclass(frozen=True, eq=False, repr=False)
class ShuffleShards(Directive):
    """Shuffle the source's blocks by seed and epoch. See `Pipeline.shuffle_shards`."""

    enabled: bool = True


@dataclass(frozen=True, eq=False, repr=False)
class ResampleShards(Directive):
    """Draw shards with replacement, for ever. See `Pipeline.resample_shards`."""


@dataclass(frozen=True, eq=False, repr=False)
class RepeatSamples(Directive):
    """Give several copies of each sample, to different ranks. See `Pipeline.repeat_samples`."""

    copies: int
    shorten: bool = True

    def __post_init__(self) -> None:
        check_count("The number of copies", self.copies)


@dataclass(frozen=True, eq=False, repr=False)
class SplitByWorker(Directive):
    """Divide a rank's share among its DataLoader workers. See `Pipeline.split_by_worker`."""

    enabled: bool = True


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Source(PipelineStage):
    """A pipeline's first stage.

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
        seconds = self.hang_seconds
        if seconds is not None and (
            isinstance(seconds, bool) or not (isinstance(seconds, (int, float)) and seconds > 0)
        ):
            raise UsageError(f"hang_seconds takes seconds above 0, or None for no reports, not {seconds!r}.")

    def implied(self) -> tuple[Directive, ...]:
        """The directives that the source has unless they are written out."""
        return ()

    def directed(self, directives: tuple[Directive, ...]) -> Source:
        """The source with the pipeline's directives folded in."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class Listed(Source):
    """A source whose data can be listed as a `Catalog`, which the engine then divides, shuffles and reads."""

    directives: tuple[Directive, ...] = field(default=(), init=False, repr=False)

    def catalog(self, storage: Storage | None, known: Known | None) -> Catalog:
        """List the data, using no more than `known`. Only `Files` get a storage."""
        raise NotImplementedError

    def directed(self, directives: tuple[Directive, ...]) -> Listed:
        directed = copy.copy(self)
        object.__setattr__(directed, "directives", directives)
        return directed

    def find(self, kind: type[Kind]) -> Kind | None:
        """The directive of this kind, if there is one."""
        return next((directive for directive in self.directives if isinstance(directive, kind)), None)

    def shuffles(self, implied: bool = False) -> bool:
        """Whether blocks are shuffled. `implied` decides if no directive does."""
        directive = self.find(ShuffleShards)
        return implied if directive is None else directive.enabled

    def signature(self) -> str:
        manner = "resampled" if self.find(ResampleShards) else "shuffled" if self.shuffles() else "in order"
        return f"{type(self).__name__}, {manner}" + (f", {copies!r}" if (copies := self.find(RepeatSamples)) else "")


@dataclass(frozen=True, eq=False, repr=False)
class Files(Listed):
    """A source that reads `urls` through a `Storage`."""

    urls: Urls = field(repr=False)
    storage_options: Mapping[str, Any] | None = field(default=None, kw_only=True, repr=False)
    cache: Cache | str | os.PathLike[str] | None = field(default=None, kw_only=True, repr=False)
    transport: Transport | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "urls", as_urls(self.urls))

    def limited_to(self, urls: Sequence[str]) -> Files:
        """The source with only the first of its files, which are these."""
        limited = copy.copy(self)
        object.__setattr__(limited, "urls", tuple(urls))
        if isinstance(counts := getattr(self, "counts", None), (list, tuple)):
            object.__setattr__(limited, "counts", counts[: len(urls)])
        return limited

    def storage_settings(self) -> dict[str, Any]:
        """The arguments of the `Storage` that the source reads through."""
        return {
            "options": self.storage_options,
            "cache": self.cache,
            "transport": self.transport,
            "limits": self.limits,
        }

    def __repr__(self) -> str:
        return shown_urls(super().__repr__(), self.urls)


def as_urls(urls: Any) -> Urls:
    """One path or URL as it is, and several as a tuple."""
    if isinstance(urls, (str, os.PathLike)):
        return urls
    try:
        listed = [os.fspath(url) for url in urls]
    except TypeError:
        raise UsageError(f"Expected a path, a URL or a list of them, not {type(urls).__name__}.") from None
    # A set's order differs from process to process, and ranks must agree.
    return tuple(sorted(listed) if isinstance(urls, (set, frozenset)) else listed)


def shown_urls(stage: str, urls: Urls) -> str:
    """The `repr` of a stage, with the first of its URLs put in, free of credentials."""
    listed = [urls] if isinstance(urls, (str, os.PathLike)) else list(urls)
    shown = [repr(redact(os.fspath(url))) for url in listed[:1]] + [f"and {len(listed) - 1} more"] * (len(listed) > 1)
    name, _, rest = stage.partition("(")
    return f"{name}({' '.join(shown)}{'' if rest == ')' else ', '}{rest}"
