"""Index shards that exist, without touching them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardline.sources import tar
from shardline.sources.errors import DataError, StaleIndexError, UsageError
from shardline.sources.limits import Limits
from shardline.sources.shards import manifest, sidecar
from shardline.sources.shards.folders import SUFFIXES, group, index_folder
from shardline.sources.shards.pages import PageCache
from shardline.sources.shards.ranges import RangeRequest
from shardline.sources.shards.shard import IndexedShard
from shardline.sources.shards.sidecar import CHECKSUMS, COMPRESSED, INDIRECT, KEYS, MEMBERS, PAGE, Entry
from shardline.sources.shards.split_tars import refuse_parts
from shardline.sources.storage import Storage, Transport, Urls, basename, redact

Runner = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]


def build_index(
    urls: Urls,
    *,
    out: str | os.PathLike[str] | None = None,
    checksums: bool = False,
    overwrite: bool = False,
    key: Callable[[str], tuple[str, str] | None] | None = None,
    end_marker: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    transport: Transport | None = None,
    limits: Limits | None = None,
    run: Runner = map,
) -> list[Entry]:
    """Write a sidecar for each shard and a manifest for each folder. The shards are only read.

    A shard whose sidecar still fits its size and its first and last sample is skipped, so a run that was
    killed picks up where it was.

    Args:
        urls: The shards, as for `sl.shards`.
        out: A folder for the index, if not beside the shards. Readers pass it as `index=`.
        checksums: Read all content and store a checksum of every field. Readers then verify them.
        overwrite: Index every shard anew.
        key: The rule that splits a member's name into key and field. Readers must pass the same one.
        end_marker: False accepts shards without tar's end marker.
        storage_options: For fsspec, for both the shards and `out`.
        transport: How remote shards are fetched.
        limits: Bounds on the input.
        run: Called once as `run(function, tasks)`, with a task for each shard, like `map`. Both pickle,
            if `key` does. The results may come in any order.

    Returns:
        Each shard's entry, with its `name`, `samples` and `size`.

    Raises:
        DataError: If shards are damaged or missing, once all the others are indexed.

    Examples:
        >>> [entry.samples for entry in sl.build_index("data/train-{0000..0001}.tar")]
        [64, 64]
    """
    options = tar.TarOptions(key=key, end_marker=end_marker, limits=limits or Limits())
    with closing(Storage(storage_options, None, transport, options.limits)) as storage:
        shards = storage.expand(urls, SUFFIXES)
        distinct = list(dict.fromkeys(shards))
        for folder in (folders := group(distinct)):
            _home(distinct[folder.parts[0]], out)
            if len(set(folder.names)) < len(folder.names):
                raise UsageError(f"Shards in {redact(folder.url)} differ only in their query, so cannot be indexed.")
        refuse_parts(storage, distinct, folders, options.end_marker)
        task = partial(_task, storage, options, out, checksums, overwrite)
        results: dict[str, Entry | DataError] = dict(run(task, distinct))
        for folder in folders:
            found = [results[distinct[part]] for part in folder.parts]
            entries = [e if isinstance(e, Entry) else manifest.unindexed(n) for n, e in zip(folder.names, found)]
            manifest.update_manifest(storage, index_folder(folder.url, out), entries, shards=folder.url)
    errors = [error for url in distinct if isinstance(error := results[url], DataError)]
    if errors:
        raise type(errors[0])(f"{len(errors):,} of {len(distinct):,} shards were not indexed. {errors[0]}")
    return [entry for url in shards if isinstance(entry := results[url], Entry)]


def _task(
    storage: Storage,
    options: tar.TarOptions,
    out: str | os.PathLike[str] | None,
    checksums: bool,
    overwrite: bool,
    url: str,
) -> tuple[str, Entry | DataError]:
    try:
        return url, index_shard(storage, url, options, out=out, checksums=checksums, overwrite=overwrite)
    except DataError as error:
        return url, error


def _home(url: str, out: str | os.PathLike[str] | None) -> str:
    """The folder for the shard's sidecar."""
    folder = group([url])[0]
    if not folder.url:
        raise UsageError(f"{redact(url)} cannot be indexed: it cannot be read by range. Pass the shard's URL.")
    if out is None and (not folder.searchable or url.lower().startswith(("http://", "https://"))):
        raise UsageError(f"An index cannot be written beside {redact(url)}. Pass a folder for it as out= (--out).")
    return index_folder(folder.url, out)


def index_shard(
    storage: Storage,
    url: str,
    options: tar.TarOptions,
    *,
    out: str | os.PathLike[str] | None = None,
    checksums: bool = False,
    overwrite: bool = False,
) -> Entry:
    """Write one shard's sidecar, unless one fits already, and return the entry for `update_manifest`."""
    home, name = _home(url, out), basename(url)
    if not overwrite and (entry := _fitting(storage, url, options, home, checksums)):
        return entry
    entry, data = _encode(name, tar.layout(storage, url, options, checksums=checksums))
    try:
        with storage.create(manifest.sidecar_url(home, name), overwrite=True) as file:
            file.write(data)
    except OSError as error:
        raise UsageError(
            f"Cannot write the index into {redact(home)}: {error}. Pass another folder for it as out= (--out)."
        ) from None
    return entry


def _fitting(storage: Storage, url: str, options: tar.TarOptions, home: str, checksums: bool) -> Entry | None:
    try:
        entry = manifest.load_entry(storage, home, basename(url))
        if (
            entry is None
            or not entry.samples  # with no sample to check, reading the shard costs as little
            or (checksums and not entry.flags & CHECKSUMS)
            or storage.stat(url).size != entry.size
        ):
            return None
        shard = IndexedShard(storage, url, replace(options, fields=frozenset()), home, entry, PageCache(storage))
        table = shard.table(0, entry.samples)
        for kind in (KEYS, MEMBERS):
            table.load(kind, 0, entry.samples)
        first = min(entry.samples, PAGE)
        shard.warn_if_merged(table.keys(0, first), table.members(0, first))
        if not entry.flags & COMPRESSED:
            with closing(RangeRequest(shard, np.unique([0, entry.samples - 1]))) as request:
                return None if any(run.damaged for run in request.runs()) else entry
        return entry
    except StaleIndexError:
        return None


def _encode(name: str, layout: tar.Layout) -> tuple[Entry, bytes]:
    members, offsets = layout.members, layout.offsets.tolist()
    records = np.zeros(len(members.field), sidecar.MEMBER_DTYPE)
    records["slot"], records["offset"], records["size"] = members.sample % PAGE, members.offset, members.size
    if members.crc32 is not None:
        records["crc"] = members.crc32
    starts = range(0, len(layout.keys), PAGE)
    bounds = [*members.sample.searchsorted(starts).tolist(), len(records)]
    builder = sidecar.Builder()
    for start, first, last in zip(starts, bounds, bounds[1:]):
        keys, ends = layout.keys[start : start + PAGE], offsets[start : start + PAGE + 1]
        builder.add_page(keys, ends, records[first:last].tobytes(), members.field[first:last])
    flags = COMPRESSED * layout.compressed | CHECKSUMS * (members.crc32 is not None) | INDIRECT * (not layout.plain)
    return builder.finish(name, layout.size, flags)
