"""The one place that decides where a stage runs, what is fused, and which promises hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from shardline import stages
from shardline.engine.ordering.dealing import ENDLESS
from shardline.engine.planning.assembly import check_plan
from shardline.engine.planning.elastic import Split, below_packing, split_for_replacing, split_of
from shardline.engine.planning.places import with_places
from shardline.engine.planning.plan import Node, Placement, Plan, Pool, Step, changes_count
from shardline.engine.planning.promises import (
    LENGTH,
    POSITION,
    SAME_BATCHES,
    Promises,
    after_node,
    after_step,
    cycled,
    of_source,
)
from shardline.engine.planning.shape import Branch, Combined, Shape, branches_of, combined
from shardline.sources.catalog import Known
from shardline.sources.errors import UsageError
from shardline.sources.hashing import derive
from shardline.stages.base.source import Files, Listed, Source
from shardline.stages.base.stage import (
    Fallible,
    Part,
    PipelineStage,
    Reordering,
    SampleStage,
    WindowStage,
    is_part,
    parts,
    walk,
)
from shardline.stages.distill.augmenting import Augmenting
from shardline.stages.frames import MixedWindows
from shardline.stages.inputs.gather import Gather
from shardline.stages.inputs.generated import Generate, Iterate
from shardline.stages.mixtures import Combination
from shardline.stages.planned import is_planned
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
    MixedWindows: "mixed",
    stages.EpisodeWindows: "episodes",
    stages.EndTogether: "together",
    stages.ToDevice: "device",
    PipelineStage: "generator",
}


_PASSING_HOLES = ("shuffle", "batch", "mix", "interleave", "concat", "cycles", "slice", "epoch")
# The stages that hand a batch on without looking into it.
_PASSING_BATCHES = (
    stages.Parallel, stages.Slice, stages.Repeat, stages.WithEpoch, stages.WithLength, stages.EndTogether, ExpectRanks
)  # fmt: skip


class Listing(NamedTuple):
    """What listing a source has shown."""

    known: Known = "nothing"
    resumable: bool = True
    addressable: bool = False


def make_plan(
    pipeline: Sequence[Any],
    layout: Layout,
    listings: Mapping[int, Listing],
    *,
    cores: int = 1,
    earlier: bool = False,
    dry: bool = False,
    elastic: bool = False,
    was: Shape | None = None,
    is_present: bool = True,
) -> Plan:
    """The plan for these stages, whose directives are folded into their sources. A pure function.

    Args:
        listings: By the number of each `Listed` source.
        cores: What `parallel` takes if it is given no number.
        earlier: Plan an earlier part of the epoch, in which no error was skipped, to find what it delivered.
        dry: Leave out the work that keeps the count.
        elastic: Do within the lanes all that would depend on the world size.
        was: The shape to plan the pipeline in.
        is_present: False for the plan of a layout that the epoch had before.
    """
    everything, source = walk(pipeline), pipeline[0]
    place = Placement(int(source.seed), source.on_error, source.limits, was=was)

    def planned(split: Split | None, moves: bool) -> Plan:
        planner = _Planner(layout, listings, cores, earlier, dry, is_present and not earlier, split, moves)
        root = planner.filled(planner.plan(pipeline, place))
        if any(node.pool == "ray" for node in root.walk()) and is_present and not (earlier or dry):
            root = with_places(root, {number for number, listing in listings.items() if listing.addressable})
        return Plan(root, everything, layout, planner.workers, check_plan(root, everything), dry, moves)

    plan = planned(None, False)
    if not elastic or earlier or dry:
        return plan
    # A countable pipeline has the same global batches already.
    voted = next((node.inputs[0] for node in plan.root.walk() if node.kind == "together"), plan.root)
    if not voted.promises.holds(POSITION):
        return planned(split_of(pipeline), True)
    return planned(split, False) if (split := split_for_replacing(pipeline)) else plan


class _Planner:
    """Placements go from the last stage to the source. Nodes, numbers and promises come back.

    `split` overrules where the lanes are merged. With `elastic`, cycles are also moved below packing.
    """

    def __init__(
        self,
        layout: Layout,
        listings: Mapping[int, Listing],
        cores: int,
        earlier: bool,
        dry: bool,
        is_present: bool,
        split: Split | None,
        elastic: bool,
    ) -> None:
        self._layout, self._listings, self._cores, self._earlier, self._dry = layout, listings, cores, earlier, dry
        self._is_present, self._split, self._elastic = is_present, split, elastic
        self._numbers, self.workers = count(), 0

    def plan(self, pipeline: Sequence[Any], place: Placement) -> Node:
        """The node of the last stage."""
        *before, stage = pipeline
        # Later stages keep their seeds when a mixture before them has lost or gained a source.
        then = combined(place.was) if before and not self._is_present and _has_changed(pipeline[0], place.was) else None
        place = place._replace(
            order_index=sum(earlier.signature() is not None for earlier in before),
            seed_index=sum(isinstance(s, Fallible) for s in walk(before[bool(then) :]))
            + (then[0].fallible if then else 0),
            has_copies=isinstance(pipeline[0], Listed) and bool(pipeline[0].find(stages.RepeatSamples)),
        )
        chosen = self._split is not None and not place.address and self._split.stages == len(pipeline)
        # A rank splits into its lanes at the last stage that works by lane, if none before it needs them merged.
        by_lane = stage.level == "lane" and not (place.in_groups and before)
        if not place.in_lane and (chosen or (by_lane and all(s.level != "rank" for s in walk(pipeline)))):
            return self._lanes(pipeline, place, self._split if chosen else None)
        if isinstance(stage, Combination):
            node = self._combination(stage, place)
        elif not before:
            node = self._source(stage, next(self._numbers), place)
        else:
            node, number = self.plan(before, self._before(stage, place)), next(self._numbers)
            for index, part in enumerate(parts(stage)):
                if isinstance(part, SampleStage) and (
                    place.in_groups or (is_planned(stage) and is_part(part, "on_members"))
                ):
                    node = self._on_members(node, self._step(stage, number, index, place), place)
                elif isinstance(part, SampleStage):
                    node = self._fused(node, self._step(stage, number, index, place), place)
                else:
                    node = self._node(part, number, place, node)
            # A batch fills its own holes, and is itself one if all its samples were bad.
            node = self.filled(node, stage) if isinstance(stage, stages.Batch) or is_planned(stage) else node
        return node

    def _lanes(self, pipeline: Sequence[Any], place: Placement, split: Split | None) -> Node:
        inner = place._replace(in_lane=True, share=place.share * self._layout.world_size / self._layout.lanes)
        lane = self.plan(pipeline, inner)
        if split is None:
            return Node("lanes", pipeline[-1], lane.number, place, lane.promises, (lane,))
        lane = self.filled(lane)
        if split.cycles is not None and not lane.promises.endless:
            lane = self._cycles(stages.Repeat(), lane.number, inner._replace(order_index=-1), lane)
        keeps_turns = split.keeps_turns and not lane.promises.holds(LENGTH)
        promises = lane.promises.regaining(SAME_BATCHES, batched=False)
        node = Node("lanes", pipeline[-1], lane.number, place, promises, (lane,))
        return replace(node, keeps_turns=keeps_turns, whole_rounds=split.ends_with_first)

    def filled(self, node: Node, stage: Any = None) -> Node:
        """The node, without holes."""
        if not node.promises.holes:
            return node
        return Node("fill", stage, node.number, node.placement, after_node("fill", stage, node.promises), (node,))

    def _closed_up(self, node: Node) -> Node:
        """The node without holes, for a stage that loses the count anyway. A repeat would gain nothing there."""
        return replace(self.filled(node), kind="close") if node.promises.holes else node

    def _cycles(
        self, stage: stages.Repeat, number: int, place: Placement, node: Node, path: tuple[int, ...] = ()
    ) -> Node:
        """`node` in cycles that no stage of the user's stands for."""

        def wrap(inner: Node) -> Node:
            return Node("cycles", stage, number, place, cycled(inner.promises, stage.epochs), (inner,))

        if self._elastic and (packed := below_packing(node, wrap)):
            return replace(packed, promises=cycled(node.promises, stage.epochs))
        return replace(wrap(node), path=path)

    def _before(self, stage: PipelineStage, place: Placement) -> Placement:
        """What a stage decides for those before it."""
        if isinstance(stage, stages.ToDevice) or not isinstance(stage, _PASSING_BATCHES):
            place = place._replace(device=stage if isinstance(stage, stages.ToDevice) else None)
        match stage:
            case _ if is_planned(stage):
                return place._replace(in_groups=True)
            case stages.Parallel() if stage.workers != 0:
                self.workers = stage.workers or self._cores
                return place._replace(parallel=stage)
            case stages.Batch():
                parallel = None if isinstance(stage, Gather) else place.parallel
                return place._replace(demand=place.demand * stage.size, parallel=parallel)
            case stages.Pair() if place.in_lane:
                return place._replace(demand=max(place.demand * self._layout.world_size // self._layout.lanes, 2))
            case stages.Repeat() if stage.epochs is None:
                return place._replace(cycled=True)
            case stages.EpisodeWindows():  # Every reader reads the frames as if it were alone.
                return place._replace(in_lane=True)
            case Augmenting() if place.teacher:
                raise UsageError("A sample has one stored seed, so a pipeline takes one record() or replay(), not two.")
            case Augmenting() if not self._dry:
                return place._replace(teacher=stage)
        return place

    def _source(self, source: Any, number: int, place: Placement) -> Node:
        place = place._replace(on_error="raise") if self._earlier else place
        on_error = place.on_error if isinstance(source, Files) and not self._dry else "raise"
        promises = of_source(source, *self._listings.get(number, Listing())[:2], on_error, self._layout.nodes)
        if place.teacher and place.on_error == "replace":
            raise UsageError('A teacher\'s store has a record for each sample, so on_error cannot be "replace". Skip.')
        edition = place.was[2][1] if place.was and place.was[2][0] == "data" else None
        node = Node(_kind(source), source, number, place, promises, edition=edition)
        return replace(node, kind="teacher", stage=place.teacher, inputs=(node,)) if place.teacher else node

    def _combination(self, stage: Combination, place: Placement) -> Node:
        mix = stage if isinstance(stage, stages.Mix) else None
        shares = mix.greatest_shares() if mix else [1 / len(stage.names)] * len(stage.names)
        shares = [1.0] * len(shares) if isinstance(stage, stages.Concat) else shares
        then = branches_of(place.was) or [Branch(name, slot, None, False, []) for slot, name in enumerate(stage.names)]
        known, branches = {branch.name: branch for branch in then}, {}
        for name, pipeline, source, share in zip(stage.names, stage.pipelines, stage.sources(), shares):
            inner = place._replace(
                seed=derive(place.seed, source.seed),
                on_error=place.on_error if source.on_error == "raise" else source.on_error,
                limits=source.limits,
                share=place.share * share,
                shuffled=place.shuffled or stage.shuffled,
                address=f"{place.address}{known[name].slot if name in known else 'new'}.",
                was=known[name].shape if name in known else None,
                device=place.device if stage.tag is None and not (mix and mix.by) else None,
                cycled=place.cycled or bool(mix and mix.until == "never"),
            )
            branches[name] = self.plan(pipeline, inner)
        number, inputs = next(self._numbers), []
        own = _as_it_was(mix, place.was) if mix and tuple(known) != stage.names else stage
        for index, branch in enumerate(then):
            path, address = (place.order_index, branch.slot), f"{place.address}{branch.slot}."
            if (node := branches.get(branch.name)) is None:
                absent = Promises(endless=branch.total == ENDLESS)
                absent = absent if branch.countable else absent.uncounted(own, "has lost a source", "Put it back")
                inputs.append(Node("absent", branch[2:4], number, place._replace(address=address), absent, path=path))
                continue
            if stage.tag is not None:
                node = self._fused(
                    node, self._step(stage, number, stage.names.index(branch.name), place), node.placement
                )
            node = replace(node, path=path)
            if isinstance(own, stages.Mix) and (cycles := own.cycles(index)) != 1:
                node = self._cycles(stages.Repeat(cycles), number, place._replace(address=address), node, path)
            inputs.append(node)
        return replace(self._node(own, number, place, *inputs), slots=tuple(branch.slot for branch in then))

    def _step(self, stage: Any, number: int, index: int, place: Placement) -> Step:
        work: Any = parts(stage)[index]
        on_error = "raise" if self._earlier or not work.skippable else stage.on_error or place.on_error
        if on_error == "replace" and (work.many or (isinstance(work, Part) and not is_planned(stage))):
            on_error = "skip"  # No count is kept that a repeat could save.
        seed_index = -1 if is_part(work, "on_members") else place.seed_index
        return Step(number, index, seed_index, on_error, work, place.order_index)

    def _fused(self, upstream: Node, step: Step, place: Placement) -> Node:
        """`step` after `upstream`, in one node with it wherever that changes no position."""
        if self._dry and not changes_count(step):
            return upstream
        owner = step.work.owner if isinstance(step.work, Part) else None
        if step.work.many or not (isinstance(owner, (type(None), stages.Batch, Combination)) or is_planned(owner)):
            upstream = self._closed_up(upstream)
        step = step._replace(gets_holes=upstream.promises.holes)
        promises = after_step(step.work, step.on_error, upstream.promises)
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

    def _on_members(self, upstream: Node, step: Step, place: Placement) -> Node:
        """`step` on each member of the planned groups, in one node with the others that come before the collate."""
        if self._dry and not changes_count(step):
            return upstream
        step = step._replace(gets_holes=upstream.promises.holes)
        promises = after_step(step.work, step.on_error, upstream.promises)
        inputs = upstream.inputs if upstream.kind == "samples" else (upstream,)
        node = Node("samples", step.work, step.number, place, promises, inputs)
        node = replace(node, member_steps=(*upstream.member_steps, step))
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
        if isinstance(stage, ExpectRanks) and stage.world_size != self._layout.world_size and self._is_present:
            raise UsageError(
                f"global_batch_size was divided for a world size of {stage.world_size}, and now it is "
                f"{self._layout.world_size}. Call from_config after torch.distributed is initialised."
            )
        kind = "sizes" if isinstance(stage, stages.Mix) and stage.by is not None else _kind(stage)
        if isinstance(stage, (stages.Parallel, stages.WithLength, ExpectRanks)) or (self._dry and kind == "device"):
            return inputs[0]
        if place.in_groups:  # A shuffle, which the source's plan takes in.
            return inputs[0]
        if kind in ("episodes", "mixed") and inputs[0].promises.holes:
            raise UsageError('on_error="replace" would put another frame in the place of a bad one. Let it raise.')
        if kind not in _PASSING_HOLES:
            inputs = tuple(map(self._closed_up if kind in ("window", "pack", "generator") else self.filled, inputs))
        if kind == "cycles" and self._elastic and below_packing(inputs[0], lambda inner: inner):
            packed = self._cycles(stage, number, place, inputs[0])
            return replace(packed, promises=after_node(kind, stage, inputs[0].promises))
        if kind == "batch" and self._split and self._split.ends_with_first and not place.in_lane:
            stage = replace(stage, drop_last=True, pad=False)
        if kind == "episodes" and inputs[0].promises.holds(POSITION) and stage.keeps_count:
            kind = "frames"
        promises = after_node(kind, stage, *(node.promises for node in inputs))
        if (
            kind == "epoch" and self._elastic and inputs[0].promises.holds(SAME_BATCHES)
        ):  # The lanes cycle, not the rank.
            promises = promises.regaining(SAME_BATCHES)
        return Node(kind, stage, number, place, promises, inputs)


def _kind(stage: PipelineStage) -> str:
    return next(kind for base, kind in _KINDS.items() if isinstance(stage, base))


def _has_changed(source: Any, was: Shape | None) -> bool:
    """Whether a combination, or one within it, has other pipelines than it had."""
    then = branches_of(was)
    if not then or tuple(branch.name for branch in then) != source.names:
        return bool(then)
    return any(_has_changed(pipeline[0], branch.shape) for pipeline, branch in zip(source.pipelines, then))


def _as_it_was(mix: stages.Mix, was: Shape) -> stages.Mix:
    """The mixture with the names, weights and repeats that it had. A pipeline that is gone stands as a mock."""
    own, present = Combined(*was[2][1:]), dict(zip(mix.names, mix.pipelines))
    names = tuple(branch.name for branch in branches_of(was))
    pipelines = tuple(present.get(name, (stages.Mock(None, 0),)) for name in names)
    repeats = tuple(own.repeats) if own.repeats else None
    blank = replace(mix, names=names, pipelines=pipelines, repeats=repeats, schedule=((0, None),), exact=None)
    return blank.with_setting(own.setting)
