"""shardline over loose files: a folder on disk, or a listing on a server."""

from __future__ import annotations

from typing import Any

import torch  # noqa: F401 (a training script has imported it before the clock starts)

import shardline as sl
from benchmarks.contenders import SIDE, Job
from benchmarks.data.loose import LISTING, TREE, convert

__all__ = ["convert", "train"]


def train(job: Job) -> Any:
    if job.base:
        transport = sl.Transport(**job.options)
        files = sl.files(f"{job.base}/{job.converted.name}/{LISTING}", seed=0, transport=transport)
    else:
        files = sl.files(job.converted / TREE, seed=0)
    # The source shuffles all its samples, so a window would add nothing.
    decoded = files.shuffle(job.batch).decode(jpg=sl.image.random_resized_crop(SIDE, flip=True))
    return decoded.to_tuple("jpg", "cls").batched(job.batch).parallel(job.workers)
