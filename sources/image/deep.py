"""Images that Pillow would truncate or cannot open: deep PNG, AVIF and JPEG 2000, and deep or many-band TIFF."""

from __future__ import annotations

import io
import re
import struct
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.extras import require
from shardline.sources.image import formats, orientation, pillow, png
from shardline.sources.image.geometry import upright
from shardline.sources.image.options import Colour
from shardline.sources.limits import Limits

if TYPE_CHECKING:
    from PIL.Image import Image

EXTRA = "image16"

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BITS_PER_SAMPLE, _SAMPLES_PER_PIXEL, _SAMPLE_FORMAT = 258, 277, 339
_LUMA = (0.299, 0.587, 0.114)
_CMYK_PHOTOMETRIC = 5

Last = Literal["alpha", "premultiplied alpha", "black ink", "other"]
_LAST_BY_EXTRA_SAMPLES: dict[tuple[int, ...], Last] = {(1,): "premultiplied alpha", (2,): "alpha"}


class Samples(NamedTuple):
    """An upright image in its file's number type.

    Attributes:
        values: Of shape (height, width, channels).
        bits: How many bits of a whole number are used, if the file says so.
        last: What the last of two or four channels holds.
    """

    values: NDArray[Any]
    bits: int | None = None
    last: Last = "alpha"

    @property
    def full(self) -> int:
        """The value of white, and of an opaque pixel's alpha."""
        dtype = self.values.dtype
        return 1 if dtype.kind == "f" else (1 << (self.bits or 8 * dtype.itemsize) - (dtype.kind == "i")) - 1


def is_deep_tiff(data: bytes) -> bool:
    """Whether this is a TIFF with anything but up to four unsigned samples of up to 8 bits."""
    if bytes(data[:4]) not in _TIFF_STARTS:
        return False
    try:
        tags = pillow.open_header(data, Limits())[0].tag_v2  # type: ignore[attr-defined]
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
    return orientation.choose(page.tags.valueof(orientation.TAG), page.tags.valueof(orientation.XMP_TAG))


def tiff_size(data: bytes) -> tuple[int, int]:
    """The upright (width, height) of a TIFF's first page."""
    page = _first_page(data)
    sides = page.imagewidth, page.imagelength
    return (sides[1], sides[0]) if _orientation(page) >= 5 else sides


def _read_tiff(data: bytes, limits: Limits) -> Samples:
    page = _first_page(data)
    pillow.check_size(page.imagewidth, page.imagelength, limits)
    limits.check("field_bytes", page.nbytes, "The bytes of a decoded TIFF")
    try:
        # (planes, depth, height, width, samples), of which planes or samples is 1.
        stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    except (ValueError, RuntimeError, IndexError) as error:
        raise pillow.damaged("TIFF", data, error) from error
    values = upright(np.moveaxis(stored, 0, -1).reshape(*stored.shape[1:3], -1), _orientation(page))
    if page.photometric == _CMYK_PHOTOMETRIC and values.shape[2] == 4:
        return Samples(values, last="black ink")
    return Samples(values, last=_LAST_BY_EXTRA_SAMPLES.get(tuple(page.extrasamples), "other"))


def _read(data: bytes, limits: Limits, codec: str, bits: int, **options: Any) -> Samples:
    """Take the size and the orientation from Pillow, and the samples from imagecodecs."""
    image, turned = pillow.open_header(data, limits)
    pillow.check_size(*image.size, limits)
    decode = getattr(require("imagecodecs", EXTRA), f"{codec}_decode")
    try:
        values = np.atleast_3d(decode(data, **options))
    except (ValueError, RuntimeError) as error:
        raise pillow.damaged(str(image.format), data, error) from error
    if values.shape[:-1] != image.size[::-1]:
        raise pillow.damaged(str(image.format), data, "its headers disagree about its size")
    return Samples(
        upright(values, turned), min(bits, 8 * values.itemsize), "black ink" if image.mode == "CMYK" else "alpha"
    )


def _avif_bits(data: bytes) -> int:
    """The depth of a still AVIF, from its first AV1 configuration that has over 8. For any other file, 8."""
    if not re.match(formats.AVIF, data) or b"avis" in bytes(data[8:64]):  # imagecodecs fails to pick one frame.
        return 8
    for flags in re.findall(rb"(?s)av1C\x81.(.)", data):
        if flags[0] & 0x40:
            return 12 if flags[0] & 0x20 else 10
    return 8


