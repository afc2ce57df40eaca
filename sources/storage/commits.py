"""Which commit each branch on the Hub stands for, the same in a process and in its workers.

A DataLoader starts its workers before anything is listed, and starts new ones for each epoch. So from the first
fork or spawn on, whoever resolves a branch writes the commit to a small temporary file that all of them read.
Data that is not on the Hub never makes that file.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import secrets
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.context import get_spawning_popen
from multiprocessing.util import Finalize
from typing import Any

COMMIT = re.compile(r"[0-9a-f]{40}")

_living: weakref.WeakSet[Commits] = weakref.WeakSet()


class Commits:
    """The commit of each branch, by a digest of the repository and the branch. The first answer holds.

    Attributes:
        held: What this process reads. An empty commit stands for a server that does not tell.
    """

    def __init__(self, held: Mapping[str, str] | None = None, path: str | None = None, owner: int = 0) -> None:
        self.held, self._path, self._owner = dict(held or {}), path, owner
        _living.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return Commits, (self.latest(),)
        self.share()
        return Commits, (self.held, self._path, self._owner)

    def share(self) -> None:
        """Agree on the file's name, as a worker is about to start."""
        if self._path is None:
            with suppress(FileNotFoundError):  # this machine has no temporary folder
                self._path = os.path.join(tempfile.gettempdir(), f"shardline-commits-{secrets.token_hex(16)}")
                self._owner = os.getpid()
                Finalize(self, _remove, (self._path,), exitpriority=0)

    def leave_parent(self) -> None:
        """Stop sharing with the process that started this one."""
        if self._path is not None and self._owner != os.getpid():
            self.held, self._path = self._shared() | self.held, None

    def of(self, branch: str, resolve: Callable[[], str]) -> str:
        """The branch's commit. `resolve` is called only if no process knows it yet."""
        if branch not in self.held:
            commit = self._shared().get(branch) or resolve()
            with self._editing() as shared:
                self.held.setdefault(branch, shared.setdefault(branch, commit))
        return self.held[branch]

    def latest(self) -> dict[str, str]:
        """`held`, with what the other processes have resolved or chosen since."""
        return self.held | self._shared()

    def choose(self, commits: Mapping[str, str]) -> None:
        """Hold these and no others, and tell the other processes."""
        if commits or self.held:
            with self._editing() as shared:
                for branch in self.held.keys() - commits.keys():
                    shared.pop(branch, None)
                shared.update(commits)
        self.held = dict(commits)

    def _shared(self) -> dict[str, str]:
        if self._path is None or not os.path.exists(self._path):
            return {}
        with self._editing() as shared:
            return shared

    @contextmanager
    def _editing(self) -> Iterator[dict[str, str]]:
        """Lock the file against all threads and processes, and lend what it holds."""
        if self._path is None:
            yield {}
            return
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                before = file.read()
                shared = json.loads(before or b"{}")
                yield shared
                # One write, padded over the old text, so that a killed worker leaves the file whole.
                os.pwrite(file.fileno(), json.dumps(shared).encode().ljust(len(before)), 0)
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if a fork has copied it


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _share_all() -> None:
    for commits in list(_living):
        commits.share()


os.register_at_fork(before=_share_all)
