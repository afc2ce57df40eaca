"""Open a join: find its stored alignment, or make one."""

from __future__ import annotations

import fcntl
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import numpy as np

from shardline.sources.catalog import Catalog
from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.sources.extras import require
from shardline.sources.joins import store
from shardline.sources.joins.aligning import Aligner
from shardline.sources.joins.catalog import Joined, JoinedRows
from shardline.sources.joins.freshness import Fit, Inputs
from shardline.sources.joins.listing import list_table
from shardline.sources.joins.options import JoinOptions
from shardline.sources.joins.pages import Alignment, StoredFile, TemporaryFile
from shardline.sources.joins.sample_ids import SampleIds
from shardline.sources.joins.shard_fields import OtherShards
from shardline.sources.joins.shard_tables import ShardTables
from shardline.sources.joins.tables import Tables
from shardline.sources.storage import Storage
from shardline.sources.storage.pending import ExistsError
from shardline.sources.storage.urls import local_path

_MANY_SAMPLES = 1_000_000


def open_join(storage: Storage, base: Catalog, options: JoinOptions) -> Joined:
    """Add a table's columns to `base`: indexed shards, the rows of Parquet files, or another join."""
    require("pyarrow", "parquet")
    samples, files = SampleIds(base, options), list_table(storage, options.table, base.urls)
    tables = (ShardTables if files.are_shards else Tables)(storage, files, options)
    if options.stored is None:
        if not options.many:
            _advise_storing(files.name, sum(samples.counts))
        file = TemporaryFile()
        _align(file.write, samples, tables, options, None)
        alignment = Alignment(file)
        if options.many:
            _advise_storing(files.name, sum(alignment.footer["parts"]["rows"]))
        fit = Fit(np.arange(len(base.names)), {number: number for number in range(len(files.urls))})
    else:
        url, inputs = os.fspath(options.stored), Inputs(storage, samples, tables, options)
        if not all(map(storage.seekable, [url, *files.urls])):
            raise UsageError("With stored=, both it and the table must be files, not commands. Save the table first.")
        if not storage.exists(url):
            with _one_at_a_time(storage, url), suppress(ExistsError), storage.create(url) as pending:
                _align(pending.write, samples, tables, options, inputs)
        alignment = Alignment(StoredFile(storage, url))
        fit = inputs.check(alignment.footer, alignment.file.name)
    fields = {name: name for name in alignment.footer["columns"] if not name.startswith("\0")}
    shards = OtherShards(tables.catalog, alignment, fit.tables) if isinstance(tables, ShardTables) else None
    fields = fields if options.columns is None else dict(options.columns)
    return (JoinedRows if options.many else Joined)(base, files.name, fields, alignment, fit.parts, shards)


def _advise_storing(table: str, samples: int) -> None:
    if samples >= _MANY_SAMPLES:
        warnings.warn(
            f"Each process aligns {table} with {samples:,} samples anew. Pass stored=, the name of a file, "
            "to do it once for all ranks and runs.",
            ShardlineWarning,
            stacklevel=3,
        )


def _align(
    write: Callable[[Any], object], samples: SampleIds, tables: Tables, options: JoinOptions, inputs: Inputs | None
) -> None:
    """Write an alignment. One that is to be stored also records its `inputs`."""
    facts: dict[str, Any] = {"tables": inputs.record_tables()} if inputs else {}
    with closing(Aligner(samples, tables, options)) as aligner:
        aligner.run()
        facts["parts"] = {"samples": samples.counts, "missing": aligner.missing}
        if options.many:
            facts["parts"]["rows"] = aligner.lengths
        if inputs:
            facts["parts"] |= inputs.record_parts(aligner.ids, aligner.pairs)
            facts["options"] = inputs.record_options()
        writer = store.Writer(write)
        for column, kind in aligner.types.items():
            writer.add(column, kind, aligner.arrays(column))
        writer.finish(facts)


@contextmanager
def _one_at_a_time(storage: Storage, url: str) -> Iterator[None]:
    """On a disk that has locks, wait for any other process that writes `url`. Elsewhere each may do the work."""
    with ExitStack() as stack:
        if storage.is_local(url):
            folder, name = os.path.split(os.path.abspath(local_path(url)))
            path = os.path.join(folder, f".{name}.lock")
            with suppress(OSError):
                os.makedirs(folder, exist_ok=True)
                lock = stack.enter_context(open(path, "ab"))
                stack.callback(_remove, path)
                fcntl.flock(lock, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # Closing it is not enough after a fork.
        yield


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
