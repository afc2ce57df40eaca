"""Sources of text, tables and records."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardline.sources import formats
from shardline.sources.catalog import Catalog, Known
from shardline.sources.formats.content import ScannedCatalog
from shardline.stages.core.context import Context
from shardline.stages.core.flow import Chunks, Flow, Passing, Position
from shardline.stages.core.meter import Meter
from shardline.stages.core.stage import PipelineStage, Upstream, check_count
from shardline.stages.reading.files import Files
from shardline.stages.reading.read import Read
from shardline.stages.reading.source import Directive


class _ReadText(Read):
    """Parses local files in the consumer's thread. Objects that wait in a queue leave the processor's cache."""

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        catalog = context.runtime.catalog(self)
        if context.dry or not (isinstance(catalog, ScannedCatalog) and catalog.direct):
            return super().flow(upstream, context)
        return _Awaited(self.lane(context)[1], context.runtime.meter(self))


class _Awaited(Passing):
    """A lane whose time counts as a wait for the source."""

    def __init__(self, lane: Flow, meter: Meter) -> None:
        super().__init__(lane)
        self._meter = meter

    def chunks(self, at: Position) -> Chunks:
        with self.upstream.open(at) as stream:
            start = time.perf_counter()
            while chunk := stream.pull():
                self._meter.blocked += time.perf_counter() - start
                yield chunk
                del chunk
                start = time.perf_counter()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Text(Files):
    encoding: str | None = None
    check_format: bool = True
    part_bytes: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("part_bytes", 1 if self.part_bytes is None else self.part_bytes)

    def directed(self, directives: tuple[Directive, ...]) -> PipelineStage:
        return _ReadText(self, directives)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("encoding", "check_format", "part_bytes", "limits")}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lines(_Text):
    """The lines of text files. See `sl.lines`."""

    keep_blank: bool = False

    def catalog(self, storage: Any, known: Known | None, read: Read) -> Catalog:
        return formats.open_lines(storage, self.urls, keep_blank=self.keep_blank, **self._options())


class JsonLines(_Text):
    """The values of JSON Lines files. See `sl.jsonl`."""

    def catalog(self, storage: Any, known: Known | None, read: Read) -> Catalog:
        return formats.open_jsonl(storage, self.urls, **self._options())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Parquet(Files):
    """The rows or column batches of Parquet and Arrow files. See `sl.parquet`."""

    columns: Sequence[str] | None = None
    batch_rows: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("batch_rows", 1 if self.batch_rows is None else self.batch_rows)

    def catalog(self, storage: Any, known: Known | None, read: Read) -> Catalog:
        return formats.open_parquet(storage, self.urls, columns=self.columns, batch_rows=self.batch_rows)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Records(Files):
    """Length-prefixed records, or the values of msgpack streams. See `sl.records`."""

    prefix: str = "<I"

    def catalog(self, storage: Any, known: Known | None, read: Read) -> Catalog:
        if self.prefix == "msgpack":
            return formats.open_msgpack(storage, self.urls, limits=self.limits)
        return formats.open_records(storage, self.urls, prefix=self.prefix, limits=self.limits)
