"""Packing that fits whole samples into blocks."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardline.sources.errors import DataError
from shardline.sources.hashing import Numbers, permutation
from shardline.stages.core.context import Context
from shardline.stages.core.flow import Chunk, Chunks, Flow, Position
from shardline.stages.core.items import Items
from shardline.stages.core.stage import Upstream, check_count
from shardline.stages.core.window import Windows
from shardline.stages.planning.dealing import ENDLESS
from shardline.stages.text.fields import SAMPLES
from shardline.stages.text.packing import Document, Packing
from shardline.stages.work.apply import Apply


@dataclass(frozen=True, eq=False, repr=False)
class PackWhole(Packing):
    """Fit each `window` samples into blocks of `length` tokens, cutting none. See `Pipeline.pack`."""

    window: int = field(default=4096, kw_only=True)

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

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        return _Fitted(Apply.after(upstream(context), self, context), context, self)


class _Fitted(Windows):
    def __init__(self, documents: Flow, context: Context, stage: PackWhole) -> None:
        super().__init__(documents, context, int(stage.window))
        self._stage = stage
        if documents.count == ENDLESS:
            self.count = self.total = ENDLESS

    def arrange(self, window: Items, number: int) -> Items:
        bins = best_fit(self._stage.sizes(window.values), int(self._stage.length))
        # The fit opens its bins from the longest sample down, which would be a cycle in the training data.
        order = permutation(len(bins), self.context.own_seed(number))
        return Items.grouping([window.pick(np.sort(bins[at])) for at in order.tolist()])

    def chunks(self, at: Position) -> Chunks:
        # Blocks take several times the memory of their documents, so they are made a chunk at a time.
        with closing(super().chunks(at)) as chunks:
            for groups, after in chunks:
                yield Chunk(groups.holding([self._block(group.values) for group in groups.values]), after)

    def _block(self, documents: list[Document]) -> dict[str, Any]:
        (block,) = self._stage.blocks(self._stage.joined(documents))
        return block | {SAMPLES: [document[-1] for document in documents]}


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
