"""Rows as Parquet, with one set of column types for all shards."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from shardline.sources.errors import UsageError
from shardline.sources.extras import require


@contextmanager
def _typed(what: str) -> Iterator[None]:
    """Only the columns of a user's function can fail to fit a type."""
    try:
        yield
    except (require("pyarrow", "parquet").ArrowException, OverflowError, TypeError, UnicodeError) as error:
        raise UsageError(
            f"{what} cannot be stored: {str(error).rstrip('.')}. Make the function give each column one type, such "
            "as int, float, bool, str or a list of these."
        ) from None


def _parquet(tables: Iterable[Any], schema: Any) -> bytes:
    sink = require("pyarrow", "parquet").BufferOutputStream()
    with require("pyarrow.parquet", "parquet").ParquetWriter(sink, schema, compression="zstd") as writer:
        for table in tables:
            writer.write_table(table)
    return bytes(sink.getvalue())


def encode(rows: Sequence[Mapping[str, Any]], types: Mapping[str, str], shard: str) -> tuple[bytes, bytes]:
    """A shard's rows as Parquet, and their schema. Columns that are not in `types` get the type of their values."""
    pa, columns = require("pyarrow", "parquet"), {}
    for name in dict.fromkeys([*types, *(name for row in rows for name in row)]):
        with _typed(f"The column {name!r} of {shard}"):
            columns[name] = pa.array([row.get(name) for row in rows], types.get(name))
    table = pa.table(columns)
    with _typed(f"The rows of {shard}"):
        return _parquet([table], table.schema), bytes(table.schema.serialize())


def common_schema(schemas: Iterable[bytes]) -> Any:
    """A schema that holds all of these. One shard may lack a column, or have whole numbers where others have floats."""
    pa = require("pyarrow", "parquet")
    distinct = [pa.ipc.read_schema(pa.py_buffer(schema)) for schema in dict.fromkeys(schemas)]
    with _typed("The shards' columns differ, and"):
        return pa.unify_schemas(distinct, promote_options="permissive")


def combine(parts: Iterable[bytes], schema: Any) -> bytes:
    """One Parquet file with this schema, from results of `encode`."""
    pa, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")

    def fitted(part: bytes) -> Any:
        table = parquet.ParquetFile(pa.BufferReader(part)).read(use_threads=False)
        columns = [table[name] if name in table.column_names else pa.nulls(len(table)) for name in schema.names]
        return pa.table(columns, names=schema.names).cast(schema)

    with _typed("The shards' columns differ, and"):
        return _parquet(map(fitted, parts), schema)
