"""SPDL's pipeline of threads, on the same tar files.

As in its examples: `iter_tarfile` reads, a whole batch is one task, and batches leave as they complete.
The source is continuous, so one pipeline serves all passes and works ahead across them.
Its manual shows two ways to decode, so the trial tries both: FFmpeg with the crop, resize and flip in one
filter graph, and torchvision on its threads. It has no shuffle window, so a plain one is written here.
"""

from __future__ import annotations

import random
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import Any

import msgspec
import spdl.io
import torch
from spdl.pipeline import PipelineBuilder

from benchmarks.contenders import RESIZE, SIDE, Job, Passes, crops, transforms

Sample = dict[str, bytes]
_rng = random.Random(0)


def _samples(urls: list[str]) -> Iterator[Sample]:
    for url in urls:
        with urllib.request.urlopen(url) if "://" in url else open(url, "rb") as file:
            members = ((*name.split(".", 1), data) for name, data in spdl.io.iter_tarfile(file))
            for _, group in groupby(members, lambda member: member[0]):
                yield {extension: data for _, extension, data in group}


def _shuffled(job: Job) -> Iterator[Sample]:
    samples = _samples(_rng.sample(job.urls, job.dataset.shards))
    window = list(islice(samples, job.window))
    for sample in samples:
        slot = _rng.randrange(len(window))
        yield window[slot]
        window[slot] = sample
    _rng.shuffle(window)
    yield from window


def _passes(job: Job, decode: Callable[[list[Sample]], Any]) -> Passes:
    torch.set_num_threads(1)  # the pipeline's threads already fill the cores
    threads = max(1, job.workers)

    def read() -> Iterator[list[Sample]]:
        samples = _samples(job.urls) if job.recipe == "evaluate" else _shuffled(job)
        while batch := list(islice(samples, job.batch)):
            yield batch

    stages = PipelineBuilder().add_source(Passes(read), continuous=True).pipe(decode, concurrency=threads)
    pipeline = stages.add_sink(threads + 1).build(num_threads=threads, max_failures=0, use_thread_output_queue=True)
    pipeline.start()
    return Passes(pipeline.get_iterator)


def _filters(recipe: str, width: int, height: int) -> str:
    if recipe == "train":
        left, top, across, down = crops.random_box(width, height, _rng)
        flip = "hflip," if _rng.random() < 0.5 else ""
        crop = f"crop={across}:{down}:{left}:{top}:exact=1"
        return f"{crop},{flip}scale={SIDE}:{SIDE}:flags=bilinear,format=rgb24"
    across, down = (RESIZE * side // min(width, height) for side in (width, height))
    crop = f"crop={SIDE}:{SIDE}:{round((across - SIDE) / 2)}:{round((down - SIDE) / 2)}"
    return f"scale={across}:{down}:flags=bilinear,format=rgb24,{crop}"


def _by_ffmpeg(recipe: str, batch: list[Sample]) -> tuple[Any, list[int]]:
    frames = []
    for sample in batch:
        packets = spdl.io.demux_image(sample["jpg"])
        filters = _filters(recipe, packets.width, packets.height)
        frames.append(spdl.io.decode_packets(packets, filter_desc=filters))
    images = spdl.io.to_torch(spdl.io.convert_frames(frames))
    return images.permute(0, 3, 1, 2), [int(sample["cls"]) for sample in batch]


def _by_torchvision(recipe: str, batch: list[Sample]) -> tuple[Any, Any]:
    pairs = [(transforms.by_torchvision(recipe, sample["jpg"]), int(sample["cls"])) for sample in batch]
    return transforms.collate_images(pairs)


def train(job: Job) -> Passes:
    decode = _by_ffmpeg if job.options["decoder"] == "ffmpeg" else _by_torchvision
    return _passes(job, partial(decode, job.recipe))


evaluate = train


def small(job: Job) -> Passes:
    def decode(batch: list[Sample]) -> Any:
        return transforms.collate_small(
            [(msgspec.json.decode(s["json"]), s["txt"].decode(), int(s["cls"])) for s in batch]
        )

    return _passes(job, decode)
