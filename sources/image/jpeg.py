"""Decode a JPEG, or only the part of it that a crop needs, with libjpeg-turbo."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable

import numpy as np

from shardline.sources.extras import require
from shardline.sources.image import _jpeg_cut, _jpeg_header, _resample, pillow
from shardline.sources.image.geometry import Pixels, Plan
from shardline.sources.limits import Limits

Header = tuple[int, int, int, int, bool]
"""Upright width and height, EXIF orientation, components, and whether the end marker is there."""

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
_DAMAGE = ("remature end", "bad Huffman code", "bad arithmetic code", "instead of RST", "Inconsistent prog")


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


def checked_header(data: bytes, limits: Limits) -> Header | None:
    """As `read_header`, for a JPEG that is about to be decoded."""
    header = read_header(data)
    if header is not None:
        if header[0] * header[1] > limits.image_pixels:
            pillow.check_size(header[0], header[1], limits)
        if not header[4]:
            raise pillow.damaged("JPEG", data, "it is cut short (it has no end marker)")
    return header


def _turbo() -> Callable[..., Pixels]:
    if _workspace.decode is None:
        _workspace.decode = require("simplejpeg", "image").decode_jpeg
    return _workspace.decode


def _refuse_damage(data: bytes, error: ValueError) -> None:
    if any(sign in str(error) for sign in _DAMAGE):
        raise pillow.damaged("JPEG", data, error) from None


def decode(data: bytes, header: Header, layout: str, *, borrow: bool = False) -> Pixels | None:
    """The stored pixels, or None if they are a job for Pillow: CMYK, odd sampling, harmless faults.

    With `borrow`, they are valid only until this thread decodes again.
    """
    width, height, _, components, _ = header
    buffer = _workspace.pixels if borrow and width * height * 4 <= _BUFFER_BYTES else None
    try:
        pixels = _turbo()(data, "CMYK" if components == 4 else layout, buffer=buffer)
    except ValueError as error:
        _refuse_damage(data, error)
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


def decode_resized(jobs: Iterable[Job], limits: Limits) -> None:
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
            _refuse_damage(data, error)
            resample(plan, 1, pillow.rgb(pillow.load(data, limits)[0]), 0, 0, out)
        else:
            resample(plan, shrink, pixels, left, top, out)
