"""Measure each shard in a task, keep the results in a journal, and write the tables once all are there."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from shardline.sources import tar
from shardline.sources.errors import NotFoundError, ShardlineWarning
from shardline.sources.extras import require
from shardline.sources.hashing import digest
from shardline.sources.storage import Storage, Urls, join
from shardline.sources.tar.options import KeyRule
from shardline.tools.jobs.journal import Journal, fingerprint, seal, unseal, versions
from shardline.tools.jobs.progress import Report
from shardline.tools.jobs.runner import Runner
from shardline.tools.measuring import tables
from shardline.tools.measuring.loose import LooseRun, find_runs
from shardline.tools.measuring.output import Output
from shardline.tools.measuring.request import Request, tokenizing
from shardline.tools.measuring.rows import measure_rows
from shardline.tools.shard import IndexChoice, Shard, find_shards, tied_here


@dataclass(frozen=True)
class Measured:
    """The files that were written and their columns; the samples, and how many of them have `decodes` false."""

    urls: list[str]
    columns: list[str]
    samples: int
    failed: int


class _Receipt(NamedTuple):
    """A measured shard. Its rows lie in a file of their own, so that memory need not hold every shard's."""

    version: str
    schema: bytes
    samples: int
    failed: int


def measure(
    urls: Urls,
    out: str | os.PathLike[str],
    *,
    size: bool | str = False,
    duration: bool | str = False,
    tokens: Any = None,
    text_field: str = "text;txt",
    add_special_tokens: bool = True,
    batched: bool = False,
    decodes: bool = False,
    function: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    index: IndexChoice = True,
    key: KeyRule | None = None,
    end_marker: bool = True,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    workers: int | None = None,
    ray: bool = False,
    progress: Report | None = None,
) -> Measured:
    """Write a Parquet table for `Pipeline.join`, with a row for each sample: its `key`, and what is asked for.

    The arguments not listed here are those of `sl.shards` and `pack`. It needs the extra `parquet`.

    Args:
        urls: Shards, or one folder of loose files as `sl.files` reads it. For that, `out` is one file.
        out: A folder, where `00000.tar` gets `00000.parquet`, or one file whose name ends in `.parquet`.
        size: Give `width` and `height` of the upright image in this field. True finds the field by its extension.
        duration: Likewise for a sound or a video: `duration` in seconds, `frames`, and a sound's `sample_rate`.
        tokens: Give `tokens`, the length that `Pipeline.tokenize` gives with this tokenizer.
        text_field, add_special_tokens, batched: The `field` and the other options of `Pipeline.tokenize`.
        decodes: Decode every field but pickles, and give `decodes` and `error`. A sample that cannot be decoded or
            measured is then no error: its other columns are null.
        function: Takes a sample, a dict of bytes with `__key__`, and returns a dict of further columns.
        overwrite: Replace files that exist.

    Examples:
        >>> done = sl.tools.measure("data", "sizes", size=True, function=lambda sample: {"bytes": len(sample["jpg"])})
        >>> done.urls[0], done.columns, done.samples
        ('sizes/train-0000.parquet', ['key', 'width', 'height', 'bytes'], 256)
    """
    require("pyarrow", "parquet")
    stage = None if tokens is None else tokenizing(tokens, text_field, add_special_tokens, batched)
    request = Request(size, duration, stage, bool(decodes), function)
    with Storage(storage_options) as storage, Runner(workers, ray, progress) as runner:
        try:
            shards = find_shards(storage, urls, tar.TarOptions(key=key, end_marker=end_marker), index)
        except NotFoundError:
            if not (shards := find_runs(storage, urls)):
                raise
        output = Output(storage, out, shards, overwrite)
        job = request.describe() | {"key": fingerprint(key), "end_marker": end_marker}
        journal = Journal(storage, output.journal, job)
        receipts = _measure_all(storage, runner, journal, output, request, shards)
        schema = tables.common_schema(receipt.schema for receipt in receipts)
        output.write(lambda numbers: tables.combine((storage.read(_rows_url(journal, n)) for n in numbers), schema))
        journal.clear()
    return Measured(output.urls, schema.names, sum(r.samples for r in receipts), sum(r.failed for r in receipts))


def _rows_url(journal: Journal, number: int) -> str:
    return join(journal.folder, f"{number}.rows")


def _measure_all(
    storage: Storage, runner: Runner, journal: Journal, output: Output, request: Request, shards: list[Shard]
) -> list[_Receipt]:
    """Measure the shards that the journal lacks, or that have changed since."""
    differences = journal.differences()
    if differences != []:
        output.refuse_existing()
    if differences:
        message = f"An unfinished run differs from this one in: {', '.join(differences)}. All is measured again."
        warnings.warn(message, ShardlineWarning, stacklevel=3)
    files = [repr(shard.samples) for shard in shards if isinstance(shard, LooseRun)]
    now = list(map(digest, files or versions(storage, [shard.url for shard in shards])))
    saved = {number: _Receipt(*unseal(data)) for number, data in journal.begin().items()}
    done = {n: saved[n] for n, version in enumerate(now) if n in saved and saved[n].version == version}
    if differences == [] and len(done) < len(shards):  # Tables are written last, so none of them is this job's yet.
        output.refuse_existing()

    def receive(number: int, result: tuple[bytes, bytes, int, int]) -> None:
        with storage.create(_rows_url(journal, number), overwrite=True) as file:
            file.write(result[0])
        done[number] = _Receipt(now[number], *result[1:])
        journal.save(number, seal(done[number]))

    counts = [shard.count for shard in shards if shard.count is not None]
    samples = counts if len(counts) == len(shards) else None
    try:
        task = partial(_measure_one, request)
        runner.each(task, shards, receive, "Measuring", samples=samples, skip=set(done), here=tied_here(shards))
    finally:
        if not done:  # There is nothing to continue from.
            journal.clear()
    return [done[number] for number in range(len(shards))]


def _measure_one(request: Request, shard: Shard) -> tuple[bytes, bytes, int, int]:
    """The shard's rows as Parquet, their schema, their number, and how many of them failed."""
    rows = measure_rows(request, shard)
    failed = sum(not row["decodes"] for row in rows) if request.decodes else 0
    return *tables.encode(rows, request.columns, shard.name), len(rows), failed
