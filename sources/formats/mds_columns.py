"""The samples of an MDS shard: a uint32 size for each column that has no fixed one, then each column's bytes."""

from __future__ import annotations

import io
import math
import pickle
import re
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.codecs.text import JSON_REFUSALS, parse_json, parse_strict_json
from shardline.sources.errors import DataError, LimitError, UsageError, cause_of, is_fatal
from shardline.sources.extras import require
from shardline.sources.formats.spans import Piece
from shardline.sources.hashing import Numbers
from shardline.sources.limits import Limits

# An array names its type by the number of bits, plus 0 for unsigned, 1 for signed and 2 for floating point.
_CODES = {
    bits + step: np.dtype(f"<{kind}{bits // 8}")
    for bits in (8, 16, 32, 64)
    for step, kind in enumerate("ui" if bits == 8 else "uif")
}
_DTYPES = {dtype.name: dtype for dtype in _CODES.values()}
_ARRAY = re.compile(rf"ndarray(?::|:({'|'.join(_DTYPES)})(?::( *[0-9]{{1,10}} *(?:, *[0-9]{{1,10}} *)*))?)?")
_NETPBM = {"L": (b"P5", 1), "RGB": (b"P6", 3)}
_NOT_IN_TIFF = {"HSV": "RGB", "YCbCr": "RGB", "RGBX": "RGB", "RGBa": "RGBA", "La": "LA"}
_NO_PALETTE = {"P": "L", "PA": "LA"}  # The writer stores the indices and drops the palette.


class _Encoding(NamedTuple):
    """A number has a `dtype`. Anything else is what `parse` makes of its bytes, or else the bytes."""

    parse: Callable[[bytes], Any] | None = None
    size: int | None = None
    dtype: np.dtype[Any] | None = None


def _array(dtype: np.dtype[Any] | None, shape: tuple[int, ...] | None, data: bytes) -> Any:
    """What the encoding's name leaves open comes before the values."""
    at = 0
    if dtype is None:
        if data[0] not in _CODES:
            raise ValueError(f"{data[0]} stands for no type")
        dtype, at = _CODES[data[0]], 1
    if shape is None:
        axes, width = divmod(data[at], 4)
        shape = struct.unpack_from(f"<{axes}{'BHIQ'[width]}", data, at + 1)
        at += 1 + (axes << width)
    return np.frombuffer(data, dtype, offset=at).reshape(shape).copy()


def _image_file(limits: Limits, data: bytes) -> bytes:
    """Raw pixels as an uncompressed image file, which every image decoder takes."""
    width, height, length = struct.unpack_from("<3I", data)
    limits.check("image_pixels", width * height, "its pixels")
    mode, pixels = data[12 : 12 + length].decode(), memoryview(data)[12 + length :]
    mode = _NO_PALETTE.get(mode, mode)
    if mode in _NETPBM:
        magic, channels = _NETPBM[mode]
        if len(pixels) != width * height * channels:
            raise ValueError(f"{len(pixels):,} bytes are not {width} by {height} pixels of the mode {mode}")
        return b"%b %d %d 255\n" % (magic, width, height) + pixels
    image, file = require("PIL.Image", "image").frombytes(mode, (width, height), bytes(pixels)), io.BytesIO()
    image.convert(_NOT_IN_TIFF.get(mode, mode)).save(file, "TIFF")
    return file.getvalue()


def _files(at: int, parse: Callable[[bytes], bytes], data: bytes) -> list[bytes]:
    """From `at` on: a count, so many sizes, and the items."""
    (count,) = struct.unpack_from("<I", data, at)
    edges = list(accumulate(struct.unpack_from(f"<{count}I", data, at + 4), initial=at + 4 + 4 * count))
    if edges[-1] != len(data):
        raise ValueError(f"its images need {edges[-1]:,} bytes, and it has {len(data):,}")
    return [parse(data[start:stop]) for start, stop in pairwise(edges)]


def _decimal(data: bytes) -> Decimal:
    return Decimal(data.decode())


def _encoding(name: str, limits: Limits) -> _Encoding | None:
    if (dtype := _DTYPES.get("int64" if name == "int" else name)) is not None:
        return _Encoding(None, dtype.itemsize, dtype)
    if match := _ARRAY.fullmatch(name):
        dtype, shape = _DTYPES.get(match[1]), tuple(map(int, match[2].split(","))) if match[2] else None
        size = math.prod(shape) * dtype.itemsize if shape and dtype is not None else None
        return _Encoding(partial(_array, dtype, shape), size)
    parsers: dict[str, Callable[[bytes], Any] | None] = {
        **dict.fromkeys(("bytes", "jpeg", "png")),
        **dict.fromkeys(("list[jpeg]", "list[png]"), partial(_files, 4, bytes)),
        **dict.fromkeys(("jpeg_array", "jpegarray"), partial(_files, 0, bytes)),
        "pil": partial(_image_file, limits),
        "list[pil]": partial(_files, 4, partial(_image_file, limits)),
        "str": bytes.decode,
        "str_int": int,
        "str_float": float,
        "str_decimal": _decimal,
        "json": parse_json,
        "pkl": pickle.loads,
    }
    return _Encoding(parsers[name]) if name in parsers else None


