"""The arguments that all sources share with `sl.shards`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from shardline.pipeline import Pipeline
from shardline.sources.limits import Limits
from shardline.stages import SplitByRank
from shardline.stages.base.arguments import OnError
from shardline.stages.base.source import Source

_OF_RANKS = ("rank", "world_size", "lanes", "group", "nodes", "elastic")


class SourceOptions(TypedDict, total=False):
    """See `sl.shards`."""

    seed: int
    rank: int | None
    world_size: int | None
    lanes: int | None
    elastic: bool
    group: Any
    on_error: OnError
    limits: Limits | None
    hang_seconds: float | None


def start(
    name: str,
    source: Callable[..., Source],
    data: Any,
    own: Mapping[str, Any],
    options: Mapping[str, Any],
    allowed: Any = SourceOptions,
) -> Pipeline:
    """The pipeline that `sl.<name>` starts with. `allowed` is the `TypedDict` of its `options`."""
    if unknown := [option for option in options if option not in allowed.__annotations__]:
        raise TypeError(f"{name}() got an unexpected keyword argument {unknown[0]!r}")
    given = {option: value for option, value in options.items() if value is not None}
    ranks = SplitByRank(**{option: given.pop(option) for option in _OF_RANKS if option in given})
    return Pipeline(source(data, **own, **given), ranks)
