"""Find the index of files that are scanned, which makes their samples countable."""

from __future__ import annotations

import json
import os
import re
import warnings
import zlib

from shardline.sources.arguments import check_index
from shardline.sources.catalog import Catalog, Known
from shardline.sources.errors import NotFoundError, ReadError, ShardlineWarning, StaleIndexError, StateError, UsageError
from shardline.sources.formats.content import ScannedCatalog
from shardline.sources.formats.offset_catalog import IndexedCatalog, Sidecar
from shardline.sources.formats.offset_files import MANIFEST, MANIFEST_MAGIC, SUFFIX, Entry, decode_manifest
from shardline.sources.shards.background import concurrently
from shardline.sources.shards.folders import Folder, group, index_folder, label
from shardline.sources.shards.manifest import names_in
from shardline.sources.shards.sidecar import REINDEX
from shardline.sources.storage import Storage, join, redact
from shardline.sources.storage.urls import WEB, scheme

_PROBED = 8  # If so many folders, spread over the dataset, have no index, the others are not asked.

_Manifest = tuple[str, dict[str, Entry]]  # the folder that holds it, and its entries


def with_index(catalog: Catalog, index: bool | str | os.PathLike[str], known: Known | None) -> Catalog:
    """The same samples with counts if all the files are indexed, and else `catalog`. It costs a request a folder.

    Args:
        catalog: A `ScannedCatalog`.
        index: True to look beside the files, False not to look, or the folder that `shardline index --out` was given.
        known: Use no more than this, as a checkpoint did. `StateError` if less is known now.
    """
    check_index(index)
    assert isinstance(catalog, ScannedCatalog)
    root = None if isinstance(index, bool) else os.fspath(index)
    if index is not False and known != "nothing" and (sidecars := _sidecars(catalog, root)):
        return IndexedCatalog(catalog, sidecars, in_blocks=known != "counts")
    if known in ("counts", "offsets"):
        raise StateError(
            f"The checkpoint was made when the files were indexed, and now not all are, so the order would differ "
            f"({catalog.names[0]}). Restore the index (shardline index URLS), or pass index= as before."
        )
    return catalog


def framing_of(catalog: ScannedCatalog) -> int:
    """An `Entry`'s `framing`."""
    return zlib.crc32(json.dumps(catalog.framing(), sort_keys=True).encode())


def _sidecars(catalog: ScannedCatalog, root: str | None) -> list[Sidecar] | None:
    folders, framing = group(catalog.urls), framing_of(catalog)
    found: dict[int, Sidecar] = {}
    for folder, (home, entries) in zip(folders, _manifests(catalog.storage, folders, root)):
        for part, name in zip(folder.parts, folder.names):
            if name in entries:
                found[part] = Sidecar(join(home, name + SUFFIX), entries[name])
    if not found and root is None:
        return None
    for part, file in enumerate(catalog.files):
        if part in found and found[part].entry.framing == framing:
            continue
        problem = f"Only part of this dataset is indexed: {file.name} is not"
        if part in found:
            problem = f"{file.name} was indexed as another format or with other options than {catalog.framing()}"
        elif root is not None:
            problem = f"{redact(root)} holds no index of {file.name}"
        command = "shardline index URLS" + (f" --out {redact(root)}" if root else "")
        remedy = f"Run `{command}`, with the source's --format and each --option, or pass index=False."
        if root is not None:
            raise UsageError(f"{problem}. {remedy} If the files have moved, pass the subfolder that holds {MANIFEST}.")
        message = f"{problem}. Every file is read, but there is no len() and ranks may end unevenly. {remedy}"
        warnings.warn(message, ShardlineWarning, stacklevel=2)
        return None
    for part, file in enumerate(catalog.files):
        entry = found[part].entry
        if file.size not in (None, entry.size) and (entry.size or entry.plain):
            raise StaleIndexError(
                f"{file.name} has {file.size:,} bytes, and had {entry.size:,} when indexed. {REINDEX}"
            )
        if file.size and entry.size and file.checksum != entry.checksum:
            raise StaleIndexError(f"The first bytes of {file.name} have changed since it was indexed. {REINDEX}")
    return [found[part] for part in range(len(catalog.files))]


def _manifests(storage: Storage, folders: list[Folder], root: str | None) -> list[_Manifest]:
    """That of each folder, or none at all."""

    def find(number: int) -> _Manifest:
        return probed[number] if number in probed else _find(storage, folders[number], root)

    probed: dict[int, _Manifest] = {}
    numbers = range(0, len(folders), max(-(-len(folders) // _PROBED), 1))
    probed = dict(zip(numbers, concurrently(find, numbers)))
    return list(concurrently(find, range(len(folders)))) if any(entries for _, entries in probed.values()) else []


def _find(storage: Storage, folder: Folder, root: str | None) -> _Manifest:
    if not folder.url or not (folder.searchable or root is not None):
        return "", {}
    home = index_folder(folder.url, root)
    if (entries := _load(storage, home)) or root is None:
        return home, entries
    # The files may have had another URL when they were indexed.
    if (entries := _load(storage, root)) or scheme(root) in WEB:
        return root, entries
    alike = [name for name in names_in(storage, root) if re.fullmatch(re.escape(label(folder.url)) + r"-\w{8}", name)]
    return (home := join(root, alike[0] + "/"), _load(storage, home)) if len(alike) == 1 else ("", {})


def _load(storage: Storage, home: str) -> dict[str, Entry]:
    """Only an answer that every rank gets means "no index": a guess would make one rank plan differently."""
    url = join(home, MANIFEST)
    try:
        data = storage.read(url)
    except NotFoundError:
        return {}
    except ReadError as error:
        if error.status in (400, 401, 403, 405, 410):  # Many servers refuse what they do not have.
            return {}
        raise ReadError(f"Cannot tell whether the files have an index: {error} (if not, pass index=False)") from None
    if scheme(url) in WEB and data and not data.startswith(MANIFEST_MAGIC):  # Others answer with a page of their own.
        return {}
    return decode_manifest(data, redact(url))
