"""Fetch the content of hard and symbolic links from the member that they name."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from shardline.sources.errors import DataError
from shardline.sources.tar.archive import Archive, padded
from shardline.sources.tar.options import TarOptions, whole_name
from shardline.sources.tar.walker import Batch, Link, Load, Member, Walker

_MOST_HOPS = 40


class Links:
    """Resolves the links of one shard. It reads the headers a second time, only as far as links ask."""

    def __init__(self, archive: Archive, options: TarOptions, load: Load) -> None:
        self._archive, self._options, self._load = archive, options, load
        self._second: Archive | None = None
        self._listed: dict[str, list[Member]] = {}
        self._reached = -1

    def resolve(self, member: Member) -> Member:
        """`member` with its target's value and place, or with an error as its value."""
        key, field, link, start = member[:4]
        if not isinstance(link, Link):
            return member
        target = self._follow(link, start) if self._archive.ranged else None
        if target is not None:
            return key, field, self._value(target), start, target[4], target[5]
        kind, option = ("hard", "--hard-dereference") if link.hard else ("symbolic", "--dereference")
        why = "is no file in this shard" if self._archive.ranged else "a compressed or piped shard cannot reread"
        error = DataError(
            f"{self._archive.name}, offset {start:,}: {link.name!r} is a {kind} link to {link.target!r}, "
            f"which {why}. Pack the files with tar {option}."
        )
        return key, field, error, start, member[4], 0

    def close(self) -> None:
        if self._second:
            self._second.close()

    def _follow(self, link: Link, start: int) -> Member | None:
        for _ in range(_MOST_HOPS):
            folder = "" if link.hard else posixpath.dirname(link.name)
            found = self._find(posixpath.normpath(posixpath.join(folder, link.target)), start, link.hard)
            if found is None or not isinstance(found[2], Link):
                return found
            link, start = found[2], found[3]
        return None

    def _find(self, name: str, before: int, hard: bool) -> Member | None:
        """The last member of this name before the link; for a symbolic link, else the first after it."""
        while (self._reached < before or not (hard or name in self._listed)) and self._list_more():
            pass
        candidates = self._listed.get(name, [])
        earlier = [member for member in candidates if member[3] < before]
        return earlier[-1] if earlier else candidates[0] if candidates and not hard else None

    def _list_more(self) -> bool:
        if self._second is None:
            self._options = replace(self._options, fields=None)
            self._second = Archive(self._archive.storage, self._archive.url)
            self._events: Iterator[object] = iter(Walker(self._second, self._options, "nothing", whole_name))
        event = next(self._events, None)
        if isinstance(event, Batch):
            for member in event.members:
                self._listed.setdefault(posixpath.normpath(member[0]), []).append(member)
            self._reached = event.members[-1][3]
        return event is not None

    def _value(self, target: Member) -> object:
        if self._load == "nothing" or target[2] is not None:
            return target[2]
        stop = target[4] + target[5]
        # An ordinary member is fetched by its exact range. A sparse one has a length of its own.
        for end in (target[3] + padded(stop - target[3]), None):
            with closing(Archive(self._archive.storage, self._archive.url, target[3], end)) as archive:
                events = iter(Walker(archive, self._options, self._load, whole_name))
                first = next(events)
                if isinstance(first, Batch) and first.members[0][2] is not None:
                    return first.members[0][2]
        return DataError(f"{self._archive.name}, offset {target[3]:,}: the target of a link is cut short.")
