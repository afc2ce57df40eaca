"""Which source each item of a mixture comes from. Pure arithmetic.

Draws come in rounds. A round holds each source's due, carried over from round to round, in a random
order. So shares hold over short stretches, and the draws before any round are known without making them.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.engine.ordering.dealing import ENDLESS
from shardline.sources.errors import UsageError
from shardline.sources.hashing import Numbers, derive, permutation, spread, uniform
from shardline.stages.mixtures import Mix, normalised

Weights = NDArray[np.float64]
Phases = Sequence[tuple[int, Weights]]
"""(the draw at which they take effect, weights that sum to 1), in order, the first from draw 0."""


def due(phases: Phases, draws: float) -> Weights:
    """What each source is due after some draws."""
    stops = [*(start for start, _ in phases[1:]), draws]
    owed: Weights = sum(weights * max(min(stop, draws) - start, 0) for (start, weights), stop in zip(phases, stops))  # type: ignore[assignment]
    return owed


def first_exhausted(phases: Phases, totals: Numbers) -> float:
    """After how many draws the first source is due all that it has."""
    for (start, weights), (stop, _) in pairwise([*phases, (ENDLESS, phases[-1][1])]):
        drawn = weights > 0
        end = start + float(((totals - due(phases, start))[drawn] / weights[drawn]).min())
        if end <= stop:
            return end
    return ENDLESS


class DrawSchedule:
    """One reader's draws, in rounds of about `size`. With `exact`, every round is exactly by the weights."""

    def __init__(self, phases: Phases, size: int, seed: int, exact: bool) -> None:
        self._phases, self._size, self._seed = phases, size, seed
        sources = np.arange(len(phases[0][1]))
        # A source that is due less than one draw gets it on some readers and not on others.
        self._lead = np.full(len(sources), 0.5) if exact else uniform(spread(derive(seed, "lead"), sources))
        self._first_rounds, self._befores = [0], dict[int, Numbers]()
        for (start, _), (stop, _) in pairwise(phases):
            self._first_rounds.append(self._first_rounds[-1] + -(-(stop - start) // size))

    def start(self, round_: int) -> int:
        """The draw at which a round begins, by the phases' count."""
        phase = bisect_right(self._first_rounds, round_) - 1
        return self._phases[phase][0] + (round_ - self._first_rounds[phase]) * self._size

    def before(self, round_: int) -> Numbers:
        """How often each source is drawn before a round."""
        if round_ not in self._befores:
            self._befores = dict(list(self._befores.items())[-8:])
            self._befores[round_] = np.floor(due(self._phases, self.start(round_)) + self._lead).astype(np.int64)
        return self._befores[round_]

    def draws(self, round_: int) -> Numbers:
        """The sources of a round's draws, in order."""
        counts = self.before(round_ + 1) - self.before(round_)
        sources = np.repeat(np.arange(len(counts)), counts)
        return sources[permutation(len(sources), derive(self._seed, round_))]

    def allowed(self, round_: int, limits: Numbers) -> tuple[Numbers, Numbers]:
        """A round's draws, and the places of those that come before their source's limit."""
        draws, left = self.draws(round_), limits - self.before(round_)
        keep = left[draws] > 0
        for source in np.flatnonzero((left > 0) & (left < np.bincount(draws, minlength=len(left)))).tolist():
            keep[np.flatnonzero(draws == source)[left[source] :]] = False
        return draws, np.flatnonzero(keep)

    def retired(self, round_: int) -> NDArray[np.bool_]:
        """Which sources are never drawn from this round on."""
        later = self._phases[bisect_right(self._first_rounds, round_) - 1 :]
        return np.logical_and.reduce([weights == 0 for _, weights in later])  # type: ignore[no-any-return]

    def locate(self, taken: int, limits: Numbers) -> tuple[int, int, Numbers]:
        """After `taken` allowed draws: the round, the draws made in it, and how often each source was drawn."""

        def given(round_: int) -> int:
            return int(np.minimum(self.before(round_), limits).sum())

        if not taken:
            return 0, 0, np.zeros_like(limits)
        # While no source has reached its limit, a round has about `size` draws, so the search starts near its end.
        first = max((taken - len(limits)) // self._size - 1, 0)
        first, step = first * (given(first) < taken), 2
        while given(first + step) < taken and step < ENDLESS // self._size:
            step *= 2
        round_ = first + bisect_right(range(first, first + step), taken - 1, key=given) - 1
        draws, places = self.allowed(round_, limits)
        places = places[: taken - given(round_)]
        counts = np.minimum(self.before(round_), limits) + np.bincount(draws[places], minlength=len(limits))
        return round_, int(places[-1]) + 1, counts


def phases_of(mix: Mix, sizes: Numbers, drawn: int, readers: int | None = None) -> Phases:
    """The schedule from `drawn` draws on: in draws of all readers, or of each of `readers`."""
    natural = sizes if sizes.min() >= 0 and 0 < sizes.max() < ENDLESS else mix.repeats
    default = normalised(np.ones(len(sizes)) if natural is None or mix.exact else natural)
    unit = (mix.exact or 1) if readers else 1
    starts = {-(-max(start - drawn, 0) // ((readers or 1) * unit)) * unit: weights for start, weights in mix.schedule}
    return [(start, default if weights is None else normalised(weights)) for start, weights in starts.items()]


def source_totals(mix: Mix, sizes: Numbers, drawn: int, lanes: int) -> Numbers:
    """How many items each source gives to all readers. `ENDLESS` also stands for unknown."""
    phases = phases_of(mix, sizes, drawn)
    totals: Numbers = np.where(sizes < 0, ENDLESS, sizes) * np.any([weights > 0 for _, weights in phases], axis=0)
    if mix.until != "first" or sizes.min() < 0 or (end := first_exhausted(phases, totals)) >= ENDLESS / 2:
        return totals
    if mix.exact:
        phases = [(start * lanes, weights) for start, weights in phases_of(mix, sizes, drawn, lanes)]
        end = (first_exhausted(phases, totals) + 1e-6) // (mix.exact * lanes) * (mix.exact * lanes)
    return totals.clip(0, np.floor(due(phases, end) + 1e-6).astype(np.int64))


OUTLASTS_COUNTS = "only a source without a count ends a mixture"
"""The note of an epoch that began with a state of version 1, whose positions rest on that rule of until="first"."""


def note_name(mixture: int, lane: int) -> str:
    """The name of a mixture's note. It leaves the cycle out, so that notes do not pile up."""
    return f"mix {mixture} {lane}"


class WeightChanges:
    """Weights that changed at a resume of a pipeline that is not countable.

    Such a resume draws again what later stages had read ahead, which must come out as before. So the
    mixture notes how far it has got, as [path, draw], and new weights take effect only from there. A note
    is a list of [how far, the setting until then].
    """

    def __init__(self, stage: Mix, notes: dict[str, Any], mixture: int, lane: int, path: tuple[int, ...]) -> None:
        self._stage, self._notes, self._name, self._path = stage, notes, note_name(mixture, lane), list(path)
        older = [entry for entry in self._notes.get(self._name, []) if entry[0][0] >= self._path]
        self._stretches = [(reach[1] if reach[0] == self._path else ENDLESS, setting) for reach, setting in older]
        self.first = stage.with_setting(self._stretches[0][1]) if self._stretches else stage
        if self.first.exact != stage.exact:
            raise UsageError("exact= can change in the middle of an epoch only if the pipeline is countable.")

    def phases(self, plan: Callable[[Mix], Phases]) -> Phases:
        """The phases of each setting, for the stretch in which it held."""
        joined: list[tuple[int, Weights]] = []
        start = 0
        for stop, setting in [*self._stretches, (ENDLESS, self._stage.setting())]:
            own = {max(first, start): weights for first, weights in plan(self._stage.with_setting(setting))}
            for first, weights in own.items():
                if first < stop and not (first == start and joined and np.array_equal(joined[-1][1], weights)):
                    joined.append((first, weights))
            start = max(start, stop)
        return joined

    def reach(self, draw: int) -> None:
        """Note that the draws before this one may have been made."""
        note, now = self._notes.get(self._name, []), [[self._path, draw], self._stage.setting()]
        if not note or now[0] > note[-1][0]:
            self._notes[self._name] = [*(note[:-1] if note and note[-1][1] == now[1] else note), now]
