"""The names of a text sample's fields, and checked access to them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import DataError, UsageError
from shardline.sources.formats.token_blocks import BOUNDS as BOUNDS
from shardline.sources.formats.token_blocks import MASK as MASK
from shardline.sources.formats.token_blocks import POSITIONS as POSITIONS
from shardline.sources.formats.token_blocks import TOKENS as TOKENS
from shardline.stages.base.arguments import brief
from shardline.stages.samples import find_field, no_field, own_name

SAMPLES, DOCUMENTS = "samples", "__documents__"


def as_sample(value: Any, field: str) -> Mapping[str, Any]:
    """A dict sample as it is, and a bare sequence as a sample with this one field."""
    return value if isinstance(value, Mapping) else {field: value}


def name_in(sample: Mapping[str, Any], alternatives: str) -> str:
    """The first of the names in `"text;txt"` that the sample has."""
    if alternatives in sample:
        return alternatives
    if (name := find_field(sample, alternatives)) is None:
        raise DataError(no_field(sample, alternatives))
    return name


def sequence(value: Any, name: str) -> NDArray[Any]:
    """`value` as an array of numbers with at least one axis."""
    if isinstance(value, (str, bytes)):
        raise DataError(f"{name!r} is {type(value).__name__}, not numbers. Tokenize or decode it first")
    array = np.asarray(value)
    if not array.ndim or array.dtype.kind not in "biuf":
        raise DataError(f"{name!r} must be a sequence of numbers, not {brief(value)}")
    return array


def token_ids(value: Any, name: str) -> NDArray[Any]:
    """`value` as a flat array of whole numbers."""
    array = sequence(value, name)
    if array.ndim > 1 or (array.dtype.kind not in "iu" and len(array)):
        raise DataError(f"{name!r} must be a flat sequence of token ids, not {array.dtype} of shape {array.shape}")
    return array


def own_mask(sample: Mapping[str, Any], length: int) -> NDArray[np.bool_] | None:
    """The attention mask that a sample came with, if it is one for `length` tokens."""
    if (given := sample.get(own_name(sample, MASK))) is None or (mask := np.asarray(given)).shape != (length,):
        return None
    return mask.astype(bool)


def check_number(name: str, value: Any) -> None:
    """Raise `UsageError` unless `value` can fill an array."""
    if not isinstance(value, (int, float, np.bool_, np.integer, np.floating)):
        raise UsageError(f"{name} must be a number, not {brief(value)}.")
