"""List the files of a dataset, and learn from their first bytes what they are."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar, cast

from shardline.sources import compression
from shardline.sources.codecs.charset import SNIFF_BYTES
from shardline.sources.errors import DataError, NotFoundError
from shardline.sources.hashing import digest
from shardline.sources.storage import Storage, Urls, redact

T = TypeVar("T")

KEYS_PER_FILE = 10**13  # decimal, so that a person can read the file and the offset from a key
_THREADS = 16
_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html[\s>])": (
        "an HTML page, such as a login or preview page, not the data. Use the address of the raw file, or end "
        "that of a folder with /."
    ),
    rb"PAR1\x15|ARROW1\0\0": "a Parquet or Arrow file. Read it with sl.parquet.",
    rb"PK\x03\x04.\0": "a zip archive. Unpack it first.",
    rb"(?s)[^\0].{98}\0.{157}ustar": "a tar archive. Read it with sl.shards.",
}


class File(NamedTuple):
    """One listed file.

    Attributes:
        name: For messages, free of credentials.
        first_key: What to add to an offset or a row number to make it a key.
        size: None if the storage does not tell, or the file is a pipe or is missing.
        plain: Whether it can be read from any offset: it has a size, and is not compressed.
        checksum: Of its first bytes.
    """

    url: str
    name: str
    first_key: int
    size: int | None = None
    plain: bool = False
    checksum: int = 0

    def check_size(self, size: int | None) -> None:
        """Raise if the file, which now has `size` bytes, is not as it was listed."""
        if size not in (None, self.size):
            raise DataError(
                f"{self.name} had {self.size:,} bytes when it was listed and now has {size:,}. "
                "Leave files unchanged while they are read."
            )


def list_files(
    storage: Storage, urls: Urls, suffixes: tuple[str, ...] | None, inspect: Callable[[File, bytes], T]
) -> list[T]:
    """What `inspect` gives for each `File` and its first bytes. It is called concurrently where the files are remote.

    Without `suffixes`, `urls` is a list of files, and no name in it is taken for a pattern or a folder.
    A missing file is listed with no size. Reading it raises, which `on_error` can then skip and count.
    """

    def probe(number: int, url: str) -> T:
        file = File(url, redact(url), number * KEYS_PER_FILE)
        try:
            size = storage.stat(url).size if storage.seekable(url) else None
        except NotFoundError:
            size = None
        if size is None:
            return inspect(file, b"")
        head = storage.read(url, 0, min(size, SNIFF_BYTES)) if size else b""
        plain = not _is_compressed(file.name, head)
        return inspect(file._replace(size=size, plain=plain, checksum=zlib.crc32(head)), head)

    found = cast("list[str]", urls) if suffixes is None else storage.expand(urls, suffixes)
    if len(found) == 1 or all(map(storage.is_local, found)):
        return [probe(number, url) for number, url in enumerate(found)]
    with ThreadPoolExecutor(_THREADS, "shardline-list") as pool:
        return list(pool.map(probe, range(len(found)), found))


def _is_compressed(name: str, head: bytes) -> bool:
    kind = compression.detect(head)
    if kind == "gzip" and compression.from_suffix(name) is None:
        # Its magic number is also the length prefix of a record of 559,903 bytes.
        try:
            zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head)
        except zlib.error:
            return False
    return kind is not None


def with_compressed(*suffixes: str) -> tuple[str, ...]:
    """The endings of the files to take from a folder."""
    return tuple(suffix + more for suffix in suffixes for more in ("", ".gz", ".zst", ".zstd", ".xz", ".bz2"))


def impostor(head: bytes) -> str | None:
    """What a file is, and what to do about it, if it is something often given in place of the data."""
    return next((what for pattern, what in _IMPOSTORS.items() if re.match(pattern, head)), None)


def describe_files(files: Sequence[File]) -> dict[str, Any]:
    """Facts from the files' order, sizes and first bytes, and not from their URLs."""
    return {
        "files": len(files),
        "bytes": sum(file.size or 0 for file in files),
        "content": digest([(file.size, file.checksum) for file in files]),
    }
