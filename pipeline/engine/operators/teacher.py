"""The operators of distillation: stored seeds at the source, and the pairs of Mixup."""

from __future__ import annotations

from functools import partial

from shardline.engine.operators.base import Input, Operator
from shardline.engine.operators.epochs import Cut
from shardline.engine.operators.reader import Reader
from shardline.engine.operators.windows import Windows
from shardline.engine.planning.plan import Node
from shardline.engine.running.chunks import Chunk, Chunks, Position
from shardline.stages.base.items import Items
from shardline.stages.distill import ReplayTeacher
from shardline.stages.distill.tags import widened

_LOOKED_UP_AT_ONCE = 1024


class Tagged(Operator):
    """A source with tags for labels, and with seeds made from the stored ones.

    They change at the source so that a dataset's `__getitem__` runs under the stored seed, and so that
    no operator comes between per-sample stages that would be fused.
    """

    def __init__(self, node: Node, reader: Reader, source: Input) -> None:
        super().__init__(node, reader, source(reader))

    def chunks(self, at: Position) -> Chunks:
        stage, reader = self.node.stage, self.reader
        tag = stage.tags
        if isinstance(stage, ReplayTeacher):
            if reader.loader_seed:
                reader.runtime.warn_once(
                    "DataLoader workers learn of a new epoch only through set_epoch, which was not called, so every "
                    f"pass replays epoch {reader.epoch}. Call the pipeline's set_epoch before each pass."
                )
            # All lanes share the latest epoch's records. Only that one is kept, as a remote one takes room on the disk.
            opened, epoch = reader.runtime.records.setdefault(id(stage), {}), reader.epoch % (stage.cycle or 1 << 62)
            if epoch not in opened:
                opened.clear()
                opened[epoch] = stage.records(epoch)
            order = f"lanes={reader.layout.lanes} and seed={reader.plan.root.placement.seed}"
            tag = partial(stage.tags, opened[epoch], order)
        with self.upstream.open(at) as stream:
            while chunk := stream.pull(_LOOKED_UP_AT_ONCE):
                tags = tag(chunk.items)
                yield Chunk(
                    Items(chunk.items.values, widened(tags), tags, chunk.items.ids, chunk.items.own_credits),
                    chunk.after,
                )


def pairs(node: Node, reader: Reader, upstream: Input) -> Operator:
    """Pairs are neighbours in a whole lane, in the order of the recorded epoch."""
    if cycle := getattr(node.stage.augmented, "cycle", None):
        reader = reader._replace(epoch=reader.epoch % cycle, following=None)
    whole = Windows(node, reader.alone(), upstream)
    if reader.workers == 1:
        return whole
    return (
        Windows(node, reader, upstream)
        if whole.length is None
        else Cut(node, reader, whole, *reader.piece(whole.length))
    )
