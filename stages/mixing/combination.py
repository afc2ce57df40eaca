"""Sources that draw from other pipelines, and the two that need no weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate

from shardline.sources.errors import UsageError
from shardline.sources.hashing import derive
from shardline.stages.collate import marked
from shardline.stages.core.binding import bind
from shardline.stages.core.context import Context
from shardline.stages.core.flow import Chunk, Chunks, Flow, Passing, Position
from shardline.stages.core.items import as_list
from shardline.stages.core.stage import PipelineStage, Upstream
from shardline.stages.core.turns import in_turn
from shardline.stages.planning.dealing import ENDLESS
from shardline.stages.planning.spans import Spans, within
from shardline.stages.reading.read import Read
from shardline.stages.reading.source import Directive, ResampleShards, ShuffleShards, Source
from shardline.stages.reading.subset import Subset

Branch = tuple[PipelineStage, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Combination(Source):
    """The bound stages of some pipelines, each with a name, which `tag` adds to its items."""

    pipelines: tuple[Branch, ...] = field(repr=False)
    names: tuple[str | int, ...]
    tag: str | None = field(default=None, kw_only=True)
    shuffled: bool = field(default=False, kw_only=True)

    def branches(self) -> tuple[Branch, ...]:
        return self.pipelines

    def with_branches(self, branches: tuple[Branch, ...]) -> Combination:
        return replace(self, pipelines=branches)

    def directed(self, directives: tuple[Directive, ...]) -> Combination:
        for directive in directives:
            if isinstance(directive, (Subset, ResampleShards)):
                raise UsageError(f"{directive!r} directs one source. Apply it to each pipeline before combining them.")
        return replace(self, shuffled=any(isinstance(d, ShuffleShards) and d.enabled for d in directives))

    def signature(self) -> str:
        seeds = derive(*(_source(branch).seed for branch in self.pipelines))
        return f"{type(self).__name__} of {len(self.names)}, seeds {seeds:x}{', shuffled' * self.shuffled}"

    def branch(self, number: int, context: Context) -> Flow:
        """The flow of one pipeline."""
        source = _source(self.pipelines[number])
        flow = bind(
            self.pipelines[number],
            context.but(
                path=(*context.path, context.place, number),
                seed=derive(context.seed, source.seed),
                shuffled=self.shuffled or context.shuffled,
                on_error=context.on_error if source.on_error == "raise" else source.on_error,
                limits=source.limits,
            ),
        )
        return flow if self.tag is None or context.dry else _Tagged(flow, self.tag, self.names[number])

    def in_sequence(self, context: Context) -> tuple[list[Flow], int | None]:
        """Every pipeline's flow, dealt to the readers as one sequence, and their total."""
        flows: list[Flow] = []
        for number in range(len(self.pipelines)):
            flows.append(self.branch(number, context.but(turn=context.turn + sum(map(dealt, flows)))))
        totals = [flow.total for flow in flows if flow.total is not None]
        return flows, min(sum(totals), ENDLESS) if len(totals) == len(flows) or ENDLESS in totals else None


def dealt(flow: Flow) -> int:
    """How far a flow moves the turn. Where that is unknown, one, so that small sources reach all readers."""
    return 1 if flow.total is None or flow.total >= ENDLESS else flow.total


def _source(branch: Branch) -> Source:
    head = branch[0].source if isinstance(branch[0], Read) else branch[0]
    if not isinstance(head, Source):
        raise UsageError(f"{head!r} is not a source.")
    return head


class _Tagged(Passing):
    def __init__(self, upstream: Flow, tag: str, name: str | int) -> None:
        super().__init__(upstream)
        self._tag, self._name = tag, name

    def chunks(self, at: Position) -> Chunks:
        with self.upstream.open(at) as stream:
            while chunk := stream.pull():
                values = as_list(chunk.items.values)
                if any(isinstance(value, Mapping) and self._tag in value for value in values):
                    raise UsageError(f"Source {self._name!r} has a field {self._tag!r} already. Choose another tag=.")
                yield Chunk(chunk.items.holding([marked(each, self._name, self._tag) for each in values]), chunk.after)


class Interleave(Combination):
    """One item from each pipeline in turn. See `sl.interleave`."""

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        flows, total = self.in_sequence(context)
        flow = in_turn(flows)
        flow.total, flow.count = total, None if total is None else context.share(total)
        return flow


class Concat(Combination):
    """One pipeline after another. See `sl.concat`."""

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        flows, total = self.in_sequence(context)
        if any(flow.count == ENDLESS for flow in flows[:-1]):
            raise UsageError("Only the last pipeline of sl.concat can be endless. Cut the others with .with_epoch(n).")
        flow = _Chained(flows)
        flow.total, flow.count = total, None if total is None else context.share(total)
        return flow


class _Chained(Flow):
    """A position is [which flow, its position]."""

    def __init__(self, flows: Sequence[Flow]) -> None:
        self._flows, self.countable = flows, all(flow.countable for flow in flows)
        self._starts = [0, *accumulate(flow.count or 0 for flow in flows)]

    def seek(self, taken: int) -> Position:
        number = sum(start <= taken for start in self._starts[1:])
        return [number, taken - self._starts[number]]

    def retire(self, taken: Spans) -> None:
        for number, flow in enumerate(self._flows):
            flow.retire(within(taken, self._starts[number], self._starts[number + 1]))

    def chunks(self, at: Position) -> Chunks:
        first, position = at or (0, None)
        for number in range(first, len(self._flows)):
            with self._flows[number].open(position if number == first else None) as stream:
                while chunk := stream.pull():
                    yield Chunk(chunk.items, partial(_after, number, chunk.after))


def _after(number: int, after: Callable[[int], Position], taken: int) -> Position:
    return [number, after(taken)]
