"""Turns a state into the flow that goes on from it, on this rank and this worker."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from shardline.engine.assembly import Assembly
from shardline.engine.state import State, describe_sources, differences, reads
from shardline.sources.errors import StateError, UsageError
from shardline.sources.hashing import digest
from shardline.stages.core.binding import bind
from shardline.stages.core.context import Context, Layout
from shardline.stages.core.flow import Flow
from shardline.stages.core.past import Past
from shardline.stages.core.runtime import Runtime
from shardline.stages.planning.spans import span
from shardline.stages.reading.read import Read
from shardline.stages.reading.source import Source


class Driver:
    """One pipeline in one process. It lists the data when first asked, and reads no sample itself."""

    def __init__(self, assembly: Assembly) -> None:
        self.assembly, self.runtime = assembly, Runtime(assembly.bound)
        self._sources: list[list[str]] | None = None

    def fresh(self, epoch: int, worker: tuple[int, int] = (0, 1), salt: int = 0) -> State:
        """The state at the start of an epoch."""
        rank, layout = self.assembly.ranks.find()
        if self._sources is None:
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
            salt=salt,
        )

    def _signatures(self) -> list[str]:
        signatures = [signature for stage in self.runtime.stages if (signature := stage.signature())]
        return signatures if len(signatures) <= 24 else [digest(signatures[:-8]), *signatures[-8:]]

    def bind(self, state: State, **changes: Any) -> tuple[Flow, Context]:
        """The flow in which `state.position` is a position. `changes` alter its context."""
        source, past = self.assembly.source, Past()
        common = Context(
            self.runtime,
            group=self.assembly.ranks.group,
            seed=state.seed,
            epoch=state.epoch,
            past=past,
            on_error=source.on_error,
            limits=source.limits,
        )
        for generation, (layout, settings, steps) in enumerate(state.history):
            stages, world_size = self.assembly.with_settings(settings), layout[0]
            earlier = common.but(layout=Layout(*layout), lanes=world_size, generation=generation, strict=True)
            for flow in [bind(stages, earlier.but(lane=rank)) for rank in range(world_size)]:
                flow.retire(span(0, min(steps, flow.count or 0)))
        context = common.but(
            layout=Layout(*state.layout),
            lane=state.rank,
            lanes=state.layout[0],
            worker=state.worker[0],
            workers=state.worker[1],
            salt=state.salt,
            generation=len(state.history),
            notes=dict(copy.deepcopy(state.notes)),
            **changes,
        )
        for stage in self.runtime.stages:
            if isinstance(stage, Source) and not stage.splittable and context.layout.lanes * context.workers > 1:
                raise UsageError(
                    f"{stage!r} must be read in order by one reader, and here are {context.layout.lanes} lanes with "
                    f"{context.workers} DataLoader workers each. Use .parallel() in place of the workers, and "
                    ".split_by_rank(False) if each rank has a source of its own."
                )
        return bind(self.assembly.bound, context), context

    def adopt(self, saved: State, worker: tuple[int, int] = (0, 1)) -> State:
        """The state from which this reader goes on where `saved` stopped, or a `StateError`."""
        self._check_data(saved)
        ours = self.fresh(saved.epoch, worker, saved.salt)
        if not saved.begun:
            return ours
        self._check_rereadable()
        if saved.worker != ours.worker:
            raise StateError(
                f"The state is from the middle of an epoch of DataLoader worker {saved.worker[0]} of "
                f"{saved.worker[1]}, and this is {ours.worker[0]} of {ours.worker[1]}. Save and load the state of a "
                "StatefulDataLoader with the same num_workers, or use .parallel() in place of the workers."
            )
        if not saved.portable and (saved.layout != ours.layout or saved.rank != ours.rank):
            raise StateError(_not_portable(saved, ours))
        kept = replace(saved, rank=ours.rank, settings=ours.settings)
        flow = self.bind(replace(ours, history=saved.history if saved.layout == ours.layout else []))[0]
        if not saved.countable:
            self._check_uncountable(saved, ours, flow)
            return kept
        if flow.countable and (saved.layout, saved.settings) == (ours.layout, ours.settings):
            return kept
        if ours.worker[1] > 1:
            raise StateError(
                "Under DataLoader workers, the middle of an epoch resumes only with the same world size, batch "
                "size and on_error: a worker does not know where the others were. .parallel() has no such limit. "
                "Between epochs, do not load the loader's state: call set_epoch."
            )
        segment = [[saved.layout, saved.settings, saved.steps]] * bool(saved.steps)
        return replace(ours, history=[*saved.history, *segment], countable=flow.countable)

    def _check_data(self, saved: State) -> None:
        before = self.runtime.known
        if saved.stages == self._signatures():
            known: Any = {
                self.runtime.number(read): source[0] for read, source in zip(reads(self.runtime), saved.sources)
            }
            self.runtime.limit_knowledge(known)
            self._sources = None
        if found := differences(saved, self.fresh(saved.epoch), "in the state", "here"):
            self.runtime.limit_knowledge(before)
            self._sources = None
            raise StateError(
                f"The state does not fit this pipeline: {'; '.join(found)}. Build the pipeline as it was, or "
                f"give up the position and start the epoch afresh with set_epoch({saved.epoch})."
            )

    def _check_rereadable(self) -> None:
        for stage in self.runtime.stages:
            if (isinstance(stage, Source) and not stage.resumable) or (
                isinstance(stage, Read) and not self.runtime.catalog(stage).resumable
            ):
                raise StateError(
                    f"{stage!r} is live: what it gave cannot be had again, so the middle of an epoch cannot be "
                    "resumed. Restore the epoch alone, with set_epoch."
                )

    def _check_uncountable(self, saved: State, ours: State, flow: Flow) -> None:
        if flow.countable:
            raise StateError("The state was saved with skipping on. Keep that on_error until this epoch ends.")
        stages = [stage for stage in self.runtime.stages if stage.signature()]
        settings = zip([stage for stage in stages if stage.setting() is not None], saved.settings)
        for stage, setting in settings:
            # What came after it was counted in the old batches, and would be replayed in the new.
            free = stage.keeps_notes or (stage is stages[-1] and flow.length is None)
            if setting != stage.setting() and not free:
                raise StateError(
                    f"The state was saved with {stage.with_setting(setting)!r}, and here is {stage!r}. This pipeline "
                    "is not countable, so that can change only between epochs."
                )


def _not_portable(saved: State, ours: State) -> str:
    whose = (
        f"The state is that of rank {saved.rank} of {saved.layout[0]} ({saved.layout[1]} lanes), and this is rank "
        f"{ours.rank} of {ours.layout[0]} ({ours.layout[1]} lanes)."
    )
    if saved.salt:
        return f"{whose} Without set_epoch, each rank's DataLoader workers shuffle in their own way. Call set_epoch."
    if saved.countable:
        return f"{whose} That rank had one step fewer than others. Load rank 0's state on every rank."
    return (
        f"{whose} The pipeline is not countable (no index, a filter, skipping or packing), so each rank must load "
        "its own state, on the same world size. With torch.distributed.checkpoint, put the rank in the key: "
        '{f"data{rank}": pipeline}. With Lightning or Accelerate, wrap it in sl.trainers.AllRanks.'
    )
