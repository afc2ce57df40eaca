"""List the frames around chosen times, in a file whose index names only its parts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardline.sources.media.seeking.index import MOST_REORDERED, Index, Listing, NoIndex, Packets, Parts, joined
from shardline.sources.media.seeking.pieces import Pieces
from shardline.sources.storage.lazy import remembered

_BEHIND = 0.002  # seconds: the frame before a keyframe is in another part


class _Ends(NamedTuple):
    """The packets of the first and the last part, which tell when the video starts and ends."""

    first: Packets
    last: Packets

    @property
    def nbytes(self) -> int:
        return self.first.nbytes + self.last.nbytes


class Explorer:
    """The parts that one decoding has read. The index's times only say where to look first."""

    def __init__(self, file: Pieces, index: Index, parts: Parts) -> None:
        self._file, self._tick, self._parts = file, index.tick, parts
        self._last = len(parts.hints) - 1
        ends = remembered(file.data, "video ends", self._read_ends)
        self._read = {0: ends.first, self._last: ends.last}
        if not len(ends.first.stamps) or not ends.first.is_key[0] or ends.first.stamps.min() < ends.first.stamps[0]:
            raise NoIndex("it does not start with a keyframe")
        self.origin = int(ends.first.stamps[0])

    def _read_ends(self) -> _Ends:
        found = self._parse(sorted({0, self._last}))
        return _Ends(found[0], found[self._last])

    def _parse(self, numbers: list[int]) -> dict[int, Packets]:
        fetched = self._file.each(self._parts.ranges[numbers].tolist())
        return {number: self._parts.parse(self._file, number) for number, _ in zip(numbers, fetched)}

    def _load(self, numbers: Iterable[int]) -> None:
        self._read |= self._parse(sorted(set(numbers) - self._read.keys()))

    def last(self) -> float:
        """The last frame's time."""
        first = self._last
        while first and len((packets := self._between(first, self._last)).stamps) <= MOST_REORDERED:
            if packets.is_key.any():
                break
            self._load([first := first - 1])
        return self._seconds(int(self._between(first, self._last).stamps.max()))

    def around(self, spans: Sequence[tuple[float, float]]) -> Listing:
        """The frames in the spans and on each side of them, and all others that are known by now."""
        instants = np.array(spans, np.float64).reshape(-1, 2) + np.array([-_BEHIND, self._parts.ahead])
        reach = np.maximum(np.searchsorted(self._parts.hints, instants, "right") - 1, 0).tolist()
        open_spans = [(start, end, first, max(first, last)) for (start, end), (first, last) in zip(spans, reach)]
        while open_spans:
            self._load(number for *_, first, last in open_spans for number in range(first, last + 1))
            known = {ends: self._known(*ends) for ends in {span[2:] for span in open_spans}}
            wider = []
            for start, end, first, last in open_spans:
                low, high = map(self._seconds, known[first, last])
                back, on = first > 0 and low >= start, last < self._last and high <= end
                if back or on:
                    wider.append((start, end, first - back, last + on))
            open_spans = wider
        return self._listing()

    def _seconds(self, stamp: float) -> float:
        return (stamp - self.origin) * float(self._tick)

    def _between(self, first: int, last: int) -> Packets:
        return joined([self._read[number] for number in range(first, last + 1)])

    def _known(self, first: int, last: int) -> tuple[float, float]:
        """The first and the last stamp between which these parts have every frame, and what it rests on."""
        packets = self._between(first, last)
        unsettled = 0 if last == self._last else packets.unsettled
        keys = packets.stamps[packets.is_key]
        high = int(np.sort(packets.stamps)[-1 - unsettled]) if len(packets.stamps) > unsettled else -math.inf
        return int(keys[0]) if len(keys) else math.inf, high

    def _listing(self) -> Listing:
        numbers = sorted(self._read)
        firsts = [number for number in numbers if number - 1 not in self._read]
        lasts = [number for number in numbers if number + 1 not in self._read]
        stretches, masks = [], []
        for first, last in zip(firsts, lasts):
            stretches.append(packets := self._between(first, last))
            low, high = self._known(first, last)
            if first == 0 and packets.stamps.min() < self.origin:
                raise NoIndex("it does not start with a keyframe")
            masks.append((packets.stamps >= low) & (packets.stamps <= high))
        gaps = np.cumsum([len(mask) for mask in masks[:-1]], dtype=np.int64).tolist()
        return Listing(joined(stretches), np.concatenate(masks), self._tick, self.origin, gaps)
