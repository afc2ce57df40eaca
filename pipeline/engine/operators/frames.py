"""Windows over the frames of episodes.

The source would cut episodes between readers. So every reader binds it as if it were alone, and these operators
divide the windows.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from shardline.engine.operators.base import Input, Operator, Stream, as_check, history_key
from shardline.engine.operators.counted import CarriedPositions
from shardline.engine.operators.reader import Reader
from shardline.engine.ordering.carry import Leftovers
from shardline.engine.ordering.dealing import ENDLESS
from shardline.engine.ordering.editions import Edition
from shardline.engine.ordering.epoch import lane_range
from shardline.engine.ordering.history import History
from shardline.engine.ordering.order import Runs
from shardline.engine.ordering.spans import Spans, span
from shardline.engine.planning.plan import Node
from shardline.engine.planning.promises import RESHARD
from shardline.engine.running.chunks import Chunk, Chunks, Mark, Position
from shardline.sources.errors import StateError, UsageError
from shardline.sources.hashing import derive
from shardline.stages.base.items import Items, as_list, describe
from shardline.stages.frames import comes_again
from shardline.stages.ranks import Layout


class _Episodes(Operator):
    def __init__(self, node: Node, reader: Reader, frames: Input) -> None:
        super().__init__(node, reader)
        if reader.readers > 1 and node.promises.live_source:
            raise UsageError("Readers cannot divide a live source's episodes. Yield each episode as one sample.")
        self._alone = reader.alone()._replace(
            lane=0, lanes=1, rotation=0, layout=Layout(), history=History(), following=None, carry=None
        )
        self.upstream = frames(self._alone)

    def inputs_at(self, at: Position) -> list[tuple[Operator, Position]]:
        return []

    def leave(self, at: Position, left: Leftovers) -> None:
        left.obstacle = self.node.promises.why_not(RESHARD)

    def _episodes(self, stream: Stream, most: int = ENDLESS) -> Iterator[tuple[Mark, Items]]:
        """The frames of each episode among the next `most` samples, and the position before it."""
        start, pieces, current, seen = stream.mark, list[Items](), None, set[str]()
        while most > 0 and (chunk := stream.pull(most)):
            most, first = most - len(chunk.items), 0
            for number, (sample, label) in enumerate(zip(as_list(chunk.items.values), chunk.items.labels)):
                if (name := self.node.stage.episode_of(sample, label)) != current:
                    if name in seen:
                        raise comes_again(name, describe(label))
                    if seen:
                        yield start, Items.join([*pieces, chunk.items[first:number]])
                    start, pieces, first, current = partial(chunk.after, number), [], number, name
                    seen.add(name)
            pieces.append(chunk.items[first:])
        if pieces:
            yield start, Items.join(pieces)


class Stretches(_Episodes):
    """One window for each frame. A reader takes a stretch of the frames, and reads a little beyond its ends."""

    countable = True

    def __init__(self, node: Node, reader: Reader, frames: Input) -> None:
        super().__init__(node, reader, frames)
        self._check_data()
        self._order = reader.history.remaining(
            history_key(node, reader), lambda: Runs(span(0, self._windows_in_all())), edition=str(self._data)
        )
        start, stop = lane_range(self._order.size, reader.layout, reader.lane, reader.lanes, reader.rotation)
        self._positions = Runs(span(start, stop)).select(span(*reader.piece(stop - start)))
        self.total, self._carried = self._order.size, CarriedPositions(node, reader)
        if reader.carry:
            self._positions, self.total = self._carried.deal(lambda spans: spans)
        self.count = self._positions.size

    def _windows_in_all(self) -> int:
        return self.upstream.count or 0

    def _rests_on(self, edition: Edition) -> Any:
        """What of an edition fixes the windows' numbers. Added files move none, and are read from the next cycle on."""
        return edition[1:]

    def _check_data(self) -> None:
        node, reader, carry = self.node, self.reader, self.reader.carry
        sources = [inner for inner in node.walk() if inner.kind == "read"]
        editions = [source.edition or reader.runtime.edition(source.number) for source in sources]
        self._data = list(map(self._rests_on, editions))
        earlier = [records[0] for records in reader.history.before(history_key(node, reader, "data"))]
        if carry:
            earlier.append([self._rests_on(carry.editions.get(s.name, now)) for s, now in zip(sources, editions)])
        if any(data != self._data for data in earlier):
            raise StateError(
                f"The data before {node.stage!r} has changed in this epoch, so it is not known which windows were "
                f"delivered. Change it between epochs, or start the epoch afresh with set_epoch({reader.epoch})."
            )

    def share_at(self, at: Position) -> dict[str, Any]:
        return self._carried.share

    def leave(self, at: Position, left: Leftovers) -> None:
        self._carried.leave(self._positions, at or 0, left)

    def mark_delivered(self, taken: Spans) -> None:
        self.reader.history.add(history_key(self.node, self.reader), (self._order, self._positions.image(taken)))
        self.reader.history.add(history_key(self.node, self.reader, "data"), self._data)

    def chunks(self, at: Position) -> Chunks:
        stage, dry = self.node.stage, self.reader.plan.dry
        mine = self._order.select(self._positions.select(span(at or 0, self._positions.size)).rows)
        before, after = (0, 0) if dry else stage.reach()
        for start, stop in mine.rows.tolist():  # type: ignore[attr-defined]
            first = max(start - before, 0)
            with self.upstream.open(first) as stream:
                while dry and first < stop and (chunk := stream.pull(stop - first)):
                    first += len(chunk.items)
                    yield chunk
                for _, frames in self._episodes(stream, stop + after - first):
                    anchors = range(max(start - first, 0), min(stop - first, len(frames)))
                    yield from map(Chunk, stage.windows(frames, anchors))
                    first += len(frames)


class DealtEpisodes(_Episodes):
    """Deals whole episodes. A position is [upstream's before the episode, its number, windows given, a check]."""

    def chunks(self, at: Position) -> Chunks:
        position, first, given, *saved = at or (None, 0, 0)
        stage, reader, check = self.node.stage, self.reader, 0
        if reader.readers > 1:
            reader.runtime.warn_once(
                f"Each of {reader.readers} readers reads every frame, to find its episodes. No window is lost. To "
                "avoid it, use a countable source with pad=True and step=1, or store each episode as one sample."
            )
        # Readers deal by the episodes' numbers, which a changed filter would shift. So the check then covers them all.
        replays = reader.readers > 1 and any(inner.expands for inner in self.node.walk())
        with self.upstream.open(None if replays else position) as stream:
            for number, (start, frames) in enumerate(self._episodes(stream), 0 if replays else first):
                check = derive(check * replays, frames.digest())
                if number == first and saved and saved.pop() != as_check(check):
                    raise self.changed(f"episode number {first}")
                if number >= first and (number + reader.rotation) % reader.readers == reader.number:
                    done = given if number == first else 0
                    for items in stage.windows(frames, stage.anchors(len(frames))[done:]):
                        yield Chunk(items, partial(_after, start, number, done, as_check(check)))
                        done += len(items)
        if saved:
            raise self.changed(f"episode number {first}")


def _after(start: Mark, number: int, given: int, check: str, taken: int) -> Position:
    return [start(), number, given + taken, check]
