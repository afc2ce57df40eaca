"""Batches of samples that are alike: in length, or in any key."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import DataError, ShardlineError, UsageError
from shardline.sources.hashing import permutation, spread
from shardline.stages.batch import Collating
from shardline.stages.core.context import Context
from shardline.stages.core.faults import Fault, OnError, handle
from shardline.stages.core.flow import Chunk, Chunks, Flow, Position
from shardline.stages.core.items import Items, as_list, describe
from shardline.stages.core.randomness import Scope
from shardline.stages.core.stage import Upstream, brief, check_count, check_function
from shardline.stages.core.window import Windows
from shardline.stages.decode import Decode
from shardline.stages.planning.dealing import ENDLESS
from shardline.stages.text.fields import MASK, TOKENS, as_sample, check_number, name_in, own_mask, sequence
from shardline.stages.work.apply import Apply
from shardline.stages.work.program import Work

Alike = dict[Any, list[int]]
"""The numbers of a window's samples, by key."""
Batches = list[tuple[Any, list[int]]]
"""For each batch: what `finish` needs, and the numbers of its samples."""

_BARREN_WINDOWS = 100


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Sorting(Collating):
    """Sorts each `window` samples into batches. `on_error` applies to a sample whose key cannot be had."""

    window: int = 4096

    calls_user: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("window", self.window)

    def key_for(self, sample: Any) -> Hashable:
        """What the sample is sorted by."""
        raise NotImplementedError

    def divide(self, alike: Alike) -> Batches:
        """The batches of one window."""
        raise NotImplementedError

    def finish(self, plan: Any, members: Items, skips: bool, work: Work) -> Any:
        """The batch of these samples, in the pool. `skips` says that `on_error` may let a sample go."""
        raise NotImplementedError

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        return [self.finish(plan, members, skips, work) for plan, members, skips in values]

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        return Apply.after(_Sorted(upstream(context), context, self), self, context)


class _Sorted(Windows):
    def __init__(self, upstream: Flow, context: Context, stage: _Sorting) -> None:
        super().__init__(upstream, context, int(stage.window))
        self._stage, self._barren, self._on_error = stage, 0, stage.on_error or context.on_error
        if upstream.count == ENDLESS:
            self.count = self.total = ENDLESS

    def arrange(self, window: Items, number: int) -> Items:
        context = self.context
        scope = Scope(self._stage.calls_user, context.limits, (context.reader, context.readers))
        with scope.entered():
            alike = self._alike(window, scope)
            scope.reseed(context.own_seed(number, "divide"))
            batches = self._stage.divide(alike)
        self._barren = 0 if batches else self._barren + 1
        if self._barren >= _BARREN_WINDOWS and self.count == ENDLESS:
            raise ShardlineError(f"{self._stage!r} filled no batch in {self._barren} windows. Use a larger window.")
        batches = [batches[at] for at in permutation(len(batches), context.own_seed(number)).tolist()]
        groups = Items.grouping([window.pick(np.array(numbers)) for _, numbers in batches])
        skips = self._on_error != "raise"
        return groups.holding([(plan, members, skips) for (plan, _), members in zip(batches, groups.values)])

    def _alike(self, window: Items, scope: Scope) -> Alike:
        stage, context = self._stage, self.context
        meter, on_error = context.runtime.meter(stage), self._on_error
        seeds = spread(window.seeds, context.depth).tolist()
        alike: Alike = {}
        for number, (sample, seed, scope.label) in enumerate(zip(as_list(window.values), seeds, window.labels)):
            scope.reseed(seed)
            try:
                alike.setdefault(stage.key_for(sample), []).append(number)
                meter.streak = 0
            except Exception as error:
                handle(Fault(number, scope.label, error).explain(stage, on_error == "raise"), on_error, meter)
        return alike


def _runs(numbers: list[int], size: int, drop_short: bool) -> list[list[int]]:
    return [numbers[at : at + size] for at in range(0, len(numbers) - (size - 1) * drop_short, size)]


