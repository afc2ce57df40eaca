"""A mixture's weights as phases of draws, and what happens when they change at a resume."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shardline.engine.ordering.dealing import ENDLESS
from shardline.engine.ordering.draws import Phases, Weights, due, first_exhausted
from shardline.sources.errors import UsageError
from shardline.sources.hashing import Numbers
from shardline.stages.mixtures import Mix, normalised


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


def note_name(number: int, lane: int) -> str:
    """The name of a mixture's note. It leaves the cycle out, so that notes do not pile up."""
    return f"mix {number} {lane}"


class WeightChanges:
    """Weights that changed at a resume of a pipeline that is not countable.

    Such a resume draws again what later stages had read ahead, which must come out as before. So the
    mixture notes how far it has got, as [path, draw], and new weights take effect only from there. A note
    is a list of [how far, the setting until then].
    """

    def __init__(self, stage: Mix, notes: dict[str, Any], number: int, lane: int, path: tuple[int, ...]) -> None:
        self._stage, self._notes, self._name, self._path = stage, notes, note_name(number, lane), list(path)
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
