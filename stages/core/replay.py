"""Runs a user's generator. Its state cannot be saved, so a resume replays the epoch."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from shardline.sources.errors import ShardlineError, StateError
from shardline.sources.hashing import spread
from shardline.stages.core.faults import Fault
from shardline.stages.core.flow import Chunk, Chunks, Flow, Position, Stream
from shardline.stages.core.items import Items, as_list
from shardline.stages.core.randomness import Scope
from shardline.stages.core.watchdog import Busy

if TYPE_CHECKING:
    from shardline.stages.core.context import Context
    from shardline.stages.core.stage import PipelineStage

# A chunk ends at whichever comes first. The generator's own random state is kept between chunks, so
# where they end changes nothing.
_MOST_ITEMS, _MOST_SECONDS = 64, 0.002


class Replay(Flow):
    """The items that `stage.run` makes of `upstream`. A position is [items given]."""

    def __init__(self, stage: PipelineStage, upstream: Flow, context: Context) -> None:
        self._stage, self._upstream, self._context = stage, upstream, context

    def chunks(self, at: Position) -> Chunks:
        context, delivered = self._context, at[0] if at else 0
        scope = Scope(True, context.limits, (context.reader, context.readers))
        with self._upstream.open() as stream:
            run = _Run(self._stage, stream)
            meter, given = context.runtime.meter(self._stage), 0
            try:
                with scope.entered(again=True):
                    scope.reseed(context.own_seed("globals"))
                while not run.ended:
                    with scope.entered(again=True), Busy(self._stage, lambda: [run.label]):
                        values, labels, seconds = run.gather()
                    meter.add(len(values), seconds)
                    seeds = spread(context.own_seed("items"), np.arange(given, given + len(values)))
                    if items := Items(values, seeds, labels)[max(delivered - given, 0) :]:
                        yield Chunk(items, partial(_after, max(given, delivered)))
                    given += len(values)
                run.finish()
            finally:
                run.close()
        if given < delivered:
            raise StateError(
                f"{self._stage!r} gave {given} items when replayed, but {delivered} before the state was "
                "saved. To be resumed, it must give the same items for the same input."
            )


def _after(given: int, taken: int) -> Position:
    return [given + taken]


class _Run:
    """One call of `stage.run`."""

    def __init__(self, stage: PipelineStage, stream: Stream) -> None:
        self._stage, self._stream = stage, stream
        self.label: Any = None
        self._waited = 0.0
        self._error: Exception | None = None
        self._outputs = self._start()
        self.ended = False

    def _start(self) -> Any:
        yield from self._stage.run(self._inputs())

    def _inputs(self) -> Iterator[Any]:
        while True:
            start = time.perf_counter()
            with Busy(self._stage):
                chunk = self._stream.pull()
            self._waited += time.perf_counter() - start
            if chunk is None:
                return
            for self.label, value in zip(chunk.items.labels, as_list(chunk.items.values)):
                yield value

    def gather(self) -> tuple[list[Any], list[Any], float]:
        """Some outputs, the label of the last input before each, and the seconds that they took."""
        values: list[Any] = []
        labels = []
        start, self._waited, self.ended = time.perf_counter(), 0.0, True
        try:
            for value in islice(self._outputs, _MOST_ITEMS):
                values.append(value)
                labels.append(self.label)
                if len(values) == _MOST_ITEMS or time.perf_counter() - start > _MOST_SECONDS:
                    self.ended = False
                    break
        except Exception as error:
            self._error = error
        return values, labels, time.perf_counter() - start - self._waited

    def finish(self) -> None:
        """Raise what ended the generator, now that the items before it are delivered."""
        if isinstance(self._error, ShardlineError):
            raise self._error
        if self._error is not None:
            raise Fault(0, self.label, self._error).explain(self._stage, skippable=False)

    def close(self) -> None:
        """Run the generator's `finally` blocks."""
        self._outputs.close()
