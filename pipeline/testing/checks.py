"""One function for each check. Its docstring is the promise, in the words of a failure's message."""

from __future__ import annotations

import pickle
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from shardline.engine.merging import merge_states
from shardline.pipeline import Pipeline
from shardline.sources.errors import ShardlineWarning, StateError, UsageError
from shardline.stages import EndTogether, Parallel, SampleStage, ToDevice, WithLength
from shardline.stages.base.stage import walk
from shardline.testing.leaks import nothing_left
from shardline.testing.subject import BrokenPromise, Step, Subject, at, same, saved


def once(subject: Subject) -> None:
    """Each sample reaches one rank once"""
    if not subject.unbroken():
        raise BrokenPromise("the pipeline is empty, so there is nothing to check")
    if not subject.splittable:
        with at("a source that is declared not to split, on 2 ranks"):
            _refuses(UsageError, lambda: subject.read(subject.build(0, 2)))
    for world_size, epoch in [(1, 0), *((size, number % 2) for number, size in enumerate(subject.world_sizes))]:
        steps = [step for rank in range(world_size) for step in subject.unbroken(rank, world_size, epoch)]
        with at(f"world size {world_size}, epoch {epoch}"):
            subject.covers(steps, epoch)


def length(subject: Subject) -> None:
    """len() is exact, and ranks take equal steps or are warned"""
    if any(isinstance(stage, WithLength) for stage in subject.build().stages):
        return
    for world_size in (1, *subject.world_sizes):
        counts = [len(subject.unbroken(rank, world_size)) for rank in range(world_size)]
        for rank, count in enumerate(counts):
            with at(f"rank {rank} of {world_size}"):
                if (declared := _length(subject.build(rank, world_size))) not in (None, count):
                    raise BrokenPromise(f"len() is {declared}, and a pass gives {count} items")
        if len(set(counts)) > 1:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", ShardlineWarning)
                subject.read(subject.build(0, world_size))
            if not any("hangs DDP" in str(warning.message) for warning in caught):
                raise BrokenPromise(f"the ranks take {counts} steps, and nothing warns of it")


def order(subject: Subject) -> None:
    """The seed and the epoch fix every item"""
    pipeline = subject.build()
    for epoch in (0, 1):
        wanted = subject.unbroken(epoch=epoch)
        with at(f"pass {epoch} of a pipeline that was built again"):
            same(subject.read(pipeline), wanted)
    # Threads cannot seed the global generators, so user code owes the same items only in processes.
    own = any(isinstance(stage, SampleStage) and stage.runs_user_code for stage in walk(pipeline.stages))
    for parallel in [Parallel(0), *[Parallel(2, "threads")] * (not own)]:
        with at(f"with {parallel!r}"):
            same(subject.read(_under(parallel, subject.build())), subject.unbroken())


