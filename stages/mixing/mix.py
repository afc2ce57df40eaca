"""A weighted mixture of pipelines."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from shardline.sources.errors import UsageError
from shardline.sources.hashing import Numbers, digest
from shardline.stages.core.context import Context
from shardline.stages.core.flow import Flow
from shardline.stages.core.runtime import walk
from shardline.stages.core.stage import Upstream, check_choice, check_count
from shardline.stages.epochs import Cycles
from shardline.stages.mixing.combination import Combination
from shardline.stages.mixing.drawing import Drawn
from shardline.stages.mixing.rota import Phases, Rota, Weights, due, first_exhausted
from shardline.stages.planning.dealing import ENDLESS

Schedule = tuple[tuple[int, tuple[float, ...] | None], ...]
"""(items of all ranks, the weights from then on), from 0 up. None weighs the sources by their sizes."""

_PIECE = 128


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Mix(Combination):
    """Draw from several pipelines by weight. See `sl.mix`."""

    schedule: Schedule = ((0, None),)
    until: Literal["first", "last", "never"] = "last"
    repeats: tuple[float, ...] | None = None
    exact: int | None = None

    keeps_notes = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("until", self.until, ("first", "last", "never"))
        check_count("exact", 1 if self.exact is None else self.exact)
        for start, weights in self.schedule:
            check_count("A point of the schedule", start, 0)
            self._check("weights", weights)
            shares = _normalised(weights or [1] * len(self.names)) * (self.exact or 0)
            if np.abs(shares - shares.round()).max() > 1e-6:
                raise UsageError(
                    f"exact={self.exact} would give the sources {shares.round(2).tolist()} items of each batch. "
                    "Choose weights that make those whole numbers."
                )
        self._check("repeats", self.repeats)

    def _check(self, name: str, numbers: tuple[float, ...] | None) -> None:
        if numbers is not None and (
            len(numbers) != len(self.names) or not all(0 <= number < math.inf for number in numbers) or not any(numbers)
        ):
            raise UsageError(
                f"{name} needs a number for each of the {len(self.names)} pipelines, none negative and not all "
                f"zero, not {list(numbers)}."
            )

    @property
    def level(self) -> Literal["lane", "rank"]:  # type: ignore[override]
        """Exact shares are those of a rank's batch."""
        return "rank" if self.exact else "lane"

    def signature(self) -> str:
        repeats = f", repeats {digest(self.repeats)}" if self.repeats else ""
        return f"{super().signature()}, until {self.until}{repeats}"

    def setting(self) -> Any:
        return [self.exact, [[start, weights and list(weights)] for start, weights in self.schedule]]

    def with_setting(self, setting: Any) -> Mix:
        schedule = tuple((start, weights and tuple(weights)) for start, weights in setting[1])
        return replace(self, exact=setting[0], schedule=schedule)

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        earlier = context.past.before(f"{context.name}:mix", context.generation)
        drawn = sum((np.sum(records, axis=0) for records in earlier), np.zeros(len(self.names), np.int64))
        sizes, changes = self._sizes(context, drawn), _Changes(self, context)
        plan = partial(Mix._phases, sizes=sizes, drawn=int(drawn.sum()))
        # Who gets which samples was settled under the first weights, and must stay so.
        totals = changes.first._totals(plan(changes.first), sizes, context)
        turns = np.cumsum([context.turn % context.readers, *np.where(totals < ENDLESS, totals, 1)]).tolist()
        contexts = [context.but(turn=turn) for turn in turns[:-1]]
        flows = [self._repeated(number, place) for number, place in enumerate(contexts)]
        known = sizes.min() >= 0 and changes.first._ends_predictably()
        caps = totals if known and self.until == "first" else np.where(sizes < 0, ENDLESS, sizes)
        limits = np.array([place.share(int(cap)) for place, cap in zip(contexts, caps)], np.int64)
        # With a batch from each source, all ranks take the same source at the same step.
        batches = any(stage.level == "rank" for stage in walk(sum(self.pipelines, ())))
        for name, size in zip(self.names, sizes.tolist()):
            if batches and 0 < size < ENDLESS and size % context.lanes:
                context.runtime.say_once(
                    f"The {size} batches of source {name!r} do not divide among {context.lanes} ranks, so the ranks "
                    "take different sources at some steps. Batch each source yourself, with pad=True or drop_last=True."
                )
        seed = context.common_seed("draws", context.worker) if batches else context.own_seed("draws")
        phases = changes.phases(lambda mix: mix._per_reader(plan(mix), context.readers))
        flow = Drawn(
            flows,
            Rota(phases, self.exact or max(256, 8 * len(flows)), seed, exact=bool(self.exact)),
            limits,
            context,
            stop_at_first=self.until == "first" and not known,
            piece=context.demand if batches else _PIECE,
            on_round=changes.reach,
        )
        if known or self.until == "never":
            flow.total = min(sum(totals.tolist()), ENDLESS)
            flow.count = context.share(flow.total)
            flow.countable = all(source.countable for source in flows)
        return flow

    def _cycles(self, number: int) -> int:
        return ENDLESS if self.until == "never" else math.ceil(self.repeats[number]) if self.repeats else 1

    def _repeated(self, number: int, context: Context) -> Flow:
        if self._cycles(number) == 1:
            return self.branch(number, context)
        # The cycles get a path of their own, or all branches' would share one name.
        cycling = context.but(path=(*context.path, context.place, number))
        return Cycles(partial(self.branch, number), cycling, self._cycles(number))

    def _sizes(self, context: Context, drawn: Numbers) -> Numbers:
        """How many items each source has for all readers, with its repeats. -1 if that is unknown."""
        sizes = []
        for number, name in enumerate(self.names):
            total, factor = self._repeated(number, context).total, self.repeats[number] if self.repeats else 1
            if total == 0 and self.until == "never":
                raise UsageError(f"Source {name!r} is empty, so it cannot have its share of an endless mixture.")
            if factor % 1 and self.until != "never":
                if total is None or total >= ENDLESS:
                    raise UsageError(f"Source {name!r} has no count, so it cannot repeat {factor} times. Index it.")
                whole = (total + int(drawn[number])) // self._cycles(number)
                total = max(math.floor(whole * factor + 1e-6) - int(drawn[number]), 0)
            sizes.append(-1 if total is None else total)
        return np.array(sizes, np.int64)

    def _phases(self, sizes: Numbers, drawn: int) -> Phases:
        """The schedule in draws of all readers, from `drawn` on."""
        natural = sizes if sizes.min() >= 0 and 0 < sizes.max() < ENDLESS and not self.exact else self.repeats
        default = _normalised(np.ones(len(sizes)) if natural is None or self.exact else natural)
        starts = {max(start - drawn, 0): weights for start, weights in self.schedule}
        return [(start, default if weights is None else _normalised(weights)) for start, weights in starts.items()]

    def _per_reader(self, phases: Phases, readers: int) -> Phases:
        unit = self.exact or 1
        return list({-(-start // (readers * unit)) * unit: weights for start, weights in phases}.items())

    def _ends_predictably(self) -> bool:
        """False if the schedule stops drawing from a source, since readers then stop at different items of it."""
        drawn = [np.array(weights or [1] * len(self.names)) > 0 for _, weights in self.schedule]
        return bool((drawn[-1] == np.any(drawn, axis=0)).all())

    def _totals(self, phases: Phases, sizes: Numbers, context: Context) -> Numbers:
        """How many items each source gives to all readers. `ENDLESS` also stands for unknown."""
        totals: Numbers = np.where(sizes < 0, ENDLESS, sizes) * np.any([weights > 0 for _, weights in phases], axis=0)
        if self.until != "first" or sizes.min() < 0 or (end := first_exhausted(phases, totals)) >= ENDLESS / 2:
            return totals
        if self.exact:
            step = self.exact * context.lanes
            phases = [(start * context.lanes, weights) for start, weights in self._per_reader(phases, context.lanes)]
            end = (first_exhausted(phases, totals) + 1e-6) // step * step
        return totals.clip(0, np.floor(due(phases, end) + 1e-6).astype(np.int64))


def _normalised(weights: Any) -> Weights:
    shares: Weights = np.array(weights, float) / math.fsum(weights)
    return shares


class _Changes:
    """Weights that changed at a resume of a pipeline that is not countable.

    Such a resume draws again what later stages had read ahead, which must come out as before. So the
    mixture notes how far it has got, as [path, draw], and new weights take effect only from there. A note
    is a list of [how far, the setting until then].
    """

    def __init__(self, stage: Mix, context: Context) -> None:
        self._stage, self._notes, self._path = stage, context.notes, list(context.path)
        # The path is left out, as it names the cycle too. Notes must not pile up with the cycles.
        self._name = f"mix {digest([stage.signature(), stage.names, len(context.path)])[:6]} {context.lane}"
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
