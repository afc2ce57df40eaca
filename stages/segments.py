"""Cut each sample into segments of so many seconds, by a column of durations."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardline.sources.catalog import Catalog
from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.sources.extras import require
from shardline.sources.hashing import digest
from shardline.sources.joins import Divided, Slot
from shardline.stages.base.arguments import brief, check_choice
from shardline.stages.base.source import Narrowing
from shardline.stages.columns import Column, Columns, check_column, chunks_of

Seconds = NDArray[np.float64]

_FIELDS = ("start", "end")
_SLACK = 1e-6  # Seconds. It is less than one sample of any sound, and more than a float's error.
_DIGITS = 9  # Times are rounded, so that a segment ends exactly where the next begins.
_MOST_SEGMENTS = 1 << 26  # of one sample


@dataclass(frozen=True, eq=False, repr=False)
class Segments(Narrowing):
    """Make a sample of each segment of a file. See `Pipeline.segments`."""

    seconds: float
    _: KW_ONLY
    duration: Column = "duration"
    stride: float | None = None
    remainder: Literal["keep", "overlap", "drop"] = "keep"
    short: Literal["keep", "drop"] = "keep"

    def __post_init__(self) -> None:
        check_column("duration=", self.duration)
        check_choice("remainder", self.remainder, ("keep", "overlap", "drop"))
        check_choice("short", self.short, ("keep", "drop"))
        for name, value in ("segments", self.seconds), ("stride=", 1 if self.stride is None else self.stride):
            if isinstance(value, bool) or not isinstance(value, Real) or not 10 * _SLACK <= float(value) < math.inf:
                raise UsageError(f"{name} takes a number of seconds above 0, not {brief(value)}.")

    def as_it_was(self, summary: list[Any] | None) -> Segments:
        """An order of whole files says nothing of segments. So it stays, and a state from before it is refused."""
        return self

    @property
    def step(self) -> float:
        """The seconds from one segment's start to the next one's."""
        return float(self.seconds if self.stride is None else self.stride)

    def cut(self, durations: Seconds) -> tuple[Seconds, Seconds]:
        """For each file: how many whole segments it has, and the seconds after them that a further one would add."""
        whole = np.maximum(np.floor((durations - float(self.seconds) + _SLACK) / self.step) + 1, 0)
        rest = durations - (whole * self.step + (whole > 0) * max(float(self.seconds) - self.step, 0))
        return whole, np.where(rest > _SLACK, rest, 0)

    def span(self, duration: float, number: int) -> tuple[float, float]:
        """The start and end of one segment."""
        start, end = self.spans(np.float64(duration), np.int64(number))
        return float(start), float(end)

    def spans(self, durations: Any, numbers: Any) -> tuple[Seconds, Seconds]:
        """The starts and ends of the segments with these numbers, in files of these durations."""
        starts = numbers * self.step
        if self.remainder == "overlap":
            starts = np.minimum(starts, np.maximum(durations - float(self.seconds), 0))
        return starts.round(_DIGITS), np.minimum((starts + float(self.seconds)).round(_DIGITS), durations)


class Segmented(Divided):
    """The segments of a catalog's samples. It keeps each sample's duration, and nothing for a segment."""

    fields = _FIELDS

    def __init__(self, base: Catalog, stage: Segments, kept: Callable[[range], NDArray[np.bool_]]) -> None:
        """`kept` tells which samples of some parts are wanted. Only their durations must be right."""
        self._stage, self._durations, counts = stage, list[Seconds](), list[NDArray[Any]]()
        self._refuse_taken(base.column_names(), "The samples already have")
        lost = np.zeros(4)  # remainders, short files, their seconds, and the seconds of all
        for parts in chunks_of(base):
            wanted = kept(parts)
            durations = _durations(stage, Columns(base, parts, np.ones(len(wanted), bool)), wanted)
            whole, rest = stage.cut(durations)
            further = (whole == 0) | (rest > 0)
            dropped = further & np.where(whole == 0, stage.short == "drop", stage.remainder == "drop")
            gone, edges = dropped & wanted, base.bounds[parts.start + 1 : parts.stop] - base.bounds[parts.start]
            lost += (whole[gone] > 0).sum(), (whole[gone] == 0).sum(), rest[gone].sum(), durations[wanted].sum()
            self._durations += np.split(durations, edges)
            counts += np.split((whole + (further & ~dropped)).astype(np.int32), edges)
        super().__init__(base, counts)
        self.mark = digest([self.mark, float(stage.seconds), stage.step, stage.remainder])
        if lost[:2].any():
            what = [f"the ends of {lost[0]:,.0f} files"] * bool(lost[0]) + [f"{lost[1]:,.0f} short files"] * bool(
                lost[1]
            )
            message = f"{stage!r} leaves out {' and '.join(what)}: {lost[2]:,.1f} of {lost[3]:,.1f} seconds."
            warnings.warn(message, ShardlineWarning, stacklevel=2)

    def _refuse_taken(self, names: Any, owner: str) -> None:
        for name in _FIELDS:
            if name in names:
                raise UsageError(
                    f"{owner} a field {name!r}, which {self._stage!r} would replace. Leave it out, or give it another "
                    "name with the columns= of its join."
                )

    def column_names(self) -> list[str]:
        return [*self.base.column_names(), *_FIELDS]

    def column(self, name: str, parts: range) -> Any:
        if name not in _FIELDS:
            return super().column(name, parts)
        arrays = []
        for part in parts:
            samples, numbers = self.locate(part, np.arange(self.bounds[part + 1] - self.bounds[part]))
            durations = self._durations[self.stretches[part].part][samples]
            arrays.append(self._stage.spans(durations, numbers)[_FIELDS.index(name)])
        return require("pyarrow", "parquet").chunked_array(arrays, "float64")

    def _segment(self, slot: Slot, number: int) -> dict[str, Any]:
        sample, (part, row) = super()._segment(slot, number), slot.place
        if not sample.keys().isdisjoint(_FIELDS):
            self._refuse_taken(sample, f"The sample {slot.key!r} of {self.base.names[part]} already has")
        sample["start"], sample["end"] = self._stage.span(self._durations[part][row], number)
        return sample


def _durations(stage: Segments, columns: Columns, wanted: NDArray[np.bool_]) -> Seconds:
    """One for each row. A wrong one is an error if its sample is wanted, and else counts as 0."""
    if not columns.rows:
        return np.empty(0)
    if isinstance(stage.duration, str) and stage.duration not in columns:
        raise UsageError(
            f"{stage!r} needs each file's seconds in the column {stage.duration!r}, but the columns before it are "
            f"{list(columns)[:50]}. Name another with duration=, or write a table with `shardline measure --duration` "
            "and join it first."
        )
    values = columns.evaluate_one(stage.duration, f"The duration in {stage!r}")
    if values.dtype.kind not in "iuf":
        raise UsageError(f"{stage!r} needs durations in seconds, but {columns.sample(0)} has {brief(values[0])}.")
    # A float32's error exceeds the slack, and would add or cost a segment. Its shortest decimal is what was meant.
    durations = (values.astype("S") if values.dtype == np.float32 else values).astype(np.float64)
    usable = (durations >= 0) & (durations <= _MOST_SEGMENTS * stage.step)
    if len(bad := np.flatnonzero(wanted & ~usable)):
        raise UsageError(
            f"{stage!r} cannot cut {columns.sample(bad[0])}, whose duration is {values[bad[0]]} seconds. Correct the "
            "table, or leave such samples out with a .where() before it."
        )
    return np.where(usable, durations, 0)
