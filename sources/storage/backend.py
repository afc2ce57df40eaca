"""What each kind of storage provides. A method makes one attempt; retries belong to the caller."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from shardline.sources.errors import ReadError, UsageError
from shardline.sources.storage.pending import PendingFile
from shardline.sources.storage.urls import redact


class Stat(NamedTuple):
    """An object's size, and a token that changes when it is replaced. `None`: the storage does not say."""

    size: int | None
    version: str | None


class Entry(NamedTuple):
    """One name in a folder."""

    name: str
    is_folder: bool


class Failure(Exception):
    """An attempt failed. The message holds no secret; the retry policy decides what follows."""

    def __init__(
        self, reason: str, *, status: int | None = None, transient: bool = False, wait: float = 0.0
    ) -> None:
        super().__init__(reason)
        self.status, self.transient, self.wait = status, transient, wait


class Body(ABC):
    """The answer to a request for a range.

    Attributes:
        stat: Of the whole object.
        ranged: False if the storage ignored the range, so that this is the object from its start.
        certain: False if a cut in the answer looks like its end.
    """

    stat: Stat
    ranged = True
    certain = True

    @abstractmethod
    def readinto(self, buffer: memoryview) -> int:
        """Fill the start of `buffer`. 0 means the end."""

    @abstractmethod
    def close(self) -> None:
        """Release the connection or file."""


class Backend(ABC):
    """One kind of storage."""

    @abstractmethod
    def stat(self, url: str) -> Stat: ...

    @abstractmethod
    def get(self, url: str, start: int, stop: int | None, version: str | None) -> Body:
        """Ask for `[start, stop)`, of `version` if one is known. A range past the end is empty."""

    @abstractmethod
    def entries(self, url: str) -> list[Entry]:
        """What a folder holds. A missing folder, or a file, fails with status 404."""

    def remove(self, url: str) -> None:
        raise self._read_only(url)

    def create(self, url: str, overwrite: bool) -> PendingFile:
        raise self._read_only(url)

    def renew(self, url: str) -> None:  # noqa: B027
        """Forget credentials and redirects, after a 401 or 403."""

    def close(self) -> None:  # noqa: B027
        """Release connections."""

    def _read_only(self, url: str) -> UsageError:
        return UsageError(
            f"{redact(url)} is read-only. Write to a folder or a bucket, and upload from there."
        )


def replaced(url: str) -> ReadError:
    return ReadError(
        f"{redact(url)} was replaced while it was being read, so its parts do not fit together. "
        "Write new data under new names, or start the run again."
    )