def resume(subject: Subject) -> None:
    """A saved state resumes with the same items"""
    if not subject.resumable:
        with at("a pipeline that is declared not to resume"):
            _refuses(StateError, lambda: subject.build().load_state_dict(subject.states(0, 1)[1]))
        return
    for rank, world_size in [(0, 1), *((size - 1, size) for size in subject.world_sizes[:1])]:
        wanted, who = subject.unbroken(rank, world_size), f"rank {rank} of {world_size}"
        with at(f"saving on {who}"):
            *states, finished = subject.states(rank, world_size)
        for step, state in enumerate(states):
            with at(f"{who}, resumed after {step} steps"):
                same(subject.read(_loaded(subject, state, rank, world_size)), wanted[step:], step)
        with at(f"{who}, resumed after the loop"):
            following = subject.unbroken(rank, world_size, epoch=1)
            same(subject.read(_loaded(subject, finished, rank, world_size)), following)
        if (step := len(wanted) // 2) > 0:
            with at(f"{who}, resumed after {step} steps and again after one more"):
                state = _after_one(_loaded(subject, states[step], rank, world_size))
                same(subject.read(_loaded(subject, state, rank, world_size)), wanted[step + 1 :], step + 1)


def reshard(subject: Subject) -> None:
    """The ranks' merged state gives any world size the rest of the epoch once"""
    if not subject.resumable or not subject.world_sizes:
        return
    sizes = [*subject.world_sizes, 1]
    for old, new in zip(sizes, sizes[1:] + sizes[:1]):
        passes = [subject.unbroken(rank, old) for rank in range(old)]
        states, steps = [subject.states(rank, old) for rank in range(old)], len(passes[0])
        for step in sorted({1, steps // 2, steps - 1} & set(range(1, steps + 1))):
            own = [each[min(step, len(items))] for each, items in zip(states, passes)]
            if not own[0]["countable"] and not subject.can_be_dealt_afresh():
                with at(f"a pipeline that must be replayed, saved on {old} ranks and loaded on {new}"):
                    _refuses(StateError, partial(_loaded, subject, merge_states(own), 0, new))
                return
            # Rank 0's state is enough where the pipeline is countable.
            for state in [merge_states(own), *own[: own[0]["countable"]]]:
                with at(f"{step} steps on {old} ranks, and the rest on {new}"):
                    rest = [subject.read(_loaded(subject, state, rank, new)) for rank in range(new)]
                    subject.covers(item for items in (*(items[:step] for items in passes), *rest) for item in items)


def pickling(subject: Subject) -> None:
    """A pipeline pickles, before and after use"""
    pipeline = subject.build()
    for epoch, when in enumerate(["before its first pass", "after a pass"]):
        wanted = subject.unbroken(epoch=epoch)
        with at(f"pickled {when}"):
            same(subject.read(pickle.loads(pickle.dumps(pipeline))), wanted)
            subject.read(pipeline)


def early_exit(subject: Subject) -> None:
    """Leaving a loop early leaves nothing behind"""
    _leave_early(subject, subject.build())


def loader(subject: Subject) -> None:
    """Under a plain DataLoader, each sample comes once"""
    wanted = subject.unbroken()
    with at("num_workers=0"):
        same(_through_loader(subject, subject.build(), 0), wanted)
    if not subject.splittable:
        with at("a source that is declared not to split, with num_workers=2"):
            _refuses(UsageError, lambda: _through_loader(subject, subject.build(), 2))
        return
    world_size, steps = min(subject.world_sizes, default=1), []
    for rank in range(world_size):
        with at(f"rank {rank} of {world_size}, num_workers=2"):
            pipeline = subject.build(rank, world_size, epoch=0)
            steps += (given := _through_loader(subject, pipeline, 2))
            declared = None if any(isinstance(s, WithLength) for s in pipeline.stages) else _length(pipeline)
            if declared not in (None, len(given)):
                raise BrokenPromise(f"len() is {declared}, and the loader gives {len(given)} items")
    with at(f"world size {world_size}, num_workers=2"):
        subject.covers(steps)


def processes(subject: Subject) -> None:
    """Worker processes change no item, and end with the loop"""
    with at("with Parallel(2, mode='processes')"):
        _leave_early(subject, _under(Parallel(2, "processes"), subject.build()))


def _leave_early(subject: Subject, pipeline: Pipeline) -> None:
    wanted = subject.unbroken()
    if len(wanted) > 1:
        with at("a break after the first item"), nothing_left():
            for _ in pipeline:
                break
    with at("a whole pass after that"), nothing_left():
        same(subject.read(pipeline), wanted)


def _refuses(error: type[Exception], act: Callable[[], object]) -> None:
    try:
        act()
    except error:
        return
    raise BrokenPromise(f"it went on, where it should raise {error.__name__}")


def _length(pipeline: Pipeline) -> int | None:
    try:
        return len(pipeline)
    except TypeError:
        return None
    finally:
        pipeline.close()


def _loaded(subject: Subject, state: dict[str, Any], rank: int, world_size: int) -> Pipeline:
    pipeline = subject.build(rank, world_size)
    pipeline.load_state_dict(state)
    return pipeline


def _after_one(pipeline: Pipeline) -> dict[str, Any]:
    (state,) = (saved(pipeline) for _ in islice(pipeline, 1))
    pipeline.close()
    return state


def _under(parallel: Parallel, pipeline: Pipeline) -> Pipeline:
    """The pipeline with `parallel` in place of its own, or else as late as it can go."""
    stages = list(pipeline.stages)
    for number, stage in enumerate(stages):
        if isinstance(stage, Parallel):
            own = Parallel(parallel.workers, parallel.mode, stage.init, stage.prefetch)
            return Pipeline(*stages[:number], own, *stages[number + 1 :])
    if any(isinstance(stage, Parallel) for stage in walk(stages)):
        return pipeline
    late = next((n for n, stage in enumerate(stages) if isinstance(stage, (ToDevice, EndTogether))), len(stages))
    return Pipeline(*stages[:late], parallel, *stages[late:])


def _through_loader(subject: Subject, pipeline: Pipeline, workers: int) -> list[Step]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        items = DataLoader(pipeline, batch_size=None, num_workers=workers, collate_fn=_as_it_is)
        try:
            return subject.read(pipeline, items)
        except Exception as error:
            # The frames hold the loader's iterator in a cycle. The collector would take 5 s to end each worker.
            traceback.clear_frames(error.__traceback__)
            raise


def _as_it_is(item: Any) -> Any:
    return item
