"""Sources that run a user's generator, or go through an iterable."""

from __future__ import annotations

import io
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.errors import DataError, ShardlineError, UsageError
from shardline.sources.hashing import Numbers, Seeds, spread
from shardline.stages.core.context import Context
from shardline.stages.core.faults import Fault
from shardline.stages.core.flow import Chunk, Chunks, Flow, Position
from shardline.stages.core.items import Items
from shardline.stages.core.randomness import Scope, current_scope
from shardline.stages.core.replay import Replay
from shardline.stages.core.stage import PipelineStage, Upstream, check_count, check_function
from shardline.stages.epochs import Slice, WithEpoch
from shardline.stages.reading.source import Directive, ResampleShards, Source
from shardline.stages.reading.subset import Subset
from shardline.stages.work.sample_stage import SampleStage

_ENDED = object()


class Reader(NamedTuple):
    """A reader's `number`, from 0, among `count` readers."""

    number: int
    count: int  # type: ignore[assignment]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Produced(Source):
    """A source whose items come from `produce`, once for each reader and pass."""

    count: int | None = None
    live: bool = False
    ordered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("count", self.count or 0, 0)

    @property
    def splittable(self) -> bool:  # type: ignore[override]
        return not self.ordered

    @property
    def resumable(self) -> bool:  # type: ignore[override]
        return not self.live

    def produce(self, context: Context) -> Generator[Any, None, None]:
        """The reader's items."""
        raise NotImplementedError

    def identify(self, numbers: Numbers, context: Context) -> tuple[Seeds, Any]:
        """The seeds and labels of the reader's items with these numbers."""
        raise NotImplementedError

    def signature(self) -> str:
        return f"{type(self).__name__}({'' if self.count is None else self.count})"

    def directed(self, directives: tuple[Directive, ...]) -> PipelineStage:
        if any(isinstance(directive, (Subset, ResampleShards)) for directive in directives):
            raise UsageError(f"{self!r} has no keys or shards to choose from. Use .select() or .repeat().")
        return self

    def run(self, items: Iterator[Any]) -> Iterable[Any]:
        return self.produce(next(items))

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        if self.live:
            # A known count would let DataLoader workers reach their share by discarding what precedes it.
            return _Live(self, context)
        flow = _Replayed(self, context)
        if self.count is not None:
            flow.count, flow.total = _quota(int(self.count), context), int(self.count)
        return flow


def _quota(total: int, context: Context) -> int:
    return context.span[1] - context.span[0] if context.span else context.share(total)


