"""Images that are decoded side by side into one array, which may be their batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Triple = tuple[float, float, float]


class Scaling(NamedTuple):
    """Each channel's bytes become the floats `value * scale + shift`."""

    scale: Triple
    shift: Triple


class Patch(NamedTuple):
    """Floats (channels, height, width) that replace a part of a normalised image."""

    left: int
    top: int
    values: NDArray[np.float32]


class Form(NamedTuple):
    """What a decoder's images are: `uint8`, or with a `scaling`, `float32`. `typed` ones are `tv_tensors.Image`."""

    channels: int
    height: int
    width: int
    scaling: Scaling | None = None
    typed: bool = False


@dataclass(eq=False)
class Stack:
    """Images of one form. Bytes lie as (N, height, width, channels), and floats as (N, channels, height, width).

    It is unfinished if it holds the bytes of images that are to be floats. `to_device` finishes it after the copy.

    Attributes:
        patches: By row, what finishing is to erase.
    """

    array: NDArray[Any]
    form: Form
    patches: dict[int, list[Patch]] = field(default_factory=dict)

    @staticmethod
    def empty(count: int, form: Form, unfinished: bool = False, memory: Callable[..., Any] = np.empty) -> Stack:
        """Room for `count` images. `memory` is called as `np.empty` is."""
        if form.scaling and not unfinished:
            return Stack(memory((count, *form[:3]), np.float32), form)
        return Stack(memory((count, form.height, form.width, form.channels), np.uint8), form)

    @property
    def is_unfinished(self) -> bool:
        """Whether it has yet to be normalised."""
        return self.form.scaling is not None and self.array.dtype == np.uint8

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return self.array.nbytes

    @property
    def images(self) -> NDArray[Any]:
        """The array as (N, channels, height, width)."""
        return self.array.transpose(0, 3, 1, 2) if self.array.dtype == np.uint8 else self.array

    def as_tensor(self, array: NDArray[Any]) -> torch.Tensor:
        """Some of its finished images as a tensor of their type."""
        import torch

        return self.typed(torch.from_numpy(array))

    def typed(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` as the class that these images have."""
        if not self.form.typed:
            return tensor
        from torchvision.tv_tensors import Image

        return cast("torch.Tensor", tensor.as_subclass(Image))


class Row:
    """Stands for an image in its batch's stack, among stages that only pass it on.

    Making or freeing a tensor gives up the GIL, and beside a busy training loop it takes 5 ms to get it back.
    """

    __slots__ = ("number", "stack")
    ndim = 3

    def __init__(self, stack: Stack, number: int) -> None:
        self.stack, self.number = stack, number

    def __deepcopy__(self, memo: object) -> Row:
        return self  # Nothing writes to it.

    @property
    def nbytes(self) -> int:
        """The memory that its image takes."""
        return self.stack.nbytes // len(self.stack.array)

    def numpy(self) -> NDArray[Any]:
        """The finished image, as (channels, height, width)."""
        image: NDArray[Any] = self.stack.images[self.number]
        if not self.stack.is_unfinished:
            return image
        scale, shift = np.array(self.stack.form.scaling, np.float32)[:, : len(image), None, None]
        floats: NDArray[Any] = np.ascontiguousarray(image) * scale + shift
        for left, top, values in self.stack.patches.get(self.number, ()):
            floats[:, top : top + values.shape[1], left : left + values.shape[2]] = values
        return floats


class Room:
    """Where a decoder puts a chunk's images. This one gives them memory of their own, and makes tensors."""

    def stack(self, count: int, form: Form, view: int) -> tuple[Stack, int]:
        """A stack with room for `count` images, and their first row. `view` tells one decoder's outputs apart."""
        return Stack.empty(count, form), 0

    def sound(self, number: int, length: int) -> NDArray[np.float32]:
        """Memory for the samples of the chunk's sound with this number."""
        return np.empty(length, np.float32)

    def values(self, stack: Stack, rows: range) -> Sequence[Any]:
        """What the samples get for these rows."""
        return list(map(stack.as_tensor, stack.images[rows.start : rows.stop]))
