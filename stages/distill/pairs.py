"""Pairing the neighbours in a lane, whose order is the same on any world size and batch size."""

from __future__ import annotations

from dataclasses import dataclass

from shardline.sources.errors import UsageError
from shardline.stages.core.context import Context
from shardline.stages.core.cut import Cut
from shardline.stages.core.flow import Flow, Position
from shardline.stages.core.items import Items, as_list, describe
from shardline.stages.core.stage import PipelineStage, Upstream
from shardline.stages.core.window import Windows
from shardline.stages.distill.augmenting import RecordTeacher, ReplayTeacher
from shardline.stages.distill.checksum import checksum
from shardline.stages.distill.tags import tag_of
from shardline.stages.planning.spans import Spans

_WINDOW = 32


def partner_check(key: object) -> int:
    """What is stored of a sample's partner."""
    return checksum(str(key), 0)


@dataclass(frozen=True, eq=False, repr=False)
class Pair(PipelineStage):
    """Turn samples 2j and 2j + 1 of each lane into (a, b) and (b, a). An odd one out is its own partner.

    It follows `augmented`. After a replay it reads in the order of the recorded epoch, and checks each pair.
    """

    augmented: RecordTeacher | ReplayTeacher

    level = "lane"

    def __repr__(self) -> str:
        return "Pair()"

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        # Each of a rank's lanes works ahead by itself, on decoded samples.
        context = context.but(demand=max(context.demand * context.layout.world_size // context.lanes, 2))
        if isinstance(self.augmented, ReplayTeacher) and self.augmented.cycle:
            context = context.but(epoch=context.epoch % self.augmented.cycle, following=None)
        whole = _Pairs(upstream(context.alone()), context, self)
        if context.workers == 1:
            return whole
        if whole.length is None:
            return _Pairs(upstream(context), context, self)
        return Cut(whole, context, *context.piece(whole.length))


class _Pairs(Windows):
    def __init__(self, upstream: Flow, context: Context, stage: Pair) -> None:
        super().__init__(upstream, context, _WINDOW)
        self.like(upstream)
        self._augmented = stage.augmented

    def seek(self, taken: int) -> Position:
        return [taken - taken % _WINDOW, *divmod(taken, _WINDOW)]

    def retire(self, taken: Spans) -> None:
        self.upstream.retire(taken)

    def arrange(self, window: Items, number: int) -> Items:
        if self.context.dry:
            return window
        values, tags = as_list(window.values), list(map(tag_of, window.labels))
        others = [min(own ^ 1, len(tags) - 1) for own in range(len(tags))]
        paired = [tag._replace(partner=(tags[other].key, tags[other].seed)) for tag, other in zip(tags, others)]
        if isinstance(replay := self._augmented, ReplayTeacher):
            for tag in paired:
                if tag.checks[1] != partner_check(tag.partner[0]):
                    records = replay.records(self.context)
                    raise UsageError(
                        f"The pairs of {records.name} cannot be restored: {describe(tag)} now lies beside "
                        f"{tag.partner[0]!r}, with which it was not mixed. Pairs are neighbours in a lane, so read as "
                        f"the recording did: {records.facts.order}. Here lanes={self.context.layout.lanes} and "
                        f"seed={self.context.seed}. Without counts, the DataLoader's workers must match too."
                    )
        return Items([(value, values[other]) for value, other in zip(values, others)], window.seeds, paired)
