"""The `.ten` format: a list of arrays, each as a header chunk and a data chunk.

A chunk is the magic, a 64-bit length, and its content padded to a multiple of 64 bytes. A header holds
the element type and a label in 8 bytes each, then the number of dimensions and the shape as 64-bit integers.
"""

from __future__ import annotations

import re
import struct
import sys
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from shardline.sources.errors import DataError, UsageError
from shardline.sources.limits import Limits

_MAGIC = b"~TenBin~"
_TYPE = re.compile(r"f[248]|[iu][1248]")


def write(stream: IO[bytes], l: Sequence[Any], infos: Sequence[str] | None = None) -> None:  # noqa: E741
    """Write arrays, each with a label of up to 8 ASCII characters."""
    if infos is not None and len(infos) != len(l):
        raise UsageError(f"There are {len(l)} arrays but {len(infos)} labels.")
    for array, label in zip(map(np.asarray, l), infos or [""] * len(l)):
        code = array.dtype.str[1:]
        if not _TYPE.fullmatch(code) or len(label) > 8 or not label.isascii():
            raise UsageError(f".ten holds integers and floats with short ASCII labels, not {array.dtype}, {label!r}.")
        head = struct.pack(f"=8s8s{array.ndim + 1}q", code.encode(), label.encode(), array.ndim, *array.shape)
        for content in (head, array.astype(code, copy=False).tobytes()):
            stream.write(_MAGIC + struct.pack("=q", len(content)) + content + bytes(-len(content) % 64))


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    while start := stream.read(16):
        size = int.from_bytes(start[8:], sys.byteorder)
        if len(start) < 16 or start[:8] != _MAGIC:
            raise DataError(f"Not a .ten file, or a damaged one: a chunk starts with {start!r}.")
        Limits().check("member_bytes", size, "A chunk of a .ten file")
        content = stream.read(size + -size % 64)
        if len(content) < size:
            raise DataError("The .ten file is cut short.")
        yield content[:size]


def _arrays(stream: IO[bytes]) -> Iterator[tuple[Any, str]]:
    chunks = _chunks(stream)
    for head in chunks:
        try:
            code, label = (head[at : at + 8].rstrip(b"\0").decode() for at in (0, 8))
            dimensions, *shape = np.frombuffer(head[16:], np.int64)
            if not _TYPE.fullmatch(code):
                raise ValueError(f"unknown element type {code!r}")
            yield np.frombuffer(next(chunks), code).reshape(shape[:dimensions]).copy(), label
        except (ValueError, StopIteration) as error:
            raise DataError(f"The .ten file is damaged or cut short: {error!r}.") from None


def read(stream: IO[bytes], n: int = sys.maxsize, infos: bool = False) -> Any:
    """Read up to `n` arrays. With `infos`, return the arrays and their labels."""
    found = list(islice(_arrays(stream), n))
    arrays = [array for array, _ in found]
    return (arrays, [label for _, label in found]) if infos else arrays


def encode_buffer(l: Sequence[Any], infos: Sequence[str] | None = None) -> bytes:  # noqa: E741
    """The bytes that `write` writes."""
    write(buffer := BytesIO(), l, infos)
    return buffer.getvalue()


def decode_buffer(buf: bytes, infos: bool = False) -> Any:
    """`read`, from bytes."""
    return read(BytesIO(buf), infos=infos)


def _path(fname: str, nocheck: bool) -> Path:
    if not nocheck and Path(fname).suffix != ".ten":
        raise UsageError(f"{fname} does not end in .ten. Pass nocheck=True if that is intended.")
    return Path(fname)


def save(fname: str, *args: Any, infos: Sequence[str] | None = None, nocheck: bool = False) -> None:
    """`write`, to a path."""
    _path(fname, nocheck).write_bytes(encode_buffer(args, infos))


def load(fname: str, infos: bool = False, nocheck: bool = False) -> Any:
    """`read`, from a path."""
    return decode_buffer(_path(fname, nocheck).read_bytes(), infos)
