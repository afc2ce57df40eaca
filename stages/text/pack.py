"""Packing that cuts a stream of documents into blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np

from shardline.sources.errors import ShardlineError, StateError
from shardline.sources.hashing import Numbers, spread
from shardline.stages.core.context import Context
from shardline.stages.core.flow import Chunk, Chunks, Flow, Mark, Position
from shardline.stages.core.items import Items, describe
from shardline.stages.core.stage import Upstream, check_choice
from shardline.stages.planning.dealing import ENDLESS
from shardline.stages.text.packing import Packing, Run
from shardline.stages.work.apply import Apply

_CHUNK_TOKENS = 1 << 17
_LONGEST_DROUGHT = 1_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Pack(Packing):
    """Join documents and cut them into blocks of `length` tokens. See `Pipeline.pack`."""

    last: Literal["pad", "drop"] = field(default="pad", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("last", self.last, ("pad", "drop"))

    def signature(self) -> str:
        return f"Pack({self.length}, bos={self.bos}, eos={self.eos}, last={self.last!r})"

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        return _Blocks(Apply.after(upstream(context), self, context), self)


class _Blocks(Flow):
    """A position is [upstream's before the document in which the last block ended, its tokens given]."""

    def __init__(self, documents: Flow, stage: Pack) -> None:
        self._documents, self._stage = documents, stage
        if documents.count == ENDLESS:
            self.count = self.total = ENDLESS

    def chunks(self, at: Position) -> Chunks:
        position, given = at or (None, 0)
        cutter, drought = _Cutter(self._stage), 0
        with self._documents.open(position) as stream:
            while chunk := stream.pull():
                sizes = self._stage.sizes(chunk.items.values)
                if given and given >= sizes[0]:
                    raise self._changed(given, f"{describe(chunk.items.labels[0])} has only {sizes[0]}")
                yield from cutter.cut(chunk, sizes, given)
                given, drought = 0, 0 if sizes.any() else drought + len(sizes)
                if drought >= _LONGEST_DROUGHT and self.count == ENDLESS:
                    raise ShardlineError(f"{self._stage!r} got {drought:,} empty documents from an endless source.")
            if given:
                raise self._changed(given, "there is none")
            if self._stage.last == "pad" and (last := cutter.rest()):
                yield Chunk(last, partial(_at_end, stream.mark))

    def _changed(self, given: int, found: str) -> StateError:
        return StateError(
            f"{self._stage!r} stopped {given} tokens into a document, but now {found}. Resume with the text and the "
            "tokenizer that the state was saved with, or start the epoch afresh with set_epoch."
        )


class _Cutter:
    """Holds the tokens that do not fill a block yet.

    A block takes its label and its seed from its first token, so neither depends on where chunks end.
    """

    def __init__(self, stage: Pack) -> None:
        self._stage, self._length = stage, int(stage.length)
        self._runs: list[Run] = []
        self._held = 0
        self._first = Items.join([])

    def cut(self, chunk: Chunk, sizes: Numbers, given: int) -> Chunks:
        """The blocks that end in these documents, of which the first `given` tokens are left out."""
        length, ends = self._length, np.cumsum(sizes)
        run, total = self._stage.joined(chunk.items.values), int(ends[-1])
        step, start = max(_CHUNK_TOKENS // length, 1) * length, given
        while self._held + total - start >= length:
            edges = np.arange(start - self._held, min(start - self._held + step, total) + 1, length)
            blocks = self._stage.blocks(Run.join([*self._runs, run.part(start, int(edges[-1]))]))
            firsts = _identities(chunk.items, ends, sizes, edges[bool(self._held) : -1])
            items = Items.join([self._first, firsts]) if self._held else firsts
            self._runs, self._held, start = [], 0, int(edges[-1])
            yield Chunk(items.holding(blocks), partial(_after, chunk.after, ends, edges))
        if start < total:
            if not self._held:
                self._first = _identities(chunk.items, ends, sizes, np.array([start]))
            self._runs.append(run.part(start))
            self._held += total - start

    def rest(self) -> Items | None:
        """The last block, padded, if any token is left."""
        return self._first.holding(self._stage.blocks(Run.join(self._runs))) if self._held else None


def _identities(documents: Items, ends: Numbers, sizes: Numbers, tokens: Numbers) -> Items:
    """The seeds and labels of blocks that start at these tokens."""
    numbers = np.searchsorted(ends, tokens, "right")
    owners = documents.pick(numbers)
    return Items([None] * len(tokens), spread(owners.seeds, tokens - (ends - sizes)[numbers]), owners.labels)


def _after(after: Callable[[int], Position], ends: Numbers, edges: Numbers, taken: int) -> Position:
    edge = int(edges[taken])
    number = int(np.searchsorted(ends, edge))
    if edge == ends[number]:
        return [after(number + 1), 0]
    return [after(number), edge - int(ends[number - 1] if number else 0)]


def _at_end(mark: Mark, taken: int) -> Position:
    return [mark(), 0]
