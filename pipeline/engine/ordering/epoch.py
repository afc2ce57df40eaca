"""An epoch's order, and each lane's part of it, from what is known of the data."""

from __future__ import annotations

import itertools
from functools import lru_cache

import numpy as np

from shardline.engine.ordering.dealing import Portion, WholeParts, deal_parts, dealt_before, share
from shardline.engine.ordering.order import Blocks, Composed, Joined, Order, Runs
from shardline.engine.ordering.spans import span
from shardline.sources.hashing import Numbers, derive, permutation
from shardline.stages.ranks import Layout


def order_samples(bounds: Numbers, block: int | None, layout: Layout, seed: int | None, node_seed: int) -> Order:
    """The epoch's sample numbers. Part p holds the numbers from `bounds[p]` up to `bounds[p + 1]`.

    With `block`, blocks of that many samples are shuffled, across parts; without, whole parts are. Without `seed`,
    nothing is. `node_seed` assigns the parts to the nodes, and is the same in every epoch.
    """
    parts, total = Runs(np.stack([bounds[:-1], bounds[1:]], axis=1)), int(bounds[-1])
    if seed is None:
        return parts
    if layout.nodes == 1:
        return Blocks(total, block, seed) if block else parts.permuted(seed)
    parts, ranks = parts.permuted(node_seed), layout.world_size // layout.nodes
    edges = [dealt_before(total, node * ranks, layout.world_size) for node in range(layout.nodes + 1)]
    homes = [parts.select(span(start, stop)) for start, stop in itertools.pairwise(edges)]
    if block:
        return Joined([Composed(home, Blocks(home.size, block, derive(seed, n))) for n, home in enumerate(homes)])
    return Runs(np.concatenate([home.permuted(derive(seed, n)).rows for n, home in enumerate(homes)]))


def lane_range(total: int, layout: Layout, lane: int, lanes: int, rotation: int) -> tuple[int, int]:
    """The stretch of the epoch's order that belongs to a lane. Lane number `rotation` has the first."""
    index = (lane - rotation) % lanes
    if layout.nodes == 1:
        start = dealt_before(total, index, lanes)
    else:
        # By rank, without rotation, so that a node's lanes lie together, at the same positions in every epoch.
        by_rank = np.arange(lanes).reshape(-1, layout.world_size).T.ravel()
        earlier = by_rank[: int(np.argmax(by_rank == lane))]
        longer = (earlier - rotation % lanes) % lanes < total % lanes
        start = len(earlier) * (total // lanes) + int(longer.sum())
    return start, start + share(total, index, lanes)


def lane_portions(
    parts: int, layout: Layout, lane: int, rotation: int, seed: int | None, node_seed: int
) -> list[Portion]:
    """A lane's portions of parts whose counts are unknown. The seeds are those of `order_samples`."""
    if layout.nodes == 1:
        return deal_parts(WholeParts(order_parts(parts, seed)), (lane - rotation) % layout.lanes, layout.lanes)
    ranks, (round_, rank) = layout.world_size // layout.nodes, divmod(lane, layout.world_size)
    portions = deal_parts(WholeParts(order_parts(parts, node_seed)), rank // ranks, layout.nodes)
    index, lanes = round_ * ranks + rank % ranks, layout.lanes // layout.nodes
    return deal_parts(portions if seed is None else permuted(portions, seed), (index - rotation) % lanes, lanes)


@lru_cache(256)
def order_parts(parts: int, seed: int | None) -> Numbers:
    """The epoch's order of parts whose counts are unknown. Every lane asks for it, so it must not be changed."""
    return np.arange(parts) if seed is None else permutation(parts, seed)


def permuted(portions: list[Portion], seed: int) -> list[Portion]:
    """The portions in a random order."""
    return [portions[number] for number in permutation(len(portions), seed).tolist()]
