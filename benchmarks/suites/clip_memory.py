"""Peak memory with a shuffle window of large videos, against one of small videos."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.data import recordings
from benchmarks.harness import clips, memory, servers
from benchmarks.harness.bench import Bench
from benchmarks.harness.clips import FRAMES, ClipJob
from benchmarks.harness.results import Table

SMALL, LARGE = "small videos", "large videos"


def peak(job: ClipJob, files: int, batches: int) -> tuple[float, float]:
    """The process's peak MB, and its MB before the first read."""
    import av  # noqa: F401

    import benchmarks.contenders.shardline_clips  # noqa: F401

    before = memory.own("VmRSS")
    clips.begin("shardline_clips", job)
    clips.rate(files // job.batch, take=batches)
    return memory.own("VmHWM"), before


def prepare(bench: Bench) -> dict[str, Path]:
    data = recordings.Recordings(bench.cached, bench.quick)
    return {
        SMALL: data.video_of_size(5e5 if bench.quick else 5e6),
        LARGE: data.video_of_size(5e6 if bench.quick else 5e8),
    }


def run(bench: Bench) -> Iterator[Table]:
    window, batches, batch = (16, 2, 8) if bench.quick else (1000, 64, 8)
    table = Table("clip-memory", f"Peak memory over HTTP with a window of {window:,} lazy videos", "MB", SMALL)
    table.method = f"one file under {2 * window:,} names; a large one is longer, so its header is larger too; "
    table.method += f"{batches * batch} clips of {FRAMES} frames in batches of {batch}, on the default threads"
    for name, file in prepare(bench).items():
        with servers.Faulty(bench, file.parent) as server:
            job = ClipJob(file, server.url, batch, settings={"window": window, "mode": "threads"})
            top, before = bench.call(peak, job, 2 * window, batches)
        table.add(name, [top], {"above the imports": top - before, "MB a video": file.stat().st_size / 1e6})
    table.require(f"{LARGE} / {SMALL}", table.ratio(LARGE, SMALL), at_most=1.2)
    yield table
