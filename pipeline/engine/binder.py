"""Turns a state into the operator that goes on from it, with all that earlier layouts of its epoch have left."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from shardline.engine.operators.base import Operator
from shardline.engine.operators.binding import bind, bind_alone
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.carry import LOSSY, Carry
from shardline.engine.ordering.history import History
from shardline.engine.ordering.spans import span
from shardline.engine.planning.assembly import Assembly
from shardline.engine.planning.plan import Plan
from shardline.engine.planning.planner import Listing, make_plan
from shardline.engine.planning.shape import Shape, as_it_was
from shardline.engine.running.places import is_addressable
from shardline.engine.running.runtime import Runtime
from shardline.engine.state import State
from shardline.sources.errors import ShardlineWarning, StateError, UsageError
from shardline.sources.hashing import digest
from shardline.stages import Parallel
from shardline.stages.base.credits import source_of
from shardline.stages.base.items import HOLE, Items, Padding, key_of
from shardline.stages.base.source import Source
from shardline.stages.parallel import usable_cores
from shardline.stages.ranks import Layout
from shardline.stages.selection import Selection


class Binder:
    """Plans and binds one pipeline. It reads no sample."""

    def __init__(self, assembly: Assembly, runtime: Runtime) -> None:
        self.assembly, self.runtime = assembly, runtime
        self._history = "", History()

    def plan(
        self,
        layout: list[int],
        settings: Any = None,
        shape: Shape | None = None,
        earlier: bool = False,
        dry: bool = False,
    ) -> Plan:
        """The plan for a layout, with the `settings` and the `shape` that the pipeline had if they are given.

        `earlier` plans a part of the epoch in which no error was skipped, to find what it delivered.
        """
        runtime, stages = self.runtime, self.assembly.folded
        if settings is not None:
            stages, shape = (
                as_it_was(stages, shape, settings) if shape else (self.assembly.with_settings(settings), None)
            )
        catalogs = {number: runtime.catalog(number) for number in runtime.sources}
        return make_plan(
            stages,
            Layout(*layout),
            {number: Listing(each.known, each.resumable, is_addressable(each)) for number, each in catalogs.items()},
            cores=usable_cores() if any(isinstance(s, Parallel) and s.workers is None for s in runtime.stages) else 1,
            earlier=earlier,
            dry=dry,
            elastic=self.assembly.ranks.elastic,
            was=shape or None,
            is_present=settings is None,
        )

    def history(self, state: State) -> History:
        """What the countable layouts before the state's own have delivered. It is worked out once."""
        if not state.history:
            return History()
        name = digest([state.history, state.epoch, state.layout, state.settings, state.shape, bool(state.carry)])
        if name != self._history[0]:
            history = None
            for layout, settings, steps, *shape in state.history:
                plan = self.plan(layout, settings, shape[0] if shape else state.shape, earlier=True)
                plan = plan.of_data(digest(shape)) if shape else plan
                history = History(history, of_all_ranks=True)
                reader = Reader(self.runtime, plan, plan.layout, history, state.epoch, 0, layout[0])
                for operator in [bind(plan.root, reader._replace(lane=rank)) for rank in range(layout[0])]:
                    operator.mark_delivered(span(0, min(steps, operator.count or 0)))
            self._history = name, History(history)
        return self._history[1]

    def forget(self) -> None:
        """The sources are being listed again."""
        self._history = "", History()

    def bind(
        self,
        state: State,
        dry: bool = False,
        reads_on: bool = False,
        plan: Plan | None = None,
        carry: Carry | None = None,
    ) -> Operator:
        """The operator in which `state.position` is a position. With `reads_on`, it reads ahead into the next epoch."""
        plan, (worker, workers) = plan or self.plan(state.layout, shape=state.shape, dry=dry), state.worker
        for stage in plan.stages:
            if isinstance(stage, Source) and not stage.splittable and plan.layout.lanes * workers > 1:
                raise UsageError(
                    f"{stage!r} must be read in order by one reader, and here are {plan.layout.lanes} lanes with "
                    f"{workers} DataLoader workers each. Use .parallel() in place of the workers, and "
                    ".split_by_rank(False) if each rank has a source of its own."
                )
        history, notes = self.history(state), dict(copy.deepcopy(state.notes))
        reader = Reader(
            self.runtime, plan, plan.layout, history, state.epoch, state.rank, state.layout[0], worker, workers
        )
        if state.carry:
            carry = carry or Carry(*state.carry[0])
            carry.reread = _Rereader(self, state, history).items
        following = _in_next_epoch if reads_on and not carry and not state.shape else None
        return bind(
            plan.root, reader._replace(loader_seed=state.loader_seed, notes=notes, following=following, carry=carry)
        )

    def bind_part(self, plan: Plan, history: History, epoch: int, where: list[Any], **more: Any) -> Operator | None:
        """The operator with these `whereabouts`, or None if it was in a source that is gone."""
        name, lane, lanes, rotation, path = where
        reader = Reader(
            self.runtime, plan, plan.layout, history, epoch, lane, lanes, rotation=rotation, path=tuple(path)
        )
        return bind_alone(plan.by_name[name], reader._replace(**more)) if name in plan.by_name else None


