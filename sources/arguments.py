"""Checks of arguments that formats and stages share."""

from __future__ import annotations

import os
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


def check_index(index: object) -> None:
    """Raise `UsageError` unless this can be a source's `index`."""
    if not isinstance(index, bool | str | os.PathLike):
        raise UsageError(f"index is True, False or the folder that holds the index, not {index!r}.")


def check_maxima(**limits: float | None) -> None:
    """Raise `UsageError` unless each of these can limit a file that is written."""
    for name, limit in limits.items():
        if limit is not None and not (isinstance(limit, int | float) and limit >= 1):
            raise UsageError(f"{name} is a number of at least 1, or None, not {limit!r}.")
