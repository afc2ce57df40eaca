"""What the filters do to one sample or one batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from io import BytesIO
from typing import Any

import numpy as np
import torch

from shardline.sources.errors import DataError, UsageError
from shardline.sources.storage import redact
from shardline.webdataset.errors import also
from shardline.webdataset.utils import identity

Sample = dict[str, Any]
Names = str | Sequence[str]


class FieldError(DataError, ValueError):
    """A sample's fields are not those that a stage asks for."""


def _fault(sample: Sample, text: str) -> FieldError:
    place = f"{redact(str(sample.get('__url__', 'A sample')))}, key {sample.get('__key__')!r}"
    return FieldError(f"{place}: {text}. Its fields are {list(sample)}.")


def _alternatives(names: Names) -> Sequence[str]:
    return names.split(";") if isinstance(names, str) else names


def parse_field_spec(fields: Names) -> list[Sequence[str]]:
    """Take `"jpg;png cls"` apart, to `[["jpg", "png"], ["cls"]]`."""
    return [_alternatives(names) for names in (fields.split() if isinstance(fields, str) else fields)]


def getfirst(a: Sample, keys: Names, default: Any = None, missing_is_error: bool = True) -> Any:
    """The first of the fields `"jpg;png"` that the sample has."""
    for name in _alternatives(keys):
        if name in a:
            return a[name]
    if missing_is_error:
        raise _fault(a, f"it has no field {keys!r}")
    return default


def transform_with(sample: Sequence[Any], transformers: Sequence[Callable[[Any], Any] | None] | None) -> Any:
    """Apply the n-th function, unless it is None, to the n-th element. Further elements are kept."""
    if not transformers:
        return sample
    if len(transformers) > len(sample):
        raise FieldError(f"There are {len(transformers)} functions for {len(sample)} elements.")
    return [x if f is None else f(x) for f, x in zip(transformers, sample)] + list(sample[len(transformers) :])


def as_tuple(specs: Sequence[Names], required: bool, refuse_none: bool, sample: Sample) -> tuple[Any, ...]:
    values = []
    for names in specs:
        value = getfirst(sample, names, None, required)
        if value is None and refuse_none:
            raise _fault(sample, f"{names!r} is None. Pass none_is_error=False to allow that")
        values.append(value)
    return tuple(values)


def renamed(names: Mapping[str, Names], keep: bool, sample: Sample) -> Sample:
    old = {name for choices in names.values() for name in _alternatives(choices)}
    kept = {name: value for name, value in sample.items() if keep and name not in old}
    return kept | {new: getfirst(sample, choices) for new, choices in names.items()}


def with_mapped_fields(functions: Mapping[str, Callable[[Any], Any]], sample: Sample) -> Sample:
    for name, function in functions.items():
        sample[name] = function(sample[name])
    return sample


def extracted(patterns: Sequence[Names], unique: bool, optional: bool, sample: Sample) -> tuple[Any, ...]:
    values = []
    for choices in map(_alternatives, patterns):
        found = [name for name in sample if any(fnmatchcase(form, p) for p in choices for form in (name, "." + name))]
        if (not found and not optional) or (len(found) > 1 and unique):
            raise _fault(sample, f"{len(found)} fields match {choices}")
        values += [sample[name] for name in found[:1]]
    return tuple(values)


def renamed_by_pattern(
    rules: Sequence[tuple[str, str]], keep: bool, must_match: bool, unique: bool, sample: Sample
) -> Sample:
    """`rules` are (new name, pattern). Of those that match a field, the last wins."""
    result: Sample = {}
    unused = {pattern for _, pattern in rules}
    for name, value in sample.items():
        matching = [rule for rule in rules if fnmatchcase(name.lower(), rule[1])]
        if matching:
            new, pattern = matching[-1]
            if unique and new in result:
                raise _fault(sample, f"several fields would be named {new!r}")
            unused.discard(pattern)
            result.setdefault(new, value)
        elif keep:
            result[name] = value
    if must_match and unused:
        raise _fault(sample, f"no field matches {sorted(unused)}")
    return result


def find_decoder(decoders: Sequence[tuple[str, Any]], path: str) -> Any:
    """The function of the last (pattern, function) that matches a field's name, or None."""
    name = path.rpartition("/")[2]
    if name.startswith("__"):
        return identity
    forms = (name.lower(), "." + name.lower())
    for pattern, function in reversed(decoders):
        if path == pattern or any(fnmatchcase(form, pattern) for form in forms):
            return function
    return None


def decoded_by_pattern(rules: Sequence[tuple[str, Any]], required: bool, sample: Sample) -> Sample:
    """`rules` are (pattern, function of a file, or False to keep the bytes). The last that matches wins."""
    result = dict(sample)
    for name, data in sample.items():
        if name.startswith("__"):
            continue
        function = find_decoder(rules, name)
        if function is None and required:
            raise _fault(sample, f"no decoder matches {name!r}. Pass one, or must_decode=False")
        if function is not None and function is not False:
            result[name] = function(BytesIO(data) if isinstance(data, bytes) else data)
    return result


def tuple2dict(l: Any) -> dict[Any, Any]:  # noqa: E741
    """A tuple's elements by their positions. A dict is returned as it is."""
    return l if isinstance(l, dict) else dict(enumerate(l))


def dict2tuple(d: Mapping[int, Any]) -> tuple[Any, ...]:
    """The reverse of `tuple2dict`."""
    return tuple(d[position] for position in range(len(d)))


def combine_values(b: Sequence[Any], combine_tensors: bool = True, combine_scalars: bool = True) -> Any:
    """One column of a batch."""
    if isinstance(b[0], int | float):
        return np.array(b) if combine_scalars else b
    if not (combine_tensors and isinstance(b[0], torch.Tensor | np.ndarray)):
        return list(b)
    try:
        return torch.stack(list(b)) if isinstance(b[0], torch.Tensor) else np.stack(b)
    except (RuntimeError, ValueError) as error:
        if len({np.shape(value) for value in b}) > 1:
            raise also(error, AssertionError) from None
        raise


def default_collation_fn(samples: Sequence[Any], combine_tensors: bool = True, combine_scalars: bool = True) -> Any:
    """Make columns of tuples or dicts. Numbers and arrays become arrays, tensors a tensor, the rest a list."""
    first = samples[0]
    if isinstance(first, dict):
        if odd := next((sample for sample in samples if sample.keys() != first.keys()), None):
            raise also(_fault(odd, f"the first sample of its batch has the fields {list(first)}"), AssertionError)
        return {name: combine_values([s[name] for s in samples], combine_tensors, combine_scalars) for name in first}
    if not isinstance(first, list | tuple):
        raise UsageError(f"batched needs tuples or dicts, not {type(first).__name__}. Pass collation_fn=None.")
    if len(lengths := set(map(len, samples))) > 1:
        raise also(FieldError(f"The tuples of one batch have different lengths: {sorted(lengths)}."), AssertionError)
    return [combine_values(list(column), combine_tensors, combine_scalars) for column in zip(*samples)]
