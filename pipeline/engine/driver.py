"""Turns a state into the operator that goes on from it, on this rank and this worker."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from shardline.engine.migration import upgraded_notes
from shardline.engine.operators.base import Operator
from shardline.engine.operators.binding import bind
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.history import History
from shardline.engine.ordering.spans import span
from shardline.engine.planning.assembly import Assembly
from shardline.engine.planning.plan import Plan
from shardline.engine.planning.planner import Listing, make_plan
from shardline.engine.planning.promises import RESHARD
from shardline.engine.running.runtime import Runtime
from shardline.engine.state import State, describe_sources, differences
from shardline.sources.catalog import Known
from shardline.sources.errors import ShardlineError, StateError, UsageError
from shardline.sources.hashing import digest
from shardline.sources.storage.commits import Commits
from shardline.stages import Mix, Parallel
from shardline.stages.base.source import Source
from shardline.stages.parallel import usable_cores
from shardline.stages.ranks import Layout


class Driver:
    """One pipeline in one process. It lists the data when first asked, and reads no sample itself."""

    def __init__(self, assembly: Assembly, commits: Commits | None = None) -> None:
        self.assembly, self.runtime = assembly, Runtime(assembly.folded, assembly.ranks.group, commits)
        self._sources: list[list[str]] | None = None

    def fresh(self, epoch: int, worker: tuple[int, int] = (0, 1), loader_seed: int = 0) -> State:
        """The state at the start of an epoch."""
        rank, layout = self.assembly.ranks.find()
        if self.runtime.hold_commits() or self._sources is None:
            self._sources = describe_sources(self.runtime)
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
        )

    def _signatures(self) -> list[str]:
        signatures = [signature for stage in self.runtime.stages if (signature := stage.signature())]
        return signatures if len(signatures) <= 24 else [digest(signatures[:-8]), *signatures[-8:]]

    def plan(self, layout: list[int], earlier_settings: list[Any] | None = None, dry: bool = False) -> Plan:
        """The plan for a layout, or for one that the epoch had earlier, with other settings."""
        catalogs = {number: self.runtime.catalog(number) for number in self.runtime.sources}
        return make_plan(
            self.assembly.folded if earlier_settings is None else self.assembly.with_settings(earlier_settings),
            Layout(*layout),
            {number: Listing(catalog.known, catalog.resumable) for number, catalog in catalogs.items()},
            cores=usable_cores()
            if any(isinstance(s, Parallel) and s.workers is None for s in self.runtime.stages)
            else 1,
            earlier=earlier_settings is not None,
            dry=dry,
        )

    def bind(self, state: State, dry: bool = False, reads_on: bool = False) -> Operator:
        """The operator in which `state.position` is a position. With `reads_on`, it reads ahead into the next epoch."""
        history = History()
        for layout, settings, steps in state.history:
            plan = self.plan(layout, settings)
            readers = [
                Reader(self.runtime, plan, plan.layout, history, state.epoch, rank, layout[0])
                for rank in range(layout[0])
            ]
            for operator in [bind(plan.root, reader) for reader in readers]:
                operator.mark_delivered(span(0, min(steps, operator.count or 0)))
            history = History(history)
        plan, (worker, workers) = self.plan(state.layout, dry=dry), state.worker
        for stage in plan.stages:
            if isinstance(stage, Source) and not stage.splittable and plan.layout.lanes * workers > 1:
                raise UsageError(
                    f"{stage!r} must be read in order by one reader, and here are {plan.layout.lanes} lanes with "
                    f"{workers} DataLoader workers each. Use .parallel() in place of the workers, and "
                    ".split_by_rank(False) if each rank has a source of its own."
                )
        reader = Reader(
            self.runtime, plan, plan.layout, history, state.epoch, state.rank, state.layout[0], worker, workers
        )
        notes, following = dict(copy.deepcopy(state.notes)), _in_next_epoch if reads_on else None
        return bind(plan.root, reader._replace(loader_seed=state.loader_seed, notes=notes, following=following))

    def adopt(self, saved: State, worker: tuple[int, int] = (0, 1)) -> State:
        """The state from which this reader goes on where `saved` stopped, or a `StateError`."""
        self._check_data(saved)
        ours = self.fresh(saved.epoch, worker, saved.loader_seed)
        if not saved.begun:
            return ours
        plan = self.plan(ours.layout)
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
        if not saved.portable and (saved.layout != ours.layout or saved.rank != ours.rank):
            raise StateError(_not_portable(saved, ours, plan))
        kept = replace(saved, rank=ours.rank, settings=ours.settings, commits=ours.commits)
        operator = self.bind(replace(ours, history=saved.history if saved.layout == ours.layout else []))
        if not saved.countable:
            self._check_uncountable(saved, ours, operator)
            return (
                kept
                if saved.countable_parts
                else replace(kept, notes=upgraded_notes(saved.notes, saved.settings, plan))
            )
        if operator.countable and (saved.layout, saved.settings) == (ours.layout, ours.settings):
            return kept
        if ours.worker[1] > 1:
            raise StateError(
                "Under DataLoader workers, the middle of an epoch resumes only with the same world size, batch "
                "size and on_error: a worker does not know where the others were. .parallel() has no such limit. "
                "Between epochs, do not load the loader's state: call set_epoch."
            )
        segment = [[saved.layout, saved.settings, saved.steps]] * bool(saved.steps)
        return replace(ours, history=[*saved.history, *segment], countable=operator.countable)

    def _check_data(self, saved: State) -> None:
        """Go over to the commits and the knowledge that `saved` had, unless it does not fit."""
        runtime = self.runtime
        known, commits = runtime.known, runtime.commits.latest()
        try:
            if saved.stages == self._signatures():
                theirs: Any = {number: source[0] for number, source in zip(runtime.sources, saved.sources)}
                self._see(theirs, commits | dict(saved.commits))
            # Commits differ only if they were not taken over, and are then not what is wrong.
            if found := differences(replace(saved, commits=[]), self.fresh(saved.epoch), "in the state", "here"):
                raise StateError(
                    f"The state does not fit this pipeline: {'; '.join(found)}. Build the pipeline as it was, or "
                    f"give up the position and start the epoch afresh with set_epoch({saved.epoch})."
                )
        except ShardlineError:
            self._see(known, commits)
            raise

    def _see(self, known: dict[int, Known], commits: dict[str, str]) -> None:
        self.runtime.hold_commits(commits)
        self.runtime.limit_knowledge(known)
        self._sources = None

    def _check_uncountable(self, saved: State, ours: State, operator: Operator) -> None:
        if operator.countable:
            raise StateError("The state was saved with skipping on. Keep that on_error until this epoch ends.")
        if saved.countable_parts not in ("", operator.reader.plan.countable_parts()):
            raise StateError(
                "on_error has changed since the state was saved, and with it what can be counted. Keep the old one "
                "until this epoch ends, or skip only in stages that follow a filter."
            )
        nodes = (node for outer in operator.node.walk() if outer.kind in ("cycles", "epoch") for node in outer.walk())
        cycled, stages = [node.stage for node in nodes], [stage for stage in self.runtime.stages if stage.signature()]
        settings = zip([stage for stage in stages if stage.setting() is not None], saved.settings)
        for stage, setting in settings:
            # What came after it was counted in the old batches, and would be replayed in the new.
            free = stage is stages[-1] and operator.length is None
            if isinstance(stage, Mix):  # Positions in later cycles rest on each being as long as the first.
                drawn = [list(map(bool, mix.greatest_shares())) for mix in (stage, stage.with_setting(setting))]
                same = stage.until == "never" or (stage.until == "last" and drawn[0] == drawn[1])
                free = stage not in cycled or same
            if setting != stage.setting() and not free:
                raise StateError(
                    f"The state was saved with {stage.with_setting(setting)!r}, and here is {stage!r}. This pipeline "
                    "is not countable, so that can change only between epochs."
                )


def _in_next_epoch(reader: Reader) -> Reader:
    return reader._replace(epoch=reader.epoch + 1, history=History())


def _not_portable(saved: State, ours: State, plan: Plan) -> str:
    whose = (
        f"The state is that of rank {saved.rank} of {saved.layout[0]} ({saved.layout[1]} lanes), and this is rank "
        f"{ours.rank} of {ours.layout[0]} ({ours.layout[1]} lanes)."
    )
    if saved.loader_seed:
        return f"{whose} Without set_epoch, each rank's DataLoader workers shuffle in their own way. Call set_epoch."
    if saved.countable:
        return f"{whose} That rank had one step fewer than others. Load rank 0's state on every rank."
    return (
        f"{whose} {plan.root.promises.why_not(RESHARD) or 'It was saved with skipping on.'} As it is, each rank "
        "must load its own state, on the same world size. With torch.distributed.checkpoint, put the rank in the key: "
        '{f"data{rank}": pipeline}. If a trainer keeps only rank 0\'s, wrap it in sl.trainers.AllRanks.'
    )
