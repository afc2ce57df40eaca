"""The one place that decides where a stage runs, what is fused, and which promises hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from shardline import stages
from shardline.engine.planning.assembly import check_plan
from shardline.engine.planning.plan import Node, Placement, Plan, Pool, Step, changes_count
from shardline.engine.planning.promises import POSITION, after_node, after_step, cycled, of_source
from shardline.sources.catalog import Known
from shardline.sources.errors import UsageError
from shardline.sources.hashing import derive
from shardline.stages.base.source import Files, Source
from shardline.stages.base.stage import (
    Fallible,
    PipelineStage,
    Reordering,
    SampleStage,
    WindowStage,
    is_part,
    parts,
    walk,
)
from shardline.stages.distill.augmenting import Augmenting
from shardline.stages.inputs.gather import Gather
from shardline.stages.inputs.generated import Generate, Iterate
from shardline.stages.mixtures import Combination
from shardline.stages.ranks import ExpectRanks, Layout

# Beyond this many threads they would queue for the GIL: see the estimate in docs/benchmarks.md.
MOST_THREADS = 16

# The kind of node that runs a stage: that of the first class here that it belongs to.
_KINDS = {
    Generate: "generate",
    Iterate: "iterate",
    stages.Mix: "mix",
    stages.Concat: "concat",
    Combination: "interleave",
    Source: "read",
    stages.Batch: "batch",
    stages.Pack: "pack",
    stages.Slice: "slice",
    stages.WithEpoch: "epoch",
    stages.Repeat: "cycles",
    stages.Pair: "pair",
    Reordering: "shuffle",
    WindowStage: "window",
    stages.EpisodeWindows: "episodes",
    stages.EndTogether: "together",
    stages.ToDevice: "device",
    PipelineStage: "generator",
}


class Listing(NamedTuple):
    """What listing a source has shown."""

    known: Known = "nothing"
    resumable: bool = True


def make_plan(
    pipeline: Sequence[Any],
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
    root = planner.plan(pipeline, Placement(int(source.seed), source.on_error, source.limits))
    return Plan(root, everything, layout, planner.workers, check_plan(root, everything), dry)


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
                    node = self._node(part, number, place, node)
        return node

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
        place = place._replace(on_error="raise") if self._earlier else place
        skips = place.on_error != "raise" and isinstance(source, Files) and not self._dry
        promises = of_source(source, *self._listings.get(number, Listing()), skips, self._layout.nodes)
        node = Node(_kind(source), source, number, place, promises)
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
                promises = cycled(node.promises, cycles)
                node = Node("cycles", stages.Repeat(cycles), number, place, promises, (node,), node.path)
            branches[index] = node
        return self._node(stage, number, place, *branches)

    def _step(self, stage: Any, number: int, index: int, place: Placement) -> Step:
        work: Any = parts(stage)[index]
        on_error = "raise" if self._earlier or not work.skippable else stage.on_error or place.on_error
        return Step(number, index, -1 if is_part(work, "on_members") else place.seed_index, on_error, work)

    def _fused(self, upstream: Node, step: Step, place: Placement) -> Node:
        """`step` after `upstream`, in one node with it wherever that changes no position."""
        if self._dry and not changes_count(step):
            return upstream
        promises = after_step(step.work, step.on_error != "raise", upstream.promises)
        place = place if step.work.pooled else place._replace(parallel=None)
        node = Node("samples", step.work, step.number, place, promises, (upstream,), steps=(step,))
        samples = upstream.inputs[0] if upstream.kind == "batch" else upstream
        if is_part(step.work, "on_members"):
            node = replace(node, steps=(), member_steps=(step,))
        elif samples.kind != "samples" or samples.placement.parallel is not place.parallel:
            pass
        elif samples is upstream and not (samples.expands and changes_count(step)):
            node = replace(node, inputs=samples.inputs, steps=(*samples.steps, step), member_steps=samples.member_steps)
        elif samples is not upstream and samples.keeps_count and not samples.member_steps:
            # Work that keeps the count can wait until the groups are formed, and then fills each batch in place.
            node = replace(node, inputs=(replace(upstream, inputs=samples.inputs),), member_steps=samples.steps)
        return replace(node, pool=self._pool(node))

    def _pool(self, node: Node) -> Pool:
        if (parallel := node.placement.parallel) is None:
            return "caller"
        if parallel.mode != "auto":
            return parallel.mode
        in_python = any(step.work.runs_user_code or step.work.holds_gil for step in (*node.member_steps, *node.steps))
        return "processes" if in_python or self.workers > MOST_THREADS else "threads"

    def _node(self, stage: Any, number: int, place: Placement, *inputs: Node) -> Node:
        """The node of a stage that does not work sample by sample."""
        if isinstance(stage, ExpectRanks) and stage.world_size != self._layout.world_size and not self._earlier:
            raise UsageError(
                f"global_batch_size was divided for a world size of {stage.world_size}, and now it is "
                f"{self._layout.world_size}. Call from_config after torch.distributed is initialised."
            )
        kind = _kind(stage)
        if isinstance(stage, (stages.Parallel, stages.WithLength, ExpectRanks)) or (self._dry and kind == "device"):
            return inputs[0]
        if kind == "episodes" and inputs[0].promises.holds(POSITION) and stage.pad and stage.step == 1:
            kind = "frames"
        return Node(kind, stage, number, place, after_node(kind, stage, *(node.promises for node in inputs)), inputs)


def _kind(stage: PipelineStage) -> str:
    return next(kind for base, kind in _KINDS.items() if isinstance(stage, base))
