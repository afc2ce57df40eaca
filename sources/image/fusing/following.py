"""Moves masks, boxes and keypoints as a view moved its image, and says which part of the image it shows.

Coordinates are in pixels from the upright image's top left corner, so a pixel's centre is at the halves.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import DataError, ShardlineWarning
from shardline.sources.image.operations import BORDERS
from shardline.sources.image.rendering import Action, Drawn

Floats = NDArray[np.float64]
# For each format, what turns (left, top, right, bottom) into it, along one axis.
BOX_FORMATS = {"xyxy": [[1, 0], [0, 1]], "xywh": [[1, -1], [0, 1]], "cxcywh": [[0.5, -1], [0.5, 1]]}


class Move(NamedTuple):
    """An action that moves pixels, with the (width, height) before and after it, and its 3 x 3 matrix."""

    action: Action
    before: tuple[int, int]
    after: tuple[int, int]
    matrix: Floats


def moves_of(drawn: Drawn, width: int, height: int) -> Iterator[Move]:
    """Those among a view's actions on an image of this size."""
    for action in drawn.actions:
        v, before = action.values, (width, height)
        match action.kind:
            case "crop":
                matrix, width, height = [1, 0, -v[0], 0, 1, -v[1]], int(v[2]), int(v[3])
            case "pad":
                matrix, width, height = [1, 0, v[0], 0, 1, v[1]], int(width + v[0] + v[2]), int(height + v[1] + v[3])
            case "resize":
                matrix, width, height = [v[0] / width, 0, 0, 0, v[1] / height, 0], int(v[0]), int(v[1])
            case "flip_x":
                matrix = [-1, 0, width, 0, 1, 0]
            case "flip_y":
                matrix = [1, 0, 0, 0, -1, height]
            case "warp":
                inverse = np.linalg.inv(np.reshape([*v[2:8], 0, 0, 1], (3, 3)))
                matrix, width, height = inverse.ravel()[:6].tolist(), int(v[0]), int(v[1])
            case _:
                continue
        yield Move(action, before, (width, height), np.array([*matrix, 0, 0, 1], float).reshape(3, 3))


def _moved(points: Floats, matrix: Floats) -> Floats:
    return points[..., :1] * matrix[:2, 0] + points[..., 1:] * matrix[:2, 1] + matrix[:2, 2]


def _around(corners: Floats, matrix: Floats) -> Floats:
    """The upright boxes around what boxes (..., 2 corners, x and y) become."""
    all_four = np.stack([corners[..., [0, 0, 1, 1], 0], corners[..., [0, 1, 0, 1], 1]], -1)
    moved = _moved(all_four, matrix)
    return np.stack([moved.min(-2), moved.max(-2)], -2)


def _numbers(value: Any, lengths: tuple[int, ...], what: str) -> Floats:
    try:
        array = np.array(np.asarray(value), float)
    except (TypeError, ValueError):
        raise DataError(f"it holds {type(value).__name__}, not {what}") from None
    array = array.reshape(0, lengths[0]) if array.shape == (0,) else array
    if not array.ndim or array.shape[-1] not in lengths:
        raise DataError(f"it has the shape {array.shape}, not that of {what}")
    return array


def boxes_after(value: Any, moves: list[Move], box_format: str, size: tuple[int, int]) -> NDArray[np.float32]:
    """The boxes, cut to the image after each move. One that has left it keeps its row, with no area."""
    boxes, into = _numbers(value, (4,), "boxes (..., 4)"), np.array(BOX_FORMATS[box_format]).T
    corners = np.linalg.inv(into) @ boxes.reshape(-1, 2, 2)
    if (corners[:, 1] > np.multiply(size, 1.2) + 2).any() or (corners[:, 1] < corners[:, 0]).any():
        message = (
            "Some boxes reach far beyond their image, or end before they begin. Check box_format, and that the images "
            "were not shrunk or turned after the boxes were drawn."
        )
        warnings.warn(message, ShardlineWarning, stacklevel=1)
    gone = np.zeros(len(corners), bool)
    for move in moves:
        corners = _around(corners, move.matrix).clip(0, move.after)
        gone |= (corners[:, 0] == corners[:, 1]).any(-1)
        if move.action.kind == "warp":  # The box around a turned line would have an area again.
            corners[gone, 1] = corners[gone, 0]
    moved: NDArray[np.float32] = (into @ corners).reshape(boxes.shape).astype(np.float32)
    return moved


