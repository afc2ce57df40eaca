"""Batches of samples that are alike: in length, or in any key."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.audio import Audio
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.codecs.stacks import Row
from shardline.sources.errors import DataError, StaleIndexError, UsageError
from shardline.sources.hashing import Numbers, permutation
from shardline.stages.base.arguments import brief, check_count, check_function
from shardline.stages.base.buffers import BatchBuffers, Work
from shardline.stages.base.credits import with_tokens
from shardline.stages.base.items import Items, as_list, describe
from shardline.stages.base.stage import Part, PipelineStage, WindowStage
from shardline.stages.batch import Collate, Collating
from shardline.stages.columns import Column, Columns, by_value, check_column, codes_in
from shardline.stages.decode import Decode
from shardline.stages.grouping import Groups, grouped, runs_of_equals, successive
from shardline.stages.planned import Keys, Member, Plannable, wrong_length
from shardline.stages.samples import own_name
from shardline.stages.text.fields import MASK, TOKENS, as_sample, check_number, name_in, own_mask, sequence


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sorting(Collating, Plannable, WindowStage):
    """Sorts each `window` samples into batches, whose members go on as (the batch's form, the sample).

    A form is the batch's width, or its decoders.
    """

    window: int = 4096
    same_shape: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("window", self.window)
        if self.same_shape and self.planned_by is None:
            raise UsageError(
                "same_shape needs batches that are planned from a table: bucket(length=) or batched_by(planned=True)."
            )

    def parts(self) -> tuple[PipelineStage, ...]:
        grouping = (_Keyed(self), self) if self.planned_by is None else (Member(self),)
        return *grouping, *[_DecodeMembers(self)] * bool(getattr(self, "decode", None)), Collate(self)

    def _planning(self) -> str:
        """For the signature."""
        return ", planned" * (self.planned_by is not None) + ", same shape" * bool(self.same_shape)

    def key_for(self, sample: Any) -> Hashable:
        """What the sample is sorted by. `on_error` applies to one whose key cannot be had."""
        raise NotImplementedError

    def divide(self, codes: Numbers, keys: list[Any]) -> tuple[Groups, list[Any]]:
        """The batches of a window whose samples have the keys with these numbers, and each key's form."""
        raise NotImplementedError

    def credited(self, members: Items) -> Items:
        """The members of a batch, with their tokens in their credits if they have any."""
        return members

    def arrange(self, window: Items, seed: int) -> Items:
        window, keys, groups = window.pick(window.present()) if window.holes() else window, dict[Any, int](), []
        codes = np.array([keys.setdefault(key, len(keys)) for key, _ in window.values], np.int64)
        batches, forms = self.divide(codes, list(keys))
        for numbers in batches.picked(permutation(len(batches.sizes), seed)).each():
            members, form = self.credited(window.pick(numbers)), forms[codes[numbers[0]]]
            groups.append(members.holding([(form, sample) for _, sample in members.values]))
        return Items.grouping(groups)


class _Keyed(Part):
    """Turns each sample into (its key, the sample)."""

    role, pooled, leaves_holes = "find each key", False, True

    @property
    def runs_user_code(self) -> bool:
        return bool(self.owner.runs_user_code)

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        return [(self.owner.key_for(sample), sample) for sample in values]


@dataclass(frozen=True, eq=False, repr=False)
class BatchBy(Sorting):
    """Collate samples that have the same key. See `Pipeline.batched_by`."""

    key: Callable[[Any], Any] | str
    size: int | Callable[[Any], int]
    _: KW_ONLY
    decode: Callable[[Any], Mapping[str, Decoder | None]] | None = None
    drop_short: bool = False
    planned: bool = False

    has_lengths, planning_option = False, "planned=True"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_function(
            "batched_by, unless it is given a field's name,", print if isinstance(self.key, str) else self.key
        )
        check_function("decode", self.decode or print)
        if not callable(self.size):
            self._size_for(None)

    def signature(self) -> str:
        size = "a function" if callable(self.size) else self.size
        return f"BatchBy({size}, window={self.window}, drop_short={self.drop_short}{self._planning()})"

    @property
    def runs_user_code(self) -> bool:
        return any(map(callable, (self.key, self.size, self.decode)))

    def key_for(self, sample: Any) -> Hashable:
        key: Hashable = by_value(sample[name_in(sample, self.key)] if isinstance(self.key, str) else self.key(sample))
        hash(key)  # An unhashable key is this sample's fault.
        return key

    def divide(self, codes: Numbers, keys: list[Any]) -> tuple[Groups, list[Any]]:
        both = [(self._decode_for(key), self._size_for(key)) for key in keys]
        batches = grouped(codes, lambda ordered: runs_of_equals(ordered, lambda code: both[code][1], self.drop_short))
        return batches, [decode for decode, _ in both]

    @property
    def planned_by(self) -> Column | None:
        return self.key if self.planned else None

    def keys_in(self, chunks: Iterable[Columns]) -> Keys:
        """The names are (the key, its batch size)."""
        known: dict[Any, int] = {}
        codes = [codes_in(columns, self.key, f"The key of {self!r}", known) for columns in chunks]
        return Keys(codes, [(key, self._size_for(key)) for key in known])

    def sort_keys(self, values: Numbers) -> Numbers:
        return values

    def cut(self, ordered: Numbers, names: Sequence[Any], lanes: int) -> Groups:
        return runs_of_equals(ordered, lambda code: names[code][1] * lanes, self.drop_short)

    def form(self, value: int, names: Sequence[Any]) -> Any:
        return names[value][0], self._decode_for(names[value][0])

    def member(self, sample: Any, value: int, form: Any) -> Any:
        key, decode = form
        has_key = isinstance(self.key, str) and isinstance(sample, Mapping) and self.key in sample
        # NumPy and Python hold times in types that do not compare.
        if has_key and not isinstance(key, np.generic) and by_value(sample[self.key]) != key:
            raise StaleIndexError(
                f"its {self.key!r} is {brief(sample[self.key])}, but the table says {brief(key)}. To batch by what an "
                "earlier stage has made of it, pass planned=False"
            )
        return decode, sample

    def _size_for(self, key: Any) -> int:
        size = self.size(key) if callable(self.size) else self.size
        check_count("The batch size" + f" for the key {brief(key)}" * callable(self.size), size)
        if size > self.window:
            raise UsageError(f"A window of {self.window} cannot fill a batch of {size}. Pass a larger window=.")
        return int(size)

    def _decode_for(self, key: Any) -> Decode | None:
        if self.decode is None:
            return None
        decoders = self.decode(key)
        if not isinstance(decoders, Mapping) or (decode := Decode(decoders)).runs_user_code:
            raise UsageError(
                'decode= must give built-in decoders by field, as in lambda shape: {"jpg": sl.image.resize(shape)}. '
                "Put a function of your own in collate=."
            )
        return decode

    def batch(self, members: Items, buffers: BatchBuffers | None) -> Any:
        return super().batch(members.holding([sample for _, sample in members.values]), buffers)


class _DecodeMembers(Part):
    """Decodes the members of a batch with that batch's decoders."""

    role, on_members = "decode", True

    @property
    def reads_images(self) -> bool:
        return False

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        decode, samples = values[0][0], [sample for _, sample in values]
        work = work._replace(buffers=None) if decode.reads_images else work
        return [(None, sample) for sample in decode.apply_all(samples, work)]


@dataclass(frozen=True, eq=False, repr=False)
class Bucket(Sorting):
    """Pad and collate samples of similar length. See `Pipeline.bucket`."""

    max_tokens: int | None = None
    _: KW_ONLY
    size: int | None = None
    lengths: Sequence[int] | None = None
    multiple: int = 1
    field: str = TOKENS
    pad_id: float = 0
    pad_fields: Mapping[str, float] | None = None
    drop_short: bool = False
    length: Column | None = None
    tolerance: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tokens is None and self.size is None:
            raise UsageError("bucket needs max_tokens=, size= or both, to know when a batch is full.")
        for name, value in (("max_tokens", self.max_tokens), ("size", self.size), ("multiple", self.multiple)):
            check_count(name, 1 if value is None else value)
        check_column("length", "" if self.length is None else self.length)
        check_count("tolerance", self.tolerance, 0)
        if self.tolerance and self.length is None:
            raise UsageError("tolerance= goes with length=: it is by how much the table's lengths may be wrong.")
        if not isinstance(self.pad_fields or {}, Mapping):
            raise UsageError('pad_fields maps each field to what pads it, as in pad_fields={"labels": -100}.')
        for name, fill in self._fills.items():
            check_number(f"What pads {name!r}", fill)
        if self.lengths is not None:
            self._check_lengths(self.lengths)
        elif self.drop_short and self.length is None:
            raise UsageError("drop_short needs lengths=: without fixed lengths, batches differ in size anyway.")

    def _check_lengths(self, lengths: Sequence[int]) -> None:
        if not hasattr(lengths, "__len__") or not len(lengths):
            raise UsageError(f"lengths lists the buckets, such as [128, 256, 512], not {brief(lengths)}.")
        for length in lengths:
            check_count("A bucket's length", length)
            if length > (self.max_tokens or length):
                raise UsageError(f"A bucket of length {length} does not fit max_tokens={self.max_tokens}.")
        if self.drop_short and (rows := self._rows(min(lengths))) > self.window:
            raise UsageError(f"A window of {self.window} cannot fill a batch of {rows}. Pass a larger window=.")
        object.__setattr__(self, "lengths", tuple(sorted(map(int, lengths))))

    @property
    def _fills(self) -> dict[str, float]:
        return {self.field: self.pad_id, **(self.pad_fields or {})}

    def signature(self) -> str:
        tolerance = f", within {self.tolerance}" * bool(self.tolerance)
        return (
            f"Bucket({self.max_tokens}, size={self.size}, lengths={self.lengths}, multiple={self.multiple}, "
            f"window={self.window}, drop_short={self.drop_short}{self._planning()}{tolerance})"
        )

    def _rounded(self, length: int) -> int:
        return int(-(-max(length, 1) // self.multiple) * self.multiple)

    def _width(self, length: int) -> int:
        return self._rounded(length) if self.lengths is None else self.lengths[bisect_left(self.lengths, length)]

    def _rows(self, width: int) -> int:
        return int(min(self.size or inf, self.max_tokens // width if self.max_tokens else inf))

    def _arrays(self, sample: Any) -> dict[str, NDArray[Any]]:
        fields = as_sample(sample, self.field)
        return {name: sequence(_time_first(fields[name_in(fields, name)]), name) for name in self._fills}

    def key_for(self, sample: Any) -> int:
        length = len(self._arrays(sample)[self.field])
        if self.lengths is None:
            if self._rows(width := self._rounded(length)):
                return width
            limit = f"padded to {width:,}, it is over max_tokens={self.max_tokens:,}"
        elif length <= self.lengths[-1]:
            return self._width(length)
        else:
            limit = f"the longest bucket holds {self.lengths[-1]:,}"
        raise DataError(f"its length is {length:,}, and {limit}. Raise that, or shorten such samples first")

    def divide(self, codes: Numbers, keys: list[Any]) -> tuple[Groups, list[Any]]:
        if self.lengths is None:
            return grouped(-np.array(keys, np.int64)[codes], self.cut), keys
        cut = partial(runs_of_equals, size_for=lambda code: self._rows(keys[code]), drop_short=self.drop_short)
        return grouped(codes, cut), keys

    @property
    def planned_by(self) -> Column | None:
        return self.length

    def keys_in(self, chunks: Iterable[Columns]) -> Keys:
        widest = self.lengths[-1] if self.lengths else (self.max_tokens or 1 << 62) // self.multiple * self.multiple
        return self.lengths_in(
            chunks, 0, widest - self.tolerance if widest else -1, " beside the tolerance" * bool(self.tolerance)
        )

    def sort_keys(self, values: Numbers) -> Numbers:
        """The widths, negated, so that the widest comes first."""
        room = np.maximum(values + self.tolerance, 1)
        if self.lengths is not None:
            room = np.take(self.lengths, np.searchsorted(self.lengths, room))
        negated: Numbers = -room if self.lengths else -room // self.multiple * self.multiple
        return negated

    def cut(self, ordered: Numbers, names: Sequence[Any] = (), lanes: int = 1) -> Groups:
        if self.lengths is not None:
            return runs_of_equals(ordered, lambda key: self._rows(-key) * lanes, self.drop_short)
        ordered = ordered[: len(ordered) // lanes * lanes] if self.drop_short else ordered
        rows = self.max_tokens // -ordered if self.max_tokens else np.full_like(ordered, len(ordered))
        return successive(np.minimum(rows, self.size or len(ordered)) * lanes)

    def form(self, value: int, names: Sequence[Any]) -> int:
        return self._width(value + self.tolerance)

    def member(self, sample: Any, value: int, form: Any) -> Any:
        if abs((length := len(self._arrays(sample)[self.field])) - value) > self.tolerance:
            remedy = "Or convert its unit with a function in length=, and allow for rounding with tolerance="
            raise StaleIndexError(f"{wrong_length(length, value)}. {remedy}")
        return form, sample

    def credited(self, members: Items) -> Items:
        samples = [as_sample(sample, self.field) for _, sample in members.values]
        lengths = [len(_time_first(sample[name_in(sample, self.field)])) for sample in samples]
        return members.crediting(list(map(with_tokens, as_list(members.credits), lengths)))

    def batch(self, members: Items, buffers: BatchBuffers | None) -> Any:
        import torch

        widest, samples = members.values[0][0], [dict(as_sample(sample, self.field)) for _, sample in members.values]
        arrays = [self._arrays(sample) for sample in samples]
        lengths = [len(each[self.field]) for each in arrays]
        masks, padded = np.zeros((len(samples), widest), bool), dict[str, NDArray[Any]]()
        for sample, mask, length in zip(samples, masks, lengths):
            mask[:length] = True if (given := own_mask(sample, length)) is None else given
        for name, fill in self._fills.items():
            rows = [each[name] for each in arrays]
            own = list(map(len, rows))
            width = widest if own == lengths else self._rounded(max(own))
            padded[name] = _padded(name, rows, width, fill, members.labels, buffers)
        stored = own_name(samples[0], MASK)  # As `write_shards` has named it.
        if stored not in (MASK, *padded) and min(lengths) < widest and own_mask(samples[0], lengths[0]) is not None:
            padded[stored] = masks.copy()
        padded[MASK] = masks
        # The default collate would stack the rows again. It gets a number in their place.
        for name, array in padded.items():
            for sample, row in zip(samples, array):
                sample[name if name == MASK else own_name(sample, name)] = row if self.collate else 0
        batch = super().batch(members.holding(samples), buffers)
        for name, array in () if self.collate else padded.items():
            batch[name if name == MASK else own_name(samples[0], name)] = torch.from_numpy(array)
        return batch


def _time_first(value: Any) -> Any:
    """Of a sound, its samples, as (time,) or (time, channels). Of an image in its batch, its pixels."""
    if isinstance(value, Row):
        return value.numpy()
    return value.samples.T if isinstance(value, Audio) else value


def _padded(
    name: str, rows: list[NDArray[Any]], width: int, fill: float, labels: Any, buffers: BatchBuffers | None
) -> NDArray[Any]:
    """The rows as one array. Whole numbers become `int64`, which embeddings and losses ask for."""
    # An empty list has no type of its own: NumPy calls it float64.
    typed = [row for row in rows if len(row)] or [np.array([fill])]
    dtype = np.result_type(*{row.dtype for row in typed})
    dtype = np.dtype(np.int64) if dtype.kind in "iu" else dtype
    if dtype.kind != "f" and (not np.isfinite(fill) or dtype.type(fill) != fill):
        raise UsageError(f"The field {name!r} holds {dtype}, so {fill!r} cannot pad it.")
    shape = (len(rows), width, *typed[0].shape[1:])
    padded: NDArray[Any] = buffers.padded(rows, shape, dtype.type) if buffers else np.empty(shape, dtype)
    for target, row, label in zip(padded, rows, labels):
        target[len(row) :] = fill
        if len(row):
            if row.shape[1:] != target.shape[1:]:
                raise DataError(
                    f"field {name!r} is {row.shape} for {describe(label)} but {typed[0].shape} for another in its "
                    "batch. Only the first axis is padded, so put the length there"
                )
            target[: len(row)] = row  # NumPy does nothing for a row that is in its place.
    return padded
