"""Find out what is known about a dataset's shards, with as few requests as possible."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable

from shardline.sources.arguments import check_index
from shardline.sources.catalog import Known
from shardline.sources.errors import DataError, NotFoundError, ReadError, ShardlineWarning, StateError, UsageError
from shardline.sources.shards import foreign, manifest
from shardline.sources.shards.background import concurrently
from shardline.sources.shards.catalog import ShardCatalog
from shardline.sources.shards.folders import SUFFIXES, Folder, absent_ranks, group, index_folder, label, unfinished_jobs
from shardline.sources.shards.foreign import Count, Counts
from shardline.sources.shards.shard import Index
from shardline.sources.shards.sidecar import HEADER_BYTES, UNINDEXED, Entry
from shardline.sources.shards.split_tars import refuse_parts, unread_parts
from shardline.sources.storage import Storage, Urls, basename, join, redact, sibling
from shardline.sources.storage.urls import WEB, scheme, split_query
from shardline.sources.tar import TarOptions

_FEW = 16  # up to so many web URLs without an extension are each tried as a folder
_LEVELS = ("nothing", "counts", "offsets")


def open_shards(
    storage: Storage,
    urls: Urls,
    options: TarOptions,
    *,
    index: bool | str | os.PathLike[str] = True,
    counts: Counts | None = None,
    known: Known | None = None,
    block_bytes: int = 2_000_000,
    whole: bool = True,
) -> ShardCatalog:
    """List the shards and look for their index or counts. No shard is read.

    Args:
        storage: Reaches the shards and the index.
        urls: The shards. A folder over HTTP stands for the shards in its manifest.
        options: How to read a tar.
        index: True to look beside the shards, False to look for nothing, or where `build_index` put it.
        counts: One count for every shard, one for each, a mapping from their names, the URL of a file of
            counts, or "dali", "img2dataset" or "energon" for that tool's file beside each shard.
        known: Use no more than this, as a checkpoint did. `StateError` if less is known now.
        block_bytes: About how much of a shard is read at a time, where offsets are known.
        whole: Whether to object if a folder that was listed shows that shards are lacking.
    """
    if isinstance(block_bytes, bool) or not isinstance(block_bytes, int) or block_bytes < 1:
        raise UsageError(f"block_bytes is a positive whole number, not {block_bytes!r}.")
    check_index(index)
    finder = _Finder(storage, index)
    shards = finder.expand(urls)
    folders = group(shards)
    refuse_parts(storage, shards, folders, options.end_marker)
    if whole:
        finder.refuse_unfinished(folders)
    finder.warn_of_unread_parts(folders)
    indexes: list[Index | None] = [None] * len(shards)
    claims = None
    if known != "nothing":
        claims = None if counts is None else foreign.given_counts(storage, folders, counts)
        if index is not False:
            claims = finder.search(shards, folders, indexes, claims)
    if whole:
        finder.warn_of_vanished()
    for url, found, claim in zip(shards, indexes, claims or ()):
        if found is not None and found.entry.samples != claim.samples:
            raise foreign.wrong_count(redact(url), claim, f"{found.entry.samples:,} by its index")
    names = [""] * len(shards)
    for folder in folders:
        for part, name in zip(folder.parts, folder.names):
            names[part] = name
    catalog = ShardCatalog(storage, shards, names, options, indexes, claims, None if known == "counts" else block_bytes)
    if known is not None and _LEVELS.index(catalog.known) < _LEVELS.index(known):
        raise StateError(
            f"The checkpoint was made when the shards' {known} were known, and now they are not, so the "
            f"order would differ ({catalog.names[0]}). Restore the index (shardline index URLS), or pass "
            "index= and counts= as before."
        )
    return catalog


def list_shards(storage: Storage, urls: Urls, *, index: bool | str | os.PathLike[str] = True) -> list[str]:
    """The URLs of the shards that `open_shards` would read."""
    return _Finder(storage, index).expand(urls)


class _Finder:
    def __init__(self, storage: Storage, index: bool | str | os.PathLike[str]) -> None:
        self._storage, self._wanted = storage, index is not False
        self._root = None if isinstance(index, bool) else os.fspath(index)
        self._manifests: dict[str, tuple[str, dict[str, Entry] | None]] = {}
        self._listings: dict[str, set[str]] = {}

    def _expand(self, urls: Urls) -> list[str]:
        try:
            return self._storage.expand(urls, SUFFIXES, self._listings)
        except NotFoundError as error:
            for folder, listing in self._listings.items():
                if parts := unread_parts(folder, listing, listing):
                    raise NotFoundError(f"{error} {parts}") from None
            raise

    def expand(self, urls: Urls) -> list[str]:
        """Like `Storage.expand`, but a folder that cannot be listed is read from its manifest."""
        if isinstance(urls, set | frozenset | bytes) or not isinstance(urls, Iterable):
            return self._expand(urls)
        items = [urls] if isinstance(urls, str) else list(urls)
        if items and all(isinstance(item, str) and re.match("https?://", item) for item in items):
            items = [url for item in items for url in re.split("::(?=https?://)", str(item))]
        shards: list[str] = []
        plain: list[str | os.PathLike[str]] = []
        for item in items:
            listed = self._listed(item, len(items) <= _FEW) if isinstance(item, str) else None
            if listed is None:
                plain.append(item)
            else:
                shards += (self._expand(plain) if plain else []) + listed
                plain = []
        return shards + self._expand(plain) if plain or not shards else shards

    def refuse_unfinished(self, folders: list[Folder]) -> None:
        """A listing shows only the shards that a job has finished. Shards that were named need no check."""
        for folder in folders:
            for journal in unfinished_jobs(self._storage, folder, self._listings.get(folder.url, ())):
                raise DataError(
                    f"A pack or reshard into {redact(folder.url)} has not finished, so shards may be lacking. Wait "
                    "for it, or if it was killed, run the same command again. To use the shards as they are, name "
                    f"them with braces, or delete {redact(journal)}."
                )

    def warn_of_unread_parts(self, folders: list[Folder]) -> None:
        """Whoever takes every shard of a folder probably wants a split one too."""
        for folder in folders:
            listing = self._listings.get(folder.url, set())
            left = listing.difference(folder.names)
            if not any(name.endswith(SUFFIXES) for name in left) and (parts := unread_parts(folder.url, listing, left)):
                warnings.warn(parts, ShardlineWarning, stacklevel=2)

    def warn_of_vanished(self) -> None:
        """Compare the listings and manifests that were read anyway. A shard may have been deleted on purpose."""
        for folder, listing in self._listings.items():
            if ranks := absent_ranks(name for name in listing if name.endswith(SUFFIXES)):
                warnings.warn(
                    f"{redact(folder)} has no shard from {len(ranks):,} of the ranks that wrote it, such as rank "
                    f"{ranks[0]}. Unless they had no samples, run write_shards on them again.",
                    ShardlineWarning,
                    stacklevel=2,
                )
            entries = self._manifests.get(folder, ("", None))[1]
            if gone := [name for name in entries or () if name not in listing]:
                warnings.warn(
                    f"{redact(folder)} lacks {len(gone):,} of the shards in its manifest, such as {gone[0]}. Only "
                    "the others are read. Complete the copy, or if this is intended, run `shardline index URLS`.",
                    ShardlineWarning,
                    stacklevel=2,
                )

    def _listed(self, url: str, guess: bool) -> list[str] | None:
        if url.endswith(SUFFIXES) or not self._wanted or scheme(url) not in WEB:
            return None
        head = split_query(url)[0]
        is_manifest = basename(url) == manifest.NAME
        certain = is_manifest or head.endswith("/")
        likely = guess and (head.count("/") == 2 or "." not in basename(url))
        if re.search("[{*]", url) or not (certain or likely):
            return None
        folder = sibling(url, "") if is_manifest else join(url, "")
        if not certain and not group([join(folder, "x")])[0].searchable:
            return None
        entries = self._manifest(folder)[1]
        if entries:
            return [join(folder, name) for name in entries]
        if certain and not self._can_list(folder):
            raise NotFoundError(
                f"{redact(folder)} cannot be listed over HTTP, and has no {manifest.NAME} that names its "
                "shards. Name them with a pattern, such as train-{0000..0099}.tar, or index them where they "
                "are stored."
            )
        return None

    def _can_list(self, folder: str) -> bool:
        try:
            return bool(self._storage.listdir(folder))
        except (ReadError, UsageError):
            return False

    def _manifest(self, folder: str) -> tuple[str, dict[str, Entry] | None]:
        """Where the index of the shards in `folder` lies, and the manifest there."""
        if folder not in self._manifests:
            home = index_folder(folder, self._root)
            entries = manifest.load(self._storage, home)
            if entries is None and self._root is not None:
                home, entries = self._moved(folder, self._root) or (home, None)
            self._manifests[folder] = home, entries
        return self._manifests[folder]

    def _moved(self, folder: str, root: str) -> tuple[str, dict[str, Entry] | None] | None:
        """The index of shards that had another URL when they were indexed."""
        if (entries := manifest.load(self._storage, root)) is not None:
            return root, entries
        if scheme(root) in WEB:
            return None
        pattern = re.compile(re.escape(label(folder)) + "-[0-9a-f]{8}")
        alike = [name for name in manifest.names_in(self._storage, root) if pattern.fullmatch(name)]
        if len(alike) != 1:
            return None
        home = join(root, alike[0] + "/")
        return home, manifest.load(self._storage, home)

    def search(
        self, urls: list[str], folders: list[Folder], indexes: list[Index | None], claims: list[Count] | None
    ) -> list[Count] | None:
        """Fill in `indexes`. Return `claims`, or else the counts that were found, if every shard has one."""
        found: dict[int, Count] = {}
        results = concurrently(lambda folder: self._search(folder, indexes, claims is None), folders)
        for folder, counts in zip(folders, results):
            lacking = next(((urls[p], n) for p, n in zip(folder.parts, folder.names) if indexes[p] is None), None)
            if lacking and self._root is not None:
                if self._is_missing(lacking[0]):
                    raise UsageError(f"{redact(lacking[0])} is missing. Restore it, or leave it out of the URLs.")
                raise UsageError(
                    f"{redact(self._root)} holds no index of {lacking[1]} in "
                    f"{redact(folder.url) or 'a command'}. Build it (shardline index URLS --out "
                    f"{redact(self._root)}). If the shards have moved, pass the subfolder that holds their "
                    "manifest as index=. Commands cannot be indexed."
                )
            if lacking and (any(indexes) or (found and not counts)):
                self._warn_of_lack(folder, *lacking, "indexed" if any(indexes) else "counted", bool(claims or counts))
            found.update(zip(folder.parts, counts or ()))
            if lacking and not (claims or counts):
                return None
        if claims or not found:
            return claims
        return [Count(index.entry.samples, "Its index") if index else found[part] for part, index in enumerate(indexes)]

    def _is_missing(self, url: str) -> bool:
        try:
            return self._storage.seekable(url) and not self._storage.exists(url)
        except ReadError:  # raised again when the shard is read
            return False

    def _warn_of_lack(self, folder: Folder, url: str, name: str, others: str, counted: bool) -> None:
        """Say why less is known of this shard than of the others, which are "indexed" or "counted"."""
        loss = "blocks are not shuffled across shards" if counted else "there is no len() and ranks may end unevenly"
        if self._is_missing(url):
            message = f"{redact(url)} is missing. Restore it, or leave it out of the URLs. Until then, {loss}."
        else:
            message = (
                f"Only part of this dataset is {others}: {name} in {redact(folder.url) or 'a command'} is not. "
                f"Every shard is read, but {loss}. Run `shardline index URLS`, or pass index=False."
            )
        warnings.warn(message, ShardlineWarning, stacklevel=2)

    def _search(self, folder: Folder, indexes: list[Index | None], count: bool) -> list[Count] | None:
        """Fill in one folder's indexes. If some are lacking, return the foreign counts of its shards."""
        if not folder.url or not (folder.searchable or self._root is not None):
            return None
        home, entries = self._manifest(folder.url)
        lacking = []
        for part, name in zip(folder.parts, folder.names):
            if entries and name in entries and not entries[name].flags & UNINDEXED:
                indexes[part] = Index(home, entries[name])
            else:
                lacking.append((part, name))
        if not lacking:
            return None
        probes = [(manifest.sidecar_url(home, lacking[0][1]), HEADER_BYTES)]
        probes += foreign.probes(folder) if count and self._root is None else []
        sidecar, *answers = concurrently(lambda probe: manifest.read_if_present(self._storage, *probe), probes)
        if sidecar is not None:
            loaded = concurrently(lambda shard: manifest.load_entry(self._storage, home, shard[1]), lacking)
            for (part, _), entry in zip(lacking, loaded):
                if entry is None:
                    break
                indexes[part] = Index(home, entry)
            else:
                return None
        return foreign.found_counts(self._storage, folder, answers)
