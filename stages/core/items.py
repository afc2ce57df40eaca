"""The unit that passes between stages: some values, each with its seed and its label."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.hashing import Numbers, Seeds


class Items:
    """Three columns of equal length. `values` and `labels` are lists, or arrays for plain numbers.

    A seed stands for the sample's identity in this epoch, whichever rank or worker has it.
    A label says where the sample came from, even once it is a tuple: (place, key), or an index.
    """

    __slots__ = ("labels", "seeds", "values")

    def __init__(self, values: Any, seeds: Seeds, labels: Any) -> None:
        self.values, self.seeds, self.labels = values, seeds, labels

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, part: slice) -> Items:
        return Items(self.values[part], self.seeds[part], self.labels[part])

    def pick(self, numbers: Numbers) -> Items:
        """The items at `numbers`, in that order."""
        listed = numbers.tolist()
        values, labels = (
            column[numbers] if isinstance(column, np.ndarray) else [column[number] for number in listed]
            for column in (self.values, self.labels)
        )
        return Items(values, self.seeds[numbers], labels)

    def holding(self, values: Any) -> Items:
        """The same samples with other values."""
        return Items(values, self.seeds, self.labels)

    @staticmethod
    def join(pieces: Sequence[Items]) -> Items:
        """The items of all pieces, one piece after another."""
        if len(pieces) == 1:
            return pieces[0]
        if not pieces:
            return Items([], np.empty(0, np.uint64), [])
        seeds = np.concatenate([piece.seeds for piece in pieces])
        return Items(_join([p.values for p in pieces]), seeds, _join([p.labels for p in pieces]))

    @staticmethod
    def grouping(groups: Sequence[Items]) -> Items:
        """One item for each group, with the seed and the label of its first member."""
        seeds = np.array([group.seeds[0] for group in groups], np.uint64)
        return Items(list(groups), seeds, [group.labels[0] for group in groups])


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

    place: str
    key: Any
    of: Any


def key_of(label: Any) -> Any:
    """The key in a label."""
    return label[1] if isinstance(label, tuple) else int(label)


def describe(label: Any) -> str:
    """A label in words, for a message."""
    return f"key {label[1]!r} of {label[0]}" if isinstance(label, tuple) else f"item {label}"
