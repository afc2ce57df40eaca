"""What a job has finished, kept in a folder so that it can be continued after a kill."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import msgpack

from shardline.sources.errors import NotFoundError, ShardlineError, UsageError
from shardline.sources.hashing import digest
from shardline.sources.shards.background import concurrently
from shardline.sources.shards.folders import JOB_FILE
from shardline.sources.shards.manifest import names_in
from shardline.sources.storage import Storage, join, redact
from shardline.sources.storage.urls import local_path
from shardline.tools.jobs.runner import Runner

VERSION = 1
_DONE = ".done"


def dumps(value: Any) -> bytes:
    """Plain values as bytes. Keys that are not UTF-8 survive."""
    return bytes(msgpack.packb(value, unicode_errors="surrogateescape"))


def loads(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogateescape")


def versions(storage: Storage, urls: list[str]) -> list[Any]:
    """What changes when these files do. A stream cannot be recognised, so it differs each time."""

    def version(url: str) -> Any:
        try:
            stat = storage.stat(url) if storage.seekable(url) else None
        except OSError:  # reported by the task that reads it
            return redact(url), None
        known = stat is not None and (stat.size is not None or stat.version is not None)
        return redact(url), tuple(stat or ()) if known else secrets.token_hex(8)

    return list(map(version, urls) if all(map(storage.is_local, urls)) else concurrently(version, urls))


def scratch_folder() -> str:
    """Where work is kept that has no better place."""
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardline")


class Journal:
    """A folder of one job's own. `job` holds, by name, all that decides the job's result.

    `movable` says that the tool has a `work=` option, which puts the folder elsewhere.
    """

    def __init__(self, storage: Storage, folder: str, job: Mapping[str, Any], movable: bool = False) -> None:
        self._storage, self.folder, self._movable = storage, folder, movable
        self._job = {"version": VERSION} | {name: digest(value) for name, value in job.items()}

    def differences(self) -> list[str] | None:
        """In what the job that was begun here differs from this one. None if there is no such job."""
        try:
            stored = json.loads(self._storage.read(join(self.folder, JOB_FILE)))
        except NotFoundError:
            return None
        except ValueError:
            stored = None
        if not isinstance(stored, dict) or stored.get("version") != VERSION:
            return ["version"]
        return ["command"] if stored.keys() != self._job.keys() else [n for n in stored if stored[n] != self._job[n]]

    def begin(self) -> dict[int, bytes]:
        """The results so far, by task. Those of another job are deleted."""
        if self.differences() != []:
            self.clear()
            try:
                self._write(JOB_FILE, json.dumps(self._job).encode())
            except OSError as error:
                if isinstance(error, ShardlineError):
                    raise
                other = ", or for temporary files another folder as work= (--work)" if self._movable else ""
                raise UsageError(
                    f"Cannot write into {redact(self.folder)}: {error.strerror}. Choose another output{other}."
                ) from None
        names = names_in(self._storage, self.folder)
        for name in names:
            if name.startswith("."):  # a write that was cut off
                self._remove(name)
        done = [name for name in names if name.endswith(_DONE) and not name.startswith(".")]
        stored = concurrently(lambda name: self._storage.read(join(self.folder, name)), done)
        return {int(name.removesuffix(_DONE)): data for name, data in zip(done, stored)}

    def save(self, task: int, result: bytes) -> None:
        """Record the result, made with `seal`, of a task."""
        self._write(f"{task}{_DONE}", result)

    def run(
        self, runner: Runner, function: Callable[[Any], Any], tasks: Sequence[Any], action: str, here: bool = False
    ) -> list[bytes]:
        """Run the tasks that are not done. Returns every task's result, for `unseal`."""
        results = self.begin()

        def receive(number: int, result: bytes) -> None:
            results[number] = result
            self.save(number, result)

        runner.each(partial(_sealed, function), tasks, receive, action, skip=set(results), here=here)
        return [results[number] for number in range(len(tasks))]

    def clear(self) -> None:
        """Delete the folder: results before the files that they describe, and the job's name last."""
        for name in sorted(names_in(self._storage, self.folder), key=lambda n: (n == JOB_FILE, not n.endswith(_DONE))):
            self._remove(name)
        if self._storage.is_local(self.folder):
            with suppress(OSError):
                os.rmdir(local_path(self.folder))

    def _write(self, name: str, data: bytes) -> None:
        with self._storage.create(join(self.folder, name), overwrite=True) as file:
            file.write(data)

    def _remove(self, name: str) -> None:
        with suppress(NotFoundError):
            self._storage.remove(join(self.folder, name))


def seal(result: Any) -> bytes:
    """A task's result as a journal holds it."""
    return zlib.compress(dumps(result), 1)


def _sealed(function: Callable[[Any], Any], task: Any) -> bytes:
    return seal(function(task))


def unseal(data: bytes) -> Any:
    return loads(zlib.decompress(data))


def fingerprint(function: object) -> str | None:
    """Tells a user's function from another, by its pickle or else by its name."""
    if function is None:
        return None
    try:
        return hashlib.blake2b(cloudpickle.dumps(function), digest_size=8).hexdigest()
    except Exception:
        return str(getattr(function, "__qualname__", type(function).__qualname__))
