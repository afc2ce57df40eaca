"""shardline on the MDS files that MosaicML Streaming wrote and reads."""

from __future__ import annotations

from typing import Any

import torch  # noqa: F401 (a training script has imported it before the clock starts)

import shardline as sl
from benchmarks.contenders import SIDE, Job
from benchmarks.contenders.shardline import _batches


def _shuffled(job: Job) -> Any:
    return sl.mds(f"{job.dataset.folder}-mosaic", seed=0).shuffle(job.window)


def train(job: Job) -> Any:
    return _batches(
        _shuffled(job).decode(jpg=sl.image.random_resized_crop(SIDE, flip=True)).to_tuple("jpg", "cls"), job
    )


def small(job: Job) -> Any:
    return _batches(_shuffled(job).to_tuple("json", "txt", "cls"), job)
