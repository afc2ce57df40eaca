"""NumPy's npy and npz. Arrays of Python objects are pickles, so they are neither read nor written."""

from __future__ import annotations

import ast
import functools
import io
import math
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import DataError
from shardline.sources.limits import Limits

_MAGIC = b"\x93NUMPY"
_MAX_HEADER = 1 << 16


@dataclass(frozen=True)
class Npy(Decoder):
    """A writable NumPy array."""

    def decode(self, data: bytes, seed: int, limits: Limits) -> NDArray[Any]:
        return _read_array(data)


@dataclass(frozen=True)
class Npz(Decoder):
    """A dict of writable NumPy arrays."""

    def decode(self, data: bytes, seed: int, limits: Limits) -> dict[str, NDArray[Any]]:
        arrays = {}
        try:
            with open_zip(data, limits) as archive:
                for entry in archive.infolist():
                    with archive.open(entry) as file:
                        arrays[entry.filename.removesuffix(".npy")] = _read_array(file.read(entry.file_size))
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise DataError(f"The npz file is damaged: {error}") from None
        return arrays


def open_zip(data: bytes, limits: Limits) -> zipfile.ZipFile:
    """Open an archive, having checked that its contents fit the limit."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except zipfile.BadZipFile:
        raise DataError(f"Not a whole zip archive: it is cut short, or starts {data[:8]!r}.") from None
    entries = archive.infolist()
    limits.check("field_bytes", sum(entry.file_size for entry in entries), "The field, unpacked")
    # zipfile cannot bound the output of its other methods.
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise DataError("The archive is compressed with a method other than deflate. Save it again.")
    return archive


def _read_array(data: bytes) -> NDArray[Any]:
    if not data.startswith(_MAGIC) or len(data) < 12:
        hint = " It is a zip archive: name the field .npz." if data.startswith(b"PK") else ""
        raise DataError(f"Not an npy file: it starts {data[:8]!r}.{hint}")
    start = 10 if data[6] == 1 else 12
    end = start + int.from_bytes(data[8:start], "little")
    if end > min(len(data), _MAX_HEADER):
        raise DataError(f"The npy header is cut short or damaged: it claims {end:,} bytes.")
    dtype, shape, fortran = _parse_header(data[start:end], data[6])
    size = math.prod(shape) * dtype.itemsize
    if size != len(data) - end:
        raise DataError(
            f"An array of {dtype} with shape {shape} has {size:,} bytes, but the npy file holds "
            f"{len(data) - end:,}. It is cut short, or several arrays were saved into it."
        )
    return np.ndarray(shape, dtype, data, end, order="F" if fortran else "C").copy(order="K")


@functools.lru_cache(maxsize=256)
def _parse_header(header: bytes, version: int) -> tuple[np.dtype[Any], tuple[int, ...], bool]:
    """Cached, because parsing costs far more than copying a small array, and headers repeat."""
    try:
        facts = ast.literal_eval(header.decode("utf-8" if version >= 3 else "latin-1"))
        dtype = np.lib.format.descr_to_dtype(facts["descr"])
        shape, fortran = tuple(map(int, facts["shape"])), bool(facts["fortran_order"])
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError):
        raise DataError(f"The npy header is damaged: {header[:80]!r}") from None
    if dtype.hasobject:
        raise DataError(
            "The array holds Python objects, and loading those can run any code. "
            "Save numbers or strings, or use a .pkl field with allow_pickle=True."
        )
    return dtype, shape, fortran


def encode_npy(value: Any) -> bytes:
    if isinstance(value, str):
        raise TypeError("it takes an array")
    array = as_array(value)
    if array.dtype.hasobject:
        raise TypeError("it takes a regular array of numbers or strings, not Python objects")
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()


def encode_npz(value: Any) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in named_arrays(value).items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), encode_npy(array))  # ZipInfo's date is fixed.
    return file.getvalue()


def as_array(value: Any) -> NDArray[Any]:
    """A tensor on any device, or anything that NumPy takes, as an array."""
    return np.asarray(value.numpy(force=True) if hasattr(value, "detach") else value)


def named_arrays(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise TypeError("it takes a dict of arrays by name")
    return value
