"""Decode a JPEG, or only the part of it that a crop needs, with libjpeg-turbo."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable

import numpy as np

from shardline.sources.errors import DataError
from shardline.sources.extras import require
from shardline.sources.image import _jpeg_cut, _jpeg_header, _resample, pillow
from shardline.sources.image.geometry import Pixels, Plan
from shardline.sources.limits import Limits

Header = tuple[int, int, int, int, bool]
"""Upright width and height, orientation, components, and whether the end marker is there."""

Job = tuple[bytes, Plan, int, tuple[int, int, int, int], tuple[int, int, int, int, int], Pixels]
"""A JPEG, its plan, how much to shrink it, the region needed, what stands for a declined cut, and the output."""

# From what reduction on libjpeg may decode at 1/2, 1/4 and 1/8. Its filter is not bilinear, so enough must
# be left for the resize to keep the mean error under 1 of 255.
_HALF_FROM, _QUARTER_FROM, _EIGHTH_FROM = 5, 12, 40
# A smaller region has too few shrunk pixels to place its edges.
_LEAST_SHRUNK_SIDE = 128
# Cutting out the crop pays only if no more than this share of the image is left. 0 never cuts.
_MOST_KEPT = 0.75
# Walk the rows below the crop too, so that what counts as damaged does not depend on the seed.
_CHECK_BELOW = True
# A thread's buffers are reused up to this size. Larger images get their own.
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
        self.stream = np.empty(_BUFFER_BYTES, np.uint8).data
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


def _shrink(plan: Plan) -> int:
    """How many times smaller libjpeg should decode: 1, 2, 4 or 8."""
    box = plan[0]
    reduction = min(box.width // box.resized_width, box.height // box.resized_height)
    if reduction < _HALF_FROM or not plan[4] or min(box.width, box.height) < _LEAST_SHRUNK_SIDE:
        return 1
    return 8 if reduction >= _EIGHTH_FROM else 4 if reduction >= _QUARTER_FROM else 2


def prepare(data: bytes, header: Header, plan: Plan, out: Pixels) -> Job:
    """All that can be worked out for `decode_resized` before it starts. The JPEG must not be CMYK."""
    shrink = _shrink(plan)
    stored = (header[1], header[0]) if header[2] >= 5 else (header[0], header[1])
    return data, plan, shrink, _resample.footprint(plan, shrink), (0, 0, 0, *stored), out


def decode_resized(jobs: Iterable[Job], limits: Limits, truncated: bool) -> None:
    """Fill each job's `out` with its plan's box.

    Each decode empties the processor's cache, which makes the Python between two of them several times slower,
    with the GIL held. So this loop does as little as it can.
    """
    turbo, cut, resample = _turbo(), _jpeg_cut.cut, _resample.resample
    own_stream, own_pixels = _workspace.stream, _workspace.pixels
    for data, plan, shrink, footprint, whole, out in jobs:
        needed = 4 * (len(data) + 4096)
        room = own_stream if needed <= _BUFFER_BYTES else np.empty(needed, np.uint8).data
        length, left, top, width, height = cut(data, footprint, shrink, _MOST_KEPT, _CHECK_BELOW, room) or whole
        if shrink > 1:
            width, height = -(-width // shrink), -(-height // shrink)
        buffer = own_pixels if width * height * 3 <= _BUFFER_BYTES else None
        try:
            pixels = turbo(room[:length] if length else data, "RGB", False, False, height, width, 1, buffer)
        except ValueError as error:
            _refuse_damage(data, error, truncated)
            resample(plan, 1, pillow.rgb(pillow.load(data, limits)[0]), 0, 0, out)
        else:
            resample(plan, shrink, pixels, left, top, out)
