"""A plan: a tree of nodes that says where each stage runs, with what it is fused, and from which seeds it draws."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from shardline.engine.planning.promises import LENGTH, POSITION, Promises
from shardline.sources.hashing import digest
from shardline.sources.limits import Limits
from shardline.stages.base.arguments import OnError
from shardline.stages.base.stage import PipelineStage, SampleStage, is_part
from shardline.stages.batch import Batch, Collate
from shardline.stages.device import ToDevice
from shardline.stages.distill.augmenting import Augmenting
from shardline.stages.mixtures import Mix
from shardline.stages.parallel import Parallel
from shardline.stages.planned import is_planned
from shardline.stages.ranks import Layout
from shardline.stages.samples import Select

Pool = Literal["caller", "threads", "processes", "ray"]


class Placement(NamedTuple):
    """What the later stages, and the mixtures around it, decide for a stage.

    Attributes:
        order_index: How many earlier stages fix the order. It sets the seeds of this stage's order apart.
        seed_index: How many earlier stages work on samples. It sets this stage's seeds for a sample apart.
        in_lane: Whether the stage runs in each lane apart, and not on the rank's merged lanes.
        parallel: The stage whose pool covers this one.
        demand: How many items the later stages take for each one that they give.
        share: The fraction of the look-ahead budget that it gets, as one of several lanes or mixed sources.
        shuffled: Whether a mixture around it is shuffled.
        teacher: The later stage that gives the samples their stored seeds.
        address: The slots of the pipelines that lead here through the mixtures around it.
        was: The shape that its pipeline is to be planned in, if that is not simply the present one.
        cycled: Whether its items come round for ever.
        has_copies: Whether its source repeats samples on neighbouring lanes.
        device: The `to_device` that gets this stage's items with nothing having looked into them.
        in_groups: Whether its samples travel in the groups that a later stage has planned.
    """

    seed: int
    on_error: OnError
    limits: Limits
    order_index: int = 0
    seed_index: int = 0
    in_lane: bool = False
    parallel: Parallel | None = None
    demand: int = 1
    share: float = 1.0
    shuffled: bool = False
    teacher: Augmenting | None = None
    address: str = ""
    was: Any = None
    cycled: bool = False
    has_copies: bool = False
    device: ToDevice | None = None
    in_groups: bool = False


class Step(NamedTuple):
    """Per-sample work: `work`, which is part number `part` of the stage with this `number`."""

    number: int
    part: int
    seed_index: int
    on_error: OnError
    work: SampleStage
    order_index: int = 0
    gets_holes: bool = False

    @property
    def leaves_holes(self) -> bool:
        """Whether a sample that fails keeps its place, as a `HOLE`."""
        return self.on_error == "replace" or is_part(self.work, "leaves_holes")


@dataclass(frozen=True)
class Node:
    """One operator of a plan.

    Attributes:
        kind: Names the operator that runs it.
        number: The stage's identity: its index in `Plan.stages`. A stage that is used twice has two.
        path: Is added to the path from which this node's seeds, and those of its inputs, are derived.
        steps: For the kind "samples": the fused work on each item.
        member_steps: If the items are groups, the work that is first done on their members.
        pool: Where those steps run.
        slots: For a combination: what stands for each input in seeds and in records.
        edition: For a source: that of the data, if it is not simply the present one.
        keeps_turns: For lanes: whether one that has ended goes on giving holes.
        whole_rounds: For such lanes: whether they stop before the first round that would have a hole.
        sends: For a source whose samples go to Ray: whether as places or as bytes, and why.
    """

    kind: str
    stage: Any
    number: int
    placement: Placement
    promises: Promises
    inputs: tuple[Node, ...] = ()
    path: tuple[int, ...] = ()
    steps: tuple[Step, ...] = ()
    member_steps: tuple[Step, ...] = ()
    pool: Pool = "caller"
    slots: tuple[int, ...] = ()
    edition: Any = None
    keeps_turns: bool = False
    whole_rounds: bool = False
    sends: str = ""

    @cached_property
    def name(self) -> str:
        """Tells it from the other nodes that keep a position, on any layout, and whatever maps are added."""
        index = next((step.order_index for step in self.steps if step.work.many), self.placement.order_index)
        return f"{self.placement.address}{self.kind}{index}"

    @cached_property
    def holds_items(self) -> bool:
        """Whether it can be between two items that it has made of the same input."""
        return self.kind in ("shuffle", "window", "pair", "pack") or any(
            step.work.many and not isinstance(step.work, Select) for step in self.steps
        )

    @cached_property
    def has_absent(self) -> bool:
        """Whether the holes of a source that is gone can reach it."""
        return self.kind == "absent" or any(node.has_absent for node in self.inputs)

    @cached_property
    def keeps_absent_places(self) -> bool:
        """Whether there are such holes, and each lies where the source's item lay."""
        plain = ("absent", "mix", "interleave", "concat", "lanes", "shuffle", "cycles", "samples", "slice", "epoch")
        inner = all(node.keeps_absent_places for node in self.inputs if node.has_absent)
        return self.has_absent and self.kind in plain and self.keeps_count and inner

    @cached_property
    def first_in_batch(self) -> int:
        """From which of the member steps on nothing but the default collate looks at the images."""
        owner = self.steps[0].work.owner if self.steps and isinstance(self.steps[0].work, Collate) else None
        if not (type(owner) is Batch or is_planned(owner)) or owner.collate is not None:  # type: ignore[union-attr]
            return len(self.member_steps)
        return max((n + 1 for n, step in enumerate(self.member_steps) if step.work.reads_images), default=0)

    @cached_property
    def leaves_unfinished(self) -> bool:
        """Whether its batches' images go on as bytes, a quarter of the size, for `to_device` to normalise."""
        device, steps = self.placement.device, self.member_steps[self.first_in_batch :]
        if device is None or len(self.steps) != 1 or any(isinstance(step.work, Augmenting) for step in steps):
            return False
        gives_floats = any(decoder.float_images for step in steps for decoder in step.work.chosen_decoders().values())
        return gives_floats and (self.pool in ("processes", "ray") or not device.is_cpu)

    def walk(self) -> Iterator[Node]:
        """Every node that leads to this one, and then itself."""
        for node in self.inputs:
            yield from node.walk()
        yield self

    @property
    def numbers(self) -> slice:
        """Those of the stages from its first source up to its own."""
        return slice(next(self.walk()).number, self.number + 1)

    @property
    def divides_among_workers(self) -> bool:
        """Whether it can give a DataLoader worker a span of its items. If not, the span is cut from all of them."""
        return self.kind in ("read", "generate", "teacher", "lanes", "samples", "shuffle", "epoch", "device")

    @property
    def expands(self) -> bool:
        """Whether one of its steps can make any number of items from one."""
        return any(step.work.many for step in self.steps)

    @property
    def keeps_count(self) -> bool:
        """Whether its steps give exactly one item for each."""
        return not any(map(changes_count, (*self.member_steps, *self.steps)))


