"""What an HTTP answer says, and its body."""

from __future__ import annotations

import gzip
import http.client
import io
import re
import time
import zlib
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, cast

from shardline.sources.storage.backends.base import Body, Failure, Stat
from shardline.sources.storage.backends.connections import FAULTS, Connection, Connections, describe
from shardline.sources.storage.cancel import Interruptible

_SMALL = 64 << 10  # an unwanted body up to this size is read, to keep the connection
_STRONG_HASH = re.compile(r"\b(sha-256|sha-512|md5)=:?([\w+/]{22,})", re.IGNORECASE)


class Answer(Body):
    """A response, whose body is read straight into the caller's buffer."""

    replicated = True

    def __init__(
        self, pool: Connections, connection: Connection, response: http.client.HTTPResponse, url: str, version_by: str
    ) -> None:
        self.url, self.status, self.headers = url, response.status, response.headers
        self.length, self.certain = response.length, bool(response.chunked)
        self._pool, self._response, self._version_by = pool, response, version_by
        self._connection: Connection | None = connection
        self._left, self._begun = response.length, False
        self._interrupt = connection.interrupt

    @property
    def version(self) -> str | None:
        tag = self.headers.get("ETag", "").removeprefix("W/").strip('"')
        date = self.headers.get("Last-Modified")
        return {"etag": tag or date, "date": date or tag}.get(self._version_by) or None

    @property
    def checksum(self) -> str | None:
        # These headers describe the whole object, also in an answer to a range.
        values = [
            value for name in ("Repr-Digest", "Digest", "X-Goog-Hash") for value in self.headers.get_all(name, ())
        ]
        found = _STRONG_HASH.search(",".join(values))
        return f"{found[1].lower()} {found[2]}" if found else None

    @property
    def encoding(self) -> str:
        encoding = self.headers.get("Content-Encoding", "").strip().lower()
        return "" if encoding in ("identity", "none", "aws-chunked", "utf-8") else encoding

    def start(self) -> bytes:
        """As much of a small body as arrives."""
        buffer, filled = memoryview(bytearray(_SMALL)), 0
        with suppress(Failure):
            while filled < _SMALL and (count := self.readinto(buffer[filled:])):
                filled += count
        return bytes(buffer[:filled])

    def failure(self, explanation: str = "") -> Failure:
        """Close this answer, and return its status as a failure."""
        self.dismiss()
        phrase = http.client.responses.get(self.status, "")
        reason = f"HTTP {self.status} {phrase}".strip() + (f" ({explanation})" if explanation else "")
        return Failure(reason, status=self.status, wait=self._wait())

    def _wait(self) -> float:
        after = self.headers.get("Retry-After", "").strip()
        if re.fullmatch(r"\d+(\.\d+)?", after):
            return float(after)
        with suppress(ValueError, OverflowError):
            if date := parsedate_tz(after):
                return max(0.0, mktime_tz(date) - time.time())
        reset = re.search(r"\b(?:t|reset)=(\d+)", self.headers.get("RateLimit", ""))
        return float(reset[1]) if reset and self.status == 429 else 0.0

    def readinto(self, buffer: memoryview) -> int:
        if self._left == 0:
            return 0
        try:
            with Interruptible(self._interrupt):
                count = self._read(buffer)
        except FAULTS as error:
            raise Failure(describe(error), transient=True) from None
        if self._left is not None:
            if not count:
                raise Failure("the answer was cut short", transient=True)
            self._left -= count
        return count

    def _read(self, buffer: memoryview) -> int:
        if self._response.chunked:
            data = self._response.read1(len(buffer))
            buffer[: len(data)] = data
            return len(data)
        # HTTPResponse.readinto loops, and forgets what it had received when a fault ends the loop.
        file = self._response.fp
        if not self._begun:
            self._begun, buffer = True, buffer[: len(file.peek(1))]
        return file.readinto1(buffer[: self._left]) if buffer else 0

    def dismiss(self) -> None:
        try:
            if self._left and self._left <= _SMALL:
                self.start()
        finally:
            self.close()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            whole = self._left == 0 or (bool(self._response.chunked) and self._response.isclosed())
            self._pool.release(connection, self._response, whole)


class Gunzipped(Body):
    """An answer with `Content-Encoding: gzip`, as the bytes that it stands for."""

    ranged = False

    def __init__(self, answer: Body, version: str | None) -> None:
        self.stat, self.replicated, self._answer = Stat(None, version), answer.replicated, answer
        self._file = gzip.GzipFile(fileobj=cast(io.BytesIO, self), mode="rb")
        self._received = False

    def read(self, size: int) -> Any:
        """The encoded bytes, for `gzip`, which takes a short read of its magic number for damage."""
        buffer, filled = memoryview(bytearray(size)), 0
        while filled < min(size, 2) and (count := self._answer.readinto(buffer[filled:])):
            filled += count
        if filled < 2 and not self._received:
            raise EOFError
        self._received = True
        return bytes(buffer[:filled])

    def readinto(self, buffer: memoryview) -> int:
        try:
            return self._file.readinto1(buffer)
        except EOFError:
            raise Failure("the answer was cut short", transient=True) from None
        except (gzip.BadGzipFile, zlib.error):
            raise Failure("the server says Content-Encoding: gzip, but the bytes are not sound gzip") from None

    def close(self) -> None:
        self._file.close()
        self._answer.close()
