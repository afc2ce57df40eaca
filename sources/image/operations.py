"""A transform as a tree of operations, in the form from which native/draw.h draws each sample's parameters."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from shardline.sources.image.native import _transform

KINDS = _transform.KINDS.lower().split()
BORDERS = ("constant", "edge", "reflect", "symmetric")
MOST_CHOICES, MOST_TAPS = 256, 255

Shape = tuple[int, int]
"""Height and width."""
Bounds = Sequence[float]
"""The least and the most."""


class Filter(IntEnum):
    """How pixels are interpolated. The sharp ones do not antialias; native/resample.h explains the nearest ones."""

    LINEAR = 0
    CUBIC = 1
    SHARP_LINEAR = 2
    SHARP_CUBIC = 3
    NEAREST = 4
    TORCH_NEAREST = 5
    TORCH_CORNER = 6

    @staticmethod
    def named(interpolation: str, antialias: bool = True) -> Filter:
        """That for "nearest", "bilinear" or "bicubic"."""
        if interpolation == "nearest":
            return Filter.NEAREST
        return Filter(("bilinear", "bicubic").index(interpolation) + (0 if antialias else 2))


class Operation(NamedTuple):
    """One of `KINDS`, with its values and, for a sequence or a choice, its parts.

    Those without a function below take no values, or use the latest `Amount`:
    - flip_x, flip_y, invert, autocontrast, equalize; brightness, sharpness, posterize, solarize, solarize_add, box_blur
    - with whether to work as torch does, not as Pillow: contrast, saturation, hue, grey
    - with the kernel's width and height: blur
    - with the axis (0 for x) and a `Sampling`: shear
    - with the axis, whether the amount is a share of the side, whether to round it to zero, and a `Sampling`: translate
    - with whether to expand, the centre (NaN for the middle), and a `Sampling`: rotate
    """

    kind: str
    values: tuple[float, ...] = ()
    parts: tuple[Operation, ...] = ()

    def program(self) -> bytes:
        """The tree, laid out for the C code."""
        body = array("d", self.values).tobytes() + b"".join(part.program() for part in self.parts)
        return array("d", [KINDS.index(self.kind), 3 + len(body) // 8, len(self.values)]).tobytes() + body

    def leaves(self) -> Iterator[Operation]:
        """Every operation in it that is no sequence or choice."""
        if self.kind not in ("sequence", "choice"):
            yield self
        for part in self.parts:
            yield from part.leaves()

    def is_random(self) -> bool:
        """Whether it may depend on the seed."""
        if self.kind == "amount":
            return bool(self.values[0]) or self.values[1] != self.values[2]
        if self.kind in ("window", "keep_ratio"):
            return bool(self.values[2] if self.kind == "window" else self.values[4] or self.values[8])
        return self.kind in ("choice", "resized_crop", "affine", "erase") or any(p.is_random() for p in self.parts)

    def shape_after(self, shape: Shape | None) -> Shape | None:
        """The output's shape, given the input's. None stands for one that varies."""
        v = self.values
        if self.kind == "sequence":
            for part in self.parts:
                shape = part.shape_after(shape)
        elif self.kind == "choice":
            shapes = {part.shape_after(shape) for part, weight in zip(self.parts, v[2:]) if weight}
            return shapes.pop() if len(shapes) == 1 and (v[0] == 1 or shapes == {shape}) else None
        elif self.kind in ("resized_crop", "resize", "window"):
            return int(v[1]), int(v[0])
        elif self.kind == "pad" and shape:
            return int(shape[0] + v[1] + v[3]), int(shape[1] + v[0] + v[2])
        elif self.kind in ("fit", "keep_ratio", "pad_up_to") or (self.kind == "rotate" and v[0]):
            return None
        return shape


class Border(NamedTuple):
    """What padding shows: the number of one of `BORDERS`, and the constant one's colour and value in masks."""

    mode: int = 0
    red: int = 0
    green: int = 0
    blue: int = 0
    mask: float = 0


class Sampling(NamedTuple):
    """How an affine transform reads pixels, and what it shows beyond the edge. native/warp.h explains it."""

    how: Filter
    torch: bool
    fades: bool
    red: int
    green: int
    blue: int
    mask: float


