"""Decoders for a whole image, and its size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.arguments import check_choice
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import UsageError
from shardline.sources.extras import require
from shardline.sources.image import deep, jpeg, pillow
from shardline.sources.image.geometry import upright
from shardline.sources.image.options import ImageDecoder, colour
from shardline.sources.limits import Limits

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image

_MODES = ("RGB", "RGBA", "L", None)


def _jpeg_mode(header: jpeg.Header, mode: str | None) -> str:
    return mode or ("L" if header[3] == 1 else "RGB")


@dataclass(frozen=True, repr=False)
class WholeImage(ImageDecoder):
    """Decodes all of an image, with the channels of `mode`."""

    mode: str | None

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, _MODES)
        if self.background is not None and self.mode not in ("RGB", "L"):
            raise UsageError(f'background needs the mode "RGB" or "L". The mode {self.mode!r} keeps transparency.')

    @property
    def _with_alpha(self) -> bool:
        return self.mode == "RGBA" or self.background is not None


class ImageTensor(WholeImage):
    """See `tensor`."""

    def decode(self, data: bytes, seed: int, limits: Limits) -> torch.Tensor:
        import torch

        samples = self._samples(data, limits)
        samples = np.require(samples, samples.dtype.newbyteorder("="), ["C", "W"])
        if min(samples.strides) < 0:  # A mirrored side of length 1 still counts as contiguous.
            samples = samples.copy()
        return torch.from_numpy(samples.transpose(2, 0, 1))

    def _samples(self, data: bytes, limits: Limits) -> NDArray[Any]:
        data, header = jpeg.checked(data, limits, self.truncated)
        if header is not None:
            mode = _jpeg_mode(header, self.mode)
            # libjpeg's grey is the stored luma, which is not quite Pillow's conversion from RGB.
            direct = mode != "L" or header[3] == 1
            pixels = jpeg.decode(data, header, "GRAY" if mode == "L" else mode, self.truncated, borrow=not direct)
            if pixels is None or not direct:
                pixels = np.atleast_3d(np.asarray(pillow.convert(pillow.load(data, limits)[0], mode)))
            return upright(pixels, header[2])
        samples = deep.read(data, limits)
        if samples is not None:
            return deep.convert(samples, self.mode, self.background)
        image, orientation = pillow.load(data, limits)
        if image.mode[0] in "IF":
            samples = deep.of_grey(image, orientation, with_alpha=self._with_alpha)
            return deep.convert(samples, self.mode, self.background)
        image = pillow.convert(image, self.mode, self.background)
        return upright(np.atleast_3d(np.asarray(image, np.uint8)), orientation)


class PilImage(WholeImage):
    """See `pil`."""

    def decode(self, data: bytes, seed: int, limits: Limits) -> Image:
        data, header = jpeg.checked(data, limits, self.truncated)
        if header is None:
            image, orientation = deep.load(data, limits, with_alpha=self._with_alpha)
            return pillow.turn(pillow.convert(image, self.mode, self.background), orientation)
        pixels = jpeg.decode(data, header, "RGBX", self.truncated, borrow=True)  # Pillow keeps four bytes a pixel.
        if pixels is None:
            image = pillow.load(data, limits)[0]
        else:
            pil = require("PIL.Image", "image")
            image = pil.new("RGB", (pixels.shape[1], pixels.shape[0]), None)
            image.frombytes(pixels.data, "raw", "RGBX")
        return pillow.turn(pillow.convert(image, _jpeg_mode(header, self.mode)), header[2])


def tensor(mode: str | None = "RGB", *, truncated: bool = False, background: Sequence[int] | None = None) -> Decoder:
    """Decode a whole image, upright, as a tensor (channels, height, width).

    The dtype is the file's: `uint8`, or for a deeper PNG, TIFF, AVIF or JPEG 2000 `uint16`, `float32` and so on.
    Nothing is clipped or rescaled. A TIFF of more than four bands keeps them all, whatever the mode.

    Args:
        mode: "RGB", "RGBA", "L" (grey), or None for the file's own channels. Use None for masks and
            depth maps: a palette image then gives its indices, and a bilevel one 0 and 1.
        truncated, background: As in `random_resized_crop`. A background needs the mode "RGB" or "L".
    """
    return ImageTensor(mode, truncated=bool(truncated), background=colour(background))


def pil(mode: str | None = "RGB", *, truncated: bool = False, background: Sequence[int] | None = None) -> Decoder:
    """Decode a whole image, upright, as a loaded `PIL.Image.Image`, for your own transforms.

    Args:
        mode: "RGB", "RGBA", "L" (grey), or None for the file's own mode (a CMYK JPEG gives RGB).
        truncated, background: As in `tensor`.
    """
    return PilImage(mode, truncated=bool(truncated), background=colour(background))


def size(data: bytes) -> tuple[int, int]:
    """The (width, height) of an encoded image after its orientation, from the header alone."""
    header = jpeg.read_header(data)
    if header is not None:
        return header[0], header[1]
    if deep.is_deep_tiff(data):
        return deep.tiff_size(data)
    image, orientation = pillow.open_header(data, Limits())
    return (image.height, image.width) if orientation >= 5 else image.size