def keypoints_after(value: Any, moves: list[Move]) -> NDArray[np.float32]:
    """The points. A third column, their visibility, becomes 0 for those that have left the image."""
    points = _numbers(value, (2, 3), "keypoints (..., 2) or (..., 3)")
    for move in moves:
        places = points[..., :2] = _moved(points[..., :2], move.matrix)
        points[..., 2:] *= ((places >= -1e-6) & (places <= np.add(move.after, 1e-6))).all(-1, keepdims=True)
    return points.astype(np.float32)


def mask_after(mask: NDArray[Any], moves: list[Move], width: int, height: int) -> NDArray[Any]:
    """A mask (..., height, width), each of whose new pixels is the old one under its centre."""
    if mask.shape[-2:] != (height, width) or mask.dtype.kind not in "biuf":
        raise DataError(
            f"it is {mask.dtype} of shape {mask.shape}, and its upright image's is (..., {height}, {width})"
        )
    across, down = moves[-1].after if moves else (width, height)
    # Where each pixel of the output comes from. Until a warp, a row of columns and a column of rows are enough.
    places: list[Any] = [np.arange(across)[None], np.arange(down)[:, None]]
    fills = []
    for action, before, after, _ in reversed(moves):
        v, (x, y) = action.values, places
        if action.kind == "warp":
            places = [np.floor(a * (x + 0.5) + b * (y + 0.5) + c).astype(np.intp) for a, b, c in (v[2:5], v[5:8])]
        elif action.kind == "resize":
            places = [(2 * place + 1) * old // (2 * new) for place, old, new in zip(places, before, after)]
        elif action.kind == "crop":
            places = [x + int(v[0]), y + int(v[1])]
        elif action.kind != "pad":
            places = [before[0] - 1 - x, y] if action.kind == "flip_x" else [x, before[1] - 1 - y]
        elif (mode := BORDERS[int(v[4])]) == "constant":
            places = [x - int(v[0]), y - int(v[1])]
        else:
            sides = zip(places, before, (v[0:3:2], v[1:4:2]))
            places = [np.pad(np.arange(old), np.array(more, int), mode)[place] for place, old, more in sides]  # type: ignore[call-overload]
        if action.kind in ("warp", "pad"):
            inside = [place.clip(0, old - 1) for place, old in zip(places, before)]
            fills.append(((inside[0] != places[0]) | (inside[1] != places[1]), v[14 if action.kind == "warp" else 8]))
            places = inside
    moved = np.ascontiguousarray(mask[..., places[1], places[0]])
    for outside, fill in reversed(fills):
        np.copyto(moved, np.array(fill).astype(moved.dtype), where=outside)
    return moved


def crop_of(moves: list[Move], width: int, height: int) -> dict[str, Any]:
    """Which part of the image the view shows, leaving affine transforms aside. `fuse` lists the entries."""
    matrix, size = np.eye(3), (width, height)
    for move in moves:
        size = move.after
        shift = np.array([[1, 0, (size[0] - move.before[0]) / 2], [0, 1, (size[1] - move.before[1]) / 2], [0, 0, 1]])
        matrix = (shift if move.action.kind == "warp" else move.matrix) @ matrix
    whole = _around(np.array([[0, 0], [width, height]], float), matrix)
    return {
        "original_size": np.array([height, width]),
        "top_left": np.rint(-whole[0, ::-1]).astype(np.int64),
        "size": np.array(size[::-1]),
        "box": _around(np.array([[0, 0], size], float), np.linalg.inv(matrix).astype(float)).ravel().astype(np.float32),
        "flipped": bool(matrix[0, 0] < 0),
    }
