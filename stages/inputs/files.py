"""Sources of text, tables and records."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardline.sources import formats
from shardline.sources.catalog import Catalog, Known
from shardline.stages.base.arguments import check_count
from shardline.stages.base.source import Files


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Text(Files):
    encoding: str | None = None
    check_format: bool = True
    part_bytes: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("part_bytes", 1 if self.part_bytes is None else self.part_bytes)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("encoding", "check_format", "part_bytes", "limits")}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lines(_Text):
    """The lines of text files. See `sl.lines`."""

    keep_blank: bool = False

    def catalog(self, storage: Any, known: Known | None) -> Catalog:
        return formats.open_lines(storage, self.urls, keep_blank=self.keep_blank, **self._options())


class JsonLines(_Text):
    """The values of JSON Lines files. See `sl.jsonl`."""

    def catalog(self, storage: Any, known: Known | None) -> Catalog:
        return formats.open_jsonl(storage, self.urls, **self._options())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Parquet(Files):
    """The rows or column batches of Parquet and Arrow files. See `sl.parquet`."""

    columns: Sequence[str] | None = None
    batch_rows: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("batch_rows", 1 if self.batch_rows is None else self.batch_rows)

    def catalog(self, storage: Any, known: Known | None) -> Catalog:
        return formats.open_parquet(storage, self.urls, columns=self.columns, batch_rows=self.batch_rows)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Records(Files):
    """Length-prefixed records, or the values of msgpack streams. See `sl.records`."""

    prefix: str = "<I"

    def catalog(self, storage: Any, known: Known | None) -> Catalog:
        if self.prefix == "msgpack":
            return formats.open_msgpack(storage, self.urls, limits=self.limits)
        return formats.open_records(storage, self.urls, prefix=self.prefix, limits=self.limits)
