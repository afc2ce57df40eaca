"""NVIDIA DALI's CPU pipeline, on the same tar files.

As its manual advises: index files from `wds2idx`, memory-mapped reads, the decoder fused with the random
crop so that it decodes only that region, one operator for resize, crop and flip, and output by DLPack with
no copy. Its reader takes no HTTP URL, so there WebDataset feeds an external source, as in its tutorial.
It has no JSON or text decoder: those fields are decoded in Python.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types

from benchmarks.contenders import RESIZE, SIDE, Job, Passes, crops
from benchmarks.data.dataset import Dataset

_FILTER = {"interp_type": types.INTERP_LINEAR, "antialias": True}


def convert(dataset: Dataset, folder: Path) -> None:
    tool = Path(sys.executable).with_name("wds2idx")
    for path in dataset.paths:
        subprocess.run([sys.executable, tool, path, folder / f"{path.stem}.idx"], check=True)


def _read(job: Job, fields: list[str], shuffle: bool) -> Any:
    if job.base:
        return fn.external_source(_download(job, fields), num_outputs=len(fields), dtype=types.UINT8)
    return fn.readers.webdataset(
        paths=job.urls,
        index_paths=[str(job.converted / f"{path.stem}.idx") for path in job.dataset.paths],
        ext=fields,
        missing_component_behavior="error",
        random_shuffle=shuffle,
        shuffle_after_epoch=shuffle,
        initial_fill=job.window,
    )


def _download(job: Job, fields: list[str]) -> Iterator[Any]:
    from benchmarks.contenders.webdataset import shuffled

    batches = shuffled(replace(job, workers=1)).batched(job.batch, collation_fn=list)
    while True:
        for batch in batches:
            yield [[np.frombuffer(sample[field], np.uint8) for sample in batch] for field in fields]


def _passes(job: Job, graph: Callable[[], Any], finish: Callable[..., Any]) -> Passes:
    pipeline = Pipeline(job.batch, max(1, job.workers), device_id=None, seed=0, exec_dynamic=True)
    with pipeline:
        pipeline.set_outputs(*graph())
    pipeline.build()
    return Passes(lambda: (finish(*pipeline.run()) for _ in range(job.dataset.count // job.batch)))


def _members(batch: Any) -> list[bytes]:
    return [batch.at(number).tobytes() for number in range(len(batch))]


def _images(images: Any, labels: Any) -> tuple[Any, list[int]]:
    return torch.from_dlpack(images.as_tensor()).permute(0, 3, 1, 2), list(map(int, _members(labels)))


def train(job: Job) -> Passes:
    def graph() -> Any:
        jpegs, labels = _read(job, ["jpg", "cls"], shuffle=True)
        cut = fn.decoders.image_random_crop(
            jpegs, random_area=crops.AREA, random_aspect_ratio=crops.ASPECT, num_attempts=crops.ATTEMPTS
        )
        flip = fn.random.coin_flip()
        return fn.resize_crop_mirror(cut, resize_x=SIDE, resize_y=SIDE, mirror=flip, **_FILTER), labels

    return _passes(job, graph, _images)


def evaluate(job: Job) -> Passes:
    def graph() -> Any:
        jpegs, labels = _read(job, ["jpg", "cls"], shuffle=False)
        whole = fn.decoders.image(jpegs)
        return fn.resize_crop_mirror(whole, resize_shorter=RESIZE, crop=(SIDE, SIDE), **_FILTER), labels

    return _passes(job, graph, _images)


def small(job: Job) -> Passes:
    def decode(*fields: Any) -> tuple[list[Any], ...]:
        decoders: list[Callable[[bytes], Any]] = [msgspec.json.decode, bytes.decode, int]
        return tuple(list(map(decoder, _members(field))) for decoder, field in zip(decoders, fields))

    return _passes(job, lambda: _read(job, ["json", "txt", "cls"], shuffle=True), decode)
