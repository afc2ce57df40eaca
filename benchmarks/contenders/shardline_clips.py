"""shardline over long loose files, which stay references until a decoder reads their ranges."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch  # noqa: F401 (a training script has imported it before the clock starts)

import shardline as sl
from benchmarks.contenders import SIDE
from benchmarks.harness.clips import FRAMES, SECONDS, STRIDE, ClipJob, Loader


@contextmanager
def lazy_files(root: str, names: Sequence[str]) -> Iterator[Any]:
    """The files under a folder or a URL, by a listing on disk."""
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "list.csv")
        listing.write_text("\n".join(["path", *names, ""]))
        yield sl.files(listing, root=root, lazy=[Path(names[0]).suffix[1:]], seed=0)


def clips(job: ClipJob) -> Loader:
    """Each pass builds a pipeline of its own, on the clock."""
    return partial(_one_pass, job)


def _one_pass(job: ClipJob, names: list[str]) -> Iterator[Any]:
    settings, start = dict(job.settings), "random" if job.start is None else job.start
    with lazy_files(job.root, names) as files:
        # The source shuffles all its samples, so a window would add nothing.
        shuffled = files.shuffle(settings.pop("window", job.batch))
        if job.is_video:
            several = {"clips": job.each} if job.each > 1 else {}
            decoded = shuffled.decode(mp4=sl.video.clip(FRAMES, stride=STRIDE, start=start, size=SIDE, **several))
        else:
            decoded = shuffled.decode(flac=sl.audio.segment(SECONDS, offset=start, mono=True))
        for batch in decoded.batched(job.batch).parallel(**settings):
            yield batch["mp4"] if job.is_video else batch["flac"].samples, batch["__key__"]
