"""A checksum of what an augmentation made, cheap enough to take of every sample."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any
from zlib import crc32

import numpy as np

# Reading every pixel of every image would cost a tenth of decoding it.
_WHOLE_ONE_IN, _LATTICE = 16, 16


def checksum(value: Any, seed: int) -> int:
    """A 32-bit checksum, never 0, of the arrays, tensors and images in `value`; if it has none, of the rest.

    Names, order and the layout in memory do not count. One seed in 16 covers every element, and the others
    cover a lattice of 16 to 31 points along each axis.
    """
    leaves = list(_leaves(value))
    sums = [_of_array(leaf, seed % _WHOLE_ONE_IN == 0) for leaf in leaves if _is_array(leaf)]
    sums = sums or [crc32(repr(leaf).encode()) for leaf in leaves if isinstance(leaf, (str, bytes, int, float))]
    return sum(sums) & 0xFFFFFFFF or 1


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            if not str(name).startswith("__"):
                yield from _leaves(item)
    else:
        yield value


def _is_array(leaf: Any) -> bool:
    return getattr(leaf, "ndim", 0) > 0 or hasattr(leaf, "getpixel")


def _of_array(leaf: Any, whole: bool) -> int:
    if hasattr(leaf, "numpy"):
        try:
            leaf = leaf.numpy()
        except (TypeError, RuntimeError):  # bfloat16, on a device, or in a graph
            leaf = leaf.detach().cpu().float().numpy()
    array = np.asarray(leaf)
    if array.dtype.hasobject:
        return 0
    start = crc32(repr(array.shape).encode())
    if not whole:
        array = array[tuple([slice(None, None, side // _LATTICE or 1) for side in array.shape])]
    # Our decoders put channels last in memory, so in this order their images need no copy.
    return crc32(np.ascontiguousarray(array.transpose(1, 2, 0) if array.ndim == 3 else array).data, start)
