"""The fluent methods for the tables that lie beside the data."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardline.fluent.chain import Chain
from shardline.sources.errors import UsageError
from shardline.sources.storage import Urls
from shardline.stages.base.source import Listed
from shardline.stages.columns import Column
from shardline.stages.segments import Segments
from shardline.stages.selection import Selection
from shardline.stages.tables import Join, Weigh, Where

Self = TypeVar("Self", bound="TableMethods")


class TableMethods(Chain):
    """Part of `Pipeline`. These need indexed shards or `sl.parquet`, and take effect at the source."""

    def join(
        self: Self,
        table: Urls,
        *,
        on: str | None = None,
        columns: Sequence[str] | Mapping[str, str] | None = None,
        match: str | None = None,
        missing: Literal["raise", "drop", "keep"] = "raise",
        duplicates: Literal["raise", "first", "last"] = "raise",
        stored: str | os.PathLike[str] | None = None,
        many: bool = False,
    ) -> Self:
        """Add a table's columns to the samples, as fields. Rows that have no sample are passed over.

        Args:
            table: Parquet, JSON Lines or CSV, in any row order: one file, or one for each shard. Or other indexed
                shards, whose fields are added. It is read with the source's `storage_options` and `cache`.
            on: The table's column that names the sample. By default "key".
            columns: Those to add, or a dict from each field's name to its column. By default all.
            match: What `on` is compared with, if not the sample's key: a column that the samples have already, or a
                field such as "json.uid", which takes one pass over the data.
            missing: For a sample without a row: "drop" leaves it out, and "keep" gives it None.
            duplicates: Which row counts, if a sample has several.
            stored: A file for the alignment of rows with samples. It is written if it is not there, and then saves
                every rank that work.
            many: Make a sample of each row, where a file has several, such as captions with their start and end. The
                rows of "talk" become "talk#0", "talk#1" and so on, in the table's order.
        """
        options: dict[str, Any] = {"match": match, "missing": missing, "duplicates": duplicates, "stored": stored}
        return self.compose(Join(table, on=on, columns=columns, many=many, **options))

    def segments(
        self: Self,
        seconds: float,
        *,
        duration: Column = "duration",
        stride: float | None = None,
        remainder: Literal["keep", "overlap", "drop"] = "keep",
        short: Literal["keep", "drop"] = "keep",
    ) -> Self:
        """Make a sample of each segment of a file, with its "start" and "end" in seconds. The pipeline stays countable.

        The segments of "talk" are "talk#0", "talk#1" and so on. Each has all the file's fields, so name the large ones
        in the source's `lazy`, and give the decoder the two times. A warning counts the seconds that "drop" leaves out.

        Args:
            seconds: The length of a segment.
            duration: The column of an earlier join that has each file's seconds, or a function of the columns.
            stride: The seconds from one start to the next. By default `seconds`.
            remainder: What follows a file's last whole segment. "keep" makes a shorter segment of it, "overlap" a whole
                one that ends with the file, and "drop" leaves it out.
            short: A file that is shorter than a segment. "keep" makes one short segment of it, and "drop" none.
        """
        return self.compose(Segments(seconds, duration=duration, stride=stride, remainder=remainder, short=short))

    def where(self: Self, function: Column) -> Self:
        """Keep the samples whose columns pass a test. The pipeline stays countable, and the others are not fetched.

        Args:
            function: Gets a dict of NumPy arrays, some rows at a time, and gives an array of booleans, as in
                `lambda columns: columns["score"] > 0.3`. A missing number is NaN, and any other value None.
                Or the name of a boolean column.
        """
        return self.compose(Where(function))

    def weighted(self: Self, by: Column, *, balance: bool = False, draws: int | None = None) -> Self:
        """Draw each epoch's samples with replacement, in proportion to a column. The pipeline stays countable.

        Args:
            by: The column of weights, or a function of the columns as `where` takes it.
            balance: The column has classes instead, and each class is drawn equally often.
            draws: The samples in an epoch, over all ranks. By default, as many as there are.
        """
        return self.compose(Weigh(by, balance=balance, draws=draws))

    def column(self, name: str) -> NDArray[Any]:
        """One column's values for all the samples that the source keeps, on all ranks, in their stored order."""
        runtime = self._progress.driver.runtime
        if not isinstance(self.stages[0], Listed):
            raise UsageError(f"{self.stages[0]!r} has no table. Ask the pipeline of one source for its columns.")
        catalog = runtime.catalog(0)
        selection = catalog if isinstance(catalog, Selection) else Selection(catalog, runtime.storage(0), ())
        arrays = [columns[name] for columns in selection.chunks()]
        return np.concatenate(arrays) if arrays else np.empty(0)
