"""The record batches of one Arrow IPC file or stream.

pyarrow tells a batch's length only by reading its body, so the lengths are taken from the messages'
FlatBuffers headers here. The field numbers are those of Arrow's Message.fbs and File.fbs.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardline.sources.errors import DataError
from shardline.sources.extras import require
from shardline.sources.formats.files import File
from shardline.sources.formats.table_file import Group, Source, Span, TableFile

FILE_MAGIC, STREAM_MAGIC = b"ARROW1", b"\xff\xff\xff\xff"
_RECORD_BATCH = 3
_USUAL_HEADER = 2048


class ArrowFile(TableFile):
    """The file format, also called Feather, whose footer lists the batches."""

    def __init__(self, source: Source, file: File, columns: Sequence[str] | None) -> None:
        super().__init__(file, columns)
        with source.for_pyarrow() as native:
            self._set_schema(require("pyarrow.ipc", "parquet").open_file(native).schema)
            end = native.size() - len(FILE_MAGIC) - 4
            length = _number(native.read_at(4, end), 0, "<I")
            footer = native.read_at(length, end - length)
            blocks = _follow(footer, _field(footer, _follow(footer, 0), 3))
            count = _number(footer, blocks, "<I") if blocks else 0
            messages = [_message(native, _number(footer, blocks + 4 + 24 * n, "<q")) for n in range(count)]
        if None in messages:
            raise ValueError("its footer lists a batch that is not there")
        self.groups = [Group(n, m.rows, m.stop - m.start, ()) for n, m in enumerate(messages) if m]

    def _stored(self, source: Source, group: Group, rows: int) -> Iterator[Any]:
        ipc = require("pyarrow.ipc", "parquet")
        fields = sorted({self.schema.names.index(path[0]) for path in self.paths})
        options = ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        with source.for_pyarrow(mapped=True) as native:
            yield _validated(ipc.open_file(native, options=options).get_batch(group.number))


class ArrowStream(TableFile):
    """The stream format, in which Hugging Face's `datasets` saves. It is walked from header to header."""

    def __init__(self, source: Source, file: File, columns: Sequence[str] | None) -> None:
        super().__init__(file, columns)
        self.groups = []
        self._prelude: list[Span] = []  # the schema, and then the dictionaries
        with source.for_pyarrow() as native:
            position = 0
            while message := _message(native, position):
                span, position = (message.start, message.stop), message.stop
                if message.kind == _RECORD_BATCH:
                    self.groups.append(Group(len(self.groups), message.rows, span[1] - span[0], [span]))
                else:
                    self._prelude.append(span)
            if position + 8 < native.size():
                raise DataError(f"{file.name} goes on after its Arrow stream ends. Keep one stream to a file.")
            schema = native.read_at(self._prelude[0][1] if self._prelude else 0, 0)
        self._set_schema(require("pyarrow.ipc", "parquet").open_stream(schema).schema)

    def _stored(self, source: Source, group: Group, rows: int) -> Iterator[Any]:
        ipc = require("pyarrow.ipc", "parquet")
        with source.for_pyarrow(mapped=True) as native:
            start, stop = group.spans[0]
            native.seek(start)
            body = native.read_buffer(stop - start)
            if len(self._prelude) == 1:
                batch = ipc.read_record_batch(body, self.schema)
            else:
                prelude = [native.read_at(end - at, at) for at, end in self._prelude if at < start]
                batch = ipc.open_stream(b"".join([*prelude, body])).read_next_batch()
            names = list(dict.fromkeys(path[0] for path in self.paths))
            yield _validated(batch.select(names) if names else batch)


def _validated(batch: Any) -> Any:
    batch.validate(full=True)  # pyarrow trusts the offsets in a batch, and a damaged one would crash it.
    return batch


class _Message(NamedTuple):
    start: int
    stop: int
    kind: int
    rows: int


def _message(native: Any, start: int) -> _Message | None:
    """The message at `start`, or None for the end marker."""
    data = native.read_at(_USUAL_HEADER, start) if 0 <= start < native.size() else b""
    if len(data) < 8 or not data.startswith(STREAM_MAGIC):
        raise ValueError(f"byte {start:,} starts neither a message nor the end marker")
    length = _number(data, 4, "<I")
    if not length:
        return None
    header = data[8:] if length + 8 <= len(data) else native.read_at(min(length, native.size()), start + 8)
    root = _follow(header, 0)
    kind, body = _scalar(header, root, 1, "B"), _scalar(header, root, 3, "<Q")
    rows = _scalar(header, _follow(header, _field(header, root, 2)), 0, "<Q") if kind == _RECORD_BATCH else 0
    return _Message(start, start + 8 + length + body, kind, rows)


def _number(data: bytes, at: int, form: str) -> int:
    try:
        return int(struct.unpack_from(form, data, at)[0])
    except struct.error:
        raise ValueError("a header points outside itself") from None


def _field(data: bytes, table: int, field: int) -> int | None:
    """Where a table's field is, or None if it has its default."""
    layout, slot = table - _number(data, table, "<i"), 4 + 2 * field
    offset = _number(data, layout + slot, "<H") if slot < _number(data, layout, "<H") else 0
    return table + offset if offset else None


def _follow(data: bytes, at: int | None) -> int:
    return 0 if at is None else at + _number(data, at, "<I")


def _scalar(data: bytes, table: int, field: int, form: str) -> int:
    at = _field(data, table, field)
    return 0 if at is None else _number(data, at, form)
