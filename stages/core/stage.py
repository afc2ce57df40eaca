"""The base of every stage."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from shardline.sources.errors import UsageError
from shardline.stages.core.replay import Replay

if TYPE_CHECKING:
    from shardline.stages.core.context import Context
    from shardline.stages.core.flow import Flow

Upstream = Callable[["Context"], "Flow"]
"""Binds the stages before this one."""


class PipelineStage:
    """A frozen description of one step of a pipeline. Positions, threads and errors are the engine's.

    To write your own, define `run`, and add an instance with `Pipeline.compose`:

    >>> class Twice(sl.PipelineStage):
    ...     def run(self, items):
    ...         for item in items:
    ...             yield item
    ...             yield item
    >>> list(sl.mock("a", 2).compose(Twice()))
    ['a', 'a', 'a', 'a']

    `run` is called once for each pass, in the caller's thread. A resume calls it from the start of the
    epoch and discards what was already delivered, so it must give the same items for the same input.
    The global generators and `sl.rng()` are seeded for that.
    """

    # "lane": works on each lane apart, if no "rank" stage precedes it. "rank": needs the lanes merged.
    level: ClassVar[Literal["lane", "rank", "either"]] = "either"
    # Whether `flow` honours `Context.span`. For the others, the engine cuts the span from the whole.
    takes_span: ClassVar[bool] = False
    # Whether it records in `Context.notes` what it needs to go on under another `setting`.
    keeps_notes: ClassVar[bool] = False

    def run(self, items: Iterator[Any]) -> Iterable[Any]:
        """Turn the items that come in into the items that go out."""
        raise UsageError(f"{type(self).__name__} must define run(self, items), which yields items.")

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        """Bind the stage to a reader. Built-in stages override this, to resume without a replay."""
        return Replay(self, upstream(context.but(span=None)), context)

    def signature(self) -> str | None:
        """What of this stage fixes the order, or None if nothing does. A resume compares it."""
        return type(self).__name__

    def setting(self) -> Any:
        """JSON lists for what changes the order but may differ at a resume, such as a batch size."""
        return None

    def with_setting(self, setting: Any) -> PipelineStage:
        """The stage as it was when `setting` was saved."""
        return self

    def branches(self) -> tuple[tuple[PipelineStage, ...], ...]:
        """The pipelines that this stage draws from, if it is a mixture."""
        return ()

    def with_branches(self, branches: tuple[tuple[PipelineStage, ...], ...]) -> PipelineStage:
        """The same stage over other pipelines."""
        return self

    def __repr__(self) -> str:
        shown = []
        fields: Iterable[Any] = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        for field in sorted(fields, key=lambda field: field.default is not dataclasses.MISSING):
            value = getattr(self, field.name)
            if field.repr and field.default is dataclasses.MISSING:
                shown.append(brief(value))
            elif field.repr and brief(value) != brief(field.default):
                shown.append(f"{field.name}={brief(value)}")
        return f"{type(self).__name__}({', '.join(shown)})"


def brief(value: Any) -> str:
    """A short, stable picture of an argument. It never shows what a function has bound."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {brief(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)) and len(value) <= 8:
        return "[" + ", ".join(map(brief, value)) + "]"
    if callable(value) and not type(value).__module__.startswith("shardline."):
        return str(getattr(value, "__name__", type(value).__name__))
    if hasattr(value, "__len__") and not isinstance(value, (str, bytes)) and getattr(value, "ndim", None) != 0:
        return f"<{type(value).__name__}>"
    text = repr(value)
    return text if len(text) <= 120 else text[:117] + "..."


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Raise `UsageError` unless `value` is a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    """Raise `UsageError` unless `value` is one of `choices`."""
    if value not in (choices := list(choices)):
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_function(name: str, value: Any) -> None:
    """Raise `UsageError` unless `value` can be called."""
    if not callable(value):
        raise UsageError(f"{name} takes a function, not {brief(value)}.")
