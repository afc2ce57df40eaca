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
        """
        options: dict[str, Any] = {"match": match, "missing": missing, "duplicates": duplicates, "stored": stored}
        return self.compose(Join(table, on=on, columns=columns, **options))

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
