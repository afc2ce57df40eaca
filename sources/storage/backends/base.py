"""What each kind of storage provides. A method makes one attempt; retries belong to the caller."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

from shardline.sources.errors import ReadError, UsageError
from shardline.sources.storage.urls import redact


class Stat(NamedTuple):
    """An object's size, and a token that changes when it is replaced. `None`: the storage does not say."""

    size: int | None
    version: str | None


class Entry(NamedTuple):
    """One name in a folder, and a file's size if the listing tells it."""

    name: str
    is_folder: bool
    size: int | None = None


class Failure(Exception):
    """An attempt failed. The message holds no secret; the retry policy decides what follows.

    Attributes:
        status: The HTTP status, or its equivalent.
        transient: Whether another attempt may succeed. By default the status decides.
        wait: Seconds for which the server asks to be left alone.
        unreachable: No connection was made, as happens when a host's name is mistyped.
    """

    def __init__(
        self,
        reason: str,
        *,
        status: int | None = None,
        transient: bool = False,
        wait: float = 0.0,
        unreachable: bool = False,
    ) -> None:
        super().__init__(reason)
        self.status, self.wait, self.unreachable = status, wait, unreachable
        busy = status is not None and (status in (408, 425, 429) or (status >= 500 and status != 501))
        self.transient = transient or unreachable or busy


class Body(ABC):
    """The answer to a request for a range.

    Attributes:
        stat: Of the whole object.
        ranged: False if the storage ignored the range, so that this is the object from its start.
        length: The bytes that it should hold, if known. They may be fewer than were asked for.
        certain: False if, without a length, a cut in the answer looks like its end.
        replicated: Whether another server may answer next time, with another version for the same bytes.
    """

    stat: Stat
    ranged = True
    length: int | None = None
    certain = True
    replicated = False

    @property
    def checksum(self) -> str | None:
        """A strong hash of the whole object, if the storage tells one."""
        return None

    @abstractmethod
    def readinto(self, buffer: memoryview) -> int:
        """Fill the start of `buffer`. 0 means the end."""

    @abstractmethod
    def close(self) -> None:
        """Release the connection or file."""


class BytesBody(Body):
    """An answer that is already in memory."""

    def __init__(self, stat: Stat, data: bytes = b"") -> None:
        self.stat, self.length, self._rest = stat, len(data), memoryview(data)

    def readinto(self, buffer: memoryview) -> int:
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count

    def close(self) -> None:
        self._rest = memoryview(b"")


class Backend(ABC):
    """One kind of storage."""

    writable = False

    @abstractmethod
    def stat(self, url: str) -> Stat: ...

    @abstractmethod
    def get(self, url: str, start: int, stop: int | None, version: str | None) -> Body:
        """Ask for `[start, stop)`, of `version` if one is known. A range past the end is empty."""

    @abstractmethod
    def entries(self, url: str) -> list[Entry]:
        """What a folder holds. A missing folder, or a file, fails with status 404."""

    def pinned(self, url: str) -> object:  # noqa: B027
        """If `url` is on a branch, settle which commit that stands for."""

    def remove(self, url: str) -> None:
        raise read_only(url)

    def upload(self, url: str, file: BinaryIO, overwrite: bool, retry: Callable[[Callable[[], Any]], Any]) -> None:
        """Make `file` appear whole at `url`, running each step through `retry`."""
        raise read_only(url)

    def renew(self, url: str, headers: Mapping[str, str]) -> None:  # noqa: B027
        """After a 401 or 403: look the credentials up again, and send these headers from now on."""


def read_only(url: str) -> UsageError:
    return UsageError(f"{redact(url)} is read-only. Write to a folder or a bucket, and upload from there.")


class ReplacedError(ReadError):
    """The object is no longer of the version that was first seen."""


def replaced(url: str) -> ReadError:
    return ReplacedError(
        f"{redact(url)} was replaced while it was being read, so its parts do not fit together. "
        "Write new data under new names, or start the run again."
    )
