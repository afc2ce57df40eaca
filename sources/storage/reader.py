"""Read a range in order on one connection, resuming at the byte where a fault struck."""

from __future__ import annotations

import time
from typing import Protocol

from shardline.sources.storage import cancel
from shardline.sources.storage.backends.base import Body, Failure
from shardline.sources.storage.session import Session
from shardline.sources.storage.urls import is_command, origin, redact

_SCRATCH = 256 << 10
_FAR = 16 << 20  # skipping this much on a server without ranges is worth a warning


class Reading(Protocol):
    """Bytes from `position` up to `stop`. Both may be moved forward between reads.

    Attributes:
        size: Of the whole object, once known.
        ranged: False once it is known that only reading from the start reaches a byte.
    """

    position: int
    stop: int | None
    size: int | None
    ranged: bool

    def readinto(self, buffer: memoryview) -> int:
        """Fill the start of `buffer`. 0 only at `stop` or at the true end."""

    def close(self) -> None: ...


class Reader:
    """A `Reading` straight from the storage."""

    def __init__(self, session: Session, url: str, start: int, stop: int | None) -> None:
        self.position, self.stop = start, stop
        self.size: int | None = None
        self.ranged = True
        self._session, self._url = session, url
        self._retries = session.retries(url)
        self._body: Body | None = None
        self._body_at = 0  # the offset of the body's next byte
        self._body_stop: int | None = None
        self._doubtful_end: int | None = None
        self._asked = 0.0

    def readinto(self, buffer: memoryview) -> int:
        while not self._at_end():
            cancel.check()
            try:
                count = self._step(buffer)
            except Failure as failure:
                self.close()
                self._session.recover(self._url, self._retries, failure, self._asked, self.position)
                continue
            if count:
                self.position += count
                self._retries.progressed()
                return count
        return 0

    def _at_end(self) -> bool:
        return any(end is not None and self.position >= end for end in (self.stop, self.size))

    def _step(self, buffer: memoryview) -> int:
        """Make one request or one read. Return the count of wanted bytes that it gave."""
        if self._body is None:
            self._request()
            return 0
        behind = self.position - self._body_at
        if behind and self._body.ranged:
            self.close()
            return 0
        if len(buffer) < min(behind, _SCRATCH):
            buffer = memoryview(bytearray(min(behind, _SCRATCH)))
        wanted = behind or (len(buffer) if self.stop is None else self.stop - self.position)
        count = self._body.readinto(buffer[:wanted])
        self._session.count("bytes", count)
        self._body_at += count
        if not count:
            self._ended(self._body)
        elif self._body_at == self._body_stop:
            self.close()
        return 0 if behind else count

    def _request(self) -> None:
        session, url = self._session, self._url
        self._asked = time.monotonic()
        body = self._body = session.get(url, self.position, self.stop)
        self.size = body.stat.size
        self.ranged = body.ranged
        self._body_at = self.position if body.ranged else 0
        self._body_stop = None if body.length is None else self._body_at + body.length
        if self.position - self._body_at > _FAR and not is_command(url):
            session.warn_once(
                f"ranges {origin(url)}",
                f"{redact(url)} is served without ranges, so reaching byte {self.position:,} means "
                "downloading all before it. Use a server with ranges, or pass cache= or index=False.",
            )

    def _ended(self, body: Body) -> None:
        at = self._body_at
        if any(end is not None and at < end for end in (self._body_stop, self.size, self._doubtful_end)):
            raise Failure("the answer was cut short", transient=True)
        self.close()
        if body.certain or body.length is not None or at == self._doubtful_end:
            self.size = at
        else:  # only a second answer that ends at the same byte tells the end from a cut
            self._doubtful_end = at

    def close(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            body.close()
