"""The `.ten` format: a list of arrays, each as a header chunk and a data chunk.

A chunk is the magic, a 64-bit length, and its content padded to a multiple of 64 bytes. A header holds
the element type and a label in 8 bytes each, then the number of dimensions and the shape as 64-bit integers.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from shardline.sources.errors import DataError, UsageError
from shardline.sources.limits import Limits
from shardline.webdataset.errors import also

magic_str = "~TenBin~"
magic_bytes = magic_str.encode()
magic = int.from_bytes(magic_bytes, sys.byteorder)
short_to_long = {code: np.dtype(code).name for code in ("f2", "f4", "f8", *(k + n for k in "iu" for n in "1248"))}
long_to_short = {name: code for code, name in short_to_long.items()}


def _damaged(text: str) -> DataError:
    return also(DataError(text), ValueError)


def bytedata(a: Any) -> Any:
    """The buffer of an array or of bytes."""
    return getattr(a, "data", a)


def bytelen(a: Any) -> int:
    """The size of an array or of bytes."""
    return memoryview(a).nbytes


def roundup(n: int, k: int = 64) -> int:
    """The next multiple of `k`."""
    return n + -n % k


def str64(s: str) -> int:
    """Up to 8 ASCII characters as one integer."""
    if len(s) > 8 or not s.isascii():
        raise UsageError(f"A label in a .ten file has up to 8 ASCII characters, not {s!r}.")
    return int.from_bytes(s.encode().ljust(8, b"\0"), sys.byteorder)


def unstr64(i: int) -> str:
    """The reverse of `str64`."""
    return struct.pack("=q", i).rstrip(b"\0").decode()


def check_acceptable_input_type(data: Iterable[Any], allow64: bool) -> None:
    """Raise unless the arrays hold integers or floats, which have 64 bits only if `allow64`."""
    for array in data:
        if array.dtype.name not in long_to_short:
            raise UsageError(f".ten holds integers and floats, not {array.dtype}.")
        if array.itemsize == 8 and not allow64:
            raise UsageError(f"An array is of {array.dtype}. Convert it, or pass allow64=True.")


def check_infos(data: Any, infos: Sequence[str], required_infos: Any = None) -> Any:
    """`data`, with its labels if `required_infos` is True. A list there is what the labels must be."""
    if not isinstance(required_infos, list | tuple):
        return (data, infos) if required_infos else data
    if any(required != label for required, label in zip(required_infos, infos)):
        raise _damaged(f"The arrays have the labels {list(infos)}, not {list(required_infos)}.")
    return data


def encode_header(a: Any, info: str = "") -> memoryview:
    """The content of the header chunk for an array and its label."""
    check_acceptable_input_type([a], allow64=True)
    return np.array([str64(long_to_short[a.dtype.name]), str64(info), a.ndim, *a.shape], np.int64).data


def decode_header(h: Any) -> tuple[tuple[int, ...], Any, str]:
    """The shape, the element type and the label in a header chunk."""
    try:
        code, label, dimensions, *shape = np.frombuffer(h, np.int64).tolist()
        return tuple(shape[:dimensions]), np.dtype(short_to_long[unstr64(code)]), unstr64(label)
    except (ValueError, KeyError) as error:
        raise _damaged(f"A header in the .ten file is damaged: {error!r}.") from None


def encode_list(l: Sequence[Any], infos: Sequence[str] | None = None) -> list[memoryview]:  # noqa: E741
    """The contents of the two chunks of each array."""
    if infos is not None and len(infos) != len(l):
        raise UsageError(f"There are {len(l)} arrays but {len(infos)} labels.")
    chunks = []
    for array, label in zip(map(np.asarray, l), infos or [""] * len(l)):
        chunks += [encode_header(array, label), memoryview(array.astype(array.dtype.name, copy=False).tobytes())]
    return chunks


def decode_list(l: Iterable[Any], infos: Any = False) -> Any:  # noqa: E741
    """The reverse of `encode_list`. See `check_infos` for `infos`."""
    chunks, arrays, labels = iter(l), [], []
    for shape, dtype, label in map(decode_header, chunks):
        try:
            arrays.append(np.frombuffer(next(chunks), dtype).reshape(shape).copy())
        except (ValueError, StopIteration) as error:
            raise _damaged(f"The .ten file is damaged or cut short: {error!r}.") from None
        labels.append(label)
    return check_infos(arrays, labels, infos)


def write_chunk(stream: IO[bytes], buf: Any) -> None:
    """Write one chunk with this content."""
    content = bytes(bytedata(buf))
    stream.write(magic_bytes + struct.pack("=q", len(content)) + content.ljust(roundup(len(content)), b"\0"))


def read_chunk(stream: IO[bytes]) -> bytes | None:
    """The content of the next chunk, or None at the end."""
    if not (start := stream.read(16)):
        return None
    size = int.from_bytes(start[8:], sys.byteorder)
    if len(start) < 16 or start[:8] != magic_bytes:
        raise _damaged(f"Not a .ten file, or a damaged one: a chunk starts with {start!r}.")
    Limits().check("member_bytes", size, "A chunk of a .ten file")
    content = stream.read(roundup(size))
    if len(content) < size:
        raise _damaged("The .ten file is cut short.")
    return content[:size]


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: read_chunk(stream), None)


def encode_chunks(l: Iterable[Any]) -> bytes:  # noqa: E741
    """The chunks with these contents."""
    buffer = BytesIO()
    for content in l:
        write_chunk(buffer, content)
    return buffer.getvalue()


def decode_chunks(buf: bytes) -> list[bytes]:
    """The reverse of `encode_chunks`."""
    return list(_chunks(BytesIO(buf)))


def write(stream: IO[bytes], l: Sequence[Any], infos: Sequence[str] | None = None) -> None:  # noqa: E741
    """Write arrays, each with a label of up to 8 ASCII characters."""
    for content in encode_list(l, infos):
        write_chunk(stream, content)


def read(stream: IO[bytes], n: int = sys.maxsize, infos: bool = False) -> Any:
    """Read up to `n` arrays. With `infos`, return the arrays and their labels."""
    return decode_list(islice(_chunks(stream), min(2 * n, sys.maxsize)), infos)


def encode_buffer(l: Sequence[Any], infos: Sequence[str] | None = None) -> bytes:  # noqa: E741
    """The bytes that `write` writes."""
    return encode_chunks(encode_list(l, infos))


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
