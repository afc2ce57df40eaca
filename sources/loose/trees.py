"""Find the samples in a folder: a class for each subfolder, or files that share a stem."""

from __future__ import annotations

import os
import stat
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from shardline.sources.errors import NotFoundError, ReadError, ShardlineWarning
from shardline.sources.loose.labels import composed
from shardline.sources.loose.naming import IMAGES, UNKNOWN, File, Planned, Stored, place, split_extension
from shardline.sources.shards.background import concurrently
from shardline.sources.storage import Storage, join, redact
from shardline.sources.storage.backends.base import Entry
from shardline.sources.storage.urls import local_path

_SYSTEM = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__"}

_Found = list[tuple[str, str, Stored]]  # stem, field and file


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM or name.endswith("offsets.index")


def describe(storage: Storage, url: str) -> File:
    """The file as it is now. A local one's version is its time of change, in nanoseconds."""
    if not storage.is_local(url):
        size, version = storage.stat(url)
        return File(url, UNKNOWN if size is None else size, version or "")
    try:
        about = os.stat(local_path(url))
    except OSError:
        storage.stat(url)  # which tries again, and words the error
        about = os.stat(local_path(url))
    return File(url, about.st_size, str(about.st_mtime_ns) if stat.S_ISREG(about.st_mode) else "")


def walk(
    storage: Storage, folder: str, out: str | None, exact: bool, tally: Counter[str]
) -> Iterator[tuple[str, File]]:
    """The files below a folder, each after its path in it. `out` is passed over.

    If `exact`, each remote file is asked for its size and version, and a broken link is an error.
    """
    if storage.is_local(folder):
        return _walk_local(os.path.abspath(local_path(folder)), "", (), out, exact, tally)
    found = _walk_remote(storage, folder, out, tally)
    if not exact:
        return found
    listed = list(found)
    return concurrently(lambda pair: (pair[0], describe(storage, pair[1].url)), listed)


def _walk_local(
    folder: str, prefix: str, above: tuple[str, ...], out: str | None, exact: bool, tally: Counter[str]
) -> Iterator[tuple[str, File]]:
    """Unlike `Storage.walk`, it stays out of hidden folders, of the output, and of links that lead back up."""
    real = os.path.realpath(folder)
    if real in above or real == out:
        return
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise ReadError(f"Cannot read {folder}: {error.strerror}.") from None
    inside = os.path.join(folder, "")
    for name in names:
        if is_hidden(name):
            tally["hidden"] += 1
            continue
        try:
            about = os.stat(path := inside + name)
        except OSError as error:
            if exact or not split_extension(name)[1]:  # it may have been a whole class
                raise ReadError(f"Cannot read {path}: {error.strerror}. Is it a broken link?") from None
            yield prefix + name, File(path, UNKNOWN, "")
            continue
        if stat.S_ISDIR(about.st_mode):
            yield from _walk_local(path, f"{prefix}{name}/", (*above, real), out, exact, tally)
        elif stat.S_ISREG(about.st_mode):
            yield prefix + name, File(path, about.st_size, str(about.st_mtime_ns))
        else:
            tally["ignored"] += 1


def _entries(storage: Storage, folder: str) -> list[Entry]:
    try:
        return storage.entries(folder)
    except NotFoundError as error:
        if not folder.startswith(("http://", "https://")):
            raise
        raise NotFoundError(
            f"{error} If the server does not list its folders, give the URL of a listing in the folder's place: "
            "a .txt file with a path on each line, or a CSV."
        ) from None


def _walk_remote(storage: Storage, folder: str, out: str | None, tally: Counter[str]) -> Iterator[tuple[str, File]]:
    """The folders of one depth are listed at the same time."""
    level = [("", folder)]
    while level:
        below = []
        for (prefix, url), entries in zip(level, concurrently(lambda pair: _entries(storage, pair[1]), level)):
            for name, is_folder, size in entries:
                if is_hidden(name):
                    tally["hidden"] += 1
                elif not is_folder:
                    yield prefix + name, File(join(url, name), UNKNOWN if size is None else size, "")
                elif redact(join(url, name)) != out:
                    below.append((f"{prefix}{name}/", join(url, name)))
        level = below


def group(
    files: Iterable[tuple[str, Stored]], layout: str | None, compound: Sequence[str], tally: Counter[str]
) -> tuple[str, Iterator[Planned]]:
    """The layout, which is told from the paths if it is None, and the samples."""
    found: _Found = []
    backwards = sorted(files, reverse=True)
    while backwards:  # each path is let go as its stem is made
        path, file = backwards.pop()
        stem, field = split_extension(path, compound)
        found.append((stem, sys.intern(field), file))
    found = _without(found, [not field for _, field, _ in found], "have no extension", tally)
    layout = layout or _guess(found)
    if layout == "stems":
        return layout, _by_stem(found)
    found = _without(found, ["/" not in stem for stem, _, _ in found], "are in no class's folder", tally)
    return layout, (Planned(stem, {field: file}, composed(stem.partition("/")[0])) for stem, field, file in found)


def _without(found: _Found, unwanted: list[bool], reason: str, tally: Counter[str]) -> _Found:
    if count := sum(unwanted):
        tally["ignored"] += count
        example = place(found[unwanted.index(True)][2])
        warnings.warn(
            f"Files that {reason} are left out: {count:,}, such as {example}.", ShardlineWarning, stacklevel=2
        )
    return [item for item, left_out in zip(found, unwanted) if not left_out]


def _guess(found: _Found) -> str:
    """Classes, unless most files are at the top or have a partner of another kind."""
    kinds: dict[str, str | None] = {}  # None for several
    for stem, field, _ in found:
        kind = "image" if field in IMAGES else field
        if kinds.setdefault(stem, kind) != kind:
            kinds[stem] = None
    return "stems" if 2 * sum("/" not in stem or not kinds[stem] for stem, _, _ in found) > len(found) else "classes"


def _by_stem(found: _Found) -> Iterator[Planned]:
    """Samples in the order of their first files. A repeated field, as of a.JPG beside a.jpg, begins another."""
    samples: dict[str | tuple[str, int], _Found] = {}
    for item in found:
        name: str | tuple[str, int] = item[0]
        repeats = 0
        while any(item[1] == field for _, field, _ in samples.setdefault(name, [])):
            name = item[0], (repeats := repeats + 1)
        samples[name].append(item)
    endings = Counter(
        f"{stem.rpartition('.')[2]}.{field}".lower() for stem, field, _ in found if stem.rpartition(".")[0] in samples
    )
    for ending, count in endings.items():
        if 4 * count > len(samples) and count > 1:
            warnings.warn(
                f"{count:,} files that end in .{ending} became samples of their own. To make them a field of the "
                f"sample with the same stem, pass {ending} as compound= (--compound).",
                ShardlineWarning,
                stacklevel=2,
            )
    return (Planned(items[0][0], {field: file for _, field, file in items}) for items in samples.values())
