"""Make a stage of a function whose first argument is an iterator."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any


class FilterFunction:
    """A function with all its arguments but the first."""

    def __init__(self, f: Callable[..., Any], *args: Any, **kw: Any) -> None:
        self.f, self.args, self.kw = f, args, kw

    def __call__(self, data: Any) -> Any:
        return self.f(data, *self.args, **self.kw)

    def __repr__(self) -> str:
        return f"<{getattr(self.f, '__name__', type(self.f).__name__)} stage>"


def pipelinefilter(f: Callable[..., Any]) -> Callable[..., FilterFunction]:
    """Turn `f(source, *args)` into `g(*args)`, which makes the stage."""

    @wraps(f)
    def stage(*args: Any, **kw: Any) -> FilterFunction:
        return FilterFunction(f, *args, **kw)

    return stage
