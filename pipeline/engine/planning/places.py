"""Decides which sources give only their samples' places, for Ray's workers to fetch."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from shardline.engine.planning.plan import Node

# The kinds of node that never look into a sample or at its key.
_BLIND = ("lanes", "shuffle", "batch", "mix", "interleave", "concat", "cycles", "slice", "epoch")

PLACES = "places: Ray's workers fetch the samples"


def with_places(node: Node, addressable: Collection[int], reaches: bool | None = None) -> Node:
    """The plan, with a note of what it `sends` on each source whose samples go to Ray.

    `reaches` says whether the node's items get there unseen. It is None if they do not go there at all.
    """
    if node.kind == "read" and reaches is not None:
        if node.number not in addressable:
            why = "only indexed, plain shards and loose files have places, without a join or planned groups"
        elif node.placement.on_error != "raise" and not node.promises.holes:
            why = 'a skip moves all later samples, which on_error="replace" would not'
        elif not reaches:
            why = "a stage in the caller needs the samples first"
        else:
            return replace(node, sends=PLACES)
        return replace(node, sends=f"bytes: {why}")
    if node.pool == "ray":
        reaches = True
    elif reaches and node.kind not in _BLIND:
        reaches = False
    return replace(node, inputs=tuple(with_places(each, addressable, reaches) for each in node.inputs))
