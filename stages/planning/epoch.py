"""The planner: an epoch's order, and each lane's part of it, from what is known of the data."""

from __future__ import annotations

import itertools

import numpy as np

from shardline.sources.hashing import Numbers, derive, permutation
from shardline.stages.core.context import Context
from shardline.stages.planning.dealing import Portion, deal_parts, dealt_before, share
from shardline.stages.planning.order import Blocks, Composed, Joined, Order, Runs
from shardline.stages.planning.spans import span


def order_samples(bounds: Numbers, block: int | None, shuffled: bool, context: Context) -> Order:
    """The epoch's sample numbers. Part p holds the numbers from `bounds[p]` up to `bounds[p + 1]`.

    With `block`, blocks of that many samples are shuffled, across parts; without, whole parts are.
    """
    parts, total = Runs(np.stack([bounds[:-1], bounds[1:]], axis=1)), int(bounds[-1])
    if not shuffled:
        return parts
    layout, seed = context.layout, context.common_seed("order")
    if layout.nodes == 1:
        return Blocks(total, block, seed) if block else parts.permuted(seed)
    parts, ranks = parts.permuted(_node_seed(context)), layout.world_size // layout.nodes
    edges = [dealt_before(total, node * ranks, layout.world_size) for node in range(layout.nodes + 1)]
    homes = [parts.select(span(start, stop)) for start, stop in itertools.pairwise(edges)]
    if block:
        return Joined([Composed(home, Blocks(home.size, block, derive(seed, n))) for n, home in enumerate(homes)])
    return Runs(np.concatenate([home.permuted(derive(seed, n)).rows for n, home in enumerate(homes)]))


def lane_range(total: int, context: Context) -> tuple[int, int]:
    """The positions in the epoch's order that belong to this lane."""
    count = share(total, context.seat, context.lanes)
    if context.layout.nodes == 1:
        start = dealt_before(total, context.seat, context.lanes)
    else:
        # By rank and not by seat, so that a node's lanes lie together, in the same place in every epoch.
        lanes = np.arange(context.lanes).reshape(-1, context.layout.world_size).T.ravel()
        earlier = lanes[: int(np.argmax(lanes == context.lane))]
        longer = (earlier - context.turn % context.lanes) % context.lanes < total % context.lanes
        start = len(earlier) * (total // context.lanes) + int(longer.sum())
    return start, start + count


def deal_portions(parts: int, shuffled: bool, context: Context) -> list[Portion]:
    """This reader's portions of parts whose counts are unknown."""
    layout, seat, seats = context.layout, context.seat, context.lanes
    portions = [Portion(part) for part in range(parts)]
    if layout.nodes > 1:
        ranks = layout.world_size // layout.nodes
        round_, rank = divmod(context.lane, layout.world_size)
        portions = deal_parts(_permuted(portions, _node_seed(context)), rank // ranks, layout.nodes)
        seats //= layout.nodes
        seat = (round_ * ranks + rank % ranks - context.turn) % seats
    if shuffled:
        portions = _permuted(portions, context.common_seed("order"))
    portions = deal_parts(portions, seat, seats)
    if shuffled and context.salt:
        portions = _permuted(portions, context.common_seed("salt", context.salt))
    return deal_parts(portions, context.worker_seat, context.workers)


def _node_seed(context: Context) -> int:
    return derive(context.seed, "nodes")


def _permuted(portions: list[Portion], seed: int) -> list[Portion]:
    return [portions[number] for number in permutation(len(portions), seed).tolist()]
