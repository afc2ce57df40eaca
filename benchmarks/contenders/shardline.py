"""shardline, as its README shows it. A job's options go to `sl.shards`."""

from __future__ import annotations

from typing import Any

import torch  # noqa: F401 (a training script has imported it before the clock starts)

import shardline as sl
from benchmarks.contenders import RESIZE, SIDE, Job
from benchmarks.contenders.bare_download import RANGE
from shardline import shards


def raw(job: Job) -> Any:
    options = {name: value for name, value in job.options.items() if name != "fused"}
    if "connections" in options:
        connections = options.pop("connections")  # with as many bytes in flight as the bare download has
        options["transport"] = sl.Transport(connections=connections, read_ahead=connections * RANGE)
    return shards(job.dataset.pattern_at(job.base or str(job.dataset.folder)), seed=0, **options)


def _batches(samples: Any, job: Job) -> Any:
    batches = samples.batched(job.batch)
    return batches.parallel(job.workers) if job.workers else batches


def _training(job: Job, decoder: Any) -> Any:
    image = job.dataset.image
    return _batches(raw(job).shuffle(job.window).decode({image: decoder}).to_tuple(image, "cls"), job)


def train(job: Job) -> Any:
    return _training(job, sl.image.random_resized_crop(SIDE, flip=True))


def fused(job: Job) -> Any:
    from benchmarks.contenders.transforms import on_pillow

    return _training(job, sl.image.fuse(on_pillow(job.recipe)))


clip = deit = dino = fused


def floats(job: Job) -> Any:
    return fused(job) if job.options.get("fused") else train(job).to_device("cpu", normalize="imagenet")


def evaluate(job: Job) -> Any:
    crop = sl.image.center_crop(SIDE, resize=RESIZE)
    return _batches(raw(job).decode(jpg=crop).to_tuple("jpg", "cls"), job)


def own_map(job: Job) -> Any:
    from benchmarks.contenders.transforms import on_pillow

    decoded = raw(job).shuffle(job.window).decode(jpg=sl.image.pil())
    return _batches(decoded.map_dict(jpg=on_pillow("train")).to_tuple("jpg", "cls"), job)


def small(job: Job) -> Any:
    return _batches(raw(job).shuffle(job.window).decode().to_tuple("json", "txt", "cls"), job)