@dataclass(frozen=True, eq=False, repr=False)
class BatchBy(_Sorting):
    """Collate samples that have the same key. See `Pipeline.batched_by`."""

    key: Callable[[Any], Any] | str
    size: int | Callable[[Any], int]
    _: KW_ONLY
    decode: Callable[[Any], Mapping[str, Decoder | None]] | None = None
    drop_short: bool = False

    calls_user = True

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
        return f"BatchBy({size}, window={self.window}, drop_short={self.drop_short})"

    def key_for(self, sample: Any) -> Hashable:
        return _by_value(sample[name_in(sample, self.key)] if isinstance(self.key, str) else self.key(sample))

    def divide(self, alike: Alike) -> Batches:
        batches: Batches = []
        for key, numbers in alike.items():
            decode = self._decode_for(key)
            batches += [(decode, run) for run in _runs(numbers, self._size_for(key), self.drop_short)]
        return batches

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

    def finish(self, plan: Decode | None, members: Items, skips: bool, work: Work) -> Any:
        if plan is None:
            return self.batch(members, None)
        decoded, faults = _decoded(plan, members, work)
        if skips:
            return _Attempt([self.batch(decoded, None)] if decoded else [], faults)
        if faults:
            raise DataError(
                f"in its batch is {describe(faults[0].label)}, and {str(faults[0].error).rstrip('.')}. To go on "
                'without such samples, pass on_error="warn" or "skip"'
            ) from faults[0].error
        return self.batch(decoded, None)

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        batches, on_error = super().flow(upstream, context), self.on_error or context.on_error
        return batches if self.decode is None or on_error == "raise" else _Skipping(batches, context, self, on_error)


def _decoded(decode: Decode, members: Items, work: Work) -> tuple[Items, list[Fault]]:
    """The members that decode, and the faults of the others."""

    def attempt(items: Items) -> Items:
        return items.holding(decode.apply_all(items.values, Work(spread(items.seeds, -1), items.labels, work.limits)))

    with suppress(DataError):
        return attempt(members), []
    sound, faults = [], []
    for number, label in enumerate(members.labels):
        try:
            sound.append(attempt(members[number : number + 1]))
        except DataError as error:
            faults.append(Fault(number, label, error))
    return Items.join(sound), faults


class _Attempt(NamedTuple):
    """A batch, unless none of its samples decoded, and the faults of those that did not."""

    batch: list[Any]
    faults: list[Fault]


class _Skipping(Flow):
    """The batches of `attempts`. It applies `on_error` to their faults, which a worker cannot do."""

    def __init__(self, attempts: Flow, context: Context, stage: BatchBy, on_error: OnError) -> None:
        self._attempts, self._context, self._stage, self._on_error = attempts, context, stage, on_error
        self.like(attempts)

    def chunks(self, at: Position) -> Chunks:
        meter, streak = self._context.runtime.meter(self._stage), 0
        with self._attempts.open(at) as stream:
            while chunk := stream.pull(1):
                batch, faults = chunk.items.values[0]
                # Each key that is found resets the meter's streak, and says nothing about decoding.
                meter.streak = streak
                for fault in faults:
                    handle(fault.explain(self._stage, skippable=False), self._on_error, meter)
                streak = meter.streak = 0 if batch else meter.streak
                if batch:
                    yield Chunk(chunk.items.holding(batch), chunk.after)


def _by_value(key: Any) -> Hashable:
    """A key that equals its like. A tensor hashes by identity, which would give each sample its own batch."""
    key = key.tolist() if hasattr(key, "tolist") else key
    plain: Hashable = tuple(map(_by_value, key)) if type(key) in (list, tuple) else key
    return plain