def changes_count(step: Step) -> bool:
    """Whether the step can drop or add items."""
    return step.work.many or (step.on_error != "raise" and not step.leaves_holes)


@dataclass(frozen=True)
class Plan:
    """How a pipeline runs on one layout. A `dry` plan gives where its samples lie, and reads none.

    Attributes:
        elastic: Whether everything that is not countable is done within the lanes.
        data: Tells the plans of data that has changed since from each other, and from those of the present data.
    """

    root: Node
    stages: list[PipelineStage]
    layout: Layout
    workers: int
    warnings: list[str]
    dry: bool
    elastic: bool = False
    data: str = ""

    def of_data(self, data: str) -> Plan:
        """The plan with that `data`."""
        return replace(self, data=data)

    @cached_property
    def by_name(self) -> dict[str, Node]:
        """The nodes that hold items or count cycles."""
        return {node.name: node for node in self.root.walk() if node.holds_items or node.kind in ("cycles", "epoch")}

    def structure(self) -> list[tuple[str, bool]]:
        """The nodes that fix the order, and whether each is in the lanes."""
        return [
            (n.name, n.placement.in_lane)
            for n in self.root.walk()
            if n.kind not in ("samples", "fill", "close", "lanes")
        ]

    def mixture_index(self, node: Node) -> int:
        """Which of the plan's mixtures this is. Unlike its number, that stays when a `map` is added at a resume."""
        return sum(isinstance(stage, Mix) for stage in self.stages[: node.number])

    def countable_parts(self) -> str:
        """A digest of what can be counted within, as far as positions and orders rest on it. `on_error` changes it."""
        plain = (
            "read",
            "teacher",
            "samples",
            "fill",
            "close",
            "device",
            "lanes" * (self.layout.lanes == self.layout.world_size),
        )
        replayed = {id(inner) for node in self.root.walk() if node.kind == "generator" for inner in node.walk()}
        nodes = [node for node in self.root.walk() if node.kind not in plain and id(node) not in replayed]
        dealing = [node for node in nodes if node.kind in ("mix", "interleave", "concat", "cycles", "epoch")]
        lengths = [upstream.promises.holds(LENGTH) for node in dealing for upstream in node.inputs]
        return digest([[node.promises.holds(POSITION) for node in nodes], lengths])[:6]

    def numbers_in(self, *pools: Pool) -> set[int]:
        """The stages that have work in these pools."""
        nodes = [node for node in self.root.walk() if node.pool in pools]
        return {step.number for node in nodes for step in (*node.member_steps, *node.steps)}
