"""Decode a JPEG with libjpeg-turbo, and tell damage from what may pass."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable
from functools import cache

import numpy as np

from shardline.sources.errors import DataError
from shardline.sources.extras import require
from shardline.sources.hashing import spread
from shardline.sources.image import pillow
from shardline.sources.image.geometry import Pixels
from shardline.sources.image.native import _jpeg_header, _transform
from shardline.sources.image.operations import sequence
from shardline.sources.limits import Limits

Header = tuple[int, int, int, int, bool]
"""Upright width and height, orientation, components, and whether the end marker is there."""

# A thread's buffer is reused up to this size. Larger images get their own.
_BUFFER_BYTES = 16 << 20
# libjpeg's warnings that mean lost pixels. It paints over them and goes on, and Pillow says nothing.
_DAMAGE = ("bad Huffman code", "bad arithmetic code", "instead of RST", "Inconsistent prog")
# Those that mean that the data ends before the picture does.
_EARLY_END = ("remature end", "0xd9 instead of RST")
_SEGMENT_START = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")


class _Workspace(threading.local):
    """A thread's reused memory. Pages that no image reaches are never made resident."""

    def __init__(self) -> None:
        self.pixels = np.empty(_BUFFER_BYTES, np.uint8).data
        self.decode: Callable[..., Pixels] | None = None


_workspace = _Workspace()


def read_header(data: bytes) -> Header | None:
    """The header, or None if this is not a JPEG."""
    try:
        return _jpeg_header.read(data)
    except ValueError as error:
        raise pillow.damaged("JPEG", data, error) from None


def checked(data: bytes, limits: Limits, truncated: bool) -> tuple[bytes, Header | None]:
    """The bytes to decode, and their header as `read_header` gives it. A JPEG among them has an end marker."""
    header = read_header(data)
    if header is not None:
        if header[0] * header[1] > limits.image_pixels:
            pillow.check_size(header[0], header[1], limits)
        if not header[4]:
            if not truncated:
                raise _cut_short(data, "it has no end marker")
            data = _ended(data)
    return data, header


def _cut_short(data: bytes, sign: object) -> DataError:
    return DataError(
        f"This JPEG of {len(data):,} bytes does not decode: it is cut short ({sign}). Replace it, skip it, "
        "or take what is there with truncated=True, as in sl.image.tensor(truncated=True)."
    )


def _ended(data: bytes) -> bytes:
    """A cut JPEG with an end marker, and without a partial segment, which would swallow that marker."""
    at, end = 2, len(data)
    while found := _SEGMENT_START.search(data, at):
        at = found.end() + max(2, int.from_bytes(data[found.end() : found.end() + 2], "big"))
        if at > len(data):
            end = found.start()
    return bytes(data[:end]) + b"\xff\xd9"


def _turbo() -> Callable[..., Pixels]:
    if _workspace.decode is None:
        _workspace.decode = require("simplejpeg", "image").decode_jpeg
    return _workspace.decode


def _refuse_damage(data: bytes, error: ValueError, truncated: bool) -> None:
    if any(sign in str(error) for sign in _EARLY_END):
        if not truncated:
            raise _cut_short(data, error) from None
    elif any(sign in str(error) for sign in _DAMAGE):
        raise pillow.damaged("JPEG", data, error) from None


def decode(data: bytes, header: Header, layout: str, truncated: bool, *, borrow: bool = False) -> Pixels | None:
    """The stored pixels, or None if they are a job for Pillow: CMYK, odd sampling, faults that are let pass.

    With `borrow`, they are valid only until this thread decodes again.
    """
    width, height, _, components, _ = header
    buffer = _workspace.pixels if borrow and width * height * 4 <= _BUFFER_BYTES else None
    try:
        pixels = _turbo()(data, "CMYK" if components == 4 else layout, buffer=buffer)
    except ValueError as error:
        _refuse_damage(data, error, truncated)
        return None
    # simplejpeg's CMYK differs from Pillow's, so it only vouches for the stream.
    return None if components == 4 else pixels


def decode_shrunk(data: bytes, header: Header, shrink: int, truncated: bool) -> Pixels | None:
    """The stored pixels as RGB, made `shrink` times smaller, or None as from `decode`. The JPEG must not be CMYK."""
    width, height = (-(-side // shrink) for side in (header[1::-1] if header[2] >= 5 else header[:2]))
    try:
        return _turbo()(data, "RGB", min_height=height, min_width=width)
    except ValueError as error:
        _refuse_damage(data, error, truncated)
        return None


@cache
def decodes_natively() -> bool:
    """Whether the C code can call Pillow's libjpeg-turbo, and gets simplejpeg's pixels from it."""
    core, simplejpeg = require("PIL.Image", "image").core, require("simplejpeg", "image")
    if not _transform.find_libjpeg(os.fsencode(getattr(core, "__file__", "?"))):
        return False
    noise = spread(0, np.arange(24 * 40 * 3)).astype(np.uint8).reshape(24, 40, 3)
    data, out = simplejpeg.encode_jpeg(noise, colorsubsampling="420"), np.zeros_like(noise)
    undone, _ = _transform.run(((sequence().program(), 0, out[None], None),), (data,), bytes(8), noise.size, True)
    return not undone and np.array_equal(out, _turbo()(data, "RGB"))
