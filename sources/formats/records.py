"""Files of length-prefixed records, and msgpack streams. Nothing marks a record, so a file is one part."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgpack

from shardline.sources.arguments import check_index
from shardline.sources.catalog import Catalog, Known, Reading, Run
from shardline.sources.errors import DataError, UsageError
from shardline.sources.formats.base import Format
from shardline.sources.formats.content import CHUNK_BYTES, Content, ScannedCatalog, peek, skip
from shardline.sources.formats.files import File, impostor, list_files, with_compressed
from shardline.sources.formats.offsets import with_index
from shardline.sources.limits import Limits
from shardline.sources.storage import Storage, Urls

_DEFAULT_LIMITS = Limits()


@dataclass(frozen=True, kw_only=True)
class Records(Format):
    """The records, as `bytes`, of files in which each follows its length; or the values of msgpack streams.

    Nothing marks where a record starts, so readers divide the files, and a resume goes to a byte offset. Once they
    are indexed, there is a `len()`, and records are shuffled in blocks.

    Args:
        urls: As for `sl.shards`. A folder gives its .rec, .records and .bin files, or its .msgpack, .mp and
            .msg files, compressed or not.
        prefix: The length's form, as `struct` writes it: "<" for little-endian or ">" for big-endian, then "B",
            "H", "I" or "Q" for 1, 2, 4 or 8 bytes. "msgpack" reads msgpack values, which need none.
        index: Where `shardline index` has put the index: True for beside the files, or a folder. False uses none.
        options: As for `sl.lines`.

    >>> import pathlib
    >>> _ = pathlib.Path("two.rec").write_bytes(b"\\x02hi\\x03you")
    >>> list(sl.records("two.rec", prefix="<B"))
    [b'hi', b'you']
    """

    prefix: str = "<I"
    index: bool | str | os.PathLike[str] = True

    suffixes = with_compressed(".rec", ".records", ".msgpack", ".mp", ".msg")

    def __post_init__(self) -> None:
        check_index(self.index)

    def open(self, storage: Storage, urls: Urls, known: Known | None) -> Catalog:
        if self.prefix == "msgpack":
            return with_index(open_msgpack(storage, urls, limits=storage.limits), self.index, known)
        return with_index(open_records(storage, urls, prefix=self.prefix, limits=storage.limits), self.index, known)


def open_records(storage: Storage, urls: Urls, *, prefix: str = "<I", limits: Limits = _DEFAULT_LIMITS) -> Catalog:
    """List files of records, each a length and then that many bytes. The samples are those bytes.

    A file that ends inside a record is an error, after the records before it. Files may be compressed.

    Args:
        storage: Where the bytes come from.
        urls: Of a folder, the files that end in .rec, .records or .bin.
        prefix: The length's form as `struct` writes it: "<" for little-endian or ">" for big-endian, then
            "B", "H", "I" or "Q" for 1, 2, 4 or 8 bytes. The length does not count the prefix.
        limits: `member_bytes` bounds a record.
    """
    if not isinstance(prefix, str) or not re.fullmatch(r"[<>!][BHILQ]", prefix):
        raise UsageError(
            "prefix must be '<' (little-endian) or '>' (big-endian), then 'B', 'H', 'I' or 'Q' for "
            f"1, 2, 4 or 8 bytes, such as '<I'; not {prefix!r}."
        )
    facts = {"format": "records", "prefix": prefix}
    return _Records(storage, urls, with_compressed(".rec", ".records", ".bin"), facts, limits)


def open_msgpack(storage: Storage, urls: Urls, *, limits: Limits = _DEFAULT_LIMITS) -> Catalog:
    """List files of msgpack values, written one after another. The samples are those values.

    A folder gives its .msgpack, .mp and .msg files. The rest is as in `open_records`.
    """
    return _Msgpack(storage, urls, with_compressed(".msgpack", ".mp", ".msg"), {"format": "msgpack"}, limits)


class Framed(ScannedCatalog):
    """A cursor is the key that the next sample would have."""

    def __init__(
        self, storage: Storage, urls: Urls, suffixes: tuple[str, ...], facts: dict[str, Any], limits: Limits
    ) -> None:
        super().__init__(storage, list_files(storage, urls, suffixes, lambda file, _: file), facts)
        self._limits = limits

    def scan(self, part: int, cursor: int) -> Reading:
        file = self.files[part]
        offset = max(0, cursor - file.first_key)
        content = Content(self.storage, file, self._limits, offset if file.plain else 0)
        return Reading(self._runs(file, iter(content), offset), content.close)

    def _runs(self, file: File, chunks: Iterator[bytes], offset: int) -> Iterator[Run]:
        if offset == 0:
            head, chunks = peek(chunks)
            if problem := impostor(head):
                raise DataError(f"{file.name} is {problem}")
        elif not file.plain:
            chunks = skip(chunks, offset)
        yield from self._parsed(file, chunks, offset)

    def parse_range(self, number: int, data: bytes, offset: int, start: int) -> Iterator[Run]:
        chunks = (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))
        return self._parsed(self.files[number], chunks, start)

    def _parsed(self, file: File, chunks: Iterator[bytes], offset: int) -> Iterator[Run]:
        for values, edges in self._parse(file, chunks, file.first_key + offset):
            if values:
                damaged = any(issubclass(kind, DataError) for kind in set(map(type, values)))
                yield Run(values, edges[:-1], edges[-1] - edges[0] + 64 * len(values), edges[1:], damaged)

    def _parse(self, file: File, chunks: Iterator[bytes], key: int) -> Iterator[tuple[list[Any], list[int]]]:
        """Lists of values, each with their keys and then one more. The first value has `key`.

        A `DataError` may stand in the place of a value.
        """
        raise NotImplementedError


def _place(file: File, key: int) -> str:
    return f"{file.name}, the record at byte {key - file.first_key}"


class _Records(Framed):
    def _parse(self, file: File, chunks: Iterator[bytes], key: int) -> Iterator[tuple[list[Any], list[int]]]:
        prefix, most = struct.Struct(self.facts["prefix"]), self._limits.member_bytes
        unpack, width = prefix.unpack_from, prefix.size
        held: list[bytes] = []
        size, needed = 0, width
        for chunk in chunks:
            held.append(chunk)
            size += len(chunk)
            if size < needed:
                continue
            data, values, edges, at, needed = b"".join(held), [], [key], 0, width
            while at + width <= size:
                (length,) = unpack(data, at)
                if (end := at + width + length) > size or length > most:
                    needed = width + length
                    break
                values.append(data[at + width : end])
                edges.append(key + end)
                at = end
            yield values, edges
            held, size, key = [data[at:]], size - at, key + at
            if size and file.plain and key - file.first_key + needed > (file.size or 0):
                break
            self._limits.check("member_bytes", needed - width, _place(file, key))
        if size:
            raise DataError(
                f"{_place(file, key)} needs {needed:,} bytes, which the file does not have. "
                f"The file is cut short, or its lengths are not written as prefix={prefix.format!r}."
            )


class _Msgpack(Framed):
    def _parse(self, file: File, chunks: Iterator[bytes], key: int) -> Iterator[tuple[list[Any], list[int]]]:
        most = self._limits.member_bytes
        # msgpack makes room for an array as soon as it reads its length, at eight bytes an item.
        unpacker = msgpack.Unpacker(
            strict_map_key=False, max_buffer_size=most + 2 * CHUNK_BYTES, max_array_len=min(most, 1 << 27)
        )
        first = fed = key
        for chunk in chunks:
            values, edges, failure = [], [key], None
            fed += len(chunk)
            try:
                unpacker.feed(chunk)
                for value in unpacker:
                    if (end := first + unpacker.tell()) - key > most:
                        break
                    values.append(value)
                    edges.append(key := end)
            except (ValueError, TypeError, msgpack.UnpackException) as error:
                failure = str(error) or type(error).__name__
            yield values, edges
            if failure:
                raise DataError(f"{_place(file, key)} is not msgpack ({failure}). The rest cannot be read.")
            self._limits.check("member_bytes", fed - key, _place(file, key))
        if fed > key:
            raise DataError(f"{_place(file, key)} is not whole: the file is cut short. Copy it again.")
