"""Decode through Pillow: every format but JPEG, and the JPEGs that simplejpeg refuses."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from shardline.sources.errors import DataError, LimitError
from shardline.sources.extras import require
from shardline.sources.image.geometry import Pixels
from shardline.sources.limits import Limits

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more, but hands some of them (EPS) to an interpreter.
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
_ORIENTATION_TAG = 0x0112
# The numbers of Pillow's Transpose methods, by EXIF orientation.
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}


class UnknownFormatError(DataError):
    """Pillow cannot tell what kind of image this is."""


def damaged(kind: str, data: bytes, cause: object) -> DataError:
    """The error for an image that does not decode."""
    return DataError(f"This {kind} of {len(data):,} bytes does not decode: {cause}. Replace it or skip it.")


def check_size(width: int, height: int, limits: Limits) -> None:
    """Refuse an image with too many pixels."""
    limits.check("image_pixels", width * height, f"The pixels of a {width} x {height} image")


@contextmanager
def _explained(data: bytes) -> Iterator[None]:
    pil = require("PIL.Image", "image")
    try:
        yield
    except pil.DecompressionBombError as error:
        raise LimitError(
            f"{error} If the data is sound, raise PIL.Image.MAX_IMAGE_PIXELS and Limits.image_pixels."
        ) from error
    except pil.UnidentifiedImageError:
        raise UnknownFormatError(
            f"These {len(data):,} bytes, which start with {bytes(data[:16])!r}, are not a readable image "
            f"({', '.join(_FORMATS)}). Replace the file or skip it."
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise damaged("image", data, error) from error


def open_header(data: bytes) -> tuple[Image, int]:
    """The image, not yet decoded, and the EXIF orientation that is left to apply once it is."""
    pil = require("PIL.Image", "image")
    with _explained(data):
        image = pil.open(io.BytesIO(data), formats=_FORMATS)
    if image.format == "TIFF" or "exif" not in image.info:  # Pillow turns a TIFF itself.
        return image, 1
    exif = pil.Exif()
    try:
        exif.load(image.info["exif"])
        orientation = exif.get(_ORIENTATION_TAG)
    except Exception:  # Broken metadata, which fails in many ways, does not spoil a sound picture.
        return image, 1
    return image, orientation if orientation in _TRANSPOSES else 1


def load(data: bytes, limits: Limits) -> tuple[Image, int]:
    """The decoded image and the EXIF orientation that is left to apply."""
    image, orientation = open_header(data)
    check_size(*image.size, limits)
    with _explained(data):
        image.load()
    return image, orientation


def turn(image: Image, orientation: int) -> Image:
    """The image as its EXIF orientation says to show it, without metadata that would turn it again."""
    if orientation == 1:
        return image
    image = image.transpose(require("PIL.Image", "image").Transpose(_TRANSPOSES[orientation]))
    for key in ("exif", "xmp", "XML:com.adobe.xmp"):
        image.info.pop(key, None)
    return image


def convert(image: Image, mode: str | None) -> Image:
    """The image in another mode. Pillow would clip 16-bit grey to white, so its high byte is taken."""
    if mode is None or image.mode == mode:
        return image
    if image.mode[0] in "IF" and mode[0] not in "IF":
        if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
            raise DataError(
                "This image has signed, 32-bit or floating-point samples, which have no 8-bit form. "
                "Decode it with sl.image.tensor()."
            )
        image = require("PIL.Image", "image").fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # Any other conversion warns.
    return image if image.mode == mode else image.convert(mode)


def rgb(image: Image) -> Pixels:
    """The image's pixels as 8-bit RGB."""
    return np.asarray(convert(image, "RGB"))
