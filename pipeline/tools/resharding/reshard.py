"""Rewrite a dataset: copy each shard's chosen samples, then fill each new shard from the copies."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from shardline.sources import tar
from shardline.sources.errors import DataError, UsageError
from shardline.sources.hashing import Numbers, derive, digest
from shardline.sources.storage import Storage, Urls, basename, join, redact, sibling
from shardline.sources.tar.options import KeyRule
from shardline.tools.jobs.destination import Destination, Sizing, same_place
from shardline.tools.jobs.journal import Journal, fingerprint, scratch_folder, unseal, versions
from shardline.tools.jobs.progress import Report, reached
from shardline.tools.jobs.runner import Runner
from shardline.tools.recoding import Recoding
from shardline.tools.resharding import regroup as regrouping
from shardline.tools.resharding.order import shuffled
from shardline.tools.resharding.selection import Selection, as_set
from shardline.tools.resharding.spill import Sample, Spill
from shardline.tools.shard import IndexChoice, Shard, find_shards, tied_here

_ROWS = 4096  # looked up at a time


@dataclass(frozen=True)
class Resharded:
    """The new shards, their samples and their bytes; the samples that were filtered out, and the damage skipped."""

    urls: list[str]
    samples: int
    size: int
    filtered: int
    damaged: int


def reshard(
    urls: Urls,
    out: str | os.PathLike[str],
    *,
    shuffle: bool = False,
    regroup: bool = False,
    rekey: bool = False,
    keep: Iterable[str] | None = None,
    drop: Iterable[str] | None = None,
    require: Iterable[str] | None = None,
    fields: Iterable[str] | None = None,
    where: Callable[[dict[str, Any]], object] | None = None,
    skip_damaged: bool = False,
    max_side: int | None = None,
    quality: int = 90,
    pixels: Literal["npy", "ppm"] | None = None,
    pixel_fields: Sequence[str] | None = None,
    mask_fields: Sequence[str] | None = None,
    work: str | os.PathLike[str] | None = None,
    index: IndexChoice = True,
    key: KeyRule | None = None,
    end_marker: bool = True,
    shard_size: int | None = None,
    shard_samples: int | None = None,
    shards: int | None = None,
    compress: str | None = None,
    checksums: bool = False,
    seed: int = 0,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    workers: int | None = None,
    ray: bool = False,
    progress: Report | None = None,
) -> Resharded:
    """Write a dataset's samples as even, indexed shards. The input is only read.

    The arguments not listed here are those of `sl.shards` and `pack`.

    Args:
        shuffle: Shuffle over the whole dataset. Memory does not depend on its size.
        regroup: Join members that have one key but lie apart, in a shard or in several.
        rekey: Replace each key by the sample's number in the input, for datasets whose keys repeat.
        keep: Only the samples with these keys.
        drop: Not the samples with these keys.
        require: Only the samples that have all these fields.
        fields: Only these fields. A sample that has none of them is left out.
        where: Only the samples, dicts of bytes, for which this is true.
        skip_damaged: Warn of damage and count it, in place of failing.
        work: A folder with room for an uncompressed copy of the data, or two with `regroup`. By default the output's,
            or `~/.cache/shardline` if that is remote and `ray` is not set.

    Examples:
        >>> done = sl.tools.reshard("data", "captions", shuffle=True, fields=["txt"], shards=2)
        >>> done.urls, done.samples
        (['captions/shard-000000.tar', 'captions/shard-000001.tar'], 256)
    """
    sizing = Sizing(shard_size, shard_samples, shards)
    recoding = Recoding(max_side, quality, pixels, pixel_fields, mask_fields)
    selection = Selection(as_set(keep), as_set(drop), as_set(require), as_set(fields), where, skip_damaged, recoding)
    if regroup and skip_damaged:
        raise UsageError("Damage cannot be skipped while regrouping: any sample may have lost a member to it.")
    with (
        Storage(storage_options) as storage,
        Runner(workers, ray, progress) as runner,
        Destination(storage, out, compress, checksums, overwrite) as destination,
    ):
        inputs = find_shards(storage, urls, tar.TarOptions(key=key, end_marker=end_marker), index)
        _check_apart(storage, inputs, destination)
        reading = {
            "input": (versions(storage, [shard.url for shard in inputs]), [shard.count for shard in inputs]),
            "keys": (fingerprint(key), end_marker, regroup),
            "filters": selection.describe(),
        }
        destination.claim(reading | {"order": (shuffle, seed, rekey), "sizes": vars(sizing)})
        journals = destination.scratch = _journals(storage, destination, work, ray, reading)
        spill = Spill(storage, journals[0].folder)
        copied = _copy(runner, spill, journals, inputs, selection, regroup)
        counts, sizes, filtered, damaged = (np.array(column, np.int64) for column in zip(*copied))
        starts, offsets = (np.concatenate([[0], np.cumsum(column)]) for column in (counts, sizes))
        if not starts[-1]:
            raise DataError(f"No sample is left to write: {filtered.sum():,} were filtered out.")
        sample_at = None if shuffle else partial(_sample_at, spill, starts, offsets)
        bounds = destination.bounds(sizing, int(starts[-1]), int(offsets[-1]), sample_at)
        produce = partial(_produce, spill, starts, derive(seed, "reshard") if shuffle else None, rekey)
        entries = destination.write(runner, produce, list(pairwise(bounds)), np.diff(bounds).tolist())
    written = [redact(join(destination.folder, entry.name)) for entry in entries]
    return Resharded(written, bounds[-1], sum(e.size for e in entries), int(filtered.sum()), int(damaged.sum()))


def _check_apart(storage: Storage, inputs: Sequence[Shard], destination: Destination) -> None:
    home = same_place(storage, destination.folder)
    for shard in inputs:
        for url in {shard.url, same_place(storage, shard.url)} if storage.seekable(shard.url) else ():
            if destination.owns(basename(url)) and same_place(storage, sibling(url, "") or "./") == home:
                raise UsageError(f"The output would replace the input {shard.name}. Write to another place.")


def _journals(
    storage: Storage, destination: Destination, work: str | os.PathLike[str] | None, ray: bool, job: Mapping[str, Any]
) -> list[Journal]:
    """For the copy, and for regrouping. They are named for the output, so that another job there clears them."""
    if work is None and (ray or storage.is_local(destination.folder)):
        stem = join(destination.folder, f".shardline-{destination.prefix}")
    else:
        name = digest([same_place(storage, destination.folder), destination.prefix])
        stem = join(os.fspath(work or scratch_folder()), f"reshard-{name}-")
    folders = [sibling(stem, basename(stem) + step + "/") for step in ("copy", "regroup")]
    return [Journal(storage, folder, job, movable=True) for folder in folders]


def _copy(
    runner: Runner, spill: Spill, journals: list[Journal], inputs: list[Shard], selection: Selection, regroup: bool
) -> list[Any]:
    """Copy every shard. Returns, for each, its samples, their bytes, and how many were filtered and damaged."""
    here = tied_here(inputs)
    if regroup:
        gathered = Spill(spill.storage, journals[1].folder)
        tasks = list(enumerate(inputs))
        found = journals[1].run(runner, partial(regrouping.gather, gathered), tasks, "Regrouping", here)
        pieces = regrouping.match(map(unseal, found))
        function = partial(_copy_one, spill, selection, partial(regrouping.joined, gathered))
        return list(map(unseal, journals[0].run(runner, function, list(enumerate(pieces)), "Copying")))
    function = partial(_copy_one, spill, selection, _samples)
    return list(map(unseal, journals[0].run(runner, function, list(enumerate(inputs)), "Copying", here)))


def _samples(shard: Shard) -> Iterator[Sample | DataError]:
    for number, sample in enumerate(shard.read()):
        if shard.count and not number % 64:
            reached(number / shard.count)
        yield sample


def _copy_one(
    spill: Spill, selection: Selection, read: Callable[[Any], Iterator[Sample | DataError]], task: tuple[int, Any]
) -> tuple[int, int, int, int]:
    tally: Counter[str] = Counter()
    count, size = spill.write(task[0], selection.apply(read(task[1]), tally))
    return count, size, tally["filtered"], tally["damaged"]


def _sample_at(spill: Spill, starts: Numbers, offsets: Numbers, byte: int) -> int:
    part = int(offsets.searchsorted(byte, "right")) - 1
    return int(starts[part]) + spill.row_at(part, byte - int(offsets[part]))


def _produce(spill: Spill, starts: Numbers, seed: int | None, rekey: bool, task: tuple[int, int]) -> Iterator[Sample]:
    """The samples of one new shard."""
    first, last = task
    keys: set[str] = set()
    for start in range(first, last, _ROWS):
        numbers = np.arange(start, min(start + _ROWS, last), dtype=np.int64)
        numbers = numbers if seed is None else shuffled(numbers, int(starts[-1]), seed)
        parts = starts.searchsorted(numbers, "right") - 1
        places = list(zip(parts.tolist(), (numbers - starts[parts]).tolist()))
        for number, sample in zip(numbers.tolist(), spill.read(places)):
            key = sample["__key__"] = f"{number:09d}" if rekey else sample["__key__"]
            if key in keys:
                raise DataError(
                    f"Two samples with the key {key!r} would share a shard. Pass rekey=True to number all anew."
                )
            keys.add(key)
            if not len(keys) % 64:
                reached(len(keys) / (last - first))
            yield sample
