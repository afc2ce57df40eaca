"""Decoders that crop and resize as they decode."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from shardline.sources.codecs.decoder import Allocate, Failed
from shardline.sources.errors import DataError, UsageError
from shardline.sources.hashing import Seeds
from shardline.sources.image import _random_crop, _resample, deep, jpeg, pillow
from shardline.sources.image.geometry import Box, Pixels, centred, fit_shorter_side
from shardline.sources.image.options import ImageDecoder, colour
from shardline.sources.limits import Limits

if TYPE_CHECKING:
    import torch

Size = int | Sequence[int]


class Crop(ImageDecoder):
    """Decodes a box of an image to a `uint8` tensor (3, height, width), channels last in memory.

    Attributes:
        size: The output's (height, width), or its shorter side if the shape depends on the image.
    """

    size: int | tuple[int, int]
    antialias: bool

    def box(self, width: int, height: int, seed: int) -> Box:
        """What becomes of an upright image of this size. It depends on nothing else."""
        raise NotImplementedError

    def decode(self, data: bytes, seed: int, limits: Limits) -> torch.Tensor:
        import torch

        jobs: list[jpeg.Job] = []
        out = self._begin(data, seed, limits, None, jobs)
        if jobs:
            jpeg.decode_resized(jobs, limits, self.truncated)
        return torch.from_numpy(out.transpose(2, 0, 1))

    def decode_all(self, fields: Sequence[bytes], seeds: Seeds, limits: Limits, allocate: Allocate) -> list[Any]:
        import torch

        if isinstance(self.size, int):
            return super().decode_all(fields, seeds, limits, allocate)
        room = allocate((*self.size, 3))
        jobs, owners, failed = list[jpeg.Job](), list[int](), dict[int, Failed]()
        for number, (data, seed, out) in enumerate(zip(fields, seeds.tolist(), room, strict=True)):
            try:
                self._begin(data, seed, limits, out, jobs)
            except DataError as error:
                failed[number] = Failed(error)
            owners += [number] * (len(jobs) - len(owners))
        waiting = iter(jobs)
        while operator.length_hint(waiting):
            try:
                jpeg.decode_resized(waiting, limits, self.truncated)
            except DataError as error:
                failed[owners[-1 - operator.length_hint(waiting)]] = Failed(error)
        images = torch.from_numpy(room).permute(0, 3, 1, 2).unbind(0)
        return [failed.get(number, image) for number, image in enumerate(images)] if failed else list(images)

    def _begin(self, data: bytes, seed: int, limits: Limits, out: Pixels | None, jobs: list[jpeg.Job]) -> Pixels:
        """The output. It is filled now, or, for an ordinary JPEG, by a job that is added to `jobs`."""
        data, header = jpeg.checked(data, limits, self.truncated)
        if header is None:
            image, orientation = deep.load(data, limits, with_alpha=self.background is not None)
            width, height = image.size[::-1] if orientation >= 5 else image.size
        else:
            width, height, orientation, components, _ = header
            if components == 4:
                jpeg.decode(data, header, "CMYK", self.truncated, borrow=True)  # to find damage
                image, header = pillow.load(data, limits)[0], None
        box = self.box(width, height, seed)
        if out is None:
            if isinstance(self.size, int):  # A thin strip grows without bound.
                pillow.check_size(box.out_width, box.out_height, limits)
            out = np.empty((box.out_height, box.out_width, 3), np.uint8)
        plan = (box, width, height, orientation, self.antialias)
        if header is not None:
            jobs.append(jpeg.prepare(data, header, plan, out))
        else:
            _resample.resample(plan, 1, pillow.rgb(image, self.background), 0, 0, out)
        return out


@dataclass(frozen=True, repr=False)
class RandomResizedCrop(Crop):
    """See `random_resized_crop`."""

    size: tuple[int, int]
    scale: tuple[float, float]
    ratio: tuple[float, float]
    flip: bool
    antialias: bool

    @property
    def is_random(self) -> bool:
        return True

    def box(self, width: int, height: int, seed: int) -> Box:
        left, top, width, height, heads = _random_crop.draw(width, height, seed, self.scale, self.ratio)
        rows, columns = self.size
        return Box(left, top, width, height, heads and self.flip, columns, rows, 0, 0, columns, rows)


@dataclass(frozen=True, repr=False)
class CenterCrop(Crop):
    """See `center_crop`."""

    size: tuple[int, int]
    resize: int | tuple[int, int] | None
    antialias: bool

    def box(self, width: int, height: int, seed: int) -> Box:
        across, down = (width, height) if self.resize is None else _resized(width, height, self.resize)
        rows, columns = self.size
        left, top = centred(across, columns), centred(down, rows)
        return Box(0, 0, width, height, False, across, down, left, top, columns, rows)


@dataclass(frozen=True, repr=False)
class Resize(Crop):
    """See `resize`."""

    size: int | tuple[int, int]
    antialias: bool

    def box(self, width: int, height: int, seed: int) -> Box:
        columns, rows = _resized(width, height, self.size)
        return Box(0, 0, width, height, False, columns, rows, 0, 0, columns, rows)


def _resized(width: int, height: int, size: int | tuple[int, int]) -> tuple[int, int]:
    return fit_shorter_side(width, height, size) if isinstance(size, int) else (size[1], size[0])


def _side_or_shape(name: str, size: Size) -> int | tuple[int, int]:
    try:
        sides = [operator.index(side) for side in (size if isinstance(size, Sequence) else [size])]
    except TypeError:
        sides = []
    if len(sides) not in (1, 2) or min(sides) < 1:
        raise UsageError(f"{name} must be a positive whole number or (height, width), not {size!r}.")
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def _shape(size: Size) -> tuple[int, int]:
    checked = _side_or_shape("size", size)
    return (checked, checked) if isinstance(checked, int) else checked


def _interval(name: str, bounds: Sequence[float], *, from_zero: bool) -> tuple[float, float]:
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (0 <= low <= high < math.inf and (high if from_zero else low) > 0):
        raise UsageError(f"{name} must be two positive numbers (least, most), not {bounds!r}.")
    return low, high


def random_resized_crop(
    size: Size,
    scale: Sequence[float] = (0.08, 1.0),
    ratio: Sequence[float] = (3 / 4, 4 / 3),
    flip: bool = False,
    antialias: bool = True,
    *,
    truncated: bool = False,
    background: Sequence[int] | None = None,
) -> Crop:
    """Decode a random region, resized, as a `uint8` RGB tensor (3, height, width).

    Regions are distributed as those of torchvision's `RandomResizedCrop`. Each depends only on the
    sample's seed and the image's size.

    Args:
        size: The output's side, or its (height, width).
        scale: The least and the most of the image's area that the region covers.
        ratio: The least and the most of the region's width over its height.
        flip: Mirror half of the images from left to right.
        antialias: Filter as Pillow's bilinear resize does. Without it, fine detail aliases.
        truncated: Accept a JPEG that lacks its last bytes. What is missing is grey, or blurred if it is progressive.
        background: The (red, green, blue), 0 to 255, to show through transparent pixels. Without it, alpha is dropped.

    >>> crop = sl.image.random_resized_crop(32, flip=True)
    >>> next(iter(sl.shards("data/train-0000.tar").decode(jpg=crop)))["jpg"].shape
    torch.Size([3, 32, 32])
    """
    areas, ratios = _interval("scale", scale, from_zero=True), _interval("ratio", ratio, from_zero=False)
    return RandomResizedCrop(
        _shape(size),
        areas,
        ratios,
        bool(flip),
        bool(antialias),
        truncated=bool(truncated),
        background=colour(background),
    )


def center_crop(
    size: Size,
    resize: Size | None = None,
    antialias: bool = True,
    *,
    truncated: bool = False,
    background: Sequence[int] | None = None,
) -> Crop:
    """Decode the middle of an image as a `uint8` RGB tensor (3, height, width).

    `center_crop(224, resize=256)` is torchvision's `Resize(256)` and then `CenterCrop(224)`. An image
    that is too small is padded with black.

    Args:
        size: The output's side, or its (height, width).
        resize: First give the image this shorter side, or this (height, width).
        antialias, truncated, background: As in `random_resized_crop`.
    """
    first = None if resize is None else _side_or_shape("resize", resize)
    return CenterCrop(_shape(size), first, bool(antialias), truncated=bool(truncated), background=colour(background))


def resize(
    size: Size, antialias: bool = True, *, truncated: bool = False, background: Sequence[int] | None = None
) -> Crop:
    """Decode a whole image, resized, as a `uint8` RGB tensor (3, height, width).

    Args:
        size: The shorter side, which keeps the image's proportions, or an exact (height, width).
        antialias, truncated, background: As in `random_resized_crop`.
    """
    return Resize(
        _side_or_shape("size", size), bool(antialias), truncated=bool(truncated), background=colour(background)
    )
