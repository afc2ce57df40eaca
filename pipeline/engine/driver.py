"""Decides whether a saved state fits a pipeline, and from where this rank and worker go on."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardline.engine import accounting
from shardline.engine.binder import Binder
from shardline.engine.changes import Comparison, Tree, history_after_change, is_pinned, names_in, with_present_tables
from shardline.engine.merging import members_of
from shardline.engine.migration import upgraded_notes
from shardline.engine.operators.base import Operator
from shardline.engine.operators.binding import bind
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.dealing import ENDLESS
from shardline.engine.ordering.history import History
from shardline.engine.planning.assembly import Assembly
from shardline.engine.planning.plan import Plan
from shardline.engine.planning.promises import POSITION, RESHARD
from shardline.engine.planning.shape import Shape
from shardline.engine.resizing import carry_at, dealt_afresh, lanes_dealt, leftovers
from shardline.engine.running.chunks import Position
from shardline.engine.running.runtime import Runtime
from shardline.engine.state import State, describe_sources, differences
from shardline.sources.catalog import Known
from shardline.sources.errors import ShardlineError, ShardlineWarning, StateError
from shardline.sources.hashing import digest
from shardline.sources.storage.commits import Commits
from shardline.stages import Batch, Mix


class Driver:
    """One pipeline in one process. It lists the data when first asked, and reads no sample itself.

    Attributes:
        names: What each source is called, by its number.
    """

    def __init__(self, assembly: Assembly, commits: Commits | None = None) -> None:
        self.assembly, self.runtime = assembly, Runtime(assembly.folded, assembly.ranks.group, commits)
        self._binder, self._tree = Binder(assembly, self.runtime), Tree.of(assembly.folded)
        self.bind, self.plan, self.names = self._binder.bind, self._binder.plan, self._tree.names()
        self._sources: list[list[str]] | None = None
        self._shapes: dict[str, Shape] = {}

    def fresh(self, epoch: int, worker: tuple[int, int] = (0, 1), loader_seed: int = 0) -> State:
        """The state at the start of an epoch."""
        rank, layout = self.assembly.ranks.find()
        if self.runtime.hold_commits() or self._sources is None:
            self._sources, self._shapes = describe_sources(self.runtime), {}
        return State(
            epoch=epoch,
            seed=int(self.assembly.source.seed),
            stages=self._signatures(),
            sources=self._sources,
            settings=self.assembly.settings(),
            layout=list(layout),
            rank=rank,
            worker=list(worker if self.assembly.splits_by_worker else (0, 1)),
            loader_seed=loader_seed,
            commits=sorted([branch, commit] for branch, commit in self.runtime.commits.held.items() if commit),
            elastic=bool(self.assembly.ranks.elastic),
        )

    def _signatures(self) -> list[str]:
        signatures = [signature for stage in self.runtime.stages if (signature := stage.signature())]
        return signatures if len(signatures) <= 24 else [digest(signatures[:-8]), *signatures[-8:]]

    def completed(self, state: State, operator: Operator | None = None) -> State:
        """The state with all that another layout, or other data, would need to go on from it."""
        if not state.begun:
            return state
        state = replace(state, shape=self._shape(state.layout, state.shape))
        if state.countable:
            return replace(state, consumed=self.consumed(state, None, None))
        operator = operator or self.bind(state)
        left = leftovers(operator, state.position)
        consumed = accounting.with_passes(state.consumed, {self.names[n]: part for n, part in left.passes.items()})
        carry, records = carry_at(operator, state), [] if left.obstacle or state.worker[1] > 1 else left.records
        return replace(state, consumed=consumed, carry=carry, left=[left.obstacle, records])

    def consumed(self, state: State, operator: Operator | None, position: Position) -> accounting.Rows:
        """The state's rows, with the passes that `position` stands for."""
        if operator and not operator.countable:
            passes = leftovers(operator, position).passes
            return accounting.with_passes(state.consumed, {self.names[n]: part for n, part in passes.items()})
        # Nothing is dropped, so the samples say it all.
        counted = {self.names[n]: self.runtime.catalog(n) for n in self.runtime.sources}
        sizes = {name: int(catalog.bounds[-1]) for name, catalog in counted.items() if catalog.counts is not None}
        return [[*row[:3], 0, round(row[1] / sizes[row[0]], 9)] if sizes.get(row[0]) else row for row in state.consumed]

    def _shape(self, layout: list[int], earlier: Shape) -> Shape:
        if (name := digest([layout, earlier])) not in self._shapes:
            plan = self.plan(layout)
            mixtures = {node.number: node for node in plan.root.walk() if node.kind in ("mix", "sizes")}

            def totals(number: int, index: int) -> tuple[int | None, bool]:
                node = mixtures[number]
                reader = Reader(self.runtime, plan, plan.layout, History(), 0, 0, layout[node.placement.in_lane])
                operator = bind(node.inputs[index], reader)
                return operator.total, operator.countable

            self._shapes[name] = self._tree.shape(self.runtime, totals, earlier)
        return self._shapes[name]

    def adopt(self, saved: State, worker: tuple[int, int] = (0, 1), strict: bool = True) -> State:
        """The state from which this reader goes on where `saved` stopped, or a `StateError`.

        Unless `strict`, the data may have changed. If it has not, what is read again is not checked.
        """
        members = members_of(saved)
        changes = self._check_data(saved, strict, any(member.countable for member in members))
        members = members if strict or changes else [member.unchecked() for member in members]
        ours, is_whole = self.fresh(saved.epoch, worker, saved.loader_seed), len(members) == saved.layout[0]
        if saved.layout == ours.layout and (is_whole or saved.rank == ours.rank):
            consumed = members[ours.rank if is_whole else 0].consumed
        else:  # One rank stands for all, if no more is known.
            sums = accounting.summed([saved.consumed] * (1 if is_whole else saved.layout[0]))
            consumed = accounting.shared(sums, ours.rank, ours.layout[0])
        if not (begun := [member for member in members if member.begun]):
            return replace(ours, consumed=consumed)
        first = begun[0]
        needs_shape = (
            changes
            or is_pinned(first.shape or ["", 0, ["other"]])
            or not (first.countable or first.layout == ours.layout)
        )
        needs_shape = needs_shape or any(segment[3:] for segment in first.history)
        keeps_slots = changes or (first.shape and is_pinned(first.shape))
        ours = replace(
            ours,
            consumed=consumed,
            shape=self._shape(ours.layout, first.shape if keeps_slots else []) if needs_shape else [],
        )
        plan = self.plan(ours.layout, shape=ours.shape)
        self._check_reader(first, ours, plan)
        if changes:
            message = f"The data has changed since the state was saved: {'; '.join(changes)}. The rest keeps its place."
            warnings.warn(message, ShardlineWarning, stacklevel=2)
        if is_whole and saved.layout == ours.layout and not changes:
            return self._adopt_one(members[ours.rank], ours, plan, False) if members[ours.rank].begun else ours
        if is_whole and not first.countable:
            return self._adopt_all(members, first, ours, plan, bool(changes))
        members = [self._at_own_end(member) if member.steps == ENDLESS else member for member in members]
        first = next(member for member in members if member.begun)
        if is_whole and any(
            m.steps != members[0].steps and (m.portable or m.steps + 1 != members[0].steps) for m in members
        ):
            raise StateError(
                f"The ranks saved their states after {sorted({m.steps for m in members})} steps. A countable pipeline "
                "changes its world size or its data only from states that were saved at one step."
            )
        return self._adopt_one(first, ours, plan, bool(changes))

    def _at_own_end(self, member: State) -> State:
        """A countable rank that had left its loop, with the steps that it had taken."""
        steps = self.bind(member, plan=self.plan(member.layout, member.settings, member.shape)).count or 0
        return replace(member, steps=steps, position=steps, portable=member.rank == 0)

    def _check_reader(self, saved: State, ours: State, plan: Plan) -> None:
        if live := plan.root.promises.live_source:
            raise StateError(
                f"{live!r} is live: what it gave cannot be had again, so the middle "
                "of an epoch cannot be resumed. Restore the epoch alone, with set_epoch."
            )
        if saved.worker != ours.worker:
            raise StateError(
                f"The state is from the middle of an epoch of DataLoader worker {saved.worker[0]} of "
                f"{saved.worker[1]}, and this is {ours.worker[0]} of {ours.worker[1]}. Save and load the state of a "
                "StatefulDataLoader with the same num_workers, or use .parallel() in place of the workers."
            )
        if saved.elastic != ours.elastic and not saved.countable:
            raise StateError(f"The state was saved with elastic={saved.elastic}. That can change only between epochs.")
        if saved.countable and plan.elastic:
            then = self.plan(ours.layout, ours.settings, ours.shape, earlier=True)
            if then.structure() != plan.structure():
                raise StateError(
                    "The state was saved without skipping, and under elastic=True that moves other stages into the "
                    'lanes. Use on_error="replace" until this epoch ends.'
                )

    def _adopt_all(self, members: list[State], first: State, ours: State, plan: Plan, has_changed: bool) -> State:
        """From the states of all ranks of a pipeline that is not countable."""
        if plan.root.promises.holds(POSITION):
            raise StateError("The state was saved with skipping on. Keep that on_error until this epoch ends.")
        if ours.worker[1] > 1 or first.loader_seed:
            raise StateError(_UNDER_WORKERS)
        if not has_changed:
            _check_countable_parts(first, self.plan(first.layout, first.settings, ours.shape))
            if state := lanes_dealt(self._binder, members, ours):
                self._check_settings(first, self.bind(ours))
                return state
        return dealt_afresh(self._binder, members, ours, has_changed)

    def _adopt_one(self, saved: State, ours: State, plan: Plan, has_changed: bool) -> State:
        """From this rank's own state, or from one that holds for all."""
        if not saved.portable and (saved.layout != ours.layout or saved.rank != ours.rank or has_changed):
            raise StateError(_not_portable(saved, ours, plan))
        names = "rank", "sources", "settings", "commits", "consumed", "shape", "elastic"
        own = {name: getattr(ours, name) for name in names}
        kept = replace(saved, **own, left=[])
        if not saved.countable:
            operator = self.bind(replace(ours, history=saved.history, carry=saved.carry))
            if operator.countable:
                raise StateError("The state was saved with skipping on. Keep that on_error until this epoch ends.")
            _check_countable_parts(saved, plan)
            self._check_settings(saved, operator)
            return (
                kept
                if saved.countable_parts
                else replace(kept, notes=upgraded_notes(saved.notes, saved.settings, plan))
            )
        countable = plan.root.promises.holds(POSITION)
        if countable and (saved.layout, saved.settings) == (ours.layout, ours.settings) and not has_changed:
            return kept
        if ours.worker[1] > 1:
            raise StateError(_UNDER_WORKERS)
        history = [*saved.history, *[[saved.layout, saved.settings, saved.steps]] * bool(saved.steps)]
        history = history_after_change(history, saved.shape, ours.shape) if has_changed else history
        return replace(ours, history=history, countable=countable, portable=countable or ours.portable)

    def _check_data(self, saved: State, strict: bool, countable: bool) -> list[str]:
        """Go over to the commits and the knowledge that `saved` had, unless it does not fit. Says what has changed."""
        runtime = self.runtime
        known, commits = runtime.known, runtime.commits.latest()
        try:
            if saved.stages == self._signatures():
                theirs: Any = {number: source[0] for number, source in zip(runtime.sources, saved.sources)}
                self._see(theirs, commits | dict(saved.commits))
            # Commits differ only if they were not taken over, and are then not what is wrong.
            ours = self.fresh(saved.epoch)

            def but_for_tables(of_order: bool) -> list[str]:
                sources = saved.sources if strict else with_present_tables(saved.sources, ours.sources, of_order)
                return differences(replace(saved, commits=[], sources=sources), ours, "in the state", "here")

            found, misnamed = but_for_tables(False), list[str]()
            goes_by_name = not strict or saved.carry or saved.members or any(each[3:] for each in saved.history)
            if saved.shape and (goes_by_name or is_pinned(saved.shape)) and not but_for_tables(True):
                then, now = names_in(saved.shape), names_in(self._shape(saved.layout, []))
                misnamed = [f"the sources are called {then} in the state and {now} here"] * (then != now)
            found = found or misnamed
            if not found and saved.begun and saved.sources != ours.sources:
                message = "A joined table has changed since the state was saved. The rest keeps its place."
                warnings.warn(message, ShardlineWarning, stacklevel=2)
            if found and not strict and not saved.begun:
                self._see({}, commits)
                return []
            if found and not strict and saved.shape:
                try:
                    comparison = Comparison(self._tree, saved.shape, saved.sources, countable)
                    self._see(comparison.known, commits | dict(saved.commits))
                    comparison.compare_data(runtime)
                    if comparison.changes:
                        return comparison.changes
                except StateError as error:
                    found = [str(error)]
            if found and not strict and not misnamed and not but_for_tables(True):
                _accept_another_order(saved, ours, countable)
                return []
            if found and strict and saved.shape:
                with suppress(StateError):
                    found = Comparison(self._tree, saved.shape, saved.sources, countable).changes or found
            if found:
                hint = (
                    " With strict=False, a named mixture's sources, new files, dropped keys and tables may differ."
                    * strict
                )
                raise StateError(
                    f"The state does not fit this pipeline: {'; '.join(found)}. Build the pipeline as it was, or "
                    f"give up the position and start the epoch afresh with set_epoch({saved.epoch}).{hint}"
                )
        except ShardlineError:
            self._see(known, commits)
            raise
        return []

    def _see(self, known: dict[int, Known], commits: dict[str, str]) -> None:
        listed = self.runtime.listings
        self.runtime.hold_commits(commits)
        self.runtime.limit_knowledge(known)
        if listed != self.runtime.listings:
            self._sources = None
            self._binder.forget()

    def _check_settings(self, saved: State, operator: Operator) -> None:
        """For a pipeline that is not countable, and goes on from its position."""
        nodes = (node for outer in operator.node.walk() if outer.kind in ("cycles", "epoch") for node in outer.walk())
        cycled, stages = [node.stage for node in nodes], [stage for stage in self.runtime.stages if stage.signature()]
        settings = zip([stage for stage in stages if stage.setting() is not None], saved.settings)
        on_rank = [node.number for node in operator.node.walk() if node.kind == "batch" and not node.placement.in_lane]
        for stage, setting in settings:
            # What came after it was counted in the old batches, and would be replayed in the new.
            free = stage is stages[-1] and operator.length is None
            if isinstance(stage, Batch) and operator.reader.plan.elastic:
                free = any(stage is self.runtime.stages[number] for number in on_rank)
            if isinstance(stage, Mix):  # Positions in later cycles rest on each being as long as the first.
                drawn = [list(map(bool, mix.greatest_shares())) for mix in (stage, stage.with_setting(setting))]
                same = stage.until == "never" or (stage.until == "last" and drawn[0] == drawn[1])
                free = stage not in cycled or same
            if setting != stage.setting() and not free:
                raise StateError(
                    f"The state was saved with {stage.with_setting(setting)!r}, and here is {stage!r}. This pipeline "
                    "is not countable, so that can change only between epochs, or with the world size."
                )


