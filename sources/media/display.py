"""Turn a decoded frame into the picture that a player shows: cropped, stretched, turned and mirrored."""

from __future__ import annotations

import struct
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import DataError
from shardline.sources.extras import require
from shardline.sources.limits import Limits
from shardline.sources.media.containers import Border

Pixels = NDArray[np.uint8]
_TURNS = [(False, 1, 1), (True, -1, 1), (False, -1, -1), (True, 1, -1)]  # by quarters, anticlockwise


class Picture(NamedTuple):
    """A frame, and what its stream says of showing it."""

    frame: Any
    aspect: Fraction  # a pixel's width over its height
    border: Border


class Converter:
    """Converts the frames of one video, on the calling thread alone."""

    def __init__(self) -> None:
        self._reformatter = require("av.video.reformatter", "video").VideoReformatter()
        self._side_data = require("av.sidedata.sidedata", "video").SideDataContainer

    def reformat(self, frame: Any, width: int, height: int, pixel_format: str) -> Any:
        """`frame` in another size and format, by the colour range and matrix with which it is tagged."""
        return self._reformatter.reformat(frame, width, height, pixel_format, threads=1)

    def show(self, picture: Picture, size: tuple[int, int] | None, limits: Limits) -> Pixels:
        """The picture in RGB. With a `size`, (height, width), it is scaled to cover that and cropped to it."""
        frame, aspect, border = picture
        transposed, down, across = self._orientation(frame)
        rows, columns = frame.height - border.top - border.bottom, frame.width - border.left - border.right
        if rows < 1 or columns < 1:
            raise DataError(f"The file crops away the whole of a frame of {frame.width} by {frame.height} pixels.")
        stretched = max(round(columns * aspect), 1)
        height, width = (rows, stretched) if size is None else size[::-1] if transposed else size
        scale = max(height / rows, width / stretched)
        # The whole frame is scaled, border and all, and the wanted part is cut from the result.
        tall, wide, widening = round(rows * scale), round(stretched * scale), stretched * scale / columns
        top, bottom = round(border.top * scale), round(border.bottom * scale)
        left, right = round(border.left * widening), round(border.right * widening)
        limits.check("image_pixels", (top + tall + bottom) * (left + wide + right), "A frame's pixels, scaled")
        image: Pixels = self.reformat(frame, left + wide + right, top + tall + bottom, "rgb24").to_ndarray()
        top, left = top + (tall - height) // 2, left + (wide - width) // 2
        image = image[top : top + height, left : left + width]
        return (image.swapaxes(0, 1) if transposed else image)[::down, ::across]

    def _orientation(self, frame: Any) -> tuple[bool, int, int]:
        """Whether rows become columns, and then the direction, 1 or -1, of the rows and of the columns."""
        try:
            # Not `frame.side_data`, which makes a cycle that holds the frame until the garbage collector runs.
            matrix = self._side_data(frame).get("DISPLAYMATRIX")
        except ValueError:  # PyAV 17 lists none of a frame's side data if it lacks a name for one.
            return _TURNS[round(float(frame.rotation) / 90) % 4]
        if matrix is None:
            return False, 1, 1
        # The pixel at (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        transposed = abs(b) + abs(c) > abs(a) + abs(d)
        down, across = (b, c) if transposed else (d, a)
        return transposed, -1 if down < 0 else 1, -1 if across < 0 else 1
