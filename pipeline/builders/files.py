"""Pipelines over files of text, tables and records."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardline.builders.options import SourceOptions, start
from shardline.pipeline import Pipeline
from shardline.sources.storage import Cache, Transport, Urls
from shardline.stages.inputs.files import JsonLines, Lines, Parquet, Records

if TYPE_CHECKING:
    from typing_extensions import Unpack


class FileOptions(SourceOptions, total=False):
    """The arguments that every source of files shares with `sl.shards`."""

    nodes: int | bool
    cache: Cache | str | os.PathLike[str] | None
    storage_options: Mapping[str, Any] | None
    transport: Transport | None


def lines(
    urls: Urls,
    *,
    encoding: str | None = None,
    keep_blank: bool = False,
    check_format: bool = True,
    part_bytes: int | None = None,
    **options: Unpack[FileOptions],
) -> Pipeline:
    """The lines of text files, as strings without their endings. LF, CRLF and a lone CR end a line.

    Readers divide a file by byte range, unless it is compressed. The count is not known, so there is no `len()`.

    Args:
        urls: As for `sl.shards`. A folder gives its .txt and .text files, compressed or not.
        encoding: For files without a byte order mark. None tells UTF-8 from UTF-16.
        keep_blank: Keep lines that are empty or only white space.
        check_format: Refuse a file that looks like something else, such as an HTML page or a Git LFS pointer.
        part_bytes: The unit that is dealt and shuffled. By default 1/256 of all the bytes, from 64 kB to 16 MB.
        options: `seed`, `rank`, `world_size`, `lanes`, `group`, `nodes`, `cache`, `storage_options`,
            `transport`, `on_error` and `limits`, as for `sl.shards`.

    >>> import pathlib
    >>> _ = pathlib.Path("poem.txt").write_bytes(b"one\\r\\n\\r\\ntwo")
    >>> list(sl.lines("poem.txt"))
    ['one', 'two']
    """
    own = {"encoding": encoding, "keep_blank": keep_blank, "check_format": check_format, "part_bytes": part_bytes}
    return start("lines", Lines, urls, own, options, FileOptions)


def jsonl(
    urls: Urls,
    *,
    encoding: str | None = None,
    check_format: bool = True,
    part_bytes: int | None = None,
    **options: Unpack[FileOptions],
) -> Pipeline:
    """The value of each line of JSON Lines files. A bad line is an error that names its file and place.

    The arguments are those of `sl.lines`. A folder gives its .jsonl, .ndjson and .json files, compressed or
    not. `check_format` also refuses pretty-printed JSON, and a file that is one array.

    >>> import pathlib
    >>> _ = pathlib.Path("rows.jsonl").write_text('{"n": 1}\\n{"n": 2}\\n')
    >>> list(sl.jsonl("rows.jsonl"))
    [{'n': 1}, {'n': 2}]
    """
    own = {"encoding": encoding, "check_format": check_format, "part_bytes": part_bytes}
    return start("jsonl", JsonLines, urls, own, options, FileOptions)


def parquet(
    urls: Urls,
    *,
    columns: Sequence[str] | None = None,
    batch_rows: int | None = None,
    **options: Unpack[FileOptions],
) -> Pipeline:
    """The rows of Parquet or Arrow files, as dicts. The pipeline is countable. Needs the extra `parquet`.

    Args:
        urls: As for `sl.shards`. A folder gives its .parquet, .parq, .pq, .arrow, .arrows, .feather and .ipc files.
        columns: The columns to give, in this order. No others are fetched, except from an Arrow stream.
        batch_rows: Give dicts of columns of this many rows, which is far faster than rows. The last of each
            row group has the remainder. Numbers and booleans are NumPy arrays; any other column is a list,
            as is one that has a null in that batch.
        options: As for `sl.lines`.

    >>> import pyarrow, pyarrow.parquet
    >>> pyarrow.parquet.write_table(pyarrow.table({"n": [1, 2, 3]}), "table.parquet")
    >>> [batch["n"].tolist() for batch in sl.parquet("table.parquet", batch_rows=2)]
    [[1, 2], [3]]
    """
    return start("parquet", Parquet, urls, {"columns": columns, "batch_rows": batch_rows}, options, FileOptions)


def records(urls: Urls, *, prefix: str = "<I", **options: Unpack[FileOptions]) -> Pipeline:
    """The records, as `bytes`, of files in which each follows its length; or the values of msgpack streams.

    Nothing marks where a record starts, so readers divide the files, and a resume goes to a byte offset.

    Args:
        urls: As for `sl.shards`. A folder gives its .rec, .records and .bin files, or its .msgpack, .mp and
            .msg files, compressed or not.
        prefix: The length's form, as `struct` writes it: "<" for little-endian or ">" for big-endian, then "B",
            "H", "I" or "Q" for 1, 2, 4 or 8 bytes. "msgpack" reads msgpack values, which need none.
        options: As for `sl.lines`.

    >>> import pathlib
    >>> _ = pathlib.Path("two.rec").write_bytes(b"\\x02hi\\x03you")
    >>> list(sl.records("two.rec", prefix="<B"))
    [b'hi', b'you']
    """
    return start("records", Records, urls, {"prefix": prefix}, options, FileOptions)
