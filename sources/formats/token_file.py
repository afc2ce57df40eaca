"""What a file of token ids holds: where they start, how many they are, and of which type."""

from __future__ import annotations

import io
import math
import re
import struct
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import DataError, NotFoundError, ReadError
from shardline.sources.formats.files import File, impostor
from shardline.sources.formats.token_index import MAGIC, Index, Pages, index_url
from shardline.sources.storage import Storage, redact

_LLMC = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # By magic number: the version and the dtype.
_LLMC_BYTES = 1024
PLAUSIBLE = 1 << 21
"""Without a `vocab_size`, ids must be below this."""


class TokenFile(NamedTuple):
    """`tokens` ids of `dtype` follow `offset` bytes. Each must be below `limit`."""

    file: File
    dtype: np.dtype[Any]
    offset: int
    tokens: int
    limit: int
    documents: Index | None

    def byte(self, place: Any) -> Any:
        """The offset of a token, or of each in an array."""
        return self.offset + place * self.dtype.itemsize

    def holds_ids(self, ids: NDArray[Any]) -> bool:
        """Whether all of these can be ids."""
        if not ids.size or (self.dtype.kind == "u" and 1 << 8 * self.dtype.itemsize <= self.limit):
            return True
        return int(ids.max()) < self.limit and (self.dtype.kind == "u" or int(ids.min()) >= 0)

    def wrong_id(self, ids: NDArray[Any], start: int) -> DataError:
        """The error for tokens that lie from `start` on, and are not all ids."""
        bad = int(((ids < 0) | (ids >= self.limit)).argmax())
        return DataError(
            f"{self.file.name}, byte {self.byte(start + bad):,}: read as {self.dtype.name}, the id is {ids[bad]:,}, "
            f"and ids run from 0 to {self.limit - 1:,}. The file is damaged, or needs another dtype= or vocab_size=."
        )


def inspect_file(
    storage: Storage, file: File, head: bytes, dtype: str | None, vocab_size: int | None, idx: bool | None, pages: Pages
) -> TokenFile:
    """Learn a file's layout from its index or its first bytes, and refuse one that looks wrong."""
    if file.size is None:
        if storage.seekable(file.url):
            storage.stat(file.url)  # This raises if it is missing.
        raise DataError(f"{file.name} has no size, so its tokens cannot be counted. Save it as a file first.")
    if problem := impostor(head) or (head.startswith(MAGIC) and "a Megatron index. Name its .bin instead."):
        raise DataError(f"{file.name} is {problem}")
    index = None if idx is False else _index_of(storage, file, bool(idx), pages)
    if not file.plain and index is None:
        raise DataError(f"{file.name} is compressed, so its tokens cannot be read in any order. Unpack it first.")
    stated = (index.dtype, 0, index.tokens) if index else _npy_layout(file, head) or _llmc_layout(file, head)
    kind, offset, tokens = stated or _raw_layout(file, head, dtype or ("u4" if (vocab_size or 0) > 1 << 16 else "u2"))
    if dtype and np.dtype(dtype).itemsize != kind.itemsize:
        source = "its .idx" if index else "its header"
        raise DataError(f"{file.name} holds {kind.name}, as {source} says, not {np.dtype(dtype)}. Leave out dtype=.")
    found = TokenFile(file, kind, offset, tokens, vocab_size or PLAUSIBLE, index)
    if found.byte(tokens) != file.size:
        raise DataError(
            f"{file.name} ends at byte {file.size:,}, but its header promises {tokens:,} tokens of {kind.name}, "
            f"which end at byte {found.byte(tokens):,}. Copy or write it again."
        )
    if not stated and not found.holds_ids(first := np.frombuffer(head, kind, len(head) // kind.itemsize)):
        raise found.wrong_id(first, 0)
    return found


def _index_of(storage: Storage, file: File, needed: bool, pages: Pages) -> Index | None:
    url, size = index_url(file.url), None
    try:
        size = storage.stat(url).size if url else None
    except NotFoundError:
        pass
    except ReadError as error:
        raise ReadError(f"{error} If {file.name} has no .idx, pass idx=False.") from error
    if size is None and needed:
        raise DataError(f"{file.name} has no index at {redact(url or 'NAME.idx')}. Copy it there, or leave out idx=.")
    return None if url is None or size is None else Index(storage, url, size, file, pages)


def _npy_layout(file: File, head: bytes) -> tuple[np.dtype[Any], int, int] | None:
    if not head.startswith(b"\x93NUMPY"):
        return None
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            shape, by_column, dtype = read(stream)
    except Exception as error:  # NumPy lets the errors of Python's parser through.
        raise DataError(f"{file.name}, byte 6: its NumPy header is damaged. Copy it again.") from error
    if dtype.kind not in "iu" or (by_column and sum(size > 1 for size in shape) > 1):
        raise DataError(
            f"{file.name} holds {dtype}{' in Fortran order' * by_column}. Save token ids as whole numbers in C order."
        )
    return dtype, stream.tell(), math.prod(shape)


def _llmc_layout(file: File, head: bytes) -> tuple[np.dtype[Any], int, int] | None:
    magic, version, tokens = struct.unpack_from("<3I", head.ljust(12, b"\0"))
    if magic not in _LLMC:
        return None
    if version != _LLMC[magic][0]:
        raise DataError(f"{file.name}, byte 4: its llm.c header has the unknown version {version}. Write it again.")
    return np.dtype(_LLMC[magic][1]), _LLMC_BYTES, tokens


def _raw_layout(file: File, head: bytes, name: str) -> tuple[np.dtype[Any], int, int]:
    dtype = np.dtype(name)
    tokens, left = divmod(file.size or 0, width := dtype.itemsize)
    if width > 1 and len(head) >= 256 and re.fullmatch(rb"[\t\n\r -~]+", head) and len(set(head)) > 8:
        raise DataError(f'{file.name} is text, not token ids. Tokenize it, or pass dtype="uint8" to read its bytes.')
    if left:
        raise DataError(
            f"{file.name} ends at byte {file.size:,}, within a token of {dtype.name}. It is cut short, or needs "
            "another dtype=."
        )
    # Ids that are read in halves alternate between anything and next to nothing.
    low, high = np.frombuffer(head, dtype, len(head) // (2 * width) * 2).reshape(-1, 2).T
    small = PLAUSIBLE >> 16 if width == 2 else 1
    if width < 8 and len(low) >= 16 and (high < small).all() and len(np.unique(low[low >= small])) > 8:
        raise DataError(
            f"{file.name} does not look like {dtype.name}: from byte 0 on, every second id is 0 or nearly. Its ids "
            f'are wider: pass dtype="uint{16 * width}".'
        )
    return dtype, 0, tokens
