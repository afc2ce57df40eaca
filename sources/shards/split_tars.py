"""Keep the parts of a split tar from being taken for shards, or left out unnoticed."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shardline.sources.errors import DataError
from shardline.sources.shards.folders import SUFFIXES, Folder
from shardline.sources.storage import Storage, join, redact
from shardline.sources.storage.patterns import natural
from shardline.sources.tar.splits import UNNAMED, PartName, continues, part_name, remedy

_PROBED = 3  # series in a folder, and files in each: whole tars with such names must not cost a request each


def refuse_parts(storage: Storage, urls: Sequence[str], folders: list[Folder], end_marker: bool) -> None:
    """Raise before anything is read. Skipping would lose the sample at each cut, or give half of it."""
    for folder in folders:
        odd = {name: urls[part] for part, name in zip(folder.parts, folder.names) if not name.endswith(SUFFIXES)}
        series: dict[str, list[PartName]] = {}
        for name in filter(None, map(part_name, odd if folder.url else ())):
            series.setdefault(name.prefix, []).append(name)
        for name in (name for names in list(series.values())[:_PROBED] for name in names[:_PROBED]):
            url = odd[name.prefix + name.counter]
            for step in (1, -1):
                if (other := name.neighbour(step)) is None or not (other in odd or folder.searchable):
                    continue
                pair = (url, odd.get(other) or join(folder.url, other))[::step]
                # Whole shards are often named like data-part-0, and one that is cut is then merely damaged.
                as_split = name.whole != UNNAMED or name.counter.isalpha()
                needs_marker = as_split and (end_marker or len(name.counter) > 1)
                if all(map(storage.seekable, pair)) and continues(storage, pair[0], pair[1], needs_marker):
                    raise DataError(
                        f"{redact(url)} and {other} are parts of one split tar, not shards. {remedy(url, name)}"
                    )


def unread_parts(folder: str, listing: Collection[str], unread: Collection[str]) -> str | None:
    """What to say of the parts among a folder's `unread` files, unless the tar that they make lies there too."""
    for file in sorted((file for file in unread if not file.endswith(SUFFIXES)), key=natural):
        if (name := part_name(file)) and name.whole not in listing and name.neighbour(1) in listing:
            url = join(folder, file)
            return f"{redact(url)} seems to be a part of a split tar, and is not read. {remedy(url, name)}"
    return None
