"""Checking a stage's arguments, and showing them in messages."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from shardline.sources.arguments import check_choice as check_choice
from shardline.sources.arguments import check_count as check_count
from shardline.sources.errors import DataError, UsageError

OnError = Literal["raise", "warn", "skip", "replace"] | Callable[[DataError], object]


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


def check_function(name: str, value: Any) -> None:
    """Raise `UsageError` unless `value` can be called."""
    if not callable(value):
        raise UsageError(f"{name} takes a function, not {brief(value)}.")


def check_on_error(on_error: object) -> None:
    """Raise `UsageError` unless this is None or a valid `on_error`."""
    if on_error not in (None, "raise", "warn", "skip", "replace") and not callable(on_error):
        raise UsageError(f'on_error must be "raise", "warn", "skip", "replace" or a function, not {on_error!r}.')
