"""Random clips of long videos and recordings, from a slow server and from disk, against TorchCodec."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.contenders import SIDE
from benchmarks.data import recordings
from benchmarks.harness import clips, memory, servers, tuning
from benchmarks.harness.bench import Bench
from benchmarks.harness.clips import FRAMES, SECONDS, STRIDE, ClipJob
from benchmarks.harness.environments import HOME
from benchmarks.harness.process import Process
from benchmarks.harness.results import Table

OURS, RIVAL = "shardline", "torchcodec"
OURS_PLAIN, RIVAL_PLAIN = "shardline, parallel() as it comes", "torchcodec, a worker a core"
MODULES = {OURS: "shardline_clips", RIVAL: "torchcodec"}
LATENCY = 0.05

Settings = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """`batches` are timed in a round, and `target` is the least ratio to TorchCodec at its best."""

    name: str
    job: ClipJob
    batches: int
    target: float | None


def _cases(bench: Bench, url: str) -> list[Case]:
    data = recordings.Recordings(bench.cached, bench.quick)
    video = ClipJob(data.video(20 if bench.quick else 600), batch=8)
    sound = ClipJob(data.flac(60 if bench.quick else 3600), batch=16)
    far_video, far_sound = (replace(job, base=f"{url}/{job.file.parent.name}") for job in (video, sound))
    cores = len(bench.cores)
    return [
        Case("clips-video-slow-server", far_video, 8 * cores, 3),
        Case("clips-audio-slow-server", far_sound, 16 * cores, 3),
        Case("clips-video", video, 8 * cores, 1.2),
        Case("clips-audio", sound, 48 * cores, 1.2),
        Case("clips-several-slow-server", replace(far_video, batch=2, each=4), 8 * cores, None),
    ]


def _choices(loader: str, job: ClipJob, cores: int) -> list[list[Settings]]:
    """What a trial varies, one list after another. It starts from the first of each."""
    if loader == OURS:
        threads = [{"workers": n * cores, "mode": "threads"} for n in ((8, 32) if job.base else (1, 2))]
        return [[*threads, {"workers": cores, "mode": "processes"}]]
    choices: list[list[Settings]] = [[{"workers": n * cores} for n in (1, 2)]]
    if job.base:
        blocks = (1 << 20, 256 << 10, 4 << 20) if job.is_video else (256 << 10, 64 << 10, 1 << 20)
        choices = [
            [{"workers": n * cores, "threads": pool} for n, pool in ((2, True), (1, True), (4, True), (8, False))],
            [{"block_size": size} for size in blocks],
            [{"cache_type": kind} for kind in ("readahead", "blockcache", "bytes")],
        ]
    if job.is_video:
        choices += [[{"resize": by} for by in ("decoder", "torch")], [{"ffmpeg_threads": n} for n in (1, 2)]]
    return choices


def _process(bench: Bench, loader: str) -> Process:
    return bench.process(None if loader == OURS else "torchcodec")


def _warmed(process: Process, loader: str, job: ClipJob, batches: int, rounds: int, used: int = 0) -> int:
    """Start a loader on names from number `used` on, and bring it up to speed. Returns how many names it got."""
    workers = job.settings.get("workers", 2)
    # The spare files keep the loader working ahead to the end of the last round, as it did before the first.
    count = (rounds * batches + 2 * batches + 3 * workers) * job.batch
    process.call(clips.begin, MODULES[loader], replace(job, names=recordings.names(job.file, used, count)))
    process.call(clips.rate, min(workers, batches))
    return count


def _whole_turns(loader: str, settings: Settings, batches: int) -> int:
    """A DataLoader's workers finish their batches at about the same time, so each must give as many."""
    return math.ceil(batches / settings["workers"]) * settings["workers"] if loader == RIVAL else batches


def _best(bench: Bench, loader: str, case: Case) -> Settings:
    choices = _choices(loader, case.job, len(bench.cores))
    first = {name: value for options in choices for name, value in options[0].items()}

    def trial() -> Settings:
        best, best_rate, used = first, 0.0, 0
        with _process(bench, loader) as process:
            for change in [{}, *(change for options in choices for change in options[1:])]:
                settings = best | change
                batches = _whole_turns(loader, settings, case.batches // 2)
                used += _warmed(process, loader, replace(case.job, settings=settings), batches, 1, used)
                rate = process.call(clips.rate, batches)
                print(f"{loader} {case.name}: {rate:.1f} clips/s with {settings}", file=sys.stderr)
                if rate > best_rate * tuning.MARGIN:
                    best, best_rate = settings, rate
        return best

    return first if bench.quick else tuning.remembered(bench, f"{loader} {case.name}", trial)


def _lines(bench: Bench, case: Case) -> dict[str, tuple[str, Settings, int]]:
    """Each line's loader, its settings, and the batches of a round."""
    cores, best = len(bench.cores), {loader: _best(bench, loader, case) for loader in MODULES}
    lines = {loader: (loader, best[loader], case.batches) for loader in MODULES}
    if case.job.base and case.target:
        lines[OURS_PLAIN] = OURS, {}, case.batches // 2
        lines[RIVAL_PLAIN] = RIVAL, best[RIVAL] | {"workers": cores, "threads": False}, cores
    return lines


def _table(case: Case) -> Table:
    job = case.job
    what = f"{FRAMES} frames of a long video" if job.is_video else f"{SECONDS} s of a long recording"
    what += f", {job.each} from each file" * (job.each > 1)
    where = f"{LATENCY * 1000:.0f} ms to first byte" if job.base else "from disk"
    table = Table(case.name, f"Random clips of {what}: {where}", "clips/s", RIVAL)
    table.method = f"{job.file.stat().st_size / 1e6:.0f} MB of {recordings.VIDEO if job.is_video else recordings.FLAC}"
    table.method += f"; stride {STRIDE}, scaled and cropped to {SIDE}" * job.is_video
    table.method += f"; no name comes twice; batches of {job.batch}; loaders that are up to speed, in turns"
    return table


def _race(bench: Bench, case: Case) -> Table:
    table, fixed = _table(case), {}
    with ExitStack() as stack:
        turns = []
        for name, (loader, settings, batches) in _lines(bench, case).items():
            process, job = stack.enter_context(_process(bench, loader)), replace(case.job, settings=settings)
            one = replace(job, start=7.5, batch=1, each=1, names=[job.file.name])
            fixed[name] = process.call(clips.first, MODULES[loader], one)
            clips.compare(fixed[OURS], fixed[name])
            batches = _whole_turns(loader, settings, 1 if bench.quick else batches)
            _warmed(process, loader, job, batches, bench.rounds)
            process.freeze()
            note = ", ".join(f"{setting}={value}" for setting, value in settings.items())
            turns.append((process, batches, table.add(name, [], note=note)))
        for _ in range(bench.rounds):
            for process, batches, line in turns:
                process.thaw()
                line.values.append(process.call(clips.rate, batches))
                process.freeze()
                line.columns["MB"] = memory.measure(member.pid for member in process.family())[0]
            turns.reverse()
    if case.target:
        table.require(f"{OURS} / {RIVAL}", table.ratio(OURS, RIVAL), at_least=case.target)
    return table


def _served(bench: Bench) -> Iterator[Case]:
    (HOME / "data").mkdir(parents=True, exist_ok=True)
    with servers.Faulty(bench, HOME / "data", latency=LATENCY) as server:
        yield from _cases(bench, server.url)


def prepare(bench: Bench) -> None:
    for case in _served(bench):
        _lines(bench, case)


def run(bench: Bench) -> Iterator[Table]:
    return (_race(bench, case) for case in _served(bench))
