"""What a user may choose about a join."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from shardline.sources.errors import UsageError
from shardline.sources.storage import Urls


@dataclass(frozen=True)
class JoinOptions:
    """Which table is joined, and how its rows find their samples.

    Attributes:
        table: One file, a list, a glob, a brace pattern or a folder, at any URL.
        on: The table's column that names the sample. None: "key", or else "__key__".
        columns: Pairs of a name in the sample and a name in the table. None: all columns but `on`.
        match: What of the sample `on` is compared with: a column that the samples already have, or a field that is
            read from them, such as "json.uid". None: the key, or in a Parquet source, the column named like `on`.
        duplicates: Which row a sample gets if several name it.
        stored: The URL of the alignment, which is written if it is absent.
        many: Whether each of a sample's rows makes a sample.
    """

    table: Urls
    on: str | None = None
    columns: tuple[tuple[str, str], ...] | None = None
    match: str | None = None
    duplicates: Literal["raise", "first", "last"] = "raise"
    stored: str | None = None
    many: bool = False

    def __post_init__(self) -> None:
        if self.duplicates not in ("raise", "first", "last"):
            raise UsageError(f'duplicates is "raise", "first" or "last", not {self.duplicates!r}.')
        names = [name for name, _ in self.columns or ()]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"columns= names {twice[0]!r} twice. Give each joined field a name of its own.")

    @property
    def id_columns(self) -> tuple[str, ...]:
        """The names that `on` stands for, the preferred one first."""
        return ("key", "__key__") if self.on is None else (self.on,)

    @property
    def wanted(self) -> list[str] | None:
        """The table's columns that are joined. None for all."""
        return None if self.columns is None else list(dict.fromkeys(column for _, column in self.columns))
