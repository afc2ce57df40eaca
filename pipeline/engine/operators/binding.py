"""Binds a plan's nodes to a reader."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from shardline.engine.operators import batches, blocks, delivery, epochs, frames, generators, lanes, mixture, teacher
from shardline.engine.operators.absent import Absent
from shardline.engine.operators.base import Operator
from shardline.engine.operators.by_size import BySize
from shardline.engine.operators.mixed_frames import MixedStretches
from shardline.engine.operators.reader import Reader
from shardline.engine.operators.remnants import after_remnants
from shardline.engine.operators.replacing import CloseUp, Fill
from shardline.engine.operators.samples import Samples
from shardline.engine.operators.source import Read
from shardline.engine.operators.windows import Windows
from shardline.engine.ordering.carry import ADDED
from shardline.engine.planning.plan import Node

# Each takes the node, the reader, and an `Input` for each of the node's inputs.
OPERATORS: dict[str, Callable[..., Operator]] = {
    "read": Read,
    "generate": generators.Generated,
    "iterate": generators.Generated,
    "generator": generators.Generated,
    "mix": mixture.Mixture,
    "interleave": lanes.interleave,
    "concat": lanes.Concatenated,
    "sizes": BySize,
    "absent": Absent,
    "fill": Fill,
    "close": CloseUp,
    "lanes": lanes.Lanes,
    "samples": Samples,
    "shuffle": Windows,
    "window": Windows,
    "batch": batches.Groups,
    "pack": blocks.Blocks,
    "slice": epochs.sliced,
    "cycles": epochs.Cycles,
    "epoch": epochs.FixedEpoch,
    "frames": frames.Stretches,
    "mixed": MixedStretches,
    "episodes": frames.DealtEpisodes,
    "teacher": teacher.Tagged,
    "pair": teacher.pairs,
    "together": delivery.Together,
    "device": delivery.OnDevice,
}


def bind(node: Node, reader: Reader) -> Operator:
    """The operator that gives `reader` its items of `node`."""
    if node.path:
        reader = reader._replace(path=reader.path + node.path)
    if reader.carry and node.placement.address in reader.carry.facts.get(ADDED, ()):
        reader = reader._replace(carry=None)
    if reader.span and not node.divides_among_workers:
        return epochs.Cut(node, reader, bind_alone(node, reader.alone()), *reader.span)
    if reader.carry and node.holds_items and node.kind != "pack":  # What `pack` holds goes back to its input.
        return after_remnants(node, reader, partial(bind_alone, node))
    return bind_alone(node, reader)


def bind_alone(node: Node, reader: Reader) -> Operator:
    """The node's own operator, for a reader whose path leads to it."""
    return OPERATORS[node.kind](node, reader, *(partial(bind, upstream) for upstream in node.inputs))