class Columns:
    """Makes samples of the chosen columns, a column at a time.

    Args:
        index: The name of the index that declares them, for messages.
        stored: The name, the encoding and the fixed size, if any, of each column, in the stored order.
    """

    def __init__(
        self,
        index: str,
        stored: Sequence[tuple[str, str, int | None]],
        wanted: Sequence[str] | None,
        allow_pickle: bool,
        limits: Limits,
    ) -> None:
        places, self._limits = {name: place for place, (name, _, _) in enumerate(stored)}, limits
        self._sizes = np.array([size or 0 for _, _, size in stored], np.int64)
        self._varying = np.flatnonzero(self._sizes == 0)
        self._chosen: list[tuple[str, str, int, _Encoding]] = []
        for name in places if wanted is None else wanted:
            if name not in places:
                raise UsageError(f"{index} lists a shard that has no column {name!r}. Its columns: {list(places)}.")
            _, kind, size = stored[places[name]]
            if kind == "pkl" and not allow_pickle:
                raise UsageError(
                    f"{index}: the column {name!r} is pickled, and reading a pickle can run any code. "
                    "Leave it out with columns=[...], or pass allow_pickle=True if you trust the data."
                )
            if (encoding := _encoding(kind, limits)) is None:
                raise DataError(
                    f"{index}: the column {name!r} has the unknown encoding {kind!r}. Leave it out with columns=[...]."
                )
            if encoding.size != (size or None):
                raise DataError(f"{index}: the column {name!r} is {kind}, and cannot have size {size}. Copy it again.")
            self._chosen.append((name, kind, places[name], encoding))

    def samples(self, shard: str, piece: Piece) -> list[Any]:
        """A dict or a `DataError` for each range of the piece."""
        octets, starts, lengths = np.frombuffer(piece.data, np.uint8), piece.starts, piece.stops - piece.starts
        head = 4 * len(self._varying)
        sizes, has_head = np.tile(self._sizes, (len(starts), 1)), np.flatnonzero(lengths >= head)
        sizes[has_head[:, None], self._varying] = _gather(octets, starts[has_head], head).view("<u4")
        needed = head + sizes.sum(axis=1)
        sound = (needed == lengths) & (lengths <= self._limits.member_bytes)
        rows, sizes = np.flatnonzero(sound), sizes[sound]
        stops = starts[rows, None] + head + sizes.cumsum(axis=1)
        samples: list[Any] = [{} for _ in range(len(rows))]
        failures: dict[int, tuple[str, Exception]] = {}
        for name, kind, place, encoding in self._chosen:
            firsts = stops[:, place] - sizes[:, place]
            if encoding.dtype is not None:
                numbers = _gather(octets, firsts, encoding.dtype.itemsize).view(encoding.dtype).ravel()
                values = numbers.tolist() if kind == "int" else list(numbers)
            else:
                data = piece.data
                values = [data[start:stop] for start, stop in zip(firsts.tolist(), stops[:, place].tolist())]
                if encoding.parse:
                    values, errors = _parse_all(encoding.parse, values)
                    for number, error in errors.items():
                        failures[int(rows[number])] = f"its column {name!r} is not valid {kind}", error
            for sample, value in zip(samples, values):
                sample[name] = value
        if len(rows) == len(starts) and not failures:
            return samples
        made = dict(zip(rows.tolist(), samples))
        for row in [*np.flatnonzero(~sound).tolist(), *failures]:
            where = f"{shard}, the sample at byte {piece.offset + starts[row]:,}"
            made[row] = self._error(where, int(needed[row]), int(lengths[row]), failures.get(row))
        return [made[row] for row in range(len(starts))]

    def _error(self, where: str, needed: int, length: int, failure: tuple[str, Exception] | None) -> DataError:
        try:
            self._limits.check("member_bytes", length, where)
        except LimitError as error:
            return error
        if failure and isinstance(failure[1], LimitError):
            return LimitError(f"{where}: {failure[1]}")
        cause = f"its columns need {needed:,} bytes, and it has {length:,}"
        if failure:
            cause = f"{failure[0]} ({cause_of(failure[1])})"
        return DataError(f"{where}: {cause}. Copy or write the shard again.")


def _gather(octets: Any, starts: Numbers, width: int) -> Any:
    """A row of `width` bytes from each start."""
    return octets[starts[:, None] + np.arange(width)]


def _parse_all(parse: Callable[[bytes], Any], fields: list[bytes]) -> tuple[list[Any], dict[int, Exception]]:
    """The values, and by their number the errors of those that have none."""
    if parse is parse_json or parse is bytes.decode:  # the commonest and smallest: no Python code runs for each
        with suppress(*JSON_REFUSALS):
            return list(map(parse_strict_json if parse is parse_json else parse, fields)), {}
    values, errors = [], {}
    for number, field in enumerate(fields):
        try:
            values.append(parse(field))
        except Exception as error:  # A pickle can raise anything.
            if is_fatal(error):
                raise
            values.append(None)
            errors[number] = error
    return values, errors
