"""`Pipeline`: a list of stages that is also an `IterableDataset` with an epoch and a position."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from multiprocessing.context import get_spawning_popen
from typing import Any, TextIO, TypeVar

import numpy as np
from torch.utils.data import IterableDataset

from shardline.adapters import hooks
from shardline.engine import pickling
from shardline.engine.accounting import Consumed, report
from shardline.engine.consensus import identity
from shardline.engine.planning.assembly import Assembly
from shardline.engine.planning.explain import explain
from shardline.engine.planning.promises import LENGTH, POSITION
from shardline.engine.progress import Progress
from shardline.engine.running.counters import column
from shardline.engine.state import State
from shardline.fluent.core import CoreMethods
from shardline.fluent.distill import DistillMethods
from shardline.fluent.media import MediaMethods
from shardline.fluent.tables import TableMethods
from shardline.fluent.text import TextMethods
from shardline.sources.errors import UsageError
from shardline.stages.base.arguments import check_count
from shardline.stages.base.items import Items
from shardline.stages.base.stage import PipelineStage
from shardline.stages.launchers import distributed
from shardline.stages.samples import Compose
from shardline.stats import Stats

Self = TypeVar("Self", bound="Pipeline")


class Pipeline(CoreMethods, TableMethods, TextMethods, MediaMethods, DistillMethods, IterableDataset[Any]):
    """Stages, from a source to batches. Each fluent method returns a new pipeline with one more.

    Building one does no I/O and starts no thread. Iterate over it directly, or give it to a DataLoader.

    >>> from shardline.stages import Batch, Decode, ListShards, Shuffle, ToTuple
    >>> urls = "data/train-{0000..0003}.tar"
    >>> pipeline = sl.Pipeline(ListShards(urls), Shuffle(100), Decode(), ToTuple(["cls"]), Batch(64))
    >>> len(pipeline)
    4
    """

    batch_sampler = None  # Lightning reads it from whatever has a `sampler`.

    def __init__(self, *stages: PipelineStage) -> None:
        self._progress = Progress(Assembly(stages), identity())

    def compose(self: Self, *stages: PipelineStage | Callable[[Iterator[Any]], Iterable[Any]]) -> Self:
        """Append stages, or functions from an iterator of items to another, such as generators.

        A function runs in the caller's thread, and a resume replays the epoch through it. An
        `sl.stages.WindowStage` needs no replay.

        >>> def pairs(items):
        ...     yield from zip(items, items)
        >>> list(sl.mock(1, 4).compose(pairs))
        [(1, 1), (1, 1)]
        """
        added = (stage if isinstance(stage, PipelineStage) else Compose(stage) for stage in stages)
        longer, progress = object.__new__(type(self)), self._progress
        assembly = Assembly((*progress.assembly.given, *added))
        longer._progress = Progress(assembly, progress.name, commits=progress.commits)
        longer._progress.mailbox.post_epoch(self.epoch, progress.mailbox.epoch_was_set)
        longer._progress.loaded = progress.loaded
        return longer

    @property
    def stages(self) -> tuple[PipelineStage, ...]:
        """The stages, the implied ones too."""
        return self._progress.assembly.shown

    def __repr__(self) -> str:
        return "Pipeline(\n" + "".join(f"    {stage!r},\n" for stage in self.stages) + ")"

    def __iter__(self) -> Iterator[Any]:
        return hooks.iterate(self._progress)

    def __copy__(self: Self) -> Self:
        return self.compose()

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """The items that this rank gets in a whole epoch. Raises `TypeError` if that is not known."""
        progress = self._progress
        hooks.before_length(progress)
        if progress.assembly.declared is not None:
            return hooks.checked_length(progress.assembly.declared)
        state = progress.driver.fresh(self.epoch)
        progress.compare_with_other_ranks(state)
        operator = progress.driver.bind(state)
        if operator.length is None:
            why = "It is endless." if operator.count else operator.node.promises.why_not(LENGTH)
            raise TypeError(
                f"This pipeline has no length. {why} Or set one after batching, with .with_epoch(n) or .with_length(n)."
            )
        return hooks.checked_length(operator.length, operator.total, state.layout[0])

    @property
    def epoch(self) -> int:
        """The epoch of the next pass. It advances when a pass delivers its last item."""
        return self._progress.mailbox.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, in DataLoader workers too. A position loaded in it is kept."""
        check_count("The epoch", epoch, 0)
        hooks.set_epoch(self._progress, int(epoch))
        if distributed():  # Under DataLoader workers, this is all that the training process calls.
            self._progress.compare_with_other_ranks(self._progress.driver.fresh(self.epoch))

    @property
    def sampler(self: Self) -> Self:
        """The pipeline itself. Lightning and many training scripts call `loader.sampler.set_epoch`."""
        return self

    def state_dict(self) -> dict[str, Any]:
        """What the consumer has received so far, as a small dict of plain JSON.

        >>> pipeline = sl.shards("data/train-{0000..0003}.tar").shuffle(100).batched(64)
        >>> first = next(iter(pipeline))
        >>> state = pipeline.state_dict()
        >>> pipeline.load_state_dict(state)
        >>> sum(1 for _ in pipeline)
        3
        """
        return hooks.state(self._progress).to_json()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Make the next pass go on from a saved state. Raises `StateError`, with what differs, if it cannot.

        With `strict=False`, the data may have changed: a mixture of a dict may have gained or lost sources, a source
        may have further files after its old ones, and a subset may drop more keys. A warning says what has changed.
        If the data is the same, what the pass reads again is not compared with what it was, so if a filter, a
        tokenizer or a generator has changed, samples that were then in a window may be lost or repeated.
        """
        hooks.load(self._progress, State.from_json(state_dict), strict)

    def consumed(self, state_dict: Mapping[str, Any] | None = None) -> dict[str, Consumed]:
        """The `samples`, `tokens` and `passes` that this rank has consumed of each source, in all epochs and resumes.

        With a merged state, or that of `AllRanks`, they are those of all ranks. A source goes by its names in the
        mixtures around it, joined by slashes. Tokens are counted by `pack` and `bucket`.

        >>> both = sl.mix({"a": sl.mock([1, 2, 3], 4), "b": sl.mock([4], 8)}).pack(10)
        >>> blocks = list(both)
        >>> both.consumed()["a"]
        Consumed(samples=4, tokens=12, passes=1.0)
        """
        state: Any = self.state_dict() if state_dict is None else state_dict
        saved = State.from_json(state["ranks"][0] if "ranks" in state else state)
        return report(saved.consumed, self._progress.driver.names.values())

    def skip(self, steps: int) -> None:
        """Make the next pass start `steps` later than it would, without reading or decoding them."""
        check_count("steps", steps, 0)
        progress = self._progress
        start = progress.next_start(progress.driver)
        operator = progress.driver.bind(start)
        if not operator.countable:
            raise UsageError(f"Only a countable pipeline can skip steps. {operator.node.promises.why_not(POSITION)}")
        steps = start.steps + int(steps)
        progress.load(replace(start, steps=steps, position=steps, countable=True))

    def keys(self, step: int, *, epoch: int | None = None, rank: int | None = None, workers: int = 0) -> list[Any]:
        """The keys of the samples in one step, from the index alone.

        Args:
            step: Counted from 0 in an epoch that ran unbroken, or was resumed on the same lanes and batch size.
            epoch: By default, that of the next pass.
            rank: By default, this one.
            workers: The DataLoader's `num_workers`, if one read the pipeline, after `set_epoch`.

        >>> pipeline = sl.shards("data/train-{0000..0003}.tar").shuffle(100).batched(8)
        >>> pipeline.keys(0, epoch=0) == next(iter(pipeline))["__key__"]
        True
        """
        check_count("step", step, 0)
        driver, workers = self._progress.driver, max(workers, 1)
        state = driver.fresh(self.epoch if epoch is None else epoch, (step % workers, workers))
        if rank is not None and not 0 <= rank < state.layout[0]:
            raise UsageError(f"Rank {rank} does not exist in a world of size {state.layout[0]}. Pass world_size=.")
        operator = driver.bind(replace(state, rank=state.rank if rank is None else rank), dry=True)
        if not operator.countable:
            raise UsageError(
                f"Only a countable pipeline knows its keys ahead. {operator.node.promises.why_not(POSITION)}"
            )
        if step // workers >= (operator.count or 0):
            raise UsageError(f"The epoch has no step {step}.")
        with operator.open(step // workers) as stream:
            addresses = _addresses(stream.take(1))
        return [
            key
            for (catalog, part), same in groupby(addresses, lambda address: address[:2])
            for key in catalog.keys(part, np.array([row for _, _, row in same]))
        ]

    @property
    def skipped(self) -> int:
        """How many samples `on_error` has let go, in this process and its DataLoader workers.

        A shard whose count is unknown counts as one.
        """
        return int(column(self._progress.counts(), "skips").sum())

    def explain(self, file: TextIO | None = None) -> None:
        """Print the plan: where each stage runs, what is fused, and which promises hold. It reads no sample.

        For each promise that is lost, it names the stage that cost it and the remedy.

        >>> sl.shards("data/train-0000.tar").select(bool).batched(8).explain()
        World size 1, lanes 1.
        ...
          no   The length is known [1]
        ...
        [1] Select(bool) drops or adds an unknown number of items. Use .subset() on an index, or .where() on a table.
        ...
        """
        driver = self._progress.driver
        operator = driver.bind(driver.fresh(self.epoch))
        print(explain(operator.reader.plan, driver.assembly.ranks, operator.total), file=file)

    def stats(self) -> Stats:
        """What each stage has done so far, in this process and its workers. Print it to see the bottleneck.

        >>> pipeline = sl.shards("data/train-{0000..0003}.tar").decode(jpg=None).batched(64)
        >>> batches = list(pipeline)
        >>> [stage.items for stage in pipeline.stats().stages]
        [256, 256, 4]
        """
        return Stats.of(self._progress)

    def close(self) -> None:
        """End the workers and connections that are kept between epochs. The pipeline stays usable.

        Leaving a loop early, or dropping the pipeline, does the same.
        """
        self._progress.close()

    def __getstate__(self) -> dict[str, Any]:
        progress = self._progress
        stages, ranks = progress.assembly.given, progress.assembly.ranks
        if ranks.group is not None or (get_spawning_popen() is not None and distributed()):
            stages = (*(stage for stage in stages if not isinstance(stage, type(ranks))), ranks.pinned())
        known = progress.driver.runtime.known
        return {
            "stages": pickling.dumps(stages),
            "rest": (progress.name, progress.mailbox, progress.loaded, known),
            "commits": progress.commits,
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        name, mailbox, loaded, known = pickled["rest"]
        self._progress = Progress(Assembly(pickling.loads(*pickled["stages"])), name, mailbox, pickled.get("commits"))
        self._progress.loaded, self._progress.driver.runtime.known = loaded, known


def assembly_of(pipeline: Pipeline) -> Assembly:
    """A pipeline's stages, for code in this package that builds on them."""
    return pipeline._progress.assembly


def inherit_commits(combined: Pipeline, parts: Iterable[Pipeline]) -> None:
    """Hold each branch on the Hub where one of the parts holds it."""
    combined._progress.commits.held = {k: v for part in parts for k, v in part._progress.commits.latest().items()}


def _addresses(items: Items) -> list[Any]:
    """The (catalog, part, row) of each sample in some dry items, however they are grouped."""
    return [
        address for value in items.values for address in (_addresses(value) if isinstance(value, Items) else [value])
    ]