@dataclass(frozen=True, eq=False, repr=False)
class Bucket(_Sorting):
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tokens is None and self.size is None:
            raise UsageError("bucket needs max_tokens=, size= or both, to know when a batch is full.")
        for name, value in (("max_tokens", self.max_tokens), ("size", self.size), ("multiple", self.multiple)):
            check_count(name, 1 if value is None else value)
        if not isinstance(self.pad_fields or {}, Mapping):
            raise UsageError('pad_fields maps each field to what pads it, as in pad_fields={"labels": -100}.')
        for name, fill in self._fills.items():
            check_number(f"What pads {name!r}", fill)
        if self.lengths is not None:
            self._check_lengths(self.lengths)
        elif self.drop_short:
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
        return (
            f"Bucket({self.max_tokens}, size={self.size}, lengths={self.lengths}, multiple={self.multiple}, "
            f"window={self.window}, drop_short={self.drop_short})"
        )

    def _rounded(self, length: int) -> int:
        return int(-(-max(length, 1) // self.multiple) * self.multiple)

    def _rows(self, width: int) -> int:
        return int(min(self.size or ENDLESS, self.max_tokens // width if self.max_tokens else ENDLESS))

    def _arrays(self, sample: Any) -> dict[str, NDArray[Any]]:
        fields = as_sample(sample, self.field)
        return {name: sequence(fields[name_in(fields, name)], name) for name in self._fills}

    def key_for(self, sample: Any) -> int:
        length = len(self._arrays(sample)[self.field])
        if self.lengths is None:
            if self._rows(width := self._rounded(length)):
                return width
            limit = f"padded to {width:,}, it is over max_tokens={self.max_tokens:,}"
        elif length <= self.lengths[-1]:
            return self.lengths[bisect_left(self.lengths, length)]
        else:
            limit = f"the longest bucket holds {self.lengths[-1]:,}"
        raise DataError(f"its length is {length:,}, and {limit}. Raise that, or shorten such samples first")

    def divide(self, alike: Alike) -> Batches:
        if self.lengths is not None:
            return [(width, run) for width in alike for run in _runs(alike[width], self._rows(width), self.drop_short)]
        widest_first = [(width, number) for width in sorted(alike, reverse=True) for number in alike[width]]
        batches, start = [], 0
        while start < len(widest_first):
            width = widest_first[start][0]
            batches.append((width, [number for _, number in widest_first[start : start + self._rows(width)]]))
            start += self._rows(width)
        return batches

    def finish(self, plan: int, members: Items, skips: bool, work: Work) -> Any:
        samples = [dict(as_sample(sample, self.field)) for sample in as_list(members.values)]
        arrays = [self._arrays(sample) for sample in samples]
        lengths = [len(each[self.field]) for each in arrays]
        masks = np.arange(plan) < np.array(lengths)[:, None]
        for sample, mask, length in zip(samples, masks, lengths):
            if (given := own_mask(sample, length)) is not None:
                mask[:length] = given
        for name, fill in self._fills.items():
            rows = [each[name] for each in arrays]
            own = list(map(len, rows))
            width = plan if own == lengths else self._rounded(max(own))
            for sample, row in zip(samples, _padded(name, rows, width, fill, members.labels)):
                sample[name] = row
        for sample, mask in zip(samples, masks):
            sample[MASK] = mask
        return self.batch(members.holding(samples), None)


def _padded(name: str, rows: list[NDArray[Any]], width: int, fill: float, labels: Any) -> NDArray[Any]:
    """The rows as one array. Whole numbers become `int64`, which embeddings and losses ask for."""
    # An empty list has no type of its own: NumPy calls it float64.
    typed = [row for row in rows if len(row)] or [np.array([fill])]
    dtype = np.result_type(*{row.dtype for row in typed})
    dtype = np.dtype(np.int64) if dtype.kind in "iu" else dtype
    if dtype.kind != "f" and (not np.isfinite(fill) or dtype.type(fill) != fill):
        raise UsageError(f"The field {name!r} holds {dtype}, so {fill!r} cannot pad it.")
    padded = np.full((len(rows), width, *typed[0].shape[1:]), fill, dtype)
    for target, row, label in zip(padded, rows, labels):
        if len(row):
            if row.shape[1:] != target.shape[1:]:
                raise DataError(
                    f"field {name!r} is {row.shape} for {describe(label)} but {typed[0].shape} for another in its "
                    "batch. Only the first axis is padded, so put the length there"
                )
            target[: len(row)] = row
    return padded
