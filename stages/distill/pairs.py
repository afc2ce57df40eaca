"""Pairing the neighbours in a lane, whose order is the same on any world size and batch size."""

from __future__ import annotations

from dataclasses import dataclass

from shardline.sources.errors import UsageError
from shardline.stages.base.items import Items, as_list, describe
from shardline.stages.base.stage import Reordering
from shardline.stages.distill.augmenting import RecordTeacher, ReplayTeacher
from shardline.stages.distill.checksum import checksum
from shardline.stages.distill.tags import tag_of


def partner_check(key: object) -> int:
    """What is stored of a sample's partner."""
    return checksum(str(key), 0)


@dataclass(frozen=True, eq=False, repr=False)
class Pair(Reordering):
    """Turn samples 2j and 2j + 1 of each lane into (a, b) and (b, a). An odd one out is its own partner.

    It follows `augmented`. After a replay it reads in the order of the recorded epoch, and checks each pair.
    """

    augmented: RecordTeacher | ReplayTeacher

    def __post_init__(self) -> None:
        object.__setattr__(self, "window", 32)

    def __repr__(self) -> str:
        return "Pair()"

    def signature(self) -> str:
        return "Pair"

    def arrange(self, window: Items, seed: int) -> Items:
        values, tags = as_list(window.values), list(map(tag_of, window.labels))
        others = [min(own ^ 1, len(tags) - 1) for own in range(len(tags))]
        paired = [tag._replace(partner=(tags[other].key, tags[other].seed)) for tag, other in zip(tags, others)]
        for tag in paired if isinstance(self.augmented, ReplayTeacher) else ():
            if tag.checks[1] != partner_check(tag.partner[0]):
                raise UsageError(
                    f"The recorded pairs cannot be restored: {describe(tag)} now lies beside {tag.partner[0]!r}, "
                    f"with which it was not mixed. {tag.unpaired}"
                )
        pairs = [(value, values[other]) for value, other in zip(values, others)]
        return Items(pairs, window.seeds, paired, window.own_ids)
