"""Keep Arrow arrays on disk until they are needed."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Hashable
from typing import Any

from shardline.sources.descriptors import read_at
from shardline.sources.extras import require


def serialized(array: Any) -> Any:
    """An array as the message of a record batch with one column."""
    return require("pyarrow", "parquet").RecordBatch.from_arrays([array], [""]).serialize()


def schema_of(kind: Any) -> Any:
    """The schema with which a `serialized` array of this type is read."""
    return require("pyarrow", "parquet").schema([("", kind)])


class Spool:
    """Arrays by key, in a temporary file without a name. Several threads may use it."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        self._places: dict[Hashable, tuple[int, int, Any]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def put(self, key: Hashable, array: Any) -> None:
        data = serialized(array)
        with self._lock:
            start = self._file.tell()
            self._file.write(data)
            self._file.flush()
            self._places[key] = start, start + len(data), array.type

    def get(self, key: Hashable) -> Any:
        start, stop, kind = self._places[key]
        data = read_at(self._file.fileno(), start, stop)
        return require("pyarrow.ipc", "parquet").read_record_batch(data, schema_of(kind)).column(0)

    def close(self) -> None:
        self._file.close()
