"""Leave JPEGs encoded until `to_device`, which decodes a batch of them there: with nvJPEG on CUDA."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import DataError, UsageError
from shardline.sources.extras import require
from shardline.sources.image import jpeg
from shardline.sources.image.crops import Crop
from shardline.sources.image.geometry import Box
from shardline.sources.limits import Limits

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, repr=False)
class Undecoded:
    """A JPEG and the crop that was chosen for it, or the finished crop of an image that nvJPEG cannot read."""

    data: Any
    box: Box | None = None
    orientation: int = 1
    antialias: bool = True

    def __repr__(self) -> str:
        return "<an image that to_device() will decode>"

    @staticmethod
    def decode_together(images: Sequence[Undecoded], device: torch.device) -> torch.Tensor:
        """The batch, as a `uint8` tensor (N, 3, height, width) on `device`."""
        import torch

        io = require("torchvision.io", "nvjpeg")
        streams = [torch.frombuffer(bytearray(image.data), dtype=torch.uint8) for image in images if image.box]
        decoder = device if device.type == "cuda" else "cpu"
        try:
            decoded = iter(io.decode_jpeg(streams, mode=io.ImageReadMode.RGB, device=decoder) if streams else ())
        except RuntimeError as error:
            raise DataError(
                f"a JPEG does not decode on {device} ({error}). shardline verify --decode finds it"
            ) from error
        crops = [
            _crop(_upright(next(decoded).to(device), image.orientation), image.box, image.antialias)
            if image.box
            else image.data.to(device)
            for image in images
        ]
        return torch.stack(crops)


def _upright(pixels: torch.Tensor, orientation: int) -> torch.Tensor:
    pixels = pixels.transpose(1, 2) if orientation >= 5 else pixels
    axes = [1] * (orientation in (3, 4, 7, 8)) + [2] * (orientation in (2, 3, 6, 7))
    return pixels.flip(axes) if axes else pixels


def _crop(pixels: torch.Tensor, box: Box, antialias: bool) -> torch.Tensor:
    import torch
    from torch.nn import functional

    region = pixels[None, :, box.top : box.top + box.height, box.left : box.left + box.width].float()
    shape = (box.resized_height, box.resized_width)
    resized = functional.interpolate(region, shape, mode="bilinear", antialias=antialias)[0].round_()
    right, below = box.out_left + box.out_width - shape[1], box.out_top + box.out_height - shape[0]
    window = functional.pad(resized, (-box.out_left, right, -box.out_top, below))  # Negative padding cuts.
    return (window.flip(2) if box.flip else window).to(torch.uint8)


@dataclass(frozen=True)
class OnDevice(Decoder):
    """See `on_device`."""

    crop: Crop

    def decode(self, data: bytes, seed: int, limits: Limits) -> Undecoded:
        header = jpeg.checked_header(data, limits)
        if header is None or header[3] == 4:
            return Undecoded(self.crop.decode(data, seed, limits))
        return Undecoded(data, self.crop.box(header[0], header[1], seed), header[2], self.crop.antialias)


def on_device(crop: Crop) -> Decoder:
    """Choose `crop` now, but decode and resize in `to_device`: on CUDA, a batch at a time with nvJPEG.

    It needs the `nvjpeg` extra. The crops are those of `crop` alone, and the pixels nearly so. PNG and
    CMYK files are still decoded on the CPU. No stage before `to_device` can look at the pixels.

    >>> crop = sl.image.on_device(sl.image.random_resized_crop(32, flip=True))
    >>> batches = sl.shards("data/train-0000.tar").decode(jpg=crop).batched(8).to_device("cpu")
    >>> next(iter(batches))["jpg"].shape
    torch.Size([8, 3, 32, 32])
    """
    if not isinstance(crop, Crop) or isinstance(crop.size, int):
        raise UsageError("on_device takes a crop of one shape, such as sl.image.random_resized_crop(224).")
    return OnDevice(crop)
