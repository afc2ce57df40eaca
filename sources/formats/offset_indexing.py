"""Count and index files that are scanned, without touching them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from contextlib import closing
from functools import partial

from shardline.sources.errors import DataError, NotFoundError, ShardlineWarning, StaleIndexError, UsageError
from shardline.sources.formats import offset_files
from shardline.sources.formats.base import Format
from shardline.sources.formats.content import ScannedCatalog
from shardline.sources.formats.offset_files import HEADER_BYTES, MANIFEST, SUFFIX, Entry, NewerIndexError
from shardline.sources.formats.offsets import framing_of
from shardline.sources.shards.folders import group, index_folder
from shardline.sources.shards.indexing import Runner
from shardline.sources.storage import Storage, Urls, basename, join, redact
from shardline.sources.storage.urls import WEB, scheme

_Out = str | os.PathLike[str] | None


def index_files(
    storage: Storage, urls: Urls, kind: Format, *, out: _Out = None, overwrite: bool = False, run: Runner = map
) -> list[Entry]:
    """Write a sidecar for each file and a manifest for each folder. The arguments are as for `sl.build_index`.

    Raises:
        DataError: If files cannot be read to their end, once all the others are indexed. A bad sample after which a
            file can be read on keeps its place, and gives a warning.
    """
    files = list(_open(storage, urls, kind).urls)
    distinct = list(dict.fromkeys(files))
    for folder in (folders := group(distinct)):
        if not folder.url:
            raise UsageError(f"{redact(distinct[folder.parts[0]])} cannot be indexed. Pass the file's URL.")
        if out is None and (not folder.searchable or scheme(folder.url) in WEB):
            raise UsageError(f"An index cannot be written into {redact(folder.url)}. Pass a folder as out= (--out).")
        if len(set(folder.names)) < len(folder.names):
            raise UsageError(f"Files in {redact(folder.url)} differ only in their query, so cannot be indexed.")
    done = list(run(partial(_task, storage, kind, out, overwrite), distinct))
    results: dict[str, Entry | DataError] = {url: result for url, result, _ in done}
    for folder in folders:
        found = {name: results[distinct[part]] for part, name in zip(folder.parts, folder.names)}
        _update_manifest(storage, join(index_folder(folder.url, out), MANIFEST), found)
    if notes := sorted(note for *_, note in done if note):
        warnings.warn(f"Files with bad samples: {len(notes):,}. {notes[0]}", ShardlineWarning, stacklevel=2)
    if errors := [error for url in distinct if isinstance(error := results[url], DataError)]:
        raise type(errors[0])(f"{len(errors):,} of {len(distinct):,} files were not indexed. {errors[0]}")
    return [entry for url in files if isinstance(entry := results[url], Entry)]


def _open(storage: Storage, urls: Urls, kind: Format) -> ScannedCatalog:
    catalog = kind.open(storage, urls, "nothing")
    if not isinstance(catalog, ScannedCatalog):
        raise UsageError(f"Files of the format {type(kind).__name__} cannot be indexed.")
    return catalog


def _task(storage: Storage, kind: Format, out: _Out, overwrite: bool, url: str) -> tuple[str, Entry | DataError, str]:
    """The file, its entry or why it has none, and a note on its bad samples."""
    place = join(index_folder(group([url])[0].url, out), basename(url) + SUFFIX)
    try:
        catalog = _open(storage, [url], kind)
        file, builder = catalog.files[0], offset_files.Builder()
        fresh = Entry(0, file.size or 0, file.checksum, framing_of(catalog), 0, 1, file.plain)
        if not overwrite and file.size and (entry := _fitting(storage, place, fresh)):
            return url, entry, ""
        stop, bad, first_bad = 0, 0, None
        with closing(catalog.scan_file(0)) as reading:
            for run in reading:
                builder.add(list(run.keys))
                stop = run.cursors[-1]
                if errors := [value for value in run.values if isinstance(value, DataError)] if run.damaged else []:
                    bad, first_bad = bad + len(errors), first_bad or errors[0]
    except DataError as error:
        return url, error, ""
    # The last sample reaches to the file's end, so that a row which turns up among the blank lines there is noticed.
    builder.end(max(stop, file.size or 0) if file.plain else stop)
    entry = fresh._replace(samples=builder.samples, tag=builder.tag, width=builder.width)
    _write(storage, place, [offset_files.header(entry), *builder.pages()])
    return url, entry, f"One has {bad:,}, which keep their places in the count. The first: {first_bad}" if bad else ""


def _fitting(storage: Storage, place: str, fresh: Entry) -> Entry | None:
    """The entry of a sidecar that is sound, and was made of a file like this one with the same options."""
    try:
        data = storage.read(place)
        entry = offset_files.decode_header(data[:HEADER_BYTES], redact(place))
        for number in range(entry.pages):
            offset_files.decode_page(data[entry.page_start(number) : entry.page_start(number + 1)], entry, number, "")
    except NewerIndexError:
        raise
    except (NotFoundError, StaleIndexError):
        return None
    return entry if entry._replace(samples=0, tag=0, width=1) == fresh else None


def _update_manifest(storage: Storage, url: str, found: dict[str, Entry | DataError]) -> None:
    """The entries of the folder's other files stay."""
    try:
        stored = offset_files.decode_manifest(storage.read(url), redact(url))
    except NewerIndexError:
        raise
    except (NotFoundError, StaleIndexError):
        stored = None
    entries = {name: entry for name, entry in {**(stored or {}), **found}.items() if isinstance(entry, Entry)}
    if entries != stored:
        _write(storage, url, [offset_files.encode_manifest(entries)])


def _write(storage: Storage, url: str, pieces: Iterable[bytes]) -> None:
    try:
        with storage.create(url, overwrite=True) as file:
            for piece in pieces:
                file.write(piece)
    except OSError as error:
        raise UsageError(f"Cannot write {redact(url)}: {error}. Pass another folder as out= (--out).") from None
