"""Packing that fits whole samples into blocks."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardline.sources.errors import DataError
from shardline.sources.hashing import Numbers, permutation
from shardline.stages.base.arguments import check_count
from shardline.stages.base.buffers import Work
from shardline.stages.base.items import Items
from shardline.stages.base.stage import Part, PipelineStage, WindowStage
from shardline.stages.text.fields import SAMPLES
from shardline.stages.text.packing import Document, Packing


@dataclass(frozen=True, eq=False, repr=False)
class PackWhole(Packing, WindowStage):
    """Fit each `window` samples into blocks of `length` tokens, cutting none. See `Pipeline.pack`."""

    window: int = field(default=4096, kw_only=True)

    level = "either"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("window", self.window)

    def signature(self) -> str:
        return f"PackWhole({self.length}, bos={self.bos}, eos={self.eos}, window={self.window})"

    def document(self, sample: Mapping[str, Any]) -> Document:
        """The columns, followed by a dict of the sample's other fields."""
        columns = super().document(sample)
        size = len(columns[0]) + self.added
        if size > self.length:
            raise DataError(
                f"it takes {size:,} tokens, and a block holds {self.length:,}. Use longer blocks, or shorten or "
                "split such samples first"
            )
        if not size:
            raise DataError("it has no token, so it would have no place in a block")
        return (*columns, {name: value for name, value in sample.items() if name not in self.fills})

    def parts(self) -> tuple[PipelineStage, ...]:
        return *super().parts(), _Blocks(self)

    def arrange(self, window: Items, seed: int) -> Items:
        bins = best_fit(self.sizes(window.values), int(self.length))
        # The fit opens its bins from the longest sample down, which would be a cycle in the training data.
        return Items.grouping([window.pick(np.sort(bins[at])) for at in permutation(len(bins), seed).tolist()])


class _Blocks(Part):
    """Turns each bin into its block. That takes several times the memory, so it waits until the block is due."""

    pooled = skippable = False

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        stage = self.owner
        return [stage.blocks(stage.joined(g.values))[0] | {SAMPLES: [each[-1] for each in g.values]} for g in values]


def best_fit(sizes: Numbers, capacity: int) -> list[list[int]]:
    """The numbers of the items in each bin. From the largest down, each goes where it leaves the least room."""
    bins: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    order = np.argsort(-sizes, kind="stable")
    for number, size in zip(order.tolist(), sizes[order].tolist()):
        at = bisect_left(rooms, (size, 0))
        if at < len(rooms):
            room, chosen = rooms.pop(at)
        else:
            room, chosen = capacity, len(bins)
            bins.append([])
        bins[chosen].append(number)
        if room > size:
            insort(rooms, (room - size, chosen))
    return bins
