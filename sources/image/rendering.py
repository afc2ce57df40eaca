"""Runs the C code on a chunk of images, and decodes for it the files that it does not read itself."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.codecs.decoder import Failed
from shardline.sources.codecs.stacks import Form, Patch, Room, Scaling, Stack
from shardline.sources.errors import DataError, LimitError, ShardlineError
from shardline.sources.hashing import Seeds
from shardline.sources.image import deep, jpeg, pillow
from shardline.sources.image.geometry import Pixels
from shardline.sources.image.native import _transform
from shardline.sources.image.operations import KINDS, Operation, Shape
from shardline.sources.image.options import ImageDecoder
from shardline.sources.limits import Limits

_TOO_SMALL, _TOO_LARGE, _NO_MEMORY = 2, 3, 4  # As in native/picture.h.


class View(NamedTuple):
    """One output of an image. `salt` sets its draws apart from those of other views under the same seed."""

    program: bytes
    shape: Shape | None
    salt: int = 0
    channels: int = 3
    scaling: Scaling | None = None
    typed: bool = False

    @staticmethod
    def of(operation: Operation, *rest: Any) -> View:
        """The view that an operation makes. `rest` are the fields from `salt` on."""
        return View(operation.program(), operation.shape_after(None), *rest)


class Decoded(NamedTuple):
    """An image's stored pixels, `shrink` times smaller, and the size of the upright whole."""

    pixels: Pixels
    width: int
    height: int
    orientation: int = 1
    shrink: int = 1


class Action(NamedTuple):
    """An operation with nothing left to chance. native/draw.h lists the values."""

    kind: str
    values: Sequence[float]


class Drawn(NamedTuple):
    """What one view does to one image, and the size that it gives it."""

    width: int
    height: int
    actions: list[Action]


def draw(views: Sequence[View], width: int, height: int, seed: int) -> list[Drawn]:
    """What each view does to an upright image of this size."""
    return [
        Drawn(across, down, [Action(KINDS[kind], array("d", values)) for kind, values in actions])
        for across, down, actions in _draw(views, width, height, seed)[1]
    ]


def _draw(views: Sequence[View], width: int, height: int, seed: int) -> tuple[int, list[Any]]:
    status, shrink, draws = _transform.draw(tuple((view.program, view.salt) for view in views), width, height, seed)
    if status:
        raise _failure(status, width, height)
    return shrink, draws


def render(
    options: ImageDecoder,
    views: Sequence[View],
    images: Sequence[bytes | Decoded],
    seeds: Seeds,
    limits: Limits,
    room: Room,
    single: bool = False,
) -> list[Any]:
    """For each image a tuple of its views, or a `Failed`. With `single`, the one view in place of the tuple."""
    if not all(view.shape for view in views):
        return [_of_own_shape(options, views, *each, limits, single) for each in zip(images, seeds.tolist())]
    count = len(images)
    forms = [Form(view.channels, *view.shape, view.scaling, view.typed) for view in views if view.shape]
    places = [room.stack(count, form, number) for number, form in enumerate(forms)]
    failed = {}
    for number, _ in _run(views, places, images, seeds, limits):
        own, seed = [(stack, start + number) for stack, start in places], seeds[number : number + 1]
        try:
            image = images[number]
            image = image if isinstance(image, Decoded) else _decoded(options, views, image, int(seed[0]), limits)
            for _, status in _run(views, own, [image], seed, limits):
                raise _failure(status, image.width, image.height)
        except DataError as error:
            failed[number] = Failed(error)
    columns = [room.values(stack, range(start, start + count)) for stack, start in places]
    values: list[Any] = list(columns[0] if single else zip(*columns))
    return [failed.get(number, value) for number, value in enumerate(values)] if failed else values


def render_one(
    options: ImageDecoder, views: Sequence[View], image: bytes | Decoded, seed: int, limits: Limits
) -> tuple[Any, ...]:
    """One image's views, as tensors."""
    (value,) = render(options, views, [image], np.array([seed & (1 << 64) - 1], np.uint64), limits, Room())
    if isinstance(value, Failed):
        raise value.error
    return tuple(value)


def _of_own_shape(
    options: ImageDecoder, views: Sequence[View], image: bytes | Decoded, seed: int, limits: Limits, single: bool
) -> Any:
    try:
        if not isinstance(image, Decoded) and (header := jpeg.checked(image, limits, options.truncated)[1]):
            size = header[:2]
        else:
            image = image if isinstance(image, Decoded) else _decoded(options, views, image, seed, limits)
            size = image.width, image.height
        shaped = []
        for view, (width, height, _) in zip(views, _draw(views, *size, seed)[1]):
            pillow.check_size(width, height, limits)  # A thin strip grows without bound.
            shaped.append(view._replace(shape=(height, width)))
        values = render_one(options, shaped, image, seed, limits)
    except DataError as error:
        return Failed(error)
    return values[0] if single else values


def _run(
    views: Sequence[View], places: list[tuple[Stack, int]], images: Sequence[Any], seeds: Seeds, limits: Limits
) -> list[tuple[int, int]]:
    """Fill each stack from its row on. Returns the images that were not done."""
    outputs = tuple(
        (
            view.program,
            view.salt,
            stack.array[start : start + len(images)],
            None if stack.is_unfinished else view.scaling,
        )
        for view, (stack, start) in zip(views, places)
    )
    undone, patches = _transform.run(
        outputs, tuple(images), seeds.tobytes(), limits.image_pixels, jpeg.decodes_natively()
    )
    for stack, start in places:
        for row in range(start, start + len(images)) if stack.is_unfinished else ():
            stack.patches.pop(row, None)
    for image, view, left, top, width, height, values in patches:
        stack, start = places[view]
        floats = np.frombuffer(values, np.float32).reshape(stack.form.channels, height, width)
        stack.patches.setdefault(start + image, []).append(Patch(left, top, floats))
    return undone


def _decoded(options: ImageDecoder, views: Sequence[View], data: bytes, seed: int, limits: Limits) -> Decoded:
    data, header = jpeg.checked(data, limits, options.truncated)
    if header is None:
        image, orientation = deep.load(data, limits, with_alpha=options.background is not None)
        width, height = image.size[::-1] if orientation >= 5 else image.size
        return Decoded(pillow.rgb(image, options.background), width, height, orientation)
    width, height, orientation, components, _ = header
    if components == 4:
        jpeg.decode(data, header, "CMYK", options.truncated, borrow=True)  # to find damage
    else:
        shrink = _draw(views, width, height, seed)[0]
        if (pixels := jpeg.decode_shrunk(data, header, shrink, options.truncated)) is not None:
            return Decoded(pixels, width, height, orientation, shrink)
    return Decoded(pillow.rgb(pillow.load(data, limits)[0]), width, height, orientation)


def _failure(status: int, width: int, height: int) -> Exception:
    image = f"This {width} x {height} image"
    if status == _TOO_SMALL:
        return DataError(
            f"{image} is too small for its transform. Resize it first, pad it (pad_if_needed), or skip it."
        )
    if status == _TOO_LARGE:
        return LimitError(
            f"{image} grows past the limit image_pixels in its transform. Skip it, or pass limits=sl.Limits(...)."
        )
    if status == _NO_MEMORY:
        return MemoryError(f"{image} cannot be transformed in the memory that is left.")
    return ShardlineError(f"{image} gets more than 256 operations from its transform, which is more than can be fused.")