class _Given(Flow):
    """One item, by which `Replay` hands the context to `run`."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def chunks(self, at: Position) -> Chunks:
        yield Chunk(Items([self._value], np.zeros(1, np.uint64), [None]), int)


class _Replayed(Replay):
    def __init__(self, source: _Produced, context: Context) -> None:
        super().__init__(source, _Given(context), context)
        self._identify = partial(source.identify, context=context)

    def chunks(self, at: Position) -> Chunks:
        given = at[0] if at else 0
        with closing(super().chunks(at)) as chunks:
            for items, after in chunks:
                yield Chunk(Items(items.values, *self._identify(np.arange(given, given + len(items)))), after)
                given += len(items)


class _Live(Flow):
    """Takes one item at a time, so that none waits for the next, and none is taken before it is wanted."""

    def __init__(self, source: _Produced, context: Context) -> None:
        self._source, self._context = source, context

    def chunks(self, at: Position) -> Chunks:
        source, context = self._source, self._context
        scope, meter = Scope(False, context.limits, (context.reader, context.readers)), context.runtime.meter(source)
        scope.reseed(context.own_seed("globals"))
        self._warn_if_cut_behind_a_queue()
        with closing(source.produce(context)) as values:
            for number in itertools.count():
                start = time.perf_counter()
                try:
                    with scope.entered():
                        value = next(values, _ENDED)
                except ShardlineError:
                    raise
                except Exception as error:
                    raise Fault(0, None, error).explain(source, skippable=False)  # noqa: B904
                if value is _ENDED:
                    return
                meter.add(1, time.perf_counter() - start)
                yield Chunk(Items([value], *source.identify(np.array([number]), context)), number.__add__)

    def _warn_if_cut_behind_a_queue(self) -> None:
        runtime = self._context.runtime
        later = runtime.stages[runtime.number(self._source) + 1 :]
        between = list(itertools.takewhile(lambda stage: not isinstance(stage, (WithEpoch, Slice)), later))
        one_by_one = all(isinstance(stage, SampleStage) and stage.signature() in (None, "Batch") for stage in between)
        if 0 < len(between) < len(later) and (self._context.parallel or not one_by_one):
            runtime.say_once(
                f"{self._source!r} is live, and what the stages before {later[len(between)]!r} hold when the epoch "
                "ends is dropped. To lose nothing, put with_epoch or slice directly after the source."
            )


def _iterate(items: Any, stack: ExitStack, what: str) -> Iterator[Any]:
    """An iterator that is closed with `stack` if it is a generator."""
    if isinstance(items, (Mapping, str, bytes)) or not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
        raise UsageError(
            f"{what} must yield its samples, but it returned a {type(items).__name__}. For a function that makes "
            "one sample, use sl.dataset(range(count)).map(function)."
        )
    iterator = iter(items)
    return stack.enter_context(closing(iterator)) if isinstance(iterator, Generator) else iterator


@dataclass(frozen=True, eq=False, repr=False)
class Generate(_Produced):
    """What `function` yields, called once by each reader. See `sl.generate`."""

    function: Callable[..., Iterable[Any]]
    resource: Callable[[], Any] | None = field(default=None, kw_only=True)

    takes_span = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_function("sl.generate", self.function)
        check_function("resource", self.resource or print)

    def produce(self, context: Context) -> Generator[Any, None, None]:
        quota, given = None if self.count is None else _quota(int(self.count), context), 0
        if quota == 0:
            return
        with ExitStack() as stack:
            held = [_opened(self.resource(), stack)] if self.resource else []
            for value in itertools.islice(_iterate(self.function(*held), stack, "sl.generate's function"), quota):
                yield value
                given += 1
        if quota is not None and given < quota:
            raise DataError(
                f"{self!r} ended after {given} items on reader {context.reader} of {context.readers}, whose share "
                f"of the count is {quota}. Yield for ever, or leave count= out."
            )

    def identify(self, numbers: Numbers, context: Context) -> tuple[Seeds, Any]:
        place = f"reader {context.reader}"
        return spread(context.own_seed("items"), numbers), [(place, number) for number in numbers.tolist()]


def _opened(resource: Any, stack: ExitStack) -> Any:
    if isinstance(resource, AbstractContextManager):
        return stack.enter_context(resource)
    if not hasattr(resource, "close"):
        raise UsageError(f"resource() must give a context manager or have close(), unlike {type(resource).__name__}.")
    return stack.enter_context(closing(resource))


@dataclass(frozen=True, eq=False, repr=False)
class Iterate(_Produced):
    """Every k-th item of an iterable, for each of k readers. See `sl.iterable`."""

    items: Iterable[Any] | Callable[[], Iterable[Any]] = field(repr=False)
    _begun: list[bool] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.items, (set, frozenset)):
            raise UsageError("A set's order differs from process to process, so it cannot be split. Sort it first.")
        if type(self.items).__module__ == "shardline.pipeline":
            raise UsageError("A pipeline divides itself among readers. Use it as it is, without sl.iterable.")
        if isinstance(self.items, (str, bytes, io.IOBase)):
            raise UsageError("sl.iterable takes an iterable of samples. For a file's lines, use sl.lines(path).")
        if not isinstance(self.items, Iterable):
            check_function("Besides an iterable, sl.iterable", self.items)

    @property
    def resumable(self) -> bool:  # type: ignore[override]
        return not self.live and not isinstance(self.items, Iterator)

    @property
    def splittable(self) -> bool:  # type: ignore[override]
        # Readers of something live do not see the same items, so a stride would discard some for good.
        return not self.ordered and not self.live

    def produce(self, context: Context) -> Generator[Any, None, None]:
        if isinstance(self.items, Iterator):
            if self._begun or context.workers > 1:
                raise UsageError(
                    "An iterator can be read only once, and by one reader of a process. For more epochs, lanes or "
                    "DataLoader workers, give sl.iterable a function that makes it."
                )
            self._begun.append(True)
        # Every reader must see the same sequence, even if the iterable shuffles itself or asks who reads it.
        scope, seat, seen = current_scope(), _seat(context), 0
        scope.reseed(context.common_seed("iterable"))
        scope.reader = (0, 1)
        with ExitStack() as stack:
            items = _as_if_alone(self.items.__iter__ if isinstance(self.items, Iterable) else self.items)
            items = _as_if_alone(_iterate, items, stack, "sl.iterable's function")
            for seen, value in enumerate(_each_alone(items) if context.workers > 1 else items, 1):
                if self.count is not None and seen > self.count:
                    raise DataError(f"{self!r} has more items than its count. Correct it, or cut with .slice().")
                if (seen - 1) % context.readers == seat:
                    yield value
        if self.count is not None and seen < self.count:
            raise DataError(f"{self!r} ended after {seen} items, short of its count.")

    def identify(self, numbers: Numbers, context: Context) -> tuple[Seeds, Any]:
        indices = numbers * context.readers + _seat(context)
        return spread(context.common_seed("samples", context.salt), indices), indices


def _as_if_alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call with `get_worker_info()` giving None, or an iterable that splits itself would be split twice."""
    from torch.utils.data._utils import worker

    info, worker._worker_info = worker._worker_info, None
    try:
        return function(*arguments)
    finally:
        worker._worker_info = info


def _each_alone(items: Iterator[Any]) -> Iterator[Any]:
    while (value := _as_if_alone(next, items, _ENDED)) is not _ENDED:
        yield value


def _seat(context: Context) -> int:
    return (context.reader - context.turn) % context.readers
