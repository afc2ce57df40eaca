"""Bytes downloaded for one clip of a long video or recording, against its header and the groups of frames needed."""

from __future__ import annotations

import random
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.data import recordings
from benchmarks.data.recordings import FPS
from benchmarks.data.utterances import RATE
from benchmarks.harness import servers
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.clips import FRAMES, SECONDS, STRIDE
from benchmarks.harness.results import Table

CLIP, APART, SOUND = f"{FRAMES} frames at a stride of {STRIDE}", f"{FRAMES} frames far apart", f"{SECONDS} s"


def _decoded(root: str, name: str, decoder: Any) -> Any:
    from benchmarks.contenders.shardline_clips import lazy_files

    field = Path(name).suffix[1:]
    with lazy_files(root, [name]) as files:
        (sample,) = files.decode({field: decoder})
    return sample[field]


def spans(kind: str, seconds: int, rng: random.Random) -> list[tuple[float, float]]:
    """Draw a clip: when each of its frames shows, or when its sound plays."""
    if kind == SOUND:
        start = rng.randrange((seconds - SECONDS) * RATE) / RATE
        return [(start, start + SECONDS)]
    step = STRIDE if kind == CLIP else seconds * FPS // FRAMES
    first = rng.randrange(seconds * FPS - (FRAMES - 1) * step)
    return [(number / FPS, (number + 1) / FPS) for number in range(first, first + FRAMES * step, step)]


def read(file: Path, root: str, name: str, kind: str, starts: list[float]) -> None:
    """Decode a clip from the server, and compare it with what libsndfile or PyAV finds in the file."""
    import numpy as np
    import soundfile

    import shardline as sl

    if kind == SOUND:
        found = _decoded(root, name, sl.audio.segment(SECONDS, offset=starts[0], mono=True)).samples
        expected, _ = soundfile.read(file, SECONDS * RATE, round(starts[0] * RATE), dtype="float32")
    else:
        decoder = sl.video.clip(FRAMES, stride=STRIDE, start=starts[0]) if kind == CLIP else sl.video.at(starts)
        found, expected = _decoded(root, name, decoder), recordings.frames_at(file, starts)
    if not np.array_equal(found, expected):
        raise WrongOutput(f"{kind} of {file}, from {starts[0]} s, are not those of the file")


def _cases(bench: Bench) -> dict[str, tuple[Path, str, int]]:
    data = recordings.Recordings(bench.cached, bench.quick)
    video, sound = (20, 60) if bench.quick else (600, 3600)
    return {
        f"{CLIP}, index first": (data.video(video), CLIP, video),
        f"{CLIP}, index last": (data.video(video, index_first=False), CLIP, video),
        f"{APART}, index first": (data.video(video), APART, video),
        f"{SOUND} of FLAC with a seek table": (data.flac(sound, seek_table=True), SOUND, sound),
        f"{SOUND} of FLAC without one": (data.flac(sound), SOUND, sound),
    }


def prepare(bench: Bench) -> None:
    _cases(bench)


def run(bench: Bench) -> Iterator[Table]:
    count, used = 2 if bench.quick else 16, 0
    table = Table("clip-bytes", "Bytes downloaded for one clip of a long file", "x the bytes needed")
    table.method = f"ten minutes of {recordings.VIDEO}; an hour of {recordings.FLAC}; {count} random clips, each from "
    table.method += "a name of its own, counted by the server; needed are the header and the track's groups of frames"
    with bench.process() as process:
        for case, (file, kind, seconds) in _cases(bench).items():
            layout, rng = recordings.layout(file), random.Random(0)
            needed, sent = [], [0]
            with servers.Faulty(bench, file.parent) as server:
                for name in recordings.names(file, used, count):
                    wanted = spans(kind, seconds, rng)
                    process.call(read, file, server.url, name, kind, [start for start, _ in wanted])
                    needed.append(layout.needed(wanted))
                    sent.append(server.counts()["bytes"])
                requests = server.counts()["requests"]
            used += count
            columns = {
                "worst": max((after - before) / need for before, after, need in zip(sent, sent[1:], needed)),
                "kB needed": fmean(needed) / 1e3,
                "of it header": layout.header / 1e3,
                "requests": requests / count,
            }
            line = table.add(case, [sent[-1] / sum(needed)], columns)
            table.require(f"{case}: downloaded / needed", line.median, at_most=1.5)
    yield table
