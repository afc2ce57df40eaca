"""What a suite is handed: the options of this run, its data, and fresh processes."""

from __future__ import annotations

import datetime
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.data.shards import Datasets
from benchmarks.harness.environments import HOME, ROOT, environment, versions
from benchmarks.harness.process import Process


class Bench:
    """One run of the benchmarks.

    Attributes:
        contenders: The names that were asked for.
        rounds: How often to measure each thing.
        quick: Whether to use tiny sizes.
        retune: Whether to ignore the remembered worker counts.
        cores: The cores that this run may use.
        data: The standard datasets.
    """

    def __init__(
        self,
        contenders: Sequence[str],
        rounds: int = 3,
        quick: bool = False,
        photos: Path | None = None,
        retune: bool = False,
    ) -> None:
        self.contenders, self.rounds, self.quick, self.retune = contenders, rounds, quick, retune
        self.cores = sorted(os.sched_getaffinity(0))
        self.data = Datasets(self.cached, len(self.cores), quick, photos)
        self._indexed: set[str] = set()

    def process(self, env: str | None = None, cores: int | None = None) -> Process:
        """Start a process in a rival's environment or the main one, on so many cores or on all."""
        return Process(environment(env), self.cores[-(cores or len(self.cores)) :])

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a module-level function in a fresh process, and return its result."""
        with self.process() as process:
            return process.call(function, *args, **kwargs)

    def cached(self, name: str, make: Callable[[Path], object]) -> Path:
        """A folder that `make` fills once. The name must change whenever the content would."""
        folder = HOME / "data" / name
        if not (folder / ".complete").exists():
            print(f"Making {name}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            make(folder)
            (folder / ".complete").touch()
        return folder

    def index(self, pattern: str) -> None:
        """Index these shards, once a run, so that the index is that of the code being measured."""
        if pattern not in self._indexed:
            self.call(_index, pattern)
            self._indexed.add(pattern)

    def conditions(self) -> dict[str, Any]:
        """The hardware, versions and options that a result was measured under."""
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        commit = ""
        if shutil.which("git"):
            describe = ["git", "describe", "--always", "--dirty"]
            commit = subprocess.run(describe, cwd=ROOT, capture_output=True, text=True).stdout.strip()
        return {
            "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
            "cpu": model[1] if model else platform.machine(),
            "cores": len(self.cores),
            "memory_gb": round(psutil.virtual_memory().total / 1e9),
            "load_average": round(os.getloadavg()[0], 1),
            "system": platform.platform(),
            "python": platform.python_version(),
            "commit": commit,
            "versions": versions(),
            "rounds": self.rounds,
            "quick": self.quick,
            "photos": "the user's own" if self.data.own_photos else "cuts from packaged photos",
        }


def _index(pattern: str) -> None:
    import shardline as sl

    sl.build_index(pattern, overwrite=True)
