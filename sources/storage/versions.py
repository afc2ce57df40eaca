"""Hold all reads of a URL to one version of the object."""

from __future__ import annotations

from collections.abc import Callable

from shardline.sources.errors import ReadError
from shardline.sources.storage.backends.base import Body, ReplacedError, Stat, replaced
from shardline.sources.storage.urls import redact

# With n replicas that are equally likely, 12 n requests all miss a given one less than once in 100,000 times.
_TRIES_PER_VERSION, _MOST_TRIES = 12, 240


def _differ(ours: object, theirs: object) -> bool:
    return ours is not None and theirs is not None and ours != theirs


class Versions(dict[str, Stat]):
    """What was first seen of each URL. `era` tells it from what was seen at other times."""

    def __init__(self) -> None:
        super().__init__()
        self.era = object()
        self._checksums: dict[tuple[str, str | None], str] = {}

    def pin(self, url: str, seen: Stat) -> Stat:
        """Check an answer against the earlier ones for `url`, and return all that is known."""
        known = self.setdefault(url, seen)
        if known != seen:
            if any(map(_differ, known, seen)):
                raise replaced(url)
            size = seen.size if known.size is None else known.size
            known = self[url] = Stat(size, known.version or seen.version)
        return known

    def matching(self, url: str, request: Callable[[bool], Body]) -> Body:
        """An answer that is of the first version, with all that is known as its `stat`.

        Replicas of a web server may each have their own ETag for the same bytes, which looks just like a replaced
        file. So such an answer is used only if the checksums agree. Otherwise `request` is called again, with True,
        until the first replica answers.
        """
        others: list[str | None] = []
        while len(others) < min(_TRIES_PER_VERSION * (len(set(others)) + 1), _MOST_TRIES):
            body = request(bool(others))
            seen, known = body.stat, self.setdefault(url, body.stat)
            if body.checksum and self._checksums.get((url, known.version)) == body.checksum:
                seen = seen._replace(version=known.version)
            try:
                body.stat = self.pin(url, seen)
            except ReadError:
                body.close()
                if not body.replicated or _differ(known.size, seen.size):
                    raise
                others.append(seen.version)
                continue
            if body.checksum and seen.version:
                self._checksums[url, seen.version] = body.checksum
            return body
        raise ReplacedError(
            f"{redact(url)} was replaced while it was being read, or its servers give the same bytes different ETags "
            "or dates. If it was replaced, write new data under new names, or start the run again. If not, pass "
            'transport=sl.Transport(version_by="date"), or version_by="size" for files that never change.'
        )
