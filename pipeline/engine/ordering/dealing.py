"""Who gets what: items dealt in turn, whole parts dealt to readers, samples cut into batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.hashing import Numbers

ENDLESS = 1 << 52
"""The count of a stream that never ends."""
WHOLE = 1 << 24
_GOLDEN = 10368889  # WHOLE over the golden ratio.


def share(total: int, index: int, among: int) -> int:
    """How many of `total` items, dealt in turn, come to number `index` of `among`."""
    return ENDLESS if total >= ENDLESS else (total - index + among - 1) // among


def dealt_before(total: int, index: int, among: int) -> int:
    """How many of `total` items, dealt in turn, come to those before number `index` of `among`."""
    return index * (total // among) + min(index, total % among)


def taken_in_turn(counts: Sequence[int], drawn: Numbers) -> Numbers:
    """How many items each stream has given after `drawn` draws in turn, passing over those that ended.

    The result has one more axis than `drawn`, for the streams.
    """
    sizes = np.minimum(counts, ENDLESS // len(counts))
    levels = np.concatenate([[0], np.sort(sizes)])
    open_streams = len(sizes) - np.arange(len(levels))
    reached = np.cumsum(levels) + levels * open_streams
    step = np.searchsorted(reached, drawn, "right") - 1
    rounds, extra = np.divmod(drawn - reached[step], np.maximum(open_streams[step], 1))
    level = (levels[step] + rounds)[..., None]
    unfinished = sizes > level
    taken: Numbers = np.minimum(sizes, level) + (unfinished & (unfinished.cumsum(-1) <= extra[..., None]))
    return taken


class Portion(NamedTuple):
    """Every `stride`-th sample of a part, starting with number `first`, and from `row` on, which is at `cursor`.

    Each of those has a place below `WHOLE`, and the portion has those from `low` up to `high`. The places are spread
    evenly, so a portion can be divided again and again without knowing how many samples it has.
    """

    part: int
    first: int = 0
    stride: int = 1
    low: int = 0
    high: int = WHOLE
    cursor: int = 0
    row: int = 0

    def rows(self, start: int, stop: int) -> Numbers:
        """The portion's rows from `start` up to `stop`."""
        rows = np.arange(start + (self.first - start) % self.stride, stop, self.stride)
        if self.high - self.low == WHOLE:
            return rows
        places = (rows // self.stride + self.part) * _GOLDEN % WHOLE
        own: Numbers = rows[(places >= self.low) & (places < self.high)]
        return own

    @property
    def fraction(self) -> float:
        """Its share of the part."""
        return (self.high - self.low) / WHOLE / self.stride


class WholeParts(Sequence[Portion]):
    """Parts as portions, which are made only when asked for."""

    def __init__(self, parts: Numbers) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, at: Any) -> Any:
        return list(map(Portion, self._parts[at].tolist())) if isinstance(at, slice) else Portion(int(self._parts[at]))


def deal_parts(portions: Sequence[Portion], index: int, among: int) -> list[Portion]:
    """Deal whole portions while they go round, and share those left over by stride."""
    left = len(portions) % among
    whole = len(portions) - left
    mine = list(portions[index:whole:among])
    if left:
        sharer, which = divmod(index, left)
        own = portions[whole + which]
        mine.append(own._replace(first=own.first + sharer * own.stride, stride=own.stride * share(among, which, left)))
    return mine


class Steps(NamedTuple):
    """The sizes of a reader's batches: `full` batches of `size`, then those in `tail`."""

    size: int
    full: int
    tail: tuple[int, ...] = ()

    @property
    def length(self) -> int:
        """The number of batches."""
        return self.full + len(self.tail)

    def samples(self, steps: int) -> int:
        """The samples in the first `steps` batches."""
        return min(steps, self.full) * self.size + sum(self.tail[: max(steps - self.full, 0)])

    def every(self, first: int, stride: int) -> Steps:
        """Every `stride`-th batch, starting with number `first`."""
        return Steps(self.size, share(self.full, first, stride), self.tail[(first - self.full) % stride :: stride])


def plan_steps(total: int, size: int, index: int, ranks: int, lanes: int, drop_last: bool, pad: bool) -> Steps:
    """Cut rank `index`'s share of `total` samples into batches, as many on every rank where that can be.

    With `pad`, the sizes are those before padding, and the last may be 0.
    """
    if total >= ENDLESS:
        return Steps(size, ENDLESS)
    whole = size * ranks
    full, left = divmod(total, whole)
    if drop_last or not left:
        return Steps(size, full)
    # Lanes set the rule where they can, so that the global batches do not depend on the world size.
    unit = lanes if whole % lanes == 0 and whole > lanes else ranks
    if not pad and left < unit and full and whole > unit:
        half = (whole // unit + 1) // 2 * unit
        return Steps(size, full - 1, (half // ranks, share(whole + left - half, index, ranks)))
    last = share(left, index, ranks)
    return Steps(size, full, (last,) if last or pad else ())
