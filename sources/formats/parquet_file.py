"""The row groups of one Parquet file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from shardline.sources.extras import require
from shardline.sources.formats.files import File
from shardline.sources.formats.table_file import Group, Source, Span, TableFile

# A group larger than this is streamed, through buffers that share it.
_HELD_BYTES = 32 << 20
_MOST_SPANS = 32


class ParquetFile(TableFile):
    """Keeps its parsed `footer`. If that is set to None, it is read again for each group."""

    def __init__(self, source: Source, file: File, columns: Sequence[str] | None, footer: Any = None) -> None:
        super().__init__(file, columns)
        with source.for_pyarrow() as native:
            reader = require("pyarrow.parquet", "parquet").ParquetFile(native, metadata=footer)
            self._set_schema(reader.schema_arrow.remove_metadata())
            self.footer: Any = reader.metadata
            paths = reader.reader.column_paths
        wanted = {()} if columns is None else set(self.paths)
        self._leaves = [
            n for n, path in enumerate(paths) if any(tuple(path[:k]) in wanted for k in range(len(path) + 1))
        ]
        self.groups = [self._group(number) for number in range(self.footer.num_row_groups)]

    def selecting(self, source: Source, columns: Sequence[str]) -> TableFile:
        return ParquetFile(source, self.file, columns, self.footer)

    def _group(self, number: int) -> Group:
        facts = self.footer.row_group(number)
        chunks = [facts.column(leaf) for leaf in self._leaves]
        spans: list[Span] = []
        for chunk in chunks:
            start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
            stop = start + chunk.total_compressed_size
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, stop))
        small = len(spans) <= _MOST_SPANS and sum(stop - start for start, stop in spans) <= _HELD_BYTES
        # Repeated values take no room in the file, but do once they are read.
        nbytes = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
        return Group(number, facts.num_rows, nbytes, spans if small else ())

    def _stored(self, source: Source, group: Group, rows: int) -> Iterator[Any]:
        buffer = 0 if group.spans else max(1 << 16, _HELD_BYTES // max(8, len(self._leaves)))
        with source.for_pyarrow() as native:
            reader = require("pyarrow.parquet", "parquet").ParquetFile(
                native,
                metadata=self.footer,
                buffer_size=buffer,
                pre_buffer=source.is_local and not buffer,  # Or one thread reads every column before any is decoded.
                page_checksum_verification=True,
            )
            # pyarrow's threads must not call into Python: they hang an interpreter that is exiting.
            yield from reader.reader.iter_batches(rows, [group.number], self._leaves, use_threads=source.is_local)
