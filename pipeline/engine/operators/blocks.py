"""Cuts a stream of documents into blocks of tokens."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardline.engine.operators.base import Input, Operator, as_check, leave
from shardline.engine.operators.epochs import warn_of_padded_cycles
from shardline.engine.operators.reader import Reader
from shardline.engine.operators.remnants import after_remnants
from shardline.engine.ordering.carry import Leftovers
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import NOTHING, After, Chunk, Chunks, Position, held, holding
from shardline.sources.hashing import Numbers, Seeds, spread
from shardline.stages.base.credits import with_tokens
from shardline.stages.base.items import HOLE, Items, as_list
from shardline.stages.text import Pack
from shardline.stages.text.fields import DOCUMENTS
from shardline.stages.text.packing import Document, Tokens, names_of

_CHUNK_TOKENS = 1 << 17


class _Tail(NamedTuple):
    """A document of which an earlier layout has given some tokens."""

    document: Document
    given: int


class Blocks(Operator):
    """A position is [upstream's before the open document, its tokens given].

    If one is open, a check of it follows, and what `holding` adds.
    """

    def __init__(self, node: Node, reader: Reader, documents: Input) -> None:
        super().__init__(node, reader, after_remnants(node, reader, documents), keeps_count=False)

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return [(self.upstream, at and at[0])]

    def leave(self, at: Position, left: Leftovers) -> None:
        if not (at and at[1]):
            return super().leave(at, left)
        at, count, beyond = held(at)
        self.leave_held(at, count, left)
        return leave(self.upstream, beyond, left)

    def held_at(self, at: Position) -> Items:
        position, given, *saved = at
        with self.upstream.open(position) as stream:
            document = self._measured(stream.pull(1), given, saved)[0].items
        return document.holding([_Tail(document.values[0], given)])

    def _measured(self, chunk: Chunk | None, given: int, saved: list[str]) -> tuple[Chunk, Numbers, Seeds, int]:
        """The documents, their sizes and checks, and the tokens that are given of the first."""
        skipped = 0
        if chunk and isinstance(tail := chunk.items.values[0], _Tail):  # Each comes in a chunk of its own.
            chunk, skipped = chunk._replace(items=chunk.items.holding([tail.document])), tail.given
        if chunk:
            sizes = self.node.stage.sizes(chunk.items.values)
            checks = spread(chunk.items.ids, sizes) * (sizes > 0)
            if not given or (given < sizes[0] and saved in ([], [as_check(checks[0])])):
                return chunk, sizes, checks, given or skipped
        raise self.changed(f"the document of which {self.node.stage!r} had given {given} tokens")

    def chunks(self, at: Position) -> Chunks:
        position, given, *saved = held(at)[0] if at else (None, 0)
        stage, cutter, blocks = self.node.stage, _Cutter(self.node.stage), 0
        with self.upstream.open(position) as stream:
            while (pulled := stream.pull()) or given:
                chunk, sizes, checks, given = self._measured(pulled and self._present(pulled, given), given, saved)
                for made in cutter.cut(chunk, sizes, checks, given) if sizes.any() else [Chunk.empty(len(sizes))]:
                    blocks += len(made.items)
                    yield made
                given = 0
            if stage.last == "pad" and (last := cutter.rest()):
                if not at and not self.reader.carry:
                    warn_of_padded_cycles(self.node, self.reader, blocks + 1)
                yield Chunk(last, lambda _: [stream.mark(), 0])

    def _present(self, chunk: Chunk, given: int) -> Chunk | None:
        """The hole of an absent source counts as an empty document."""
        if not self.node.has_absent:
            return chunk
        empty = tuple(fills[:0] for fills in self.node.stage.fills.values())
        values = [empty if value is HOLE else value for value in chunk.items.values]
        return None if given and values[0] is empty else chunk._replace(items=chunk.items.holding(values))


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
        run.begins[given] = True
        step, start = max(_CHUNK_TOKENS // length, 1) * length, given
        while self._held + total - start >= length:
            edges = np.arange(start - self._held, min(start - self._held + step, total) + 1, length)
            blocks = self._stage.blocks(Tokens.join([*self._runs, run.part(start, int(edges[-1]))]))
            items = self._identify(chunk.items, ends, sizes, checks, edges.clip(start))
            self._runs, self._held, start = [], 0, int(edges[-1])
            yield Chunk(self._named(items, blocks), partial(_after, chunk.after, ends, checks, edges))
        if start < total:
            self._first = self._identify(chunk.items, ends, sizes, checks, np.array([start, total]))
            self._runs.append(run.part(start))
            self._held += total - start

    def _identify(self, documents: Items, ends: Numbers, sizes: Numbers, checks: Seeds, edges: Numbers) -> Items:
        """The blocks between these tokens, whose values are their documents' labels. The first adds to what is held."""
        firsts, lasts = np.searchsorted(ends, edges[:-1], "right"), np.searchsorted(ends, edges[1:])
        owners, sums = documents.pick(firsts), np.concatenate([np.zeros(1, np.uint64), np.cumsum(checks)])
        seeds = spread(owners.seeds, edges[:-1] - (ends - sizes)[firsts])
        names, credits = _contents(
            documents, ends.tolist(), sizes.tolist(), edges.tolist(), firsts.tolist(), lasts.tolist()
        )
        items = Items(names, seeds, owners.labels, sums[lasts + 1] - sums[firsts], credits)
        if self._held:
            self._first.ids[:] += items.ids[:1]
            self._first.values[0] += names[0]
            self._first.credits[0] += credits[0]
            return Items.join([self._first, items[1:]])
        return items

    def _named(self, items: Items, blocks: list[dict[str, Any]]) -> Items:
        if self._stage.documents:
            blocks = [block | {DOCUMENTS: names_of(labels)} for block, labels in zip(blocks, items.values)]
        return items.holding(blocks)

    def rest(self) -> Items | None:
        """The last block, padded, if any token is left."""
        return self._named(self._first, self._stage.blocks(Tokens.join(self._runs))) if self._held else None


def _contents(
    documents: Items, ends: list[int], sizes: list[int], edges: list[int], firsts: list[int], lasts: list[int]
) -> tuple[list[Any], list[Any]]:
    """For each block between the edges: the labels of its documents, and its credit."""
    labels, own, names, credits = as_list(documents.labels), as_list(documents.credits), [], []
    for start, stop, first, last in zip(edges, edges[1:], firsts, lasts):
        inside = [number for number in range(first, last + 1) if sizes[number]]
        names.append([labels[number] for number in inside])
        credits.append(
            [
                with_tokens(own[n], min(ends[n], stop) - max(ends[n] - sizes[n], start), ends[n] - sizes[n] >= start)
                for n in inside
            ]
        )
    return names, credits


def _after(after: After, ends: Numbers, checks: Seeds, edges: Numbers, taken: int) -> Position:
    edge = int(edges[taken])
    number = int(np.searchsorted(ends, edge))
    if edge == ends[number]:
        return [after(number + 1), 0]
    position = [after(number), edge - int(ends[number - 1] if number else 0), as_check(checks[number])]
    return holding(position, 1, after(number + 1))
