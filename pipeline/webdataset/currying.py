"""Make a stage of a function whose first argument is an iterator."""

from __future__ import annotations

from collections.abc import Callable
from functools import update_wrapper
from typing import Any


class FilterFunction:
    """A function with all its arguments but the first."""

    def __init__(self, f: Callable[..., Any], *args: Any, **kw: Any) -> None:
        self.f, self.args, self.kw = f, args, kw

    def __call__(self, data: Any) -> Any:
        return self.f(data, *self.args, **self.kw)

    def __repr__(self) -> str:
        return f"<{getattr(self.f, '__name__', type(self.f).__name__)} stage>"


class RestCurried:
    """Takes all of a function's arguments but the first, and gives the stage."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self.f = f

    def __call__(self, /, *args: Any, **kw: Any) -> FilterFunction:
        stage = FilterFunction(self.f, *args)
        stage.kw = kw  # apart, since it may hold an `f` of its own, as in map(f=...)
        return stage


def pipelinefilter(f: Callable[..., Any]) -> Callable[..., FilterFunction]:
    """Turn `f(source, *args)` into `g(*args)`, which makes the stage."""
    return update_wrapper(RestCurried(f), f, updated=())
