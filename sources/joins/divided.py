"""A catalog in which each sample of another is there several times: once for each of its segments."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.catalog import Catalog, Reading, Run
from shardline.sources.errors import DataError, ShardlineWarning
from shardline.sources.hashing import Numbers
from shardline.sources.joins.sharing import RecentSamples, Slot, copy_of

_PART_SEGMENTS = 1 << 14  # Orders rest on it.
_RUN_BYTES, _RUN_SEGMENTS = 1 << 20, 256
# So many samples in a row, each of this size and read for under an eighth of its segments, earn a warning.
_WASTEFUL_READS, _WASTEFUL_BYTES = 16, 1 << 20


class Stretch(NamedTuple):
    """The samples [start, stop) of the base's `part`, before which that part has `earlier` segments."""

    part: int
    start: int
    stop: int
    earlier: int


class _Wanted(NamedTuple):
    """Successive segments of one sample. If it `is_new`, the request's own reading brings the sample."""

    slot: Slot
    is_new: bool
    numbers: list[int]


class Divided(Catalog):
    """Segment n of the sample "key" is a copy of it, named "key#n". They are shuffled one by one, if the base allows.

    A part of the base that has very many segments becomes several parts, so that no work on a part needs much memory.

    Attributes:
        stretches: The samples of each part.
        mark: A fingerprint of how the samples are divided.
        fields: Those that it adds to a segment.
    """

    fields: Sequence[str] = ()

    def __init__(self, base: Catalog, counts: Iterable[NDArray[Any]]) -> None:
        """`counts` gives, for each part of `base`, the number of each sample's segments."""
        self.base, self.stretches, self._each, sizes = base, list[Stretch](), list[NDArray[Any]](), list[int]()
        hasher = hashlib.blake2b(digest_size=8)
        for part, own in enumerate(counts):
            hasher.update(own.astype("<i8").data)
            self._each.append(own.astype(np.min_scalar_type(own.max(initial=0))))
            earlier = 0
            for start, stop in pairwise([0, *(_cuts(own) if base.block else ()), len(own)]):
                self.stretches.append(Stretch(part, start, stop, earlier))
                sizes.append(int(own[start:stop].sum()))
                earlier += sizes[-1]
        self.names, self.counts = [base.names[each.part] for each in self.stretches], np.array(sizes, np.int64)
        self.block, self.scatters, self.mark = base.block and 1, bool(base.block), hasher.hexdigest()
        self.nbytes, self.urls, self.resumable = base.nbytes, base.urls, base.resumable
        self._recent: dict[int, RecentSamples] = {}  # by process, since a forked child has its parent's locks
        self._wasteful = 0

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_recent": {}}

    def _recent_samples(self) -> RecentSamples:
        if not self.block:  # A part that is read from its start gives a sample's segments in one request.
            return RecentSamples()
        return self._recent.get(os.getpid()) or self._recent.setdefault(os.getpid(), RecentSamples())

    def describe(self) -> dict[str, Any]:
        return self.base.describe()

    def close(self) -> None:
        self._recent = {}
        self.base.close()

    def locate(self, part: int, rows: Numbers) -> tuple[Numbers, Numbers]:
        """For each segment: its sample's row in the base's part, and its number within the sample."""
        stretch = self.stretches[part]
        counts = self._each[stretch.part][stretch.start : stretch.stop]
        ends = np.cumsum(counts, dtype=np.int64)
        samples = ends.searchsorted(rows, "right")
        return samples + stretch.start, rows - ends[samples] + counts[samples]

    def spread(self, masks: Sequence[NDArray[np.uint8]]) -> Iterator[NDArray[np.uint8]]:
        """From a packed bit for each sample of each of the base's parts, one for each segment of each part."""
        for part, start, stop, _ in self.stretches:
            bits = np.unpackbits(masks[part][start // 8 : -(-stop // 8)])[start % 8 :][: stop - start]
            yield np.packbits(np.repeat(bits, self._each[part][start:stop]))

    def keys(self, part: int, rows: Numbers) -> list[Any]:
        samples, numbers = self.locate(part, rows)
        distinct, places = np.unique(samples, return_inverse=True)
        keys = self.base.keys(self.stretches[part].part, distinct)
        return [f"{keys[place]}#{number}" for place, number in zip(places.tolist(), numbers.tolist())]

    def column_names(self) -> list[str]:
        return self.base.column_names()

    def column(self, name: str, parts: range) -> Any:
        stretches, bounds = self.stretches[parts.start : parts.stop], self.base.bounds
        first, last = stretches[0], stretches[-1]
        counts = np.concatenate([self._each[part][start:stop] for part, start, stop, _ in stretches])
        column = self.base.column(name, range(first.part, last.part + 1))
        column = column.slice(first.start, bounds[last.part] - bounds[first.part] + last.stop - first.start)
        return column.take(np.repeat(np.arange(len(counts)), counts))

    def expect(self, part: int, rows: Numbers) -> None:
        own, recent = self.stretches[part].part, self._recent_samples()
        if lacking := [row for row in np.unique(self.locate(part, rows)[0]).tolist() if (own, row) not in recent]:
            self.base.expect(own, np.array(lacking, np.int64))

    def read(self, part: int, rows: Numbers) -> Reading:
        own, recent, (samples, numbers) = self.stretches[part].part, self._recent_samples(), self.locate(part, rows)
        edges = [*np.flatnonzero(np.diff(samples, prepend=-1)).tolist(), len(samples)]
        wanted = deque(
            _Wanted(*recent.claim((own, int(samples[start]))), numbers[start:stop].tolist())
            for start, stop in pairwise(edges)
        )
        lacking = np.array([each.slot.place[1] for each in wanted if each.is_new], np.int64)
        reading = self.base.read(own, lacking) if len(lacking) else Reading(iter(()))
        return Reading(self._runs(wanted, _one_by_one(reading), recent), reading.close, wanted.clear)

    def _runs(self, wanted: deque[_Wanted], coming: Iterator[Run], recent: RecentSamples) -> Iterator[Run]:
        values: list[Any] = []
        keys: list[str] = []
        nbytes = 0
        while wanted:
            slot, is_new, numbers = wanted.popleft()
            try:
                error = self._fill(slot, next(coming) if is_new else None, recent, numbers)
            except DataError:
                if values:  # These are whole, and only the rest of the request is lost.
                    yield _run(values, keys, nbytes)
                raise
            nbytes += slot.nbytes
            for number in numbers:
                values.append(error or self._segment(slot, number))
                keys.append(f"{slot.key}#{number}")
                if len(values) >= _RUN_SEGMENTS:
                    yield _run(values, keys, nbytes)
                    values, keys, nbytes = [], [], slot.nbytes
            if not values:
                nbytes = 0
            elif nbytes >= _RUN_BYTES or not wanted:
                yield _run(values, keys, nbytes)
                values, keys, nbytes = [], [], 0
        next(coming, None)  # A reading may make its last checks at its end.

    def _fill(self, slot: Slot, run: Run | None, recent: RecentSamples, numbers: list[int]) -> DataError | None:
        """See that a slot has its sample, which `run` may bring. Return the error that stands in its place, if any."""
        if slot.sample is not None:
            return None
        if run is None:  # The reading that was to bring it is another thread's, was given up, or has failed.
            with closing(self.base.read(slot.place[0], np.array(slot.place[1:], np.int64))) as reading:
                (run,) = _one_by_one(reading)
        slot.key = run.keys[0]
        if isinstance(error := run.values[0], DataError):
            return error
        slot.fill(run.values[0], run.nbytes)
        if self.block:
            recent.keep(slot)
            self._note_waste(slot, numbers)
        return None

    def _note_waste(self, slot: Slot, numbers: list[int]) -> None:
        part, row = slot.place
        if slot.nbytes < _WASTEFUL_BYTES or self._wasteful >= _WASTEFUL_READS:
            return
        self._wasteful = self._wasteful + 1 if numbers[0] and 8 * len(numbers) < self._each[part][row] else 0
        if self._wasteful == _WASTEFUL_READS and (self.nbytes or 0) > RecentSamples.BYTES:
            warnings.warn(
                f"Samples such as {slot.key!r} of {self.base.names[part]}, of {slot.nbytes / 1e6:,.0f} MB, are fetched "
                "whole for single segments, again and again. Name their large fields in the source's lazy=.",
                ShardlineWarning,
                stacklevel=2,
            )

    def _segment(self, slot: Slot, number: int) -> dict[str, Any]:
        """One segment of the sample in a slot."""
        sample = copy_of(slot.sample or {})
        if "__key__" in sample:
            sample["__key__"] = f"{sample['__key__']}#{number}"
        return sample


def _cuts(counts: NDArray[Any]) -> list[int]:
    """The samples at which a further part begins."""
    widths = np.maximum(counts, 1).astype(np.int64)
    cuts: list[int] = (np.flatnonzero(np.diff((np.cumsum(widths) - widths) // _PART_SEGMENTS)) + 1).tolist()
    return cuts


def _one_by_one(reading: Reading) -> Iterator[Run]:
    for run in reading:
        for at in range(len(run.values)):
            yield Run(run.values[at : at + 1], run.keys[at : at + 1], run.nbytes // len(run.values))


def _run(values: list[Any], keys: list[str], nbytes: int) -> Run:
    return Run(values, keys, nbytes, (), any(isinstance(value, DataError) for value in values))
