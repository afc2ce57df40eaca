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
from benchmarks.harness import clips, servers, tuning
from benchmarks.harness.bench import Bench
from benchmarks.harness.clips import FRAMES, SECONDS, STRIDE, ClipJob
from benchmarks.harness.environments import HOME
from benchmarks.harness.process import Process
from benchmarks.harness.results import Table

OURS, RIVAL, RIVAL_PLAIN = "shardline", "torchcodec", "torchcodec, a worker a core"
MODULES = {OURS: "shardline_clips", RIVAL: "torchcodec"}
LATENCY = 0.05

Settings = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """A pass has `batches`, and `target` is the least ratio to TorchCodec at its best."""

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
        return [[{"workers": n * cores, "mode": mode} for n, mode in ((1, "auto"), (2, "auto"), (1, "processes"))]]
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


def _start(process: Process, loader: str, job: ClipJob) -> None:
    """Build a loader, and give each of its workers a first batch."""
    process.call(clips.begin, MODULES[loader], job)
    process.call(clips.rate, job.settings["workers"])


def _whole_turns(loader: str, settings: Settings, batches: int) -> int:
    """So many batches that none of a DataLoader's workers is idle at the end of a pass."""
    return math.ceil(batches / settings["workers"]) * settings["workers"] if loader == RIVAL else batches


def _best(bench: Bench, loader: str, case: Case) -> Settings:
    choices = _choices(loader, case.job, len(bench.cores))
    first = {name: value for options in choices for name, value in options[0].items()}

    def trial() -> Settings:
        best, best_rate = first, 0.0
        with _process(bench, loader) as process:
            for change in [{}, *(change for options in choices for change in options[1:])]:
                settings = best | change
                _start(process, loader, replace(case.job, settings=settings))
                rate = process.call(clips.rate, _whole_turns(loader, settings, case.batches // 2))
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
    table.method += f"; no name comes twice; batches of {job.batch}; whole passes, after a short first one"
    return table


def _race(bench: Bench, server: servers.Faulty, case: Case) -> Table:
    table, fixed = _table(case), {}
    with ExitStack() as stack:
        turns = []
        for name, (loader, settings, batches) in _lines(bench, case).items():
            process, job = stack.enter_context(_process(bench, loader)), replace(case.job, settings=settings)
            one = replace(job, start=7.5, batch=1, each=1)
            fixed[name] = process.call(clips.first, MODULES[loader], one)
            clips.compare(fixed[OURS], fixed[name])
            batches = _whole_turns(loader, settings, 1 if bench.quick else batches)
            _start(process, loader, job)
            process.freeze()
            note = ", ".join(f"{setting}={value}" for setting, value in settings.items())
            turns.append((process, batches, table.add(name, [], note=note)))
        for _ in range(bench.rounds):
            for process, batches, line in turns:
                before, count = server.counts(), batches * case.job.batch * case.job.each
                process.thaw()
                line.values.append(process.call(clips.rate, batches))
                process.freeze()
                if case.job.base:
                    each = {name: (total - before[name]) / count for name, total in server.counts().items()}
                    line.columns = {"kB a clip": each["bytes"] / 1e3, "requests": each["requests"]}
            turns.reverse()
    if case.target:
        table.require(f"{OURS} / {RIVAL}", table.ratio(OURS, RIVAL), at_least=case.target)
    return table


def _server(bench: Bench) -> servers.Faulty:
    return servers.Faulty(bench, HOME / "data", latency=LATENCY)


def prepare(bench: Bench) -> None:
    with _server(bench) as server:
        for case in _cases(bench, server.url):
            _lines(bench, case)


def run(bench: Bench) -> Iterator[Table]:
    with _server(bench) as server:
        for case in _cases(bench, server.url):
            yield _race(bench, server, case)
