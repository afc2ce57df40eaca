"""Pipelines over generators and iterables."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from shardline.builders.options import SourceOptions, start
from shardline.pipeline import Pipeline
from shardline.stages.base.randomness import current_scope
from shardline.stages.inputs.generated import Generate, Iterate

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ReaderInfo(NamedTuple):
    """A reader's `number`, from 0, among `count` readers."""

    number: int
    count: int  # type: ignore[assignment]


def generate(
    function: Callable[..., Iterable[Any]],
    count: int | None = None,
    *,
    resource: Callable[[], Any] | None = None,
    live: bool = False,
    ordered: bool = False,
    **options: Unpack[SourceOptions],
) -> Pipeline:
    """What a generator function yields. Each reader (a rank, or each of its DataLoader workers) calls it once a pass.

    Inside it, `sl.rng()` and the global generators are seeded for that reader and epoch, and `sl.reader()` says
    which reader it is. A resume calls it again and discards what was delivered, from each rank's own state.

    Args:
        count: The items in an epoch, over all readers. Each stops at its share, so `function` should yield for
            ever. The pipeline then has a `len()` and equal steps, unless it is live.
        resource: Opens what a reader needs, such as a connection, which is then `function`'s argument. It gives a
            context manager or something with `close()`, and is closed when the pass ends, however it ends.
        live: The items cannot be had again. They are taken one at a time, the global generators are left alone,
            and a state from the middle of an epoch is refused.
        ordered: It must be read in order by one reader. A second rank or DataLoader worker is an error.
        options: `seed`, `rank`, `world_size`, `lanes`, `group`, `on_error` and `limits`, as for `sl.shards`.

    >>> def dice():
    ...     while True:
    ...         yield int(sl.rng().integers(1, 7))
    >>> len(sl.generate(dice, 1000, rank=0, world_size=4).batched(50))
    5
    """
    own = {"count": count, "resource": resource, "live": live, "ordered": ordered}
    return start("generate", Generate, function, own, options)


def iterable(
    items: Iterable[Any] | Callable[[], Iterable[Any]],
    count: int | None = None,
    *,
    live: bool = False,
    ordered: bool = False,
    **options: Unpack[SourceOptions],
) -> Pipeline:
    """The items of any iterable, split by stride: each of k readers goes through it all, and keeps every k-th.

    It must give every reader the same sequence, and the global generators are seeded alike for that. For one
    that splits itself among ranks, use `sl.generate(lambda: items)`.

    Args:
        items: An iterable, or a function that makes one. An iterator is good for one pass, and cannot resume.
        count: How many items there are, which gives `len()` and equal steps. A list or the like knows its own.
        live: The items cannot be had again, so one reader takes them all, and cannot resume.
        ordered: It must be read in order by one reader. A second rank or DataLoader worker is an error.
        options: As for `sl.generate`.

    >>> list(sl.iterable(range(6), rank=1, world_size=2))
    [1, 3, 5]
    """
    if count is None and isinstance(items, Collection):
        count = len(items)
    return start("iterable", Iterate, items, {"count": count, "live": live, "ordered": ordered}, options)


def reader() -> ReaderInfo:
    """`(number, count)`: which reader the running code serves, inside a function that a pipeline calls.

    There is one reader for each rank and DataLoader worker. With `lanes=`, a generator is called for each lane.

    >>> def mine():
    ...     number, count = sl.reader()
    ...     yield from range(number, 10, count)
    >>> list(sl.generate(mine, rank=1, world_size=3))
    [1, 4, 7]
    """
    return ReaderInfo(*current_scope("sl.reader()").reader)
