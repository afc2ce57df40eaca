"""The unit that passes between stages: some values, each with its seed, its label and its id."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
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
    A credit says which sources it counts for: see `credits`. Without any, each item is one sample of the first source.
    """

    __slots__ = ("known_bytes", "labels", "own_credits", "own_ids", "seeds", "values")

    def __init__(self, values: Any, seeds: Seeds, labels: Any, ids: Seeds | None = None, credits: Any = None) -> None:
        self.values, self.seeds, self.labels, self.own_ids, self.own_credits = values, seeds, labels, ids, credits
        self.known_bytes = 0  # Set by a source that has measured them.

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, part: slice) -> Items:
        ids = None if self.own_ids is None else self.own_ids[part]
        credits = None if self.own_credits is None else self.own_credits[part]
        return Items(self.values[part], self.seeds[part], self.labels[part], ids, credits)

    @property
    def credits(self) -> Any:
        """Each item's credit."""
        return np.zeros(len(self), np.int32) if self.own_credits is None else self.own_credits

    @property
    def credit(self) -> Any:
        """That of all the items together."""
        return (0, len(self.seeds), 0) if self.own_credits is None else self.own_credits

    def crediting(self, credits: Any) -> Items:
        """The same items with other credits."""
        return Items(self.values, self.seeds, self.labels, self.own_ids, credits)

    def holes(self) -> list[int]:
        """The numbers of the values that are `HOLE`."""
        return [n for n, value in enumerate(self.values) if value is HOLE] if isinstance(self.values, list) else []

    def present(self) -> Numbers:
        """The numbers of the others."""
        return np.delete(np.arange(len(self)), self.holes())

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """Each item as (value, seed, label, id, credit)."""
        seeds = self.seeds.tolist()
        ids = seeds if self.own_ids is None else self.own_ids.tolist()
        return zip(as_list(self.values), seeds, as_list(self.labels), ids, as_list(self.credits))

    @staticmethod
    def of_rows(rows: Sequence[tuple[Any, ...]]) -> Items:
        """The inverse of `rows`."""
        values, seeds, labels, ids, credits = zip(*rows) if rows else [()] * 5
        own_ids = None if ids == seeds else np.array(ids, np.uint64)
        plain = set(map(type, credits)) <= {int}
        own_credits = np.array(credits, np.int32) if plain else list(credits)
        return Items(list(values), np.array(seeds, np.uint64), list(labels), own_ids, own_credits)

    @property
    def ids(self) -> Seeds:
        """Each item's id."""
        return self.seeds if self.own_ids is None else self.own_ids

    @property
    def nbytes(self) -> int:
        """About how much memory the values hold."""
        return self.known_bytes or size_of(self.values)

    def digest(self) -> int:
        """A hash of the ids and their order."""
        return crc32(self.ids.astype("<u8").data)

    def pick(self, numbers: Numbers) -> Items:
        """The items at `numbers`, in that order."""
        listed = numbers.tolist()
        values, labels, ids, credits = (
            None
            if column is None
            else column[numbers]
            if isinstance(column, np.ndarray)
            else [column[n] for n in listed]
            for column in (self.values, self.labels, self.own_ids, self.own_credits)
        )
        return Items(values, self.seeds[numbers], labels, ids, credits)  # type: ignore[arg-type]

    def holding(self, values: Any) -> Items:
        """The same samples with other values."""
        return Items(values, self.seeds, self.labels, self.own_ids, self.own_credits)

    @staticmethod
    def join(pieces: Sequence[Items]) -> Items:
        """The items of all pieces, one piece after another."""
        if len(pieces) == 1:
            return pieces[0]
        if not pieces:
            return Items([], np.empty(0, np.uint64), [])
        seeds = np.concatenate([piece.seeds for piece in pieces])
        ids = None if all(piece.own_ids is None for piece in pieces) else np.concatenate([p.ids for p in pieces])
        credits = None if all(piece.own_credits is None for piece in pieces) else _join([p.credits for p in pieces])
        return Items(_join([p.values for p in pieces]), seeds, _join([p.labels for p in pieces]), ids, credits)

    @staticmethod
    def grouping(groups: Sequence[Items], identified: bool = True) -> Items:
        """One item for each group, with the seed and the label of its first member, and an id from all of them."""
        seeds = np.array([group.seeds[0] for group in groups], np.uint64)
        ids = spread(seeds, np.array([group.digest() for group in groups], np.uint64)) if identified else None
        return Items(list(groups), seeds, [group.labels[0] for group in groups], ids, [g.credit for g in groups])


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
    """The label of a sample that is repeated, to fill a batch or a bad one's place. `of` is its own label."""

    shard: str
    key: Any
    of: Any


class PlannedLabel(NamedTuple):
    """The label of a member of a planned group, with its `value` in the table, and its group's width or decoders."""

    shard: str
    key: Any
    value: int
    form: Any


def repeat_of(label: Any) -> Padding:
    """The label of a repeat."""
    return (
        label if isinstance(label, Padding) else Padding("the padding", None if label is None else key_of(label), label)
    )


def duplicate(value: Any) -> Any:
    """A deep copy. Of a tensor that is a view, only the view is copied."""
    if type(value) is dict:
        return {name: duplicate(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(duplicate, value))
    return value.clone() if type(value).__module__ == "torch" and hasattr(value, "clone") else copy.deepcopy(value)


def filled(items: Items) -> Items:
    """Each hole with a copy of the next good item, or else of the first. There must be one."""
    values, labels = list(items.values), list(as_list(items.labels))
    good = next(number for number, value in enumerate(values) if value is not HOLE)
    for number in reversed(range(len(values))):
        if values[number] is HOLE:
            values[number], labels[number] = duplicate(values[good]), repeat_of(labels[good])
        else:
            good = number
    return Items(values, items.seeds, labels, items.own_ids, items.own_credits)


def key_of(label: Any) -> Any:
    """The key in a label."""
    return label[1] if isinstance(label, tuple) else int(label)


def describe(label: Any) -> str:
    """A label in words, for a message."""
    if not isinstance(label, tuple):
        return f"item {label}"
    return (isinstance(label[1], PlacedKey) and label[1].place()) or f"key {label[1]!r} of {label[0]}"
