"""Decoders that crop and resize as they decode."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from shardline.sources.arguments import check_choice
from shardline.sources.codecs.stacks import Room
from shardline.sources.errors import UsageError
from shardline.sources.hashing import Seeds
from shardline.sources.image import operations
from shardline.sources.image.geometry import Box, Pixels, centred, fit_shorter_side
from shardline.sources.image.operations import Filter, Operation
from shardline.sources.image.options import ImageDecoder, colour
from shardline.sources.image.rendering import Decoded, View, draw, render, render_one
from shardline.sources.limits import Limits

if TYPE_CHECKING:
    import torch

Size = int | Sequence[int]
Interpolation = Literal["nearest", "bilinear", "bicubic"]


@dataclass(frozen=True, repr=False, kw_only=True)
class _Interpolating(ImageDecoder):
    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        check_choice("interpolation", self.interpolation, get_args(Interpolation))


class Crop(_Interpolating):
    """Decodes a box of an image to a `uint8` tensor (3, height, width), channels last in memory.

    Attributes:
        size: The output's (height, width), or its shorter side if the shape depends on the image.
    """

    size: int | tuple[int, int]
    antialias: bool

    def box(self, width: int, height: int, seed: int) -> Box:
        """What becomes of an upright image of this size. It depends on nothing else."""
        raise NotImplementedError

    def operation(self, how: Filter) -> Operation:
        """The same for the C code."""
        raise NotImplementedError

    def decode(self, data: bytes, seed: int, limits: Limits) -> torch.Tensor:
        image: torch.Tensor = render_one(self, [_view_of(self)], data, seed, limits)[0]
        return image

    def decode_all(self, fields: Sequence[bytes], seeds: Seeds, limits: Limits, room: Room) -> list[Any]:
        return render(self, [_view_of(self)], fields, seeds, limits, room, single=True)

    def of_pixels(self, pixels: Pixels, seed: int, limits: Limits) -> Pixels:
        """The same for RGB pixels (height, width, 3), such as a video's frame."""
        image = Decoded(np.ascontiguousarray(pixels), pixels.shape[1], pixels.shape[0])
        return np.asarray(render_one(self, [_view_of(self)], image, seed, limits)[0]).transpose(1, 2, 0)


@lru_cache(64)
def _view_of(crop: Crop) -> View:
    return View.of(crop.operation(Filter.named(crop.interpolation, crop.antialias)))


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
        crop, _, *flipped = draw([_view_of(self)], width, height, seed)[0].actions
        left, top, width, height = map(int, crop.values[:4])
        rows, columns = self.size
        return Box(left, top, width, height, bool(flipped), columns, rows, 0, 0, columns, rows)

    def operation(self, how: Filter) -> Operation:
        return operations.resized_crop(self.size, how, self.scale, self.ratio, self.flip)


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

    def operation(self, how: Filter) -> Operation:
        window = operations.window(self.size, operations.Border())
        return window if self.resize is None else operations.sequence(operations.resize(self.resize, how), window)


@dataclass(frozen=True, repr=False)
class Resize(Crop):
    """See `resize`."""

    size: int | tuple[int, int]
    antialias: bool

    def box(self, width: int, height: int, seed: int) -> Box:
        columns, rows = _resized(width, height, self.size)
        return Box(0, 0, width, height, False, columns, rows, 0, 0, columns, rows)

    def operation(self, how: Filter) -> Operation:
        return operations.resize(self.size, how)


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
    interpolation: Interpolation = "bilinear",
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
        antialias: Filter as Pillow's resize does. Without it, fine detail aliases.
        interpolation: "nearest", "bilinear" or "bicubic".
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
        interpolation=interpolation,
        truncated=bool(truncated),
        background=colour(background),
    )


def center_crop(
    size: Size,
    resize: Size | None = None,
    antialias: bool = True,
    *,
    interpolation: Interpolation = "bilinear",
    truncated: bool = False,
    background: Sequence[int] | None = None,
) -> Crop:
    """Decode the middle of an image as a `uint8` RGB tensor (3, height, width).

    `center_crop(224, resize=256)` is torchvision's `Resize(256)` and then `CenterCrop(224)`. An image
    that is too small is padded with black.

    Args:
        size: The output's side, or its (height, width).
        resize: First give the image this shorter side, or this (height, width).
        antialias, interpolation, truncated, background: As in `random_resized_crop`.
    """
    first = None if resize is None else _side_or_shape("resize", resize)
    return CenterCrop(
        _shape(size),
        first,
        bool(antialias),
        interpolation=interpolation,
        truncated=bool(truncated),
        background=colour(background),
    )


def resize(
    size: Size,
    antialias: bool = True,
    *,
    interpolation: Interpolation = "bilinear",
    truncated: bool = False,
    background: Sequence[int] | None = None,
) -> Crop:
    """Decode a whole image, resized, as a `uint8` RGB tensor (3, height, width).

    Args:
        size: The shorter side, which keeps the image's proportions, or an exact (height, width).
        antialias, interpolation, truncated, background: As in `random_resized_crop`.
    """
    return Resize(
        _side_or_shape("size", size),
        bool(antialias),
        interpolation=interpolation,
        truncated=bool(truncated),
        background=colour(background),
    )
