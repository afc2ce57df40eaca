"""Decode through Pillow: every format but JPEG, and the JPEGs that simplejpeg refuses."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.codecs.arrays import Npy
from shardline.sources.errors import DataError, LimitError
from shardline.sources.extras import require
from shardline.sources.image import formats, orientation, png
from shardline.sources.image.geometry import Pixels
from shardline.sources.image.options import Colour
from shardline.sources.limits import Limits

if TYPE_CHECKING:
    from PIL.Image import Image

# The numbers of Pillow's Transpose methods, by EXIF orientation.
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}
_ICON_STARTS = (b"\0\0\1\0", b"icns")


class UnknownFormatError(DataError):
    """This is no image, or one of a kind that is not read through Pillow."""


def damaged(kind: str, data: bytes, cause: object) -> DataError:
    """The error for an image that does not decode."""
    return DataError(f"This {kind} of {len(data):,} bytes does not decode: {cause}. Replace it or skip it.")


def check_size(width: int, height: int, limits: Limits) -> None:
    """Refuse an image with too many pixels."""
    limits.check("image_pixels", width * height, f"The pixels of a {width} x {height} image")


def no_8_bit_form() -> DataError:
    """The error for samples that only `tensor` can give."""
    return DataError(
        "This image has signed, 32-bit or floating-point samples, which have no 8-bit form. "
        "Decode it with sl.image.tensor()."
    )


@contextmanager
def _explained(data: bytes) -> Iterator[None]:
    pil = require("PIL.Image", "image")
    try:
        yield
    except pil.DecompressionBombError as error:
        raise LimitError(
            f"{error} If the data is sound, raise PIL.Image.MAX_IMAGE_PIXELS and Limits.image_pixels."
        ) from error
    except (ImportError, MemoryError, Warning):
        raise
    except Exception as error:  # Each format's parser fails in ways of its own.
        reason = formats.why_unreadable(data)
        if reason is None and not isinstance(error, pil.UnidentifiedImageError):
            raise damaged("image", data, error) from error
        raise UnknownFormatError(
            f"These {len(data):,} bytes, which start with {bytes(data[:16])!r}, are not a readable image. "
            f"{reason or 'Replace the file or skip it.'}"
        ) from None


def _identify(data: bytes) -> Image:
    pil = require("PIL.Image", "image")
    try:
        image: Image = pil.open(io.BytesIO(data), formats=formats.USUAL)
    except pil.UnidentifiedImageError:
        image = pil.open(io.BytesIO(data), formats=formats.others())
    return image


def _has_too_much_metadata(error: ValueError) -> bool:
    """Whether Pillow refused a PNG for the size of its colour profile or its text."""
    return "MAX_TEXT_" in str(error) or "Data Too Large" in str(error)  # The words depend on its version.


def _stored_array(data: bytes, limits: Limits) -> Image:
    """The image in an npy file. Its channels come last, unless only the first axis can be them."""
    array = Npy().decode(data, 0, limits)
    if array.ndim == 3 and array.shape[2] > 4 and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or not array.size or array.ndim not in (2, 3) or array.shape[2:] > (4,):
        raise DataError(
            f"This npy file holds {array.dtype} of shape {array.shape}. An image is uint8 of shape (height, width) or "
            "(height, width, channels). Leave the decoder out to get the array as it is."
        )
    image: Image = require("PIL.Image", "image").fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    return image


def open_header(data: bytes, limits: Limits) -> tuple[Image, int]:
    """The image, not yet decoded, and the orientation that is left to apply once it is."""
    if data[:6] == b"\x93NUMPY":
        return _stored_array(data, limits), 1
    if data[:4] in _ICON_STARTS:  # An icon may hold a PNG of any size, which Pillow decodes even to open it.
        for width, height in png.sizes_within(data):
            check_size(width, height, limits)
    with _explained(data):
        try:
            image = _identify(data)
        except ValueError as error:
            if not _has_too_much_metadata(error):
                raise
            image = _identify(png.without_profile_and_text(data))
    if image.format == "PNG":
        return image, png.read_orientation(data, limits)
    if image.format != "TIFF":
        return image, orientation.choose(orientation.in_exif(image.info.get("exif")), image.info.get("xmp"))
    tags = image.tag_v2  # type: ignore[attr-defined]
    by_xmp = orientation.choose(None, tags.get(orientation.XMP_TAG))
    if by_xmp != 1:
        image.info.pop("xmp", None)  # Or some versions of Pillow would turn it too.
    return image, 1 if orientation.TAG in tags else by_xmp  # Pillow applies a TIFF's own tag itself.


def load(data: bytes, limits: Limits) -> tuple[Image, int]:
    """The decoded image and the orientation that is left to apply. As in Pillow, a TIFF is upright already."""
    image, turned = open_header(data, limits)
    check_size(*image.size, limits)
    if image.format == "FITS" and image.mode != "L":
        raise UnknownFormatError(
            "This FITS image has more than 8 bits, and Pillow would ignore their sign and scale. "
            "Decode it with a function of your own, for example with astropy."
        )
    with _explained(data):
        try:
            image.load()
        except ValueError as error:  # Metadata may also follow the pixels.
            if not _has_too_much_metadata(error):
                raise
            image = _identify(png.without_profile_and_text(data))
            image.load()
    if image.format == "PNG" and (grey := png.transparent_grey(data)) is not None:
        image.info["transparency"] = grey
    return (turn(image, turned), 1) if image.format == "TIFF" else (image, turned)


def turn(image: Image, orientation: int) -> Image:
    """The image as its orientation says to show it, without metadata that would turn it again."""
    if orientation == 1:
        return image
    image = image.transpose(require("PIL.Image", "image").Transpose(_TRANSPOSES[orientation]))
    for key in ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"):
        image.info.pop(key, None)
    return image


def wide_samples(image: Image) -> NDArray[Any]:
    """The (height, width) samples of a grey image of more than 8 bits, in the file's number type."""
    widened = image.mode == "I" and image.format in ("PNG", "PPM")  # Pillow holds their 16 bits in 32.
    return np.asarray(image, np.uint16 if widened else None)


def _high_bytes(image: Image) -> Image:
    samples = wide_samples(image)
    if samples.dtype.kind != "u":
        raise no_8_bit_form()
    bands = (samples >> 8).astype(np.uint8)
    if "transparency" in image.info:
        bands = np.dstack([bands, np.where(samples == image.info["transparency"], 0, 255).astype(np.uint8)])
    narrow: Image = require("PIL.Image", "image").fromarray(bands)
    return narrow


def convert(image: Image, mode: str | None, background: Colour | None = None) -> Image:
    """The image in another mode, laid over `background`. Of 16-bit grey, which Pillow would clip, the high byte."""
    if mode is None:
        return image
    if image.mode[0] in "IF" and mode[0] not in "IF":
        image = _high_bytes(image)
    if background is not None and image.has_transparency_data:
        layer, image = image.convert("RGBA"), require("PIL.Image", "image").new("RGB", image.size, background)
        image.paste(layer, mask=layer)
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # Any other conversion warns.
    elif image.mode == "LAB":
        image = image.convert("RGB")  # Pillow knows no other way out of it.
    return image if image.mode == mode else image.convert(mode)


def rgb(image: Image, background: Colour | None = None) -> Pixels:
    """The image's pixels as 8-bit RGB."""
    return np.asarray(convert(image, "RGB", background))
