"""A decoder's arguments that name a field of the sample, such as a segment's start."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import DataError, UsageError


def field_value(sample: Mapping[str, Any], name: str) -> Any:
    """The field of this name. Where there is none, "json.start" is the "start" in the decoded field "json"."""
    value: Any = sample
    rest = name
    while isinstance(value, Mapping):
        if rest in value:
            return value[rest]
        heads = [key for key in value if isinstance(key, str) and rest.startswith(key + ".")]
        if not heads:
            break
        head = max(heads, key=len)
        value, rest = value[head], rest[len(head) + 1 :]
    if value is sample:
        fields = [key for key in sample if not str(key).startswith("__")]
        raise DataError(f"The decoder needs the field {name!r}, but the sample has only {fields}.")
    raise DataError(f"The decoder needs {name!r}, but {name.removesuffix('.' + rest)!r} has no {rest!r}.")


def field_seconds(sample: Mapping[str, Any], name: str, dimensions: int = 0) -> NDArray[np.float64]:
    """The seconds in a field: one number, or with `dimensions=1` also a list."""
    value = field_value(sample, name)
    try:
        seconds = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        seconds = np.array(np.nan)
    if seconds.ndim > dimensions or not seconds.size or not np.isfinite(seconds).all():
        raise DataError(f"The field {name!r} must hold seconds, not {value!r:.60}.")
    return seconds


def field_bound(sample: Mapping[str, Any], name: str) -> float | None:
    """The seconds at which a span starts or ends, or None if the field is null, blank or NaN."""
    value = field_value(sample, name)
    is_blank = isinstance(value, (str, bytes)) and not value.strip()
    if value is None or is_blank or (isinstance(value, (float, np.floating)) and np.isnan(value)):
        return None
    return float(field_seconds(sample, name))


def unfilled(name: str) -> UsageError:
    """The error for a decoder that names a field, and is called on bytes alone."""
    return UsageError(f"This decoder takes {name!r} from a sample, so it works only in decode(). Pass it numbers.")
