"""Sources that run a user's generator, or go through an iterable."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardline.sources.errors import DataError, UsageError
from shardline.stages.base.arguments import check_count, check_function
from shardline.stages.base.randomness import current_scope
from shardline.stages.base.source import Directive, ResampleShards, Source
from shardline.stages.selection import CHOOSING

_ENDED = object()


class Share(NamedTuple):
    """One reader's part: it is dealt item `first`, and every `readers`-th after it, `quota` in all if that is known.

    `seed` is the same for all readers. `in_worker` says that it is one of several DataLoader workers.
    """

    first: int
    readers: int
    quota: int | None
    seed: int
    in_worker: bool


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Produced(Source):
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

    def produce(self, share: Share) -> Generator[Any, None, None]:
        """The reader's items."""
        raise NotImplementedError

    def signature(self) -> str:
        return f"{type(self).__name__}({'' if self.count is None else self.count})"

    def directed(self, directives: tuple[Directive, ...]) -> Source:
        if any(isinstance(directive, (*CHOOSING, ResampleShards)) for directive in directives):
            raise UsageError(f"{self!r} has no keys or shards to choose from. Use .select() or .repeat().")
        return self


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
class Generate(Produced):
    """What `function` yields, called once by each reader. See `sl.generate`."""

    function: Callable[..., Iterable[Any]]
    resource: Callable[[], Any] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_function("sl.generate", self.function)
        check_function("resource", self.resource or print)

    def produce(self, share: Share) -> Generator[Any, None, None]:
        quota, given = share.quota, 0
        if quota == 0:
            return
        with ExitStack() as stack:
            held = [_opened(self.resource(), stack)] if self.resource else []
            for value in itertools.islice(_iterate(self.function(*held), stack, "sl.generate's function"), quota):
                yield value
                given += 1
        if quota is not None and given < quota:
            raise DataError(
                f"{self!r} ended after {given} items on reader {current_scope().reader[0]} of {share.readers}, "
                f"whose share of the count is {quota}. Yield for ever, or leave count= out."
            )


def _opened(resource: Any, stack: ExitStack) -> Any:
    if isinstance(resource, AbstractContextManager):
        return stack.enter_context(resource)
    if not hasattr(resource, "close"):
        raise UsageError(f"resource() must give a context manager or have close(), unlike {type(resource).__name__}.")
    return stack.enter_context(closing(resource))


@dataclass(frozen=True, eq=False, repr=False)
class Iterate(Produced):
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

    def produce(self, share: Share) -> Generator[Any, None, None]:
        if isinstance(self.items, Iterator):
            if self._begun or share.in_worker:
                raise UsageError(
                    "An iterator can be read only once, and by one reader of a process. For more epochs, lanes or "
                    "DataLoader workers, give sl.iterable a function that makes it."
                )
            self._begun.append(True)
        # Every reader must see the same sequence, even if the iterable shuffles itself or asks who reads it.
        scope, seen = current_scope(), 0
        scope.reseed(share.seed)
        scope.reader = (0, 1)
        with ExitStack() as stack:
            items = _as_if_alone(self.items.__iter__ if isinstance(self.items, Iterable) else self.items)
            items = _as_if_alone(_iterate, items, stack, "sl.iterable's function")
            for seen, value in enumerate(_each_alone(items) if share.in_worker else items, 1):
                if self.count is not None and seen > self.count:
                    raise DataError(f"{self!r} has more items than its count. Correct it, or cut with .slice().")
                if (seen - 1) % share.readers == share.first:
                    yield value
        if self.count is not None and seen < self.count:
            raise DataError(f"{self!r} ended after {seen} items, short of its count.")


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
