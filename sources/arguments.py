"""Checks of arguments that formats and stages share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from shardline.sources.errors import UsageError


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Raise `UsageError` unless `value` is a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    """Raise `UsageError` unless `value` is one of `choices`."""
    if value not in (choices := list(choices)):
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