def _deep_jpeg_2000(data: bytes, limits: Limits) -> tuple[int, int, bool] | None:
    """The components, bits and signedness of a JPEG 2000 whose samples are not unsigned bytes."""
    # The codestream's first segment has the count at byte 40, and then the first component's type.
    found = re.search(rb"(?s)\xff\x4f\xff\x51.{36}(..)(.)", data) if re.match(formats.JPEG_2000, data) else None
    if found is None or found[2][0] < 8:
        return None
    # The pixels are allocated from this segment, whatever the header that Pillow reads may say.
    right, bottom, left, top = struct.unpack_from(">4I", found[0], 8)
    pillow.check_size(right - left, bottom - top, limits)
    return int.from_bytes(found[1], "big"), (found[2][0] & 0x7F) + 1, found[2][0] >= 0x80


def read(data: bytes, limits: Limits) -> Samples | None:
    """The samples, or None if Pillow reads this image without loss."""
    if png.is_deep_colour(data):
        return _read(data, limits, "png", 16)
    if (bits := _avif_bits(data)) > 8:
        return _read(data, limits, "avif", bits, numthreads=1)
    if depth := _deep_jpeg_2000(data, limits):
        return _read(data, limits, "jpeg2k", depth[1], planar=False, numthreads=1)
    return _read_tiff(data, limits) if is_deep_tiff(data) else None


def load(data: bytes, limits: Limits, *, with_alpha: bool) -> tuple[Image, int]:
    """As `pillow.load`, but for the deep images that Pillow reduces to 8 bits wrongly.

    It turns white to black in a colour JPEG 2000, and misses the transparent colour of a PNG.
    """
    depth = _deep_jpeg_2000(data, limits)
    if depth and depth[2]:
        raise pillow.no_8_bit_form()
    misread = depth[0] > 1 if depth else with_alpha and png.is_deep_colour(data) and png.has_transparent_colour(data)
    samples = read(data, limits) if misread else None
    if samples is None:
        return pillow.load(data, limits)
    values = convert(samples, "RGB" if samples.last == "black ink" else None)
    return require("PIL.Image", "image").fromarray((values >> samples.full.bit_length() - 8).astype(np.uint8)), 1


def of_grey(image: Image, turned: int, *, with_alpha: bool) -> Samples:
    """The samples of a grey image of more than 8 bits, which Pillow reads without loss."""
    values = pillow.wide_samples(image)[..., None]
    if with_alpha and "transparency" in image.info:
        values = np.dstack([values, np.where(values == image.info["transparency"], 0, 0xFFFF).astype(values.dtype)])
    return Samples(upright(values, turned))


def _rounded(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.asarray(values if dtype.kind == "f" else np.rint(values)).astype(dtype)


def _flattened(samples: Samples, background: Colour | None) -> NDArray[Any]:
    """Grey or RGB with at most an alpha channel, which is gone too if there is a `background`."""
    values, full = samples.values, float(samples.full)
    if samples.last == "black ink":
        return _rounded((full - values[..., :3]) * (1 - values[..., 3:] / full), values.dtype)
    if background is None or values.shape[2] % 2 or samples.last == "other":
        return values
    alpha = values[..., -1:] / full
    layer = values[..., :-1] * (alpha if samples.last == "alpha" else 1)
    mixed = layer + (1 - alpha) * np.array(background) * (full / 255)
    return _rounded(mixed if values.dtype.kind == "f" else np.minimum(mixed, full), values.dtype)


def convert(samples: Samples, mode: str | None, background: Colour | None = None) -> NDArray[Any]:
    """Give samples the channels of a mode, in their own dtype. More than four bands are all kept."""
    if mode is None or samples.values.shape[2] > 4:
        return samples.values
    values = _flattened(samples, background)
    channels = values.shape[2]
    colour = values[..., : 3 if channels >= 3 else 1]
    if mode == "L":
        if channels < 3:
            return colour
        luma = sum(colour[..., i : i + 1].astype(np.float64) * share for i, share in enumerate(_LUMA))
        return _rounded(luma, values.dtype)
    colour = np.broadcast_to(colour, (*values.shape[:2], 3))
    if mode == "RGB":
        return colour
    alpha = values[..., -1:] if channels in (2, 4) else np.full_like(values[..., :1], samples.full)
    return np.concatenate([colour, alpha], axis=2)