class Paint(NamedTuple):
    """What erasing leaves: `mean + deviation * noise`.

    `noise` is 0 for none, 1 for a standard normal for each channel, and 2 for one for each value.
    `late` erasing is of the floats that the image has become.
    """

    late: bool
    noise: int
    mean: Sequence[float]
    deviation: Sequence[float] = (1, 1, 1)


class Amount(NamedTuple):
    """Draws the number that the next operation uses.

    A level is drawn and kept from `low` to `high`, times `slope`, rounded to zero if `whole`, plus `offset`, and kept
    from `least` to `most`. By `source`, the level is "uniform" from `a` to `b`, "normal" with that mean and deviation,
    the "latest" amount, or uniform from `a` to `b` times that, which is "below latest".
    """

    a: float
    b: float
    source: str = "uniform"
    low: float = -math.inf
    high: float = math.inf
    slope: float = 1
    whole: bool = False
    offset: float = 0
    least: float = -math.inf
    most: float = math.inf

    def of_level(self, level: float) -> float:
        """The amount that a level gives."""
        scaled = min(max(level, self.low), self.high) * self.slope
        return min(max((int(scaled) if self.whole else scaled) + self.offset, self.least), self.most)

    def then(self, operation: Operation) -> Operation:
        """The draw, and the operation that uses it."""
        source = ("uniform", "normal", "latest", "below latest").index(self.source)
        return sequence(Operation("amount", (source, self.a, self.b, *self[3:])), operation)


def sequence(*parts: Operation) -> Operation:
    """One after the other."""
    return Operation("sequence", (), parts)


def choice(
    parts: Sequence[Operation], weights: Sequence[float] | None = None, times: int = 1, again: bool = True
) -> Operation:
    """One of `parts`, so many times over. Unless one may come `again`, that gives a random order."""
    return Operation("choice", (times, again, *([1] * len(parts) if weights is None else weights)), tuple(parts))


def maybe(probability: float, operation: Operation) -> Operation:
    """The operation, or nothing."""
    if not 0 < probability < 1:
        return operation if probability >= 1 else sequence()
    return choice([operation, sequence()], [probability, 1 - probability])


def resized_crop(shape: Shape, how: Filter, scale: Bounds, ratio: Bounds, flip: bool = False) -> Operation:
    """torchvision's `RandomResizedCrop`, and with `flip` a fair coin for a mirror image."""
    return Operation("resized_crop", (shape[1], shape[0], how, *scale, *ratio, flip))


def resize(size: int | Shape, how: Filter, longest: int = 0) -> Operation:
    """To a shape, or to a shorter side (0 for any) as far as the longer stays within `longest` (0 for any)."""
    if isinstance(size, int):
        return Operation("fit", (size, longest, how))
    return Operation("resize", (size[1], size[0], how))


def keep_ratio(shape: Shape, how: Filter, longest: float, scale: Sequence[float], aspect: Sequence[float]) -> Operation:
    """timm's `ResizeKeepRatio`. `scale` is (probability, least, most, of the area?), and `aspect` the first three."""
    return Operation("keep_ratio", (shape[1], shape[0], how, longest, *scale, *aspect))


def window(shape: Shape, border: Border | None, random: bool = False) -> Operation:
    """A central or random crop. An image that is too small is padded, or without a `border` is an error."""
    return Operation("window", (shape[1], shape[0], random, border is not None, *(border or Border())))


def pad(left: int, top: int, right: int, bottom: int, border: Border) -> Operation:
    """Padding of so many pixels."""
    return Operation("pad", (left, top, right, bottom, *border))


def pad_up_to(shape: Shape, border: Border) -> Operation:
    """On both sides, as much padding as the image falls short of a shape."""
    return Operation("pad_up_to", (shape[1], shape[0], *border))


def affine(
    degrees: Bounds, shifts: Sequence[float], scale: Bounds, shear: Sequence[float], centre: Bounds, sampling: Sampling
) -> Operation:
    """torchvision's `RandomAffine`. `shear` has the bounds along x and along y."""
    return Operation("affine", (*degrees, *shifts, *scale, *shear, *centre, *sampling))


def erase(patches: Bounds, area: Bounds, ratio: Bounds, paint: Paint) -> Operation:
    """Random erasing. The patches share the area, and the ratio is of height to width."""
    return Operation("erase", (*patches, *area, *ratio, paint.late, paint.noise, *paint.mean, *paint.deviation))
