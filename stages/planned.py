"""What a stage owes the engine if its groups are to be planned from a table, before any sample is read."""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeGuard, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import StaleIndexError, UsageError
from shardline.sources.hashing import Numbers
from shardline.stages.base.buffers import Work
from shardline.stages.base.items import describe
from shardline.stages.base.source import Directive
from shardline.stages.base.stage import Composite, Part
from shardline.stages.columns import Column, Columns, numbers_in
from shardline.stages.grouping import Groups

Value = TypeVar("Value")
_PLANS_KEPT = 16


class Keys:
    """What each sample of a catalog is grouped by: its length, or the number of its entry in `names`.

    It also keeps the latest plans that were made of it, which all of a rank's lanes share.
    """

    def __init__(self, values: Iterable[NDArray[np.int32]], names: Sequence[Any] = ()) -> None:
        self.values, self.names = np.concatenate([np.empty(0, np.int32), *values]), names
        self._plans, self._lock = OrderedDict[Hashable, Any](), threading.RLock()

    @staticmethod
    def join(runs: Sequence[tuple[Keys, int]]) -> Keys:
        """Of each of several: the keys from some sample on."""
        known: dict[Any, int] = {}
        values = []
        for keys, first in runs:
            numbers = np.array([known.setdefault(name, len(known)) for name in keys.names], np.int32)
            values.append(numbers[keys.values[first:]] if keys.names else keys.values[first:])
        return Keys(values, list(known))

    def digest(self) -> str:
        """Tells these keys from any that give other groups."""
        hasher = hashlib.blake2b(self.values.astype("<i4", copy=False).data, digest_size=8)
        hasher.update(repr(self.names).encode())
        return hasher.hexdigest()

    def plan(self, name: Hashable, make: Callable[[], Value]) -> Value:
        """What `make` gives, or gave lately under this name."""
        with self._lock:
            if name not in self._plans:
                self._plans[name] = make()
            self._plans.move_to_end(name)
            if len(self._plans) > _PLANS_KEPT:
                self._plans.popitem(last=False)
            plan: Value = self._plans[name]
            return plan


class Plannable(Composite):
    """A stage that forms groups, either from the samples in a window or, if it has a `planned_by`, from a table.

    Attributes:
        same_shape: Whether all lanes' groups of one step are cut from one.
    """

    window: int
    drop_short: bool = False
    same_shape: bool = False

    # Whether a key is a length, and so counts as the sample's tokens.
    has_lengths: ClassVar[bool] = True
    # If true, every lane gets as many groups. Otherwise a later `batched` sees to equal steps.
    makes_batches: ClassVar[bool] = True
    # What makes it planned, for messages.
    planning_option: ClassVar[str] = "length="

    @property
    def planned_by(self) -> Column | None:
        """The column that has the keys."""
        raise NotImplementedError

    def keys_in(self, chunks: Iterable[Columns]) -> Keys:
        """The keys of all samples. One that fits no group is an error."""
        raise NotImplementedError

    def sort_keys(self, values: Numbers) -> Numbers:
        """What samples with these `Keys.values` are sorted by."""
        raise NotImplementedError

    def cut(self, ordered: Numbers, names: Sequence[Any], lanes: int) -> Groups:
        """Groups of the sorted samples, each as large as the groups of so many `lanes` together."""
        raise NotImplementedError

    def form(self, value: int, names: Sequence[Any]) -> Any:
        """What all members need to know of a group whose greatest key is `value`."""
        return None

    def member(self, sample: Any, value: int, form: Any) -> Any:
        """What goes into the group for a sample, or a `StaleIndexError` if the table is wrong about it."""
        raise NotImplementedError

    def lengths_in(self, chunks: Iterable[Columns], least: int, most: int, beside: str) -> Keys:
        """`keys_in`, for lengths that must lie between two bounds. `beside` says what else takes room."""
        values, most = [], min(most, np.iinfo(np.int32).max)
        for columns in chunks:
            lengths = np.rint(numbers_in(columns, self.planned_by or "", f"The length in {self!r}"))
            if len(bad := np.flatnonzero((lengths < least) | (lengths > most))):
                raise UsageError(
                    f"{self!r} has room for lengths from {least:,} to {most:,}{beside}, but {columns.sample(bad[0])} "
                    f"has {lengths[bad[0]]:,.0f}. Make more room, or leave such samples out with .where()."
                )
            values.append(lengths.astype(np.int32))
        return Keys(values)


def is_planned(stage: object) -> TypeGuard[Plannable]:
    """Whether the stage's groups come from a table."""
    return isinstance(stage, Plannable) and stage.planned_by is not None


@dataclass(frozen=True, eq=False, repr=False)
class PlannedBy(Directive):
    """Makes the source give a later `stage`'s groups, of `window` samples at a time. It stands for a shuffle too."""

    stage: Plannable
    window: int
    shuffles: bool


class Member(Part):
    """Checks each member of a planned group against the table."""

    role, on_members = "check against the table", True

    @property
    def reads_images(self) -> bool:
        return False

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        members = []
        for sample, label in zip(values, work.labels):
            try:
                members.append(self.owner.member(sample, label.value, label.form))
            except StaleIndexError as error:
                # It is never skipped: a table that is wrong about one sample is seldom right about the others.
                raise StaleIndexError(f"The table is wrong about {describe(label)}: {error}.") from None
        return members


def wrong_length(found: int, planned: int) -> str:
    """The start of the message for a length that is not the table's."""
    return (
        f"its length is {found:,}, but the table says {planned:,}. Write the table again, for the samples as they are "
        "at this stage (shardline measure)"
    )
