"""Which part of an image becomes the output."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""C-contiguous, of shape (height, width, channels)."""


class Box(NamedTuple):
    """Cut a region from the upright image, resize it, keep a window of that, and perhaps mirror it.

    Attributes:
        left, top, width, height: The region. Pixels outside it do not count.
        flip: Whether the output is mirrored from left to right.
        resized_width, resized_height: The size that the region is given.
        out_left, out_top, out_width, out_height: The window. Where it passes an edge, it is black.
    """

    left: int
    top: int
    width: int
    height: int
    flip: bool
    resized_width: int
    resized_height: int
    out_left: int
    out_top: int
    out_width: int
    out_height: int


def fit_shorter_side(width: int, height: int, side: int) -> tuple[int, int]:
    """The (width, height) whose shorter side is `side`. The longer is rounded down, as torchvision's."""
    return (side, side * height // width) if width <= height else (side * width // height, side)


def centred(length: int, window: int) -> int:
    """Where a central window starts. torchvision rounds a crop to even, and pads less before than after."""
    return round((length - window) / 2) if window <= length else -((window - length) // 2)


def upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """A view of stored (height, width, channels) pixels as their EXIF orientation says to show them."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
