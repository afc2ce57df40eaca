"""`check`: run the checks on a pipeline."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from shardline.pipeline import Pipeline
from shardline.sources.errors import ShardlineWarning
from shardline.stages.base.arguments import check_choice, check_count, check_function
from shardline.testing import checks
from shardline.testing.frozen import freeze
from shardline.testing.subject import BrokenPromise, Subject

CHECKS = ("once", "length", "order", "resume", "reshard", "pickling", "early_exit", "loader", "processes")
"""The names of the checks, in the order in which they run. The last two start processes."""


def check(
    make: Callable[..., Pipeline],
    *,
    expected: Iterable[Any] | None = None,
    samples: Callable[[Any], Iterable[Any]] | None = None,
    drops: bool = False,
    repeats: bool = False,
    resumable: bool = True,
    splittable: bool = True,
    world_sizes: Sequence[int] = (2, 3),
    only: Collection[str] = CHECKS,
    skip: Collection[str] = (),
) -> None:
    """Raise `BrokenPromise`, an `AssertionError`, unless the pipeline keeps the contract.

    It resumes at every step, so give it a few dozen samples. All ranks are run in this process.

    | Check | What must hold |
    |---|---|
    | once | All ranks together give each sample once. |
    | length | `len()`, if there is one, is exact. Ranks take equal steps, or a warning says that they do not. |
    | order | A second build, a second epoch and a pool of threads give the same items, bit for bit. |
    | resume | A state saved as JSON at any step resumes with the same items. |
    | reshard | The merged state gives another world size the rest of the epoch once. A generator is refused. |
    | pickling | A pickled copy gives the same items. |
    | early_exit | A `break` leaves no thread or process, and the next pass starts afresh. |
    | loader | A plain DataLoader with two workers on each rank gives each sample once. |
    | processes | A pool of processes gives the same items, and ends with the loop. This takes seconds. |

    Args:
        make: `make(rank=, world_size=)` builds the pipeline afresh.
        expected: Every sample of an epoch. By default, those that a lone reader gives, which cannot show a
            sample that every reader loses.
        samples: Gives the samples in one item, for a pipeline that regroups them. By default a batch is split
            and its padding left out, and a sample is its `__key__`, or else its value.
        drops: The pipeline is meant to leave samples out.
        repeats: The pipeline is meant to give samples more than once.
        resumable: If false, it must refuse to resume, with a `StateError`.
        splittable: If false, it must refuse a second reader, with a `UsageError`.
        world_sizes: Those to try, besides 1.
        only: The checks to run.
        skip: The checks to leave out.

    >>> def make(rank, world_size):
    ...     return sl.shards("data/train-0000.tar", rank=rank, world_size=world_size).shuffle(20).batched(16)
    >>> sl.testing.check(make, expected=[f"{n:06d}" for n in range(64)], skip=["loader", "processes"])
    """
    check_function("check", make)
    only, skip = ([names] if isinstance(names, str) else names for names in (only, skip))
    for name in (*only, *skip):
        check_choice("A check", name, CHECKS)
    for size in world_sizes:
        check_count("A world size", size)
    wanted = None if expected is None else Counter(map(freeze, expected))
    sizes = [size for size in world_sizes if size > 1 and splittable]
    subject = Subject(make, wanted, samples, drops, repeats, resumable, splittable, sizes)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ShardlineWarning)
        for name in CHECKS:
            if name in only and name not in skip:
                _run(name, subject)


def _run(name: str, subject: Subject) -> None:
    function = getattr(checks, name)
    try:
        function(subject)
    except BrokenPromise as error:
        failure = BrokenPromise(f"The check {name!r} failed. {function.__doc__ or 'It must hold'}, but: {error}")
        failure.check = name
        raise failure from error.__cause__
