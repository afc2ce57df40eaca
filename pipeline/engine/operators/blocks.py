"""Cuts a stream of documents into blocks of tokens."""

from __future__ import annotations

from functools import partial

import numpy as np

from shardline.engine.operators.base import Input, Operator, as_check
from shardline.engine.operators.reader import Reader
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import NOTHING, After, Chunk, Chunks, Position
from shardline.sources.hashing import Numbers, Seeds, spread
from shardline.stages.base.items import Items
from shardline.stages.text import Pack
from shardline.stages.text.packing import Tokens

_CHUNK_TOKENS = 1 << 17


class Blocks(Operator):
    """A position is [upstream's before the open document, its tokens given], and a check of it if there is one."""

    def __init__(self, node: Node, reader: Reader, documents: Input) -> None:
        super().__init__(node, reader, documents(reader), keeps_count=False)

    def chunks(self, at: Position) -> Chunks:
        position, given, *saved = at or (None, 0)
        stage, cutter = self.node.stage, _Cutter(self.node.stage)
        with self.upstream.open(position) as stream:
            while chunk := stream.pull():
                sizes = stage.sizes(chunk.items.values)
                checks = spread(chunk.items.ids, sizes) * (sizes > 0)
                if given and (given >= sizes[0] or saved not in ([], [as_check(checks[0])])):
                    break
                yield from cutter.cut(chunk, sizes, checks, given) if sizes.any() else [Chunk.empty(len(sizes))]
                given = 0
            if given:
                raise self.changed(f"the document of which {stage!r} had given {given} tokens")
            if stage.last == "pad" and (last := cutter.rest()):
                yield Chunk(last, lambda _: [stream.mark(), 0])


class _Cutter:
    """Holds the tokens that do not fill a block yet.

    A block takes its label and its seed from its first token, and its id from all its documents, so none of
    them depends on where chunks end.
    """

    def __init__(self, stage: Pack) -> None:
        self._stage, self._length = stage, int(stage.length)
        self._runs: list[Tokens] = []
        self._held, self._first = 0, NOTHING

    def cut(self, chunk: Chunk, sizes: Numbers, checks: Seeds, given: int) -> Chunks:
        """The blocks that end in these documents, of which the first `given` tokens are left out."""
        length, ends = self._length, np.cumsum(sizes)
        run, total = self._stage.joined(chunk.items.values), int(ends[-1])
        step, start = max(_CHUNK_TOKENS // length, 1) * length, given
        while self._held + total - start >= length:
            edges = np.arange(start - self._held, min(start - self._held + step, total) + 1, length)
            blocks = self._stage.blocks(Tokens.join([*self._runs, run.part(start, int(edges[-1]))]))
            items = self._identify(chunk.items, ends, sizes, checks, edges.clip(0))
            self._runs, self._held, start = [], 0, int(edges[-1])
            yield Chunk(items.holding(blocks), partial(_after, chunk.after, ends, checks, edges))
        if start < total:
            self._first = self._identify(chunk.items, ends, sizes, checks, np.array([start, total]))
            self._runs.append(run.part(start))
            self._held += total - start

    def _identify(self, documents: Items, ends: Numbers, sizes: Numbers, checks: Seeds, edges: Numbers) -> Items:
        """The seeds, labels and ids of the blocks between these tokens. The first goes on from what is held."""
        firsts, lasts = np.searchsorted(ends, edges[:-1], "right"), np.searchsorted(ends, edges[1:])
        owners, sums = documents.pick(firsts), np.concatenate([np.zeros(1, np.uint64), np.cumsum(checks)])
        seeds = spread(owners.seeds, edges[:-1] - (ends - sizes)[firsts])
        items = Items([None] * len(firsts), seeds, owners.labels, sums[lasts + 1] - sums[firsts])
        if self._held:
            self._first.ids[:] += items.ids[:1]
            return Items.join([self._first, items[1:]])
        return items

    def rest(self) -> Items | None:
        """The last block, padded, if any token is left."""
        return self._first.holding(self._stage.blocks(Tokens.join(self._runs))) if self._held else None


def _after(after: After, ends: Numbers, checks: Seeds, edges: Numbers, taken: int) -> Position:
    edge = int(edges[taken])
    number = int(np.searchsorted(ends, edge))
    if edge == ends[number]:
        return [after(number + 1), 0]
    return [after(number), edge - int(ends[number - 1] if number else 0), as_check(checks[number])]
