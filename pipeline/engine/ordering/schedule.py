"""An epoch's groups, planned from the samples' keys: each window of the order is sorted and cut, as if it were read.

A schedule holds only each window's number of groups. A lane works a window out again when it gets there.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardline.engine.ordering.dealing import dealt_before, taken_in_turn
from shardline.engine.ordering.order import Order, Runs
from shardline.engine.ordering.spans import Spans, singles, union
from shardline.sources.errors import UsageError
from shardline.sources.hashing import Numbers, derive, permutation
from shardline.stages.grouping import Groups, grouped
from shardline.stages.planned import Keys, PlannedBy


class Window(NamedTuple):
    """A window's groups, step by step and within a step stripe by stripe.

    Attributes:
        groups: Their members, as positions in the order.
        greatest: For each group: the key that its form follows from.
        is_mixed: Whether some step has groups of several keys.
    """

    groups: Groups
    greatest: Numbers
    is_mixed: bool


class Windows:
    """The windows of a sample order, and how many steps each makes by itself.

    The order is cut into `stripes`, and a window is a stretch of every stripe. Each of its steps is one large group,
    which the stripes share. With a stripe for each lane, all lanes thus take the same shape at a step, and each reads
    near its own part of the order. With one stripe, a step is simply a group.

    Attributes:
        steps: For each window.
        spare: For each window: how many more steps it can make, by cutting its groups smaller.
    """

    def __init__(self, order: Order, keys: Keys, planned: PlannedBy, stripes: int) -> None:
        self.order, self.keys, self.planned = order, keys, planned
        self.stripes = stripes if order.size >= stripes or planned.stage.drop_short else 1
        length = order.size // self.stripes
        count = -(-length // planned.window)
        self._edges = np.arange(count + 1) * length // max(count, 1)
        self._starts = np.array([dealt_before(order.size, n, self.stripes) for n in range(self.stripes + 1)])
        sizes = (self.cut(np.sort(self.sort_keys(self.positions(n)))).sizes for n in range(count))
        counts = np.array([(len(each), (each // self.stripes - 1).sum()) for each in sizes], np.int64).reshape(-1, 2)
        self.steps, self.spare = counts[:, 0], counts[:, 1]

    def stretches(self, window: int) -> Spans:
        """The window's positions in the order."""
        is_last = window + 2 == len(self._edges)
        stops = self._starts[1:] if is_last else self._starts[:-1] + self._edges[window + 1]
        return np.stack([self._starts[:-1] + self._edges[window], stops], axis=1)

    def positions(self, window: int) -> Numbers:
        """The same, from each stripe in turn."""
        starts, stops = self.stretches(window).T
        positions: Numbers = starts + np.arange(stops[0] - starts[0])[:, None]
        return positions.ravel()[: (stops - starts).sum()]

    def values(self, positions: Numbers) -> Numbers:
        """The keys of the samples at some positions. A number beyond the last is a further draw of a sample."""
        return np.take(self.keys.values, self.order.at(positions) % len(self.keys.values)).astype(np.int64)

    def sort_keys(self, positions: Numbers) -> Numbers:
        """What the samples at some positions are sorted by."""
        return self.planned.stage.sort_keys(self.values(positions))

    def cut(self, ordered: Numbers) -> Groups:
        """A window's steps, each with at least one sample for every stripe."""
        groups = self.planned.stage.cut(ordered, self.keys.names, self.stripes)
        return groups if groups.sizes.min(initial=self.stripes) >= self.stripes else self._mended(groups, ordered)

    def _mended(self, groups: Groups, ordered: Numbers) -> Groups:
        """A group that is too small takes from the one before, if that has its key. The rest go one to a stripe."""
        least, each = self.stripes, groups.each()
        for number in range(1, len(each)):
            before, lacking = each[number - 1], least - len(each[number])
            if 0 < lacking <= len(before) - least and ordered[before[-lacking]] == ordered[each[number][-1]]:
                each[number - 1], each[number] = before[:-lacking], np.concatenate([before[-lacking:], each[number]])
        odd, each = [group for group in each if len(group) < least], [group for group in each if len(group) >= least]
        lacking = -sum(map(len, odd)) % least
        for number in reversed(range(len(each))):
            if taken := min(lacking, len(each[number]) - least):
                odd.append(each[number][-taken:])
                each[number], lacking = each[number][:-taken], lacking - taken
        if lacking:
            raise UsageError(
                f"{self.planned.stage!r} cannot give {least} lanes a batch each at every step: the batches have too "
                f"few samples to share out the last of {self.order.size:,}. Pass drop_short=True, or allow more rows."
            )
        sizes = [*map(len, each), *[least] * (sum(map(len, odd)) // least)]
        return Groups(np.concatenate([*each, *odd]), np.array(sizes, np.int64))

    def nearest(self, steps: int, unit: int) -> int:
        """The multiple of `unit` that is next to a number of steps, on the side that `Schedule` can reach."""
        if self.planned.stage.drop_short:
            return max(steps, 0) // unit * unit
        most = int(self.steps.sum() + self.spare.sum())
        wanted = min(-(-steps // unit) * unit, most // unit * unit)
        return wanted if wanted >= self.steps.sum() else min(steps, most)

    def reaches(self, steps: int) -> bool:
        """Whether a `Schedule` can have so many steps."""
        more = steps - int(self.steps.sum())
        return more <= 0 if self.planned.stage.drop_short else 0 <= more <= int(self.spare.sum())


class Schedule(Order):
    """Groups for exactly so many `steps`, numbered stripe after stripe.

    To get more than the windows make, the largest groups are cut in two. To get fewer, which `drop_short` allows,
    some are left out.
    """

    def __init__(self, windows: Windows, steps: int, seed: int, shuffled: bool) -> None:
        self.windows, self._steps, self._seed, self._shuffled = windows, steps, seed, shuffled
        self.size, more = steps * windows.stripes, steps - int(windows.steps.sum())
        room = windows.spare if more > 0 else windows.steps
        self._more = np.sign(more) * taken_in_turn(room.tolist(), np.array(abs(more))) if more else 0 * room
        self._bounds = np.concatenate([[0], np.cumsum(windows.steps + self._more)])
        self.window = lru_cache(4)(self._window)

    def locate(self, groups: Numbers) -> tuple[Numbers, Numbers]:
        """Each group's window, and its number there."""
        stripe, step = np.divmod(groups, max(self._steps, 1))
        window = np.searchsorted(self._bounds, step, "right") - 1
        return window, (step - self._bounds[window]) * self.windows.stripes + stripe

    def _window(self, number: int) -> Window:
        windows, seed, stripes = self.windows, derive(self._seed, number), self.windows.stripes
        positions, stage = windows.positions(number), windows.planned.stage
        positions = positions[permutation(len(positions), seed)] if self._shuffled else positions
        values = windows.values(positions)
        members, sizes = grouped(stage.sort_keys(values), windows.cut)
        sizes = _split(sizes, int(self._more[number]), stripes) if self._more[number] > 0 else sizes
        kept = permutation(len(sizes), derive(seed, "steps"))[: self._bounds[number + 1] - self._bounds[number]]
        members, sizes = Groups(members, sizes).picked(kept)
        # A step's members go to the stripes that they lie nearest to. With one stripe they keep their order.
        step = np.repeat(np.arange(len(sizes)), sizes)
        members = members[np.lexsort((positions[members] if stripes > 1 else members, step))]
        shares = ((sizes[:, None] - np.arange(stripes) + stripes - 1) // stripes).ravel()
        greatest = np.maximum.reduceat(values[members], np.cumsum(shares) - shares).reshape(-1, stripes)
        widest = greatest.max(axis=1, keepdims=True)
        greatest = np.broadcast_to(widest, greatest.shape) if stage.has_lengths else greatest
        return Window(Groups(positions[members], shares), greatest.ravel(), bool((greatest != widest).any()))

    def select(self, spans: Spans) -> Order:
        """The order of the samples that these groups have. `History` asks for it, to plan the rest of an epoch."""
        groups, stripes = Runs(union([spans])), self.windows.stripes
        firsts = np.arange(stripes) * self._steps
        wanted = np.diff(_before(groups, firsts[:, None] + self._bounds).sum(axis=0))
        kept = []
        for number in np.flatnonzero(wanted).tolist():
            own = (np.arange(self._bounds[number], self._bounds[number + 1])[:, None] + firsts).ravel()
            if wanted[number] == len(own):
                kept.append(self.windows.stretches(number))
            else:
                chosen = np.flatnonzero(_before(groups, own + 1) - _before(groups, own))
                kept.append(singles(self.window(number).groups.picked(chosen).members))
        return self.windows.order.select(union(kept))


def _before(runs: Runs, numbers: Numbers) -> Numbers:
    """How many of some ascending runs' numbers lie below each of these."""
    row = np.searchsorted(runs.rows[:, 1], numbers, "right")
    starts = np.append(runs.rows[:, 0], np.iinfo(np.int64).max)
    counts: Numbers = runs.bounds[row] + np.maximum(numbers - starts[row], 0)
    return counts


def _split(sizes: Numbers, more: int, stripes: int) -> Numbers:
    """The sizes of so many `more` groups: the largest are cut evenly, at multiples of `stripes`."""
    largest, pieces = np.argsort(-sizes, kind="stable"), np.ones_like(sizes)
    pieces[largest] += taken_in_turn((sizes[largest] // stripes - 1).tolist(), np.array(more))
    ends = np.cumsum(pieces)
    piece, among = np.arange(ends[-1]) - np.repeat(ends - pieces, pieces), np.repeat(pieces, pieces)
    split: Numbers = (np.repeat(sizes // stripes, pieces) - piece + among - 1) // among * stripes
    split[ends - 1] += sizes % stripes
    return split
