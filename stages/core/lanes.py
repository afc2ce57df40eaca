"""A rank's lanes, merged.

Lane l belongs to rank l mod the world size, and a rank takes from its lanes in turn. So after any
whole number of rounds, all ranks together have taken the same samples on any world size.
"""

from __future__ import annotations

from dataclasses import dataclass

from shardline.stages.core.context import Context
from shardline.stages.core.flow import Chunks, Flow, Position
from shardline.stages.core.stage import Upstream
from shardline.stages.core.turns import in_turn
from shardline.stages.planning.dealing import share
from shardline.stages.planning.spans import Spans, measure, span, union


@dataclass
class _Delivery:
    """What one rank of an earlier layout took from its lanes, until it is traced to the sources."""

    context: Context
    lanes: Flow
    taken: Spans
    traced: bool = False


class Merged(Flow):
    """The lanes of `context`'s rank, each bound by `upstream`."""

    def __init__(self, upstream: Upstream, context: Context) -> None:
        self._context, self._name = context, f"{context.name}:lanes"
        self._lanes, self._offset = _bind(upstream, context), 0
        earlier = context.past.before(self._name, context.generation)
        if earlier and not earlier[-1][0].traced:
            if self._continues(earlier[-1]):
                self._offset = sum(measure(delivery.taken) for delivery in earlier[-1]) // context.lanes
            else:
                for delivery in earlier[-1]:
                    delivery.lanes.retire(delivery.taken)
                    delivery.traced = True
                self._lanes = _bind(upstream, context)
        self.like(self._lanes)
        if self._offset and self.length is not None and self.total is not None:
            self.count, self.total = self.length - self._offset, self.total - self._offset * context.lanes

    def _continues(self, deliveries: list[_Delivery]) -> bool:
        """Whether the same lanes can simply go on, which keeps the order."""
        now, then = self._context, deliveries[0].context
        taken = sum(measure(delivery.taken) for delivery in deliveries)
        return (
            self._lanes.countable
            and now.layout.lanes == then.layout.lanes
            and (now.layout == then.layout or now.layout.nodes == then.layout.nodes == 1)
            and now.turn == then.turn == 0
            and now.settings_before == then.settings_before
            and taken % now.lanes == 0
            and all(
                delivery.taken.tolist() == span(0, share(taken, delivery.context.lane, then.lanes)).tolist()
                for delivery in deliveries
            )
        )

    def chunks(self, at: Position) -> Chunks:
        return self._lanes.open((at or 0) + self._offset if self.countable else at).rest()

    def retire(self, taken: Spans) -> None:
        context, taken = self._context, union([span(0, self._offset), taken + self._offset])
        context.past.add(self._name, context.generation, _Delivery(context, self._lanes, taken))


def _bind(upstream: Upstream, rank: Context) -> Flow:
    lanes = rank.layout.lanes
    mine = [rank.but(lane=lane, lanes=lanes) for lane in range(rank.lane, lanes, rank.lanes)]
    if rank.workers > 1 and len(mine) > 1 and not rank.span:
        # Each lane would deal to the workers by itself, and their sums must be the rank's deal.
        count = _bind(upstream, rank.alone()).length
        rank = rank if count is None else rank.but(span=rank.piece(count))
    if rank.span:
        mine.sort(key=lambda lane: lane.seat)
        mine = [
            lane.but(span=tuple(share(edge, seat, len(mine)) for edge in rank.span)) for seat, lane in enumerate(mine)
        ]
    return in_turn([upstream(lane) for lane in mine])
