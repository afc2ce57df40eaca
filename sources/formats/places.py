"""The key of a line that a later stage is likely to fail on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from shardline.sources.errors import DataError


class PlacedKey(int):
    """A key that can name its file and line. Lines are only counted when it is asked, or sent to another process."""

    _find: Callable[[], str]

    def __new__(cls, key: int, find: Callable[[], str]) -> PlacedKey:
        self = super().__new__(cls, key)
        self._find = find
        return self

    def place(self) -> str:
        """The file, the line and the byte, or "" if the file cannot be read any more."""
        try:
            return self._find()
        except DataError:
            return ""

    def __reduce__(self) -> tuple[Any, ...]:
        return PlacedKey, (int(self), partial(str, self.place()))
