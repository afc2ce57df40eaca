"""Find the samples in a folder: a class for each subfolder, or files that share a stem."""

from __future__ import annotations

import os
import stat
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence

from shardline.sources.errors import ReadError, ShardlineWarning
from shardline.sources.shards.background import concurrently
from shardline.sources.storage import Storage, basename, redact
from shardline.sources.storage.urls import local_path, split_query
from shardline.tools.packing.labels import composed
from shardline.tools.packing.naming import IMAGES, File, Planned, split_extension

_SYSTEM = {"__macosx", "thumbs.db", "desktop.ini", "__pycache__"}

_Found = list[tuple[str, str, File]]  # stem, field and file


def _hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM


def describe(storage: Storage, url: str) -> File:
    size, version = storage.stat(url)
    return File(url, size or 0, version or "")


def _walk_local(
    folder: str, prefix: str, above: tuple[str, ...], out: str, tally: Counter[str]
) -> Iterator[tuple[str, File]]:
    """Unlike `Storage.walk`, it stays out of hidden folders, of the output, and of links that lead back up."""
    real = os.path.realpath(folder)
    if real in above or real == out:
        return
    try:
        with os.scandir(folder) as found:
            entries = list(found)
        tally["hidden"] += sum(_hidden(entry.name) for entry in entries)
        stats = [(entry, entry.stat()) for entry in entries if not _hidden(entry.name)]
    except OSError as error:
        raise ReadError(f"Cannot read {error.filename}: {error.strerror}. Is it a broken link?") from None
    for entry, about in stats:
        if stat.S_ISDIR(about.st_mode):
            yield from _walk_local(entry.path, f"{prefix}{entry.name}/", (*above, real), out, tally)
        elif stat.S_ISREG(about.st_mode):
            yield prefix + entry.name, File(entry.path, about.st_size, str(about.st_mtime_ns))
        else:
            tally["ignored"] += 1


def _walk_remote(storage: Storage, folder: str, out: str, tally: Counter[str]) -> Iterator[tuple[str, File]]:
    depth, found = len(split_query(folder)[0].rstrip("/").split("/")), []
    for url in storage.walk(folder):
        parts = split_query(url)[0].split("/")
        names = [basename("/".join(parts[: at + 1])) for at in range(depth, len(parts))]
        if any(map(_hidden, names)):
            tally["hidden"] += 1
        elif not redact(url).startswith(out + "/") or redact(folder).startswith(out + "/"):
            found.append(("/".join(names), url))
    yield from zip((path for path, _ in found), concurrently(lambda pair: describe(storage, pair[1]), found))


def read_tree(
    storage: Storage, folder: str, layout: str | None, compound: Sequence[str], out: str, tally: Counter[str]
) -> tuple[str, list[Planned]]:
    """The layout, which is told from the files if it is None, and the samples. `out` is passed over."""
    if storage.is_local(folder):
        files = _walk_local(os.path.abspath(local_path(folder)), "", (), out, tally)
    else:
        files = _walk_remote(storage, folder, out, tally)
    found = [(*split_extension(path, compound), file) for path, file in sorted(files)]
    found = _without(found, [not field for _, field, _ in found], "have no extension", tally)
    layout = layout or _guess(found)
    if layout == "stems":
        return layout, _by_stem(found)
    found = _without(found, ["/" not in stem for stem, _, _ in found], "are in no class's folder", tally)
    return layout, [Planned(stem, {field: file}, composed(stem.partition("/")[0])) for stem, field, file in found]


def _without(found: _Found, unwanted: list[bool], reason: str, tally: Counter[str]) -> _Found:
    if count := sum(unwanted):
        tally["ignored"] += count
        example = redact(found[unwanted.index(True)][2].url)
        warnings.warn(
            f"Files that {reason} are left out: {count:,}, such as {example}.", ShardlineWarning, stacklevel=2
        )
    return [item for item, left_out in zip(found, unwanted) if not left_out]


def _guess(found: _Found) -> str:
    """Classes, unless most files are at the top or have a partner of another kind."""
    kinds: dict[str, set[str]] = {}
    for stem, field, _ in found:
        kinds.setdefault(stem, set()).add("image" if field in IMAGES else field)
    return (
        "stems" if 2 * sum("/" not in stem or len(kinds[stem]) > 1 for stem, _, _ in found) > len(found) else "classes"
    )


def _by_stem(found: _Found) -> list[Planned]:
    samples: list[Planned] = []
    by_stem: dict[str, list[Planned]] = {}
    for stem, field, file in found:
        alike = by_stem.setdefault(stem, [])
        sample = next((sample for sample in alike if field not in sample.fields), None)
        if sample is None:  # also for a.JPG beside a.jpg
            samples.append(sample := Planned(stem, {}))
            alike.append(sample)
        sample.fields[field] = file
    endings = Counter(
        f"{stem.rpartition('.')[2]}.{field}".lower() for stem, field, _ in found if stem.rpartition(".")[0] in by_stem
    )
    for ending, count in endings.items():
        if 4 * count > len(samples) and count > 1:
            warnings.warn(
                f"{count:,} files that end in .{ending} became samples of their own. To make them a field of the "
                f"sample with the same stem, pass {ending} as compound= (--compound).",
                ShardlineWarning,
                stacklevel=2,
            )
    return samples
