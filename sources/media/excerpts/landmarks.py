"""Find a stretch of sound in a file that has no index, but whose frames or pages say where in the sound they are."""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from shardline.sources.media.excerpts.index import Irregular
from shardline.sources.storage.lazy import Encoded, read_range, read_ranges

_HEADER_BYTES = 16  # read past a landmark, so that a scan can tell it
_MARGIN = 0.08  # by how much an estimate may be off, as a share of its distance from a landmark
_SURVEY = (0.3, 0.4, 0.6)  # where files of one length that were joined show their counts starting again


class Mark(NamedTuple):
    """A place between two frames: the samples before it, and the bytes."""

    sample: int
    offset: int


Scan = Callable[[bytes, int], list[Mark]]
"""The marks in some bytes, given the offset at which those begin."""


class Landmarks:
    """Searches by interpolation, and keeps some of the marks that it meets, so that later searches need no probe.

    Threads may share it: a slot is written in one step, and marks only guide a search, whose result is scanned.
    """

    def __init__(self, scan: Scan, first: Mark, last: Mark, step: int, rate: int, *, trails: bool = False) -> None:
        """`step` is the bytes of a large frame. `trails` says that a mark is told by the bytes before it."""
        self._trails = trails
        self._scan, self.first, self.last, self._step = scan, first, last, step
        self._slots: list[Mark | None] = [None] * min(last.sample // (2 * rate) + 1, 2048)
        self.nbytes = 128 * len(self._slots)

    def learn(self, marks: Iterable[Mark]) -> None:
        """Keep one mark for each part of the sound."""
        first, last = self.first, self.last
        for mark in marks:
            if first.sample < mark.sample < last.sample and first.offset < mark.offset < last.offset:
                self._slots[mark.sample * len(self._slots) // self.last.sample] = mark

    def survey(self, data: Encoded, *, closely: bool) -> None:
        """Look at a few places, and raise `Irregular` unless the count of samples rises through them.

        `closely` is for files whose ends would not show that a short sound was joined to the front of a long one.
        """
        size = self.last.offset - self.first.offset
        distances = [0] if closely else [int(share * size) for share in _SURVEY]
        while closely and (distance := distances[-1] + max(self._step, distances[-1] // 4)) < size:
            distances.append(distance)
        places = [self.first.offset + distance for distance in distances]
        self._add([self.first, self.last], self._probe(data, places, self._step))

    def cover(self, data: Encoded, first: int, stop: int) -> tuple[bytes, list[Mark]]:
        """The bytes from the last mark at or before sample `first` to the next at or after `stop`, and their marks."""
        first, stop = max(first, self.first.sample), min(stop, self.last.sample)
        try:
            return self._cover(data, first, stop, self._add([self.first, self.last], filter(None, self._slots), False))
        except Irregular:  # A seek table may be left over from before the file was edited.
            self._slots = [None] * len(self._slots)
            return self._cover(data, first, stop, [self.first, self.last])

    def _cover(self, data: Encoded, first: int, stop: int, known: list[Mark]) -> tuple[bytes, list[Mark]]:
        known = self._approach(data, first, (stop - first) // 2, known)
        start = end = -1
        held, marks = b"", list[Mark]()
        for attempt in itertools.count():
            slack = self._step << 2 * attempt
            low, high = self._bound(known, first, -slack), self._bound(known, stop, slack) + _HEADER_BYTES
            if not attempt:
                start, end = low, max(low, high)
                held = read_range(data, start, end)
            else:
                low = start if marks and marks[0].sample <= first else min(low, start)
                high = end if marks and marks[-1].sample >= stop else max(high, end)
                if (low, high) == (start, end) and slack > self.last.offset:
                    break
                missing = [span for span in ((low, start), (end, high)) if span[0] < span[1]]
                pieces = read_ranges(data, missing)
                held = b"".join([*pieces[: low < start], held, *pieces[low < start :]])
                start, end = low, high
            known = self._add(known, found := self._scanned(held, start))
            sure = known if self._trails else [self.first, *found, self.last]
            marks = [mark for mark in sure if start <= mark.offset <= end]
            if marks and marks[0].sample <= first and stop <= marks[-1].sample:
                marks = marks[bisect_right(marks, first, key=_sample) - 1 :]
                count = len(marks) if stop == self.last.sample else bisect_left(marks, stop, key=_sample) + 1
                return held[marks[0].offset - start : marks[count - 1].offset - start], marks[:count]
        raise Irregular("its frames are not where its header says")

    def _approach(self, data: Encoded, sample: int, reach: int, known: list[Mark]) -> list[Mark]:
        """Probe until a mark is within `reach` of `sample`."""
        size = self._step
        for attempt in itertools.count():
            before, after = _around(known, sample)
            if min(sample - before.sample, after.sample - sample) <= reach or after.offset - before.offset <= 4 * size:
                break
            places = [min(max(_estimate(known, sample) - size // 2, before.offset + 1), after.offset - size)]
            if attempt >= 2:  # Halving ends the search even where the bit rate swings, as around long silences.
                places.append((before.offset + after.offset) // 2)
            known = self._add(known, self._probe(data, places, size))
            size *= 2 if _around(known, sample) == (before, after) else 1
        return known

    def _probe(self, data: Encoded, places: Sequence[int], size: int) -> list[Mark]:
        pieces = read_ranges(data, [(at, min(at + size + _HEADER_BYTES, self.last.offset)) for at in places])
        return [mark for at, piece in zip(places, pieces) for mark in self._scanned(piece, at)]

    def _scanned(self, piece: bytes, at: int) -> list[Mark]:
        return [mark for mark in self._scan(piece, at) if self.first.offset < mark.offset < self.last.offset]

    def _add(self, known: list[Mark], marks: Iterable[Mark], are_new: bool = True) -> list[Mark]:
        marks = list(marks)
        known = sorted({*known, *marks}, key=_offset)
        if known != sorted(known):
            raise Irregular("its count of samples starts again, as in files that were joined")
        if are_new:
            self.learn(marks)
        return known

    def _bound(self, known: list[Mark], sample: int, slack: int) -> int:
        """An offset that is likely to lie before `sample`, or with a positive `slack` after it."""
        before, after = _around(known, sample)
        guess = _estimate(known, sample)
        margin = abs(slack) + int(_MARGIN * min(guess - before.offset, after.offset - guess))
        return max(guess - margin, before.offset) if slack < 0 else min(guess + margin, after.offset)


def _sample(mark: Mark) -> int:
    return mark.sample


def _offset(mark: Mark) -> int:
    return mark.offset


def _around(known: list[Mark], sample: int) -> tuple[Mark, Mark]:
    after = min(bisect_right(known, sample, key=_sample), len(known) - 1)
    return known[after - 1], known[after]


def _estimate(known: list[Mark], sample: int) -> int:
    """Where `sample` lies, by the bit rate between the nearest mark and the next best."""
    before, after = _around(known, sample)
    is_early = sample - before.sample <= after.sample - sample
    near, far = (before, after) if is_early else (after, before)
    # A mark behind the nearest tells more than a distant one ahead, unless the two are too close to give a rate.
    apart = abs(sample - near.sample) // 4 + 1
    if is_early:
        behind = known[max(bisect_right(known, near.sample - apart, key=_sample) - 1, 0)]
    else:
        behind = known[min(bisect_left(known, near.sample + apart, key=_sample), len(known) - 1)]
    for other in (behind, far) if 2 * abs(sample - behind.sample) < abs(sample - far.sample) else (far,):
        if other.sample != near.sample:
            guess = near.offset + (sample - near.sample) * (other.offset - near.offset) // (other.sample - near.sample)
            if before.offset <= guess <= after.offset:
                return guess
    return near.offset
