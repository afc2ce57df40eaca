"""Fills or closes the places of the samples that `on_error="replace"` let go outside a batch."""

from __future__ import annotations

from typing import Any

from shardline.engine.operators.base import Input, Operator
from shardline.engine.operators.reader import Reader
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import Chunk, Chunks, Position
from shardline.sources.errors import ShardlineError
from shardline.stages.base.items import HOLE, Items, as_list, filled
from shardline.stages.batch import Batch
from shardline.stages.collate import all_padding

_WORRYING_RUN = 100


class CloseUp(Operator):
    """Leaves the holes out."""

    def __init__(self, node: Node, reader: Reader, upstream: Input) -> None:
        super().__init__(node, reader, upstream(reader), keeps_count=False)

    def chunks(self, at: Position) -> Chunks:
        with self.upstream.open(at) as stream:
            yield from map(Chunk.without_holes, iter(stream.pull, None))


class Fill(Operator):
    """A hole gets a copy of the next good item, which a resume finds as well. The last holes get the first."""

    def __init__(self, node: Node, reader: Reader, upstream: Input) -> None:
        super().__init__(node, reader, upstream(reader))
        self._input = upstream

    def chunks(self, at: Position) -> Chunks:
        waiting: list[Chunk] = []
        with self.upstream.open(at) as stream:
            while chunk := stream.pull():
                waiting.append(chunk)
                del chunk
                if waiting[-1].items.values[-1] is not HOLE:
                    yield self._filled(waiting)
        if waiting:
            yield self._filled(waiting, self._first_good())

    def _filled(self, waiting: list[Chunk], *spare: Items) -> Chunk:
        """The chunks as one, without holes. It empties the list."""
        (items, after, _), node = Chunk.join(waiting), self.node
        waiting.clear()
        if not (holes := items.holes()):
            return Chunk(items, after)
        longest = _WORRYING_RUN // (node.stage.size if isinstance(node.stage, Batch) else 1)
        if any(later - earlier == longest for earlier, later in zip(holes, holes[longest:])):
            self.reader.runtime.warn_once(
                f"Over {_WORRYING_RUN} samples in a row were replaced, so training sees one sample or batch that many "
                "times. A shard may be lost: run shardline verify, or shuffle with a larger window."
            )
        items = filled(Items.join([items, *spare]))[: len(items)]
        if isinstance(node.stage, Batch) and node.stage.pad:
            for hole in holes:
                items.values[hole] = all_padding(items.values[hole])
        return Chunk(items, after)

    def _first_good(self) -> Items:
        whole = self.reader.alone().afresh()
        for lane in range(whole.lane, whole.lane + whole.lanes):
            with self._input(whole._replace(lane=lane % whole.lanes)).open() as stream:
                while chunk := stream.pull(1):
                    values: list[Any] = as_list(chunk.items.values)
                    if values[0] is not HOLE:
                        return chunk.items
        last = next((meter.last_skip for meter in self.reader.runtime.meters if meter.skips), "")
        raise ShardlineError(f"No sample is sound, so none can replace the others. One of the errors: {last}")
