"""The directives that work on tables: joining one, and filtering or drawing by its columns."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import UsageError
from shardline.sources.hashing import digest
from shardline.sources.joins import JoinOptions
from shardline.sources.storage import Urls
from shardline.stages.base.arguments import brief, check_choice, check_count
from shardline.stages.base.source import Directive, Narrowing, as_urls, shown_urls
from shardline.stages.columns import Column, Columns, check_column, codes_in, numbers_in


@dataclass(frozen=True, eq=False, repr=False)
class Join(Narrowing):
    """Add a table's columns to the samples. See `Pipeline.join`."""

    table: Urls = field(repr=False)
    _: KW_ONLY
    many: bool = False
    on: str | None = None
    columns: Sequence[str] | Mapping[str, str] | None = None
    match: str | None = None
    missing: Literal["raise", "drop", "keep"] = "raise"
    duplicates: Literal["raise", "first", "last"] = "raise"
    stored: str | os.PathLike[str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, ("raise", "drop", "keep"))
        check_choice("duplicates", self.duplicates, ("raise", "first", "last"))
        if not isinstance(self.many, bool):
            raise UsageError(f"many= is True or False, not {brief(self.many)}.")
        if self.many and self.duplicates != "raise":
            raise UsageError(
                f"many=True makes a sample of every row, so duplicates={self.duplicates!r} cannot choose one."
            )
        if isinstance(self.table, Mapping) or hasattr(self.table, "columns"):
            raise UsageError(f"join reads files, not a {type(self.table).__name__}. Save it as Parquet, and pass that.")
        if not isinstance(self.stored, (str, os.PathLike, type(None))):
            raise UsageError(
                f'stored= names a file for the alignment, such as "scores.align", not {brief(self.stored)}.'
            )
        object.__setattr__(self, "table", as_urls(self.table))
        if self.columns is not None and not isinstance(self.columns, Mapping):
            listed = isinstance(self.columns, Iterable) and not isinstance(self.columns, str)
            # A set's order differs from process to process, and ranks must agree.
            names = sorted(self.columns) if isinstance(self.columns, (set, frozenset)) else self.columns
            object.__setattr__(self, "columns", tuple(names) if listed else (names,))
        given = [*self.names, *self.names.values(), *(name for name in (self.on, self.match) if name is not None)]
        if wrong := [name for name in given if not isinstance(name, str)]:
            raise UsageError(f"join takes the names of columns as strings, not {brief(wrong[0])}.")

    @property
    def names(self) -> dict[str, str]:
        """For each field that it is known to add, the table's column."""
        return dict(self.columns) if isinstance(self.columns, Mapping) else {name: name for name in self.columns or ()}

    def options(self) -> JoinOptions:
        """What fixes the alignment of rows with samples."""
        columns = None if self.columns is None else tuple(self.names.items())
        stored = None if self.stored is None else os.fspath(self.stored)
        return JoinOptions(self.table, self.on, columns, self.match, self.duplicates, stored, self.many)

    def summary(self) -> list[Any]:
        return [0, sorted(digest(name)[:4] for name in self.names), "Join"]

    def gave(self, summary: list[Any]) -> bool:
        """No two joins add the same field, and one may have gained or lost some."""
        own = self.summary()[1]
        return super().gave(summary) and (own == summary[1] or not set(own).isdisjoint(summary[1]))

    def as_it_was(self, summary: list[Any] | None) -> Join:
        """What is read from now on needs the columns, even in the order of a time before the join."""
        return replace(self, missing="keep") if summary is None else self

    def __repr__(self) -> str:
        return shown_urls(super().__repr__(), self.table)


@dataclass(frozen=True, eq=False, repr=False)
class Where(Narrowing):
    """Read only the samples whose columns pass a test. See `Pipeline.where`."""

    function: Column

    def __post_init__(self) -> None:
        check_column("where", self.function)

    def chosen(self, columns: Columns) -> NDArray[np.bool_]:
        """Which of the rows are kept."""
        values = columns.evaluate_one(self.function, repr(self))
        if values.dtype != bool:
            for row, value in enumerate(values.tolist()):
                if not isinstance(value, bool):
                    raise UsageError(
                        f"{self!r} must give True or False, but gives {brief(value)} for {columns.sample(row)}. "
                        'Compare the column, as in columns["score"] > 0 or columns["ok"] == True.'
                    )
        return values.astype(bool, copy=False)


@dataclass(frozen=True, eq=False, repr=False)
class Weigh(Directive):
    """Draw samples by a column. See `Pipeline.weighted`."""

    by: Column
    _: KW_ONLY
    balance: bool = False
    draws: int | None = None

    def __post_init__(self) -> None:
        check_column("weighted", self.by)
        check_count("draws", 1 if self.draws is None else self.draws)

    def weights(self, chunks: Iterable[Columns]) -> NDArray[np.float64]:
        """One for each sample."""
        what, classes = repr(self), dict[Any, int]()
        if not self.balance:
            return np.concatenate([np.empty(0), *(numbers_in(columns, self.by, what) for columns in chunks)])
        codes = np.concatenate([np.empty(0, np.int32), *(codes_in(each, self.by, what, classes) for each in chunks)])
        weights: NDArray[np.float64] = (1 / np.bincount(codes))[codes]
        return weights
