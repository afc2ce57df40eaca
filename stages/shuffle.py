"""Shuffling within a window."""

from __future__ import annotations

from dataclasses import dataclass

from shardline.sources.hashing import Numbers, permutation
from shardline.stages.core.context import Context
from shardline.stages.core.flow import Flow, Position
from shardline.stages.core.items import Items
from shardline.stages.core.stage import PipelineStage, Upstream, check_count
from shardline.stages.core.window import Windows
from shardline.stages.planning.spans import Spans, members, singles, span, union, within


@dataclass(frozen=True, eq=False, repr=False)
class Shuffle(PipelineStage):
    """Permute each `size` items of a lane. See `Pipeline.shuffle`."""

    size: int

    level = "lane"
    takes_span = True

    def __post_init__(self) -> None:
        check_count("The shuffle size", self.size)

    def signature(self) -> str:
        return f"Shuffle({self.size})"

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        return _Shuffled(upstream(context), context, int(self.size))


class _Shuffled(Windows):
    def __init__(self, upstream: Flow, context: Context, size: int) -> None:
        super().__init__(upstream, context, size)
        self.like(upstream)

    def _order(self, count: int, number: int) -> Numbers:
        return permutation(count, self.context.own_seed(number))

    def arrange(self, window: Items, number: int) -> Items:
        return window.pick(self._order(len(window), number))

    def seek(self, taken: int) -> Position:
        number, given = divmod(taken, self.size)
        return [taken, number, 0] if taken == self.count else [number * self.size, number, given]

    def retire(self, taken: Spans) -> None:
        whole = [
            span(-(-start // self.size) * self.size, stop // self.size * self.size) for start, stop in taken.tolist()
        ]
        partly = []
        for number in {edge // self.size for edge in taken.ravel().tolist() if edge % self.size}:
            start = number * self.size
            count = min(self.size, (self.count or 0) - start)
            partly.append(singles(start + self._order(count, number)[members(within(taken, start, start + count))]))
        self.upstream.retire(union(whole + partly))
