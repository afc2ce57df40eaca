"""The one place that decides where a stage runs, what is fused, and which promises hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from shardline import stages
from shardline.engine.planning import checks
from shardline.engine.planning.plan import Node, Placement, Plan, Pool, Step, changes_count
from shardline.engine.planning.promises import (
    EQUAL_STEPS,
    LENGTH,
    ONCE,
    POSITION,
    RESHARD,
    RESUME,
    SAME_BATCHES,
    Loss,
    Promises,
    together,
    waiver,
)
from shardline.sources.catalog import Known
from shardline.sources.errors import UsageError
from shardline.sources.hashing import derive
from shardline.stages.base.source import Files, Listed, Source
from shardline.stages.base.stage import Fallible, PipelineStage, Reordering, SampleStage, WindowStage, parts, walk
from shardline.stages.distill.augmenting import Augmenting
from shardline.stages.inputs.gather import Gather
from shardline.stages.inputs.generated import Generate, Produced
from shardline.stages.mixtures import Combination
from shardline.stages.ranks import ExpectRanks, Layout

# Beyond this many threads they would queue for the GIL: see the estimate in docs/benchmarks.md.
MOST_THREADS = 16

_AHEAD_OF_TIME = "Do it ahead of time, with .write_shards()"


class Listing(NamedTuple):
    """What listing a source has shown."""

    known: Known = "nothing"
    resumable: bool = True


def make_plan(
    pipeline: Sequence[PipelineStage],
    layout: Layout,
    listings: Mapping[int, Listing],
    *,
    cores: int = 1,
    earlier: bool = False,
    dry: bool = False,
) -> Plan:
    """The plan for these stages, whose directives are folded into their sources. A pure function.

    Args:
        listings: By the number of each `Listed` source.
        cores: What `parallel` takes if it is given no number.
        earlier: Plan an earlier part of the epoch, in which no error was skipped, to find what it delivered.
        dry: Leave out the work that keeps the count.
    """
    planner, everything, source = _Planner(layout, listings, cores, earlier, dry), walk(pipeline), pipeline[0]
    if not isinstance(source, Source):
        raise UsageError(f"{source!r} is not a source.")
    root = planner.plan(pipeline, Placement(int(source.seed), source.on_error, source.limits))
    warnings = checks.check_plan(root, everything)
    return Plan(root, everything, layout, planner.workers, warnings, dry)


class _Planner:
    """Placements go from the last stage to the source. Nodes, numbers and promises come back."""

    def __init__(self, layout: Layout, listings: Mapping[int, Listing], cores: int, earlier: bool, dry: bool) -> None:
        self._layout, self._listings, self._cores, self._earlier, self._dry = layout, listings, cores, earlier, dry
        self._numbers, self.workers = count(), 0

    def plan(self, pipeline: Sequence[Any], place: Placement) -> Node:
        """The node of the last stage."""
        *before, stage = pipeline
        place = place._replace(
            order_index=sum(earlier.signature() is not None for earlier in before),
            seed_index=sum(isinstance(earlier, Fallible) for earlier in walk(before)),
        )
        # A rank splits into its lanes at the last stage that works by lane, if none before it needs them merged.
        if not place.in_lane and stage.level == "lane" and all(inner.level != "rank" for inner in walk(pipeline)):
            share = place.share * self._layout.world_size / self._layout.lanes
            lane = self.plan(pipeline, place._replace(in_lane=True, share=share))
            return Node("lanes", stage, lane.number, place, lane.promises, (lane,))
        if isinstance(stage, Combination):
            node = self._combination(stage, place)
        elif not before:
            node = self._source(stage, next(self._numbers), place)
        else:
            node, number = self.plan(before, self._before(stage, place)), next(self._numbers)
            for index, part in enumerate(parts(stage)):
                if isinstance(part, SampleStage):
                    node = self._fused(node, self._step(stage, number, index, place), place)
                else:
                    node = self._operator(node, part, number, place)
        return replace(node, promises=node.promises.losing(loss, ONCE)) if (loss := waiver(stage)) else node

    def _before(self, stage: PipelineStage, place: Placement) -> Placement:
        """What a stage decides for those before it."""
        match stage:
            case stages.Parallel() if stage.workers != 0:
                self.workers = stage.workers or self._cores
                return place._replace(parallel=stage)
            case stages.Batch():
                parallel = None if isinstance(stage, Gather) else place.parallel
                return place._replace(demand=place.demand * stage.size, parallel=parallel)
            case stages.Pair() if place.in_lane:
                return place._replace(demand=max(place.demand * self._layout.world_size // self._layout.lanes, 2))
            case stages.EpisodeWindows():  # Every reader reads the frames as if it were alone.
                return place._replace(in_lane=True)
            case Augmenting() if place.teacher:
                raise UsageError("A sample has one stored seed, so a pipeline takes one record() or replay(), not two.")
            case Augmenting() if not self._dry:
                return place._replace(teacher=stage)
        return place

    def _source(self, source: Any, number: int, place: Placement) -> Node:
        listing, promises = self._listings.get(number, Listing()), Promises()
        if self._earlier:
            place = place._replace(on_error="raise")
        uneven = Loss(source, "can give some ranks one item more", "Add .batched(n), with n above 1 or pad=True")
        if isinstance(source, Produced):
            kind, remedy = (
                "generate" if isinstance(source, Generate) else "iterate",
                "Use sl.dataset(...).flat_map(...)",
            )
            if source.count is None or source.live:
                promises = promises.uncounted(Loss(source, "has no count", "Pass count=, unless it is live"))
            promises = promises.losing(
                Loss(source, "must be replayed", remedy), POSITION, RESHARD, SAME_BATCHES, RESUME
            )
        elif isinstance(source, Listed):
            kind = "read"
            if source.find(stages.ResampleShards):
                loss = Loss(source, "draws shards with replacement", "Use .repeat() in place of resampling")
                promises = Promises(endless=True).uncounted(loss).losing(loss, ONCE)
            elif listing.known == "nothing":
                remedy = "Index the shards (shardline index URLS), or pass counts="
                remedy = remedy if isinstance(source, stages.ListShards) else "Convert it with .write_shards()"
                promises = promises.uncounted(Loss(source, "has no counts", remedy))
            elif place.on_error != "raise" and isinstance(source, Files) and not self._dry:
                promises = promises.uncounted(_skipping(source))
            if place.on_error != "raise" and isinstance(source, Files):
                promises = promises.losing(_skipping(source), ONCE)
        else:
            raise UsageError(f"{source!r} is not a source.")
        if not (source.resumable and listing.resumable):
            promises = promises.live(source)
        if self._layout.nodes > 1:
            promises = promises.losing(Loss(source, "keeps nodes to their shards", "Leave out nodes="), SAME_BATCHES)
        node = Node(kind, source, number, place, promises if promises.endless else promises.losing(uneven, EQUAL_STEPS))
        return replace(node, kind="teacher", stage=place.teacher, inputs=(node,)) if place.teacher else node

    def _combination(self, stage: Combination, place: Placement) -> Node:
        mix = stage if isinstance(stage, stages.Mix) else None
        shares = mix.greatest_shares() if mix else [1 / len(stage.names)] * len(stage.names)
        shares = [1.0] * len(shares) if isinstance(stage, stages.Concat) else shares
        branches = []
        for pipeline, source, share in zip(stage.pipelines, stage.sources(), shares):
            inner = place._replace(
                seed=derive(place.seed, source.seed),
                on_error=place.on_error if source.on_error == "raise" else source.on_error,
                limits=source.limits,
                share=place.share * share,
                shuffled=place.shuffled or stage.shuffled,
            )
            branches.append(self.plan(pipeline, inner))
        number = next(self._numbers)
        for index, node in enumerate(branches):
            if stage.tag is not None:
                node = self._fused(node, self._step(stage, number, index, place), node.placement)
            node = replace(node, path=(place.order_index, index))
            if mix and (cycles := mix.cycles(index)) != 1:
                promises = _cycled(node.promises, cycles)
                node = Node("cycles", stages.Repeat(cycles), number, place, promises, (node,), node.path)
            branches[index] = node
        inputs = [node.promises for node in branches]
        promises = _mixed(mix, inputs) if mix else together(inputs)
        return Node(type(stage).__name__.lower(), stage, number, place, promises, tuple(branches))

    def _step(self, stage: Any, number: int, index: int, place: Placement) -> Step:
        work: Any = parts(stage)[index]
        on_error = "raise" if self._earlier or not work.skippable else stage.on_error or place.on_error
        return Step(number, index, -1 if getattr(work, "on_members", False) else place.seed_index, on_error, work)

    def _fused(self, upstream: Node, step: Step, place: Placement) -> Node:
        """`step` after `upstream`, in one node with it wherever that changes no position."""
        promises = upstream.promises
        if step.work.many:
            remedy = "Use .subset() on an index" if isinstance(step.work, stages.Select) else _AHEAD_OF_TIME
            promises = promises.uncounted(Loss(step.work, "drops or adds an unknown number of items", remedy))
        elif changes_count(step):
            promises = promises.uncounted(_skipping(step.work))
        elif self._dry:
            return upstream
        if step.on_error != "raise":
            promises = promises.losing(_skipping(step.work), ONCE)
        place = place if step.work.pooled else place._replace(parallel=None)
        node = Node("samples", step.work, step.number, place, promises, (upstream,), steps=(step,))
        if getattr(step.work, "on_members", False):
            node = replace(node, steps=(), member_steps=(step,))
        elif _same_pool(upstream, place) and not (upstream.expands and changes_count(step)):
            node = replace(
                node, inputs=upstream.inputs, steps=(*upstream.steps, step), member_steps=upstream.member_steps
            )
        elif upstream.kind == "batch" and _same_pool(samples := upstream.inputs[0], place):  # noqa: SIM102
            # Work that keeps the count can wait until the groups are formed, and then fills each batch in place.
            if samples.keeps_count and not samples.member_steps:
                node = replace(node, inputs=(replace(upstream, inputs=samples.inputs),), member_steps=samples.steps)
        return replace(node, pool=self._pool(node))

    def _pool(self, node: Node) -> Pool:
        if (parallel := node.placement.parallel) is None:
            return "caller"
        if parallel.mode != "auto":
            return parallel.mode
        in_python = any(step.work.runs_user_code or step.work.holds_gil for step in (*node.member_steps, *node.steps))
        return "processes" if in_python or self.workers > MOST_THREADS else "threads"

    def _operator(self, upstream: Node, stage: Any, number: int, place: Placement) -> Node:
        """The node of a stage that does not work sample by sample."""
        promises = upstream.promises
        known = promises.holds(LENGTH)
        if stage.signature() and any(node.kind == "batch" for node in upstream.walk()):
            promises = promises.losing(Loss(stage, "works on a rank's batches", "Batch last"), SAME_BATCHES)
        by_rank = Loss(stage, "counts each rank's items", "Leave it out, and count the steps in the loop")
        match stage:
            case ExpectRanks() if stage.world_size != self._layout.world_size and not self._earlier:
                raise UsageError(
                    f"global_batch_size was divided for a world size of {stage.world_size}, and now it is "
                    f"{self._layout.world_size}. Call from_config after torch.distributed is initialised."
                )
            case stages.Parallel() | stages.WithLength() | ExpectRanks():
                return upstream
            case stages.ToDevice():
                return upstream if self._dry else Node("device", stage, number, place, promises, (upstream,))
            case stages.Batch():
                kind = "batch"
                if known and (stage.size > 1 or stage.pad or stage.drop_last):
                    promises = promises.regaining(EQUAL_STEPS, endless=promises.endless)
            case stages.Slice():
                kind, promises = "slice", promises.losing(by_rank, SAME_BATCHES)
                promises = promises._replace(endless=promises.endless and stage.stop is None)
            case stages.WithEpoch():
                kind = "epoch"
                promises = promises.losing(by_rank, SAME_BATCHES).regaining(LENGTH, EQUAL_STEPS, endless=False)
            case stages.Repeat():
                kind, promises = "cycles", _cycled(promises, stage.epochs)
            case stages.EndTogether():
                kind, loss = "together", Loss(stage, "ends the epoch by a vote", "Leave it out of a countable pipeline")
                promises = promises.uncounted(loss, stays_endless=False).regaining(EQUAL_STEPS, endless=False)
            case Reordering():
                kind = "pair" if isinstance(stage, stages.Pair) else "shuffle"
            case WindowStage() | stages.Pack():
                kind = "window" if isinstance(stage, WindowStage) else "pack"
                promises = promises.uncounted(Loss(stage, "makes an unknown number of items", _AHEAD_OF_TIME))
            case stages.EpisodeWindows() if promises.holds(POSITION) and stage.pad and stage.step == 1:
                kind = "frames"
            case stages.EpisodeWindows():
                kind, loss = "episodes", Loss(stage, "deals whole episodes", "Use counts, pad=True and step=1")
                promises = promises.uncounted(loss, stays_endless=False)
            case _:
                kind = "generator"
                loss = Loss(
                    stage, "works on the whole stream, and must be replayed", "Write it as an sl.stages.WindowStage"
                )
                promises = promises.uncounted(loss, stays_endless=False).losing(loss, RESUME)
        return Node(kind, stage, number, place, promises, (upstream,))


def _same_pool(node: Node, place: Placement) -> bool:
    return node.kind == "samples" and node.placement.parallel is place.parallel


def _skipping(stage: Any) -> Loss:
    return Loss(stage, "may skip samples", 'Find them with shardline verify, and leave on_error at "raise"')


def _cycled(promises: Promises, cycles: int | None) -> Promises:
    if cycles is None:
        return promises.regaining(LENGTH, EQUAL_STEPS, endless=True)
    return promises._replace(endless=promises.endless and cycles > 0)


def _mixed(mix: stages.Mix, inputs: list[Promises]) -> Promises:
    lost = {name: loss for each in reversed(inputs) for name, loss in each.lost.items()}
    drawn = [each.endless for each, share in zip(inputs, mix.greatest_shares()) if share]
    promises = Promises(lost, (all if mix.until == "first" else any)(drawn) and LENGTH not in lost)
    if mix.exact:
        promises = promises.losing(Loss(mix, "fills each rank's batches", "Leave out exact="), SAME_BATCHES)
    if not mix.ends_predictably() and mix.until != "never":
        return promises.uncounted(Loss(mix, "stops drawing from a source", "Keep every weight above 0"), False)
    if promises.endless:
        return promises.regaining(EQUAL_STEPS, endless=True)
    if mix.until == "first" or mix.repeats:
        return promises.losing(Loss(mix, "can give some ranks one item more", "Add .batched(n)"), EQUAL_STEPS)
    return promises
