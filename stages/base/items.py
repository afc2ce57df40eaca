"""The unit that passes between stages: some values, each with its seed, its label and its id."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from shardline.sources.formats.places import PlacedKey
from shardline.sources.hashing import Numbers, Seeds, spread
from shardline.stages.base.values import size_of

HOLE: Any = ...
"""Stands in the place of a sample that was skipped. Unlike a fresh object, it is still itself after pickling."""


class Items:
    """Columns of equal length. `values` and `labels` are lists, or arrays for plain numbers.

    A seed fixes the sample's random numbers in this epoch, whichever rank or worker has it.
    A label says where the sample came from, even once it is a tuple: (shard, key), or an index.
    An id tells a resume whether an item is the one that it was. It is the seed, unless the item was made from others.
    """

    __slots__ = ("labels", "own_ids", "seeds", "values")

    def __init__(self, values: Any, seeds: Seeds, labels: Any, ids: Seeds | None = None) -> None:
        self.values, self.seeds, self.labels, self.own_ids = values, seeds, labels, ids

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, part: slice) -> Items:
        ids = None if self.own_ids is None else self.own_ids[part]
        return Items(self.values[part], self.seeds[part], self.labels[part], ids)

    @property
    def ids(self) -> Seeds:
        """Each item's id."""
        return self.seeds if self.own_ids is None else self.own_ids

    @property
    def nbytes(self) -> int:
        """About how much memory the values hold."""
        return size_of(self.values)

    def digest(self) -> int:
        """A hash of the ids and their order."""
        return crc32(self.ids.astype("<u8").data)

    def pick(self, numbers: Numbers) -> Items:
        """The items at `numbers`, in that order."""
        listed = numbers.tolist()
        values, labels = (
            column[numbers] if isinstance(column, np.ndarray) else [column[number] for number in listed]
            for column in (self.values, self.labels)
        )
        return Items(values, self.seeds[numbers], labels, None if self.own_ids is None else self.own_ids[numbers])

    def holding(self, values: Any) -> Items:
        """The same samples with other values."""
        return Items(values, self.seeds, self.labels, self.own_ids)

    @staticmethod
    def join(pieces: Sequence[Items]) -> Items:
        """The items of all pieces, one piece after another."""
        if len(pieces) == 1:
            return pieces[0]
        if not pieces:
            return Items([], np.empty(0, np.uint64), [])
        seeds = np.concatenate([piece.seeds for piece in pieces])
        ids = None if all(piece.own_ids is None for piece in pieces) else np.concatenate([p.ids for p in pieces])
        return Items(_join([p.values for p in pieces]), seeds, _join([p.labels for p in pieces]), ids)

    @staticmethod
    def grouping(groups: Sequence[Items], identified: bool = True) -> Items:
        """One item for each group, with the seed and the label of its first member, and an id from all of them."""
        seeds = np.array([group.seeds[0] for group in groups], np.uint64)
        ids = spread(seeds, np.array([group.digest() for group in groups], np.uint64)) if identified else None
        return Items(list(groups), seeds, [group.labels[0] for group in groups], ids)


def _join(columns: Sequence[Any]) -> Any:
    if all(isinstance(column, np.ndarray) for column in columns):
        return np.concatenate(columns)
    joined: list[Any] = []
    for column in columns:
        joined += as_list(column)
    return joined


def as_list(column: Any) -> list[Any]:
    """A column as a list of Python values."""
    listed: list[Any] = column.tolist() if isinstance(column, np.ndarray) else column
    return listed


class Padding(NamedTuple):
    """The label of a sample that is repeated to fill a batch. `of` is that sample's own label."""

    shard: str
    key: Any
    of: Any


def key_of(label: Any) -> Any:
    """The key in a label."""
    return label[1] if isinstance(label, tuple) else int(label)


def describe(label: Any) -> str:
    """A label in words, for a message."""
    if not isinstance(label, tuple):
        return f"item {label}"
    return (isinstance(label[1], PlacedKey) and label[1].place()) or f"key {label[1]!r} of {label[0]}"
