"""Time per sample spent holding the GIL on the JPEG training recipe, sampled by py-spy."""

from __future__ import annotations

import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from time import perf_counter, process_time

from benchmarks.contenders import CONTENDERS, Job
from benchmarks.harness import passes, tuning
from benchmarks.harness.bench import Bench
from benchmarks.harness.environments import NotRun
from benchmarks.harness.results import Table

RATE = 1000


def work(seconds: float) -> tuple[float, float]:
    """Samples a second, and the cores that this process kept busy."""
    wall, cpu = perf_counter(), process_time()
    rate = passes.rate(seconds)
    return rate, (process_time() - cpu) / (perf_counter() - wall)


def look(pid: int, seconds: int) -> tuple[int, int]:
    """Of `RATE * seconds` looks at a process, how many found the GIL held, and how many could not tell."""
    tool = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if tool is None:
        raise NotRun("py-spy is not installed")
    options = f"--gil --idle --nonblocking --format raw --rate {RATE} --duration {seconds} --pid {pid}"
    with tempfile.NamedTemporaryFile() as profile:
        command = [tool, "record", *options.split(), "--output", profile.name]
        result = subprocess.run(command, capture_output=True, text=True)
    if match := re.search(r"Samples: (\d+) Errors: (\d+)", result.stdout):
        return int(match[1]), int(match[2])
    raise NotRun(f"py-spy could not watch the process: {' '.join(result.stderr.split())[:200]}")


def run(bench: Bench) -> Iterator[Table]:
    # A core is left to the profiler: a thread that it displaced would hold the GIL while doing nothing.
    workers = min(4, max(1, len(bench.cores) - 1))
    job = tuning.assign(bench, "shardline", Job("train", bench.data.photos(), workers=workers))
    seconds = 1 if bench.quick else 2
    held, busy, found, unread = [], [], 0, 0
    with bench.process() as process:
        process.call(passes.begin, CONTENDERS["shardline"], job)
        process.call(passes.check)
        if len(process.family()) > 1:
            raise NotRun("the recipe ran in processes, so one GIL does not cap it")
        for _ in range(bench.rounds):
            start = perf_counter()
            process.send(work, seconds + 1)
            hits, errors = look(process.pid, seconds)
            if perf_counter() - start > seconds + 1:
                raise NotRun("py-spy fell behind and would have seen an idle process: is the machine busy?")
            rate, cores = process.receive()
            # A look fails when the stack changes under it, which takes the GIL.
            held.append((hits + errors) / (RATE * seconds) / rate * 1e6)
            busy.append(cores / rate * 1e6)
            found, unread = found + hits, unread + errors
    table = Table("gil", "Time per sample on the JPEG training recipe", "µs")
    table.method = f"parallel({workers}), looked at {RATE} times a second; a failed look counts as held"
    gil = table.add("holding the GIL", held, note=f"held in {found} looks, and {unread} failed")
    total = table.add("on any core", busy)
    if cores := table.ratio(total.name, gil.name):
        gil.columns["estimated cores"] = cores
        gil.note += f". An ESTIMATE, from the two times: threads stop scaling at about {cores:.0f} cores"
    table.require("µs a sample holding the GIL", gil.median, at_most=10)
    yield table