def _in_next_epoch(reader: Reader) -> Reader:
    return reader._replace(epoch=reader.epoch + 1, history=History())


class _Rereader:
    """Reads remnants again, each as the lane did that left it."""

    def __init__(self, binder: Binder, state: State, history: History) -> None:
        self._binder, self._state, self._history, self._plans = binder, state, history, dict[str, Plan]()

    def items(self, remnant: list[Any], filters: bool = True) -> Iterator[Items]:
        """Its items. If it `filters`, those whose keys have been dropped are holes."""
        (where, position, carried, origin, notes), state = remnant, self._state
        _, layout, settings, shape, is_outdated = next(each for each in state.carry[1] if each[0] == origin)
        if origin not in self._plans:
            self._plans[origin] = self._binder.plan(layout, settings, shape)
        if carry := carried and Carry(*carried):
            # An earlier remnant within this one must come out as it did then.
            carry.reread = partial(self.items, filters=LOSSY in carry.facts)
        more = {"notes": dict(copy.deepcopy(notes)), "carry": carry}
        operator = self._binder.bind_part(self._plans[origin], self._history, state.epoch, where, **more)
        if operator is None:
            raise StateError("The state is damaged: it holds the items of a stage that this pipeline does not have.")
        # What fails again was counted by the lane that first met it.
        meters = [
            m for number, m in enumerate(self._binder.runtime.meters) if number not in self._binder.runtime.sources
        ]
        skips = [meter.skips for meter in meters]
        pieces = operator.pieces_held_at(position)
        try:
            first = list(islice(pieces, 1))
        except StateError:
            if not is_outdated:
                raise
            message = (
                f"What {operator.node.stage!r} held when the data changed cannot be put together without what is gone, "
                "so the rest of its open window or document is left out. To lose nothing, give a source the weight 0 "
                "for a while before you remove it."
            )
            warnings.warn(message, ShardlineWarning, stacklevel=1)
            return
        finally:
            for meter, before in zip(meters, skips):
                meter.skips = before
        for items in chain(first, pieces):
            yield self._without_dropped(items) if is_outdated and filters else items

    def _without_dropped(self, items: Items) -> Items:
        runtime, asked = self._binder.runtime, defaultdict[tuple[int, Any], set[Any]](set)
        for source, name, key in filter(None, _origins(items)):
            asked[source, name].add(key)
        dropped = {
            (source, name, key)
            for (source, name), keys in asked.items()
            if source in runtime.sources and isinstance(catalog := runtime.catalog(source), Selection)
            for key in catalog.left_out(name, keys)
        }
        return _without(items, dropped)


def _origin(label: Any, credit: Any) -> tuple[int, Any, Any] | None:
    """An item's source, file and key. An item of several samples has none, and so stays whole."""
    if isinstance(credit, list) or label is None:
        return None
    label = label.of if isinstance(label, Padding) and label.of is not None else label
    return source_of(credit), label[0] if isinstance(label, tuple) else None, key_of(label)


def _origins(items: Items) -> Iterator[tuple[int, Any, Any] | None]:
    for value, _, label, _, credit in items.rows():
        yield from _origins(value) if isinstance(value, Items) else [_origin(label, credit)]


def _without(items: Items, dropped: set[Any]) -> Items:
    values = []
    for value, _, label, _, credit in items.rows():
        if isinstance(value, Items):
            group = _without(value, dropped)
            values.append(group.pick(group.present()) or HOLE)
        else:
            values.append(HOLE if _origin(label, credit) in dropped else value)
    return items.holding(values)
