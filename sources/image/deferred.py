"""Leave JPEGs encoded until `to_device`, which decodes a batch of them there: with nvJPEG on CUDA."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.sources.extras import require
from shardline.sources.image import jpeg
from shardline.sources.image.crops import Crop
from shardline.sources.image.geometry import Box
from shardline.sources.limits import Limits

if TYPE_CHECKING:
    import torch

# torchvision reports everything as a RuntimeError. These are the words of a fault of the machine or the
# installation. nvJPEG's statuses 1, 5 and 7 mean not initialised, out of memory, and the wrong kind of GPU.
_NOT_THE_DATA = re.compile(
    r"out of memory|allocate memory|CUDA (error|stream|driver)|not compiled|image extension"
    r"|Failed to (initialize|create)|(decode|failed|Failed)[^:\n]*: [157]\b"
)


@dataclass(frozen=True, repr=False)
class Undecoded:
    """A JPEG and the crop that was chosen for it, or the finished crop of an image that nvJPEG cannot read.

    `on_cpu` gives the same crop without the device, for a JPEG that the device refuses.
    """

    data: Any
    box: Box | None = None
    orientation: int = 1
    antialias: bool = True
    on_cpu: Callable[[], torch.Tensor] | None = None
    interpolation: str = "bilinear"

    def __repr__(self) -> str:
        return "<an image that to_device() will decode>"

    @staticmethod
    def decode_together(images: Sequence[Undecoded], device: torch.device) -> torch.Tensor:
        """The batch, as a `uint8` tensor (N, 3, height, width) on `device`."""
        import torch

        decoded = iter(_decode([image.data for image in images if image.box], device))
        return torch.stack([image._finish(next(decoded) if image.box else None, device) for image in images])

    def _finish(self, pixels: torch.Tensor | None, device: torch.device) -> torch.Tensor:
        if self.box and pixels is not None:
            return _crop(_upright(pixels.to(device), self.orientation), self.box, self.antialias, self.interpolation)
        if self.on_cpu is None:
            finished: torch.Tensor = self.data
        else:
            try:
                finished = self.on_cpu()
            except DataError as error:
                raise DataError(
                    f"a JPEG decodes neither on {device} nor on the CPU. {error} shardline verify --decode finds it"
                ) from error
            warnings.warn(
                f"torchvision refuses some JPEGs on {device}, so they are decoded one by one on the CPU. "
                "If there are many, do without sl.image.on_device.",
                ShardlineWarning,
                stacklevel=1,
            )
        return finished.to(device)


def _decode(jpegs: list[bytes], device: torch.device) -> list[torch.Tensor | None]:
    """The stored pixels of each JPEG, or None for one that torchvision refuses."""
    import torch

    io = require("torchvision.io", "nvjpeg")
    if not jpegs:
        return []
    streams = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in jpegs]
    cuda = device.type == "cuda"
    if cuda:
        # torchvision takes its outputs from this stream's freed memory, which queued kernels may still read,
        # and fills them on a stream of its own that does not wait for those kernels.
        torch.cuda.current_stream(device).synchronize()
    try:
        return list(io.decode_jpeg(streams, mode=io.ImageReadMode.RGB, device=device if cuda else "cpu"))
    except RuntimeError as error:
        if isinstance(error, torch.cuda.OutOfMemoryError) or _NOT_THE_DATA.search(str(error)):
            raise
    if cuda:
        # That stream may still be writing to the outputs that the failure freed. A broken device raises here.
        torch.cuda.synchronize(device)
    if len(jpegs) == 1:
        return [None]
    middle = len(jpegs) // 2
    return _decode(jpegs[:middle], device) + _decode(jpegs[middle:], device)


def _upright(pixels: torch.Tensor, orientation: int) -> torch.Tensor:
    pixels = pixels.transpose(1, 2) if orientation >= 5 else pixels
    axes = [1] * (orientation in (3, 4, 7, 8)) + [2] * (orientation in (2, 3, 6, 7))
    return pixels.flip(axes) if axes else pixels


def _crop(pixels: torch.Tensor, box: Box, antialias: bool, interpolation: str) -> torch.Tensor:
    import torch
    from torch.nn import functional

    region = pixels[None, :, box.top : box.top + box.height, box.left : box.left + box.width].float()
    shape = (box.resized_height, box.resized_width)
    mode, antialias = ("nearest-exact", False) if interpolation == "nearest" else (interpolation, antialias)
    resized = functional.interpolate(region, shape, mode=mode, antialias=antialias)[0].round_().clamp_(0, 255)
    right, below = box.out_left + box.out_width - shape[1], box.out_top + box.out_height - shape[0]
    window = functional.pad(resized, (-box.out_left, right, -box.out_top, below))  # Negative padding cuts.
    return (window.flip(2) if box.flip else window).to(torch.uint8)


@dataclass(frozen=True)
class OnDevice(Decoder):
    """See `on_device`."""

    crop: Crop

    @property
    def is_random(self) -> bool:
        return self.crop.is_random

    def decode(self, data: bytes, seed: int, limits: Limits) -> Undecoded:
        header = jpeg.checked(data, limits, self.crop.truncated)[1]
        if header is None or header[3] == 4 or not header[4]:
            return Undecoded(self.crop.decode(data, seed, limits))
        box, on_cpu = self.crop.box(header[0], header[1], seed), partial(self.crop.decode, data, seed, limits)
        return Undecoded(data, box, header[2], self.crop.antialias, on_cpu, self.crop.interpolation)


def on_device(crop: Crop) -> Decoder:
    """Choose `crop` now, but decode and resize in `to_device`: on CUDA, a batch at a time with nvJPEG.

    It needs the `nvjpeg` extra. The crops and options are those of `crop` alone, and the pixels nearly so.
    Other formats, and JPEGs that are CMYK, lack their end marker or are refused by nvJPEG, are decoded on
    the CPU. No stage before `to_device` can look at the pixels.

    >>> crop = sl.image.on_device(sl.image.random_resized_crop(32, flip=True))
    >>> batches = sl.shards("data/train-0000.tar").decode(jpg=crop).batched(8).to_device("cpu")
    >>> next(iter(batches))["jpg"].shape
    torch.Size([8, 3, 32, 32])
    """
    if not isinstance(crop, Crop) or isinstance(crop.size, int):
        raise UsageError("on_device takes a crop of one shape, such as sl.image.random_resized_crop(224).")
    return OnDevice(crop)
