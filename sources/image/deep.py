"""Images that Pillow would truncate or cannot open: 16-bit colour PNG, and deep or many-band TIFF."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.extras import require
from shardline.sources.image import pillow
from shardline.sources.image.geometry import upright
from shardline.sources.limits import Limits

EXTRA = "image16"

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BITS_PER_SAMPLE, _SAMPLES_PER_PIXEL, _SAMPLE_FORMAT = 258, 277, 339
_LUMA = (0.299, 0.587, 0.114)


def is_deep_tiff(data: bytes) -> bool:
    """Whether this is a TIFF with anything but up to four unsigned samples of up to 8 bits."""
    if bytes(data[:4]) not in _TIFF_STARTS:
        return False
    try:
        tags = pillow.open_header(data)[0].tag_v2  # type: ignore[attr-defined]
    except pillow.UnknownFormatError:
        return True
    bits, kinds = tags.get(_BITS_PER_SAMPLE, (1,)), tags.get(_SAMPLE_FORMAT, (1,))
    return bool(max(bits) > 8 or max(kinds) > 1 or tags.get(_SAMPLES_PER_PIXEL, 1) > 4)


def _first_page(data: bytes) -> Any:
    tifffile = require("tifffile", EXTRA)
    try:
        return tifffile.TiffFile(io.BytesIO(data)).pages[0]
    except Exception as error:  # Its parser lets struct's and Python's own errors through.
        raise pillow.damaged("TIFF", data, repr(error)) from error


def _orientation(page: Any) -> int:
    value = page.tags.valueof("Orientation", 1)
    return int(value) if value in range(1, 9) else 1


def tiff_size(data: bytes) -> tuple[int, int]:
    """The upright (width, height) of a TIFF's first page."""
    page = _first_page(data)
    sides = page.imagewidth, page.imagelength
    return (sides[1], sides[0]) if _orientation(page) >= 5 else sides


def _read_tiff(data: bytes, limits: Limits) -> NDArray[Any]:
    page = _first_page(data)
    pillow.check_size(page.imagewidth, page.imagelength, limits)
    limits.check("field_bytes", page.nbytes, "The bytes of a decoded TIFF")
    try:
        # (planes, depth, height, width, samples), of which planes or samples is 1.
        stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    except (ValueError, RuntimeError, IndexError) as error:
        raise pillow.damaged("TIFF", data, error) from error
    return upright(np.moveaxis(stored, 0, -1).reshape(*stored.shape[1:3], -1), _orientation(page))


def _read_png(data: bytes, limits: Limits) -> NDArray[Any]:
    image, orientation = pillow.open_header(data)
    pillow.check_size(*image.size, limits)
    try:
        return upright(require("imagecodecs", EXTRA).png_decode(data), orientation)
    except (ValueError, RuntimeError) as error:
        raise pillow.damaged("PNG", data, error) from error


def read(data: bytes, limits: Limits) -> NDArray[Any] | None:
    """The upright (height, width, channels) samples, or None if Pillow reads this image without loss."""
    if data[:4] == b"\x89PNG" and data[24:26] in (b"\x10\x02", b"\x10\x04", b"\x10\x06"):
        return _read_png(data, limits)
    return _read_tiff(data, limits) if is_deep_tiff(data) else None


def convert(samples: NDArray[Any], mode: str | None) -> NDArray[Any]:
    """Give samples the channels of a mode, in their own dtype. More than four bands are all kept."""
    channels = samples.shape[2]
    if mode is None or channels > 4:
        return samples
    colour = samples[..., : 3 if channels >= 3 else 1]
    whole = samples.dtype.kind != "f"
    if mode == "L":
        if channels < 3:
            return colour
        luma = sum(colour[..., i : i + 1].astype(np.float64) * share for i, share in enumerate(_LUMA))
        return np.asarray(np.rint(luma) if whole else luma).astype(samples.dtype)
    colour = np.broadcast_to(colour, (*samples.shape[:2], 3))
    if mode == "RGB":
        return colour
    opaque = np.iinfo(samples.dtype).max if whole else 1
    alpha = samples[..., -1:] if channels in (2, 4) else np.full_like(samples[..., :1], opaque)
    return np.concatenate([colour, alpha], axis=2)
