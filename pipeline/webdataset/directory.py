"""A folder as a queue of shards. A reader claims "a.tar" by renaming it to "a.tar._<its process id>_"."""

from __future__ import annotations

import glob
import os
import random
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset

from shardline.sources.errors import UsageError
from shardline.webdataset.utils import glob_with_braces


def check_pid_is_running(pid: int) -> bool:
    """Whether this machine has such a process, be it another user's."""
    try:
        with suppress(PermissionError):
            os.kill(pid, 0)  # sends nothing
    except ProcessLookupError:
        return False
    return True


def without_last_extension(fname: str) -> str:
    """The name before its last dot."""
    return fname.rsplit(".", 1)[0]


def get_pid_from_filename(fname: str) -> int | None:
    """The process that has claimed this file, if any."""
    claim = re.search(r"\._(\d+)_$", fname)
    return int(claim[1]) if claim else None


class DirectoryShardList(IterableDataset[dict[str, Any]]):
    """The shards that appear in a folder, each to one reader at a time.

    Args:
        path: The folder.
        pattern: The shards' names, as a glob with braces.
        poll: Seconds between looks into an empty folder. With None, an empty folder is the end.
        timeout: Seconds after which an iteration ends.
        mode: What becomes of a shard when the next is asked for: "resample" puts it back, "keep" marks it as
            done, and "unlink" deletes it.
        select: "random" or "oldest".
        fate: Has no effect.
    """

    def __init__(
        self,
        path: str,
        pattern: str = "*.{tar,tgz,tar.tgz}",
        poll: float | None = 1,
        timeout: float = 1e12,
        mode: str = "resample",
        select: str = "random",
        fate: Any = None,
    ) -> None:
        if not os.path.isdir(path):
            raise UsageError(f"DirectoryShardList watches a folder, and {path} is none.")
        if mode not in ("resample", "keep", "unlink") or select not in ("random", "oldest"):
            raise UsageError(f"mode is resample, keep or unlink, and select random or oldest: not {mode}, {select}.")
        self.path, self.pattern, self.poll, self.timeout = os.fspath(path), pattern, poll, timeout
        self.mode, self.select = mode, select

    def _find(self, pattern: str) -> list[str]:
        return sorted(set(glob_with_braces(os.path.join(glob.escape(self.path), pattern))))

    def recycle(self, activename: str) -> None:
        """Do with a claimed shard what `mode` says."""
        if self.mode == "unlink":
            os.unlink(activename)
        else:
            os.rename(activename, without_last_extension(activename) + ("._done_" if self.mode == "keep" else ""))

    def cleanup_files_without_processes(self) -> None:
        """Put back the shards whose readers have died. Whatever the mode, they were not read to the end."""
        for name in self._find("*._*_"):
            if (pid := get_pid_from_filename(name)) and not check_pid_is_running(pid):
                with suppress(FileNotFoundError):  # another reader was quicker
                    os.rename(name, without_last_extension(name))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        deadline = time.monotonic() + self.timeout
        while time.monotonic() < deadline:
            self.cleanup_files_without_processes()
            if not (waiting := self._find(self.pattern)):
                if self.poll is None:
                    return
                time.sleep(self.poll)
                continue
            try:
                name = min(waiting, key=os.path.getmtime) if self.select == "oldest" else random.choice(waiting)
                os.rename(name, claimed := f"{name}._{os.getpid()}_")
            except FileNotFoundError:  # another reader was quicker
                continue
            yield {"url": claimed}
            self.recycle(claimed)