_UNDER_WORKERS = (
    "Under DataLoader workers, the middle of an epoch resumes only with the same world size, batch "
    "size and on_error: a worker does not know where the others were. .parallel() has no such limit. "
    "Between epochs, do not load the loader's state: call set_epoch."
)


def _accept_another_order(saved: State, ours: State, countable: bool) -> None:
    """For tables that keep, weigh or group other samples. Without the old ones, nobody knows what was delivered."""
    cause = "A table, or a function of it, now keeps, weighs or groups other samples than when the state was saved"
    remedy = "To avoid that, keep the old ones until the epoch ends. Without weights, a further .where() loses nothing"
    if not countable and (saved.layout != ours.layout or any(member.carry for member in members_of(saved))):
        raise StateError(f"{cause}, and the world size has changed in this epoch. {remedy}.")
    message = f"{cause}. It goes on from the same step, so in this epoch samples may repeat or go unseen. {remedy}."
    warnings.warn(message, ShardlineWarning, stacklevel=2)


def _check_countable_parts(saved: State, plan: Plan) -> None:
    if saved.countable_parts not in ("", plan.countable_parts()):
        raise StateError(
            "on_error has changed since the state was saved, and with it what can be counted. Keep the old one "
            "until this epoch ends, or skip only in stages that follow a filter."
        )


def _not_portable(saved: State, ours: State, plan: Plan) -> str:
    whose = (
        f"The state is that of rank {saved.rank} of {saved.layout[0]} ({saved.layout[1]} lanes), and this is rank "
        f"{ours.rank} of {ours.layout[0]} ({ours.layout[1]} lanes)."
    )
    if saved.loader_seed:
        return f"{whose} Without set_epoch, each rank's DataLoader workers shuffle in their own way. Call set_epoch."
    if saved.countable:
        return f"{whose} That rank had one step fewer than others. Load rank 0's state on every rank."
    promises = plan.root.promises
    return (
        f"{whose} The pipeline is not countable, so each rank has a position of its own. Load the state that "
        "sl.merge_states makes of all ranks' states. With a trainer or torch.distributed.checkpoint, save "
        "sl.trainers.AllRanks(pipeline), which does that. Why it is not countable: "
        f"{promises.why_not(RESHARD) or promises.why_not(POSITION) or 'It was saved with skipping on.'}"
    )
