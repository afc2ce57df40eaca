"""shardline, as its README shows it. A job's options go to `sl.shards`."""

from __future__ import annotations

from typing import Any

import torch  # noqa: F401 (a training script has imported it before the clock starts)

import shardline as sl
from benchmarks.contenders import RESIZE, SIDE, Job
from benchmarks.contenders.bare_download import RANGE
from shardline import shards


def raw(job: Job) -> Any:
    options = dict(job.options)
    if "connections" in options:
        connections = options.pop("connections")  # with as many bytes in flight as the bare download has
        options["transport"] = sl.Transport(connections=connections, read_ahead=connections * RANGE)
    return shards(job.dataset.pattern_at(job.base or str(job.dataset.folder)), seed=0, **options)


def _batches(samples: Any, job: Job) -> Any:
    batches = samples.batched(job.batch)
    return batches.parallel(job.workers) if job.workers else batches


def train(job: Job) -> Any:
    crop = sl.image.random_resized_crop(SIDE, flip=True)
    return _batches(raw(job).shuffle(job.window).decode(jpg=crop).to_tuple("jpg", "cls"), job)


def evaluate(job: Job) -> Any:
    crop = sl.image.center_crop(SIDE, resize=RESIZE)
    return _batches(raw(job).decode(jpg=crop).to_tuple("jpg", "cls"), job)


def own_map(job: Job) -> Any:
    from benchmarks.contenders.transforms import ON_PILLOW

    decoded = raw(job).shuffle(job.window).decode(jpg=sl.image.pil())
    return _batches(decoded.map_dict(jpg=ON_PILLOW["train"]).to_tuple("jpg", "cls"), job)


def small(job: Job) -> Any:
    return _batches(raw(job).shuffle(job.window).decode().to_tuple("json", "txt", "cls"), job)
