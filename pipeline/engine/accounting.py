"""What the training loop has consumed of each source, as a state keeps it.

A row is [the source's name, samples, tokens, passes in earlier epochs, passes in this one].
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from shardline.engine.ordering.dealing import share

Rows = list[list[Any]]


class Consumed(NamedTuple):
    """How much of one source has been consumed.

    Attributes:
        samples: Those in the items that the loop has received. A document counts with its first token.
        tokens: Theirs, without padding, as `pack` or `bucket` has counted them.
        passes: How often the source has been read through, with what open windows hold.
    """

    samples: int
    tokens: int
    passes: float


def summed(many: Iterable[Rows]) -> Rows:
    """The rows of several ranks, or of several stretches of one, as one."""
    sums: dict[str, list[Any]] = {}
    for name, *figures in (row for rows in many for row in rows):
        sums[name] = [one + other for one, other in zip(sums.get(name, (0, 0, 0, 0)), figures)]
    return [[name, *figures] for name, figures in sums.items()]


def with_tally(rows: Rows, tally: Mapping[int, tuple[int, int]], names: Mapping[int, str]) -> Rows:
    """The rows after what a pass has delivered."""
    return summed([rows, [[names[source], *tally[source], 0, 0] for source in sorted(tally) if source in names]])


def with_passes(rows: Rows, passes: Mapping[str, float]) -> Rows:
    """The rows with this epoch's passes. A source that is gone keeps its own."""
    rows = summed([rows, [[name, 0, 0, 0, 0] for name, amount in passes.items() if amount]])
    return [[*row[:4], round(passes.get(row[0], row[4]), 9)] for row in rows]


def in_next_epoch(rows: Rows) -> Rows:
    """The rows at the start of another epoch."""
    return [[*row[:3], row[3] + row[4], 0] for row in rows]


def shared(rows: Rows, rank: int, ranks: int) -> Rows:
    """A new rank's equal part of the sums."""
    return [[name, share(a, rank, ranks), share(b, rank, ranks), c / ranks, d / ranks] for name, a, b, c, d in rows]


def report(rows: Rows, names: Iterable[str]) -> dict[str, Consumed]:
    """The rows as users see them."""
    own = {name: Consumed(samples, tokens, max(before + now, 0.0)) for name, samples, tokens, before, now in rows}
    return dict.fromkeys(names, Consumed(0, 0, 0.0)) | own
