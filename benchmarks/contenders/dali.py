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
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.auto_aug import augmentations, rand_augment

from benchmarks.contenders import DINO_VIEWS, RESIZE, SIDE, Job, Passes, crops
from benchmarks.data.dataset import Dataset

_FILTER = {"interp_type": types.INTERP_LINEAR, "antialias": True}
_CUBIC = {"interp_type": types.INTERP_CUBIC, "antialias": True}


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
    options = {"batch_size": job.batch, "num_threads": max(1, job.workers), "device_id": None, "seed": 0}
    pipeline = pipeline_def(graph, enable_conditionals=job.recipe in ("deit", "dino"), exec_dynamic=True, **options)()
    pipeline.build()
    return Passes(lambda: (finish(*pipeline.run()) for _ in range(job.dataset.count // job.batch)))


def _members(batch: Any) -> list[bytes]:
    return [batch.at(number).tobytes() for number in range(len(batch))]


def _tensor(images: Any) -> Any:
    return torch.from_dlpack(images.as_tensor()).permute(0, 3, 1, 2)


def _images(images: Any, labels: Any) -> tuple[Any, list[int]]:
    return _tensor(images), list(map(int, _members(labels)))


def _cropped(job: Job, area: tuple[float, float], flip: float, how: dict[str, Any]) -> tuple[Any, Any]:
    jpegs, labels = _read(job, ["jpg", "cls"], shuffle=True)
    cut = fn.decoders.image_random_crop(
        jpegs, random_area=area, random_aspect_ratio=crops.ASPECT, num_attempts=crops.ATTEMPTS
    )
    mirror = fn.random.coin_flip(probability=flip)
    return fn.resize_crop_mirror(cut, resize_x=SIDE, resize_y=SIDE, mirror=mirror, **how), labels


def train(job: Job) -> Passes:
    return _passes(job, lambda: _cropped(job, crops.AREA, 0.5, _FILTER), _images)


def clip(job: Job) -> Passes:
    def graph() -> Any:
        return _cropped(job, (0.9, 1.0), 0, _CUBIC)

    return _passes(job, graph, _images)


def deit(job: Job) -> Passes:
    """One operation for each image, as timm's two at a chance of a half come to. DALI warps bilinearly at best."""

    def graph() -> Any:
        images, labels = _cropped(job, crops.AREA, 0.5, _CUBIC)
        return rand_augment.rand_augment(images, 1, 27, shape=(SIDE, SIDE), interp_type=types.INTERP_LINEAR), labels

    return _passes(job, graph, _images)


def _by_chance(probability: float) -> Any:
    return fn.random.coin_flip(probability=probability, dtype=types.BOOL)


def _dino_view(whole: Any, side: int, scale: tuple[float, float], blur: float, solarize: float) -> Any:
    """Jitter and grey are one matrix."""
    cut = fn.random_resized_crop(whole, size=(side, side), random_area=scale, **_CUBIC)
    image = fn.flip(cut, horizontal=fn.random.coin_flip())
    jitter, grey = fn.cast(_by_chance(0.8), dtype=types.FLOAT), fn.cast(_by_chance(0.2), dtype=types.FLOAT)
    spans = (0.4, 0.4, 0.2, 36)
    brightness, contrast, saturation, hue = [jitter * fn.random.uniform(range=(-span, span)) for span in spans]
    image = fn.color_twist(
        image, brightness=1 + brightness, contrast=1 + contrast, saturation=(1 + saturation) * (1 - grey), hue=hue
    )
    if _by_chance(blur):
        image = fn.gaussian_blur(image, window_size=9, sigma=fn.random.uniform(range=(0.1, 2)))
    if solarize:  # noqa: SIM102 (DALI turns only the inner one into its graph)
        if _by_chance(solarize):
            image = augmentations.solarize.op(image, types.Constant(128, dtype=types.UINT8))
    return image


def dino(job: Job) -> Passes:
    def graph() -> Any:
        jpegs, labels = _read(job, ["jpg", "cls"], shuffle=True)
        whole = fn.decoders.image(jpegs)
        return (*[_dino_view(whole, *view) for view in DINO_VIEWS], labels)

    def finish(*outputs: Any) -> tuple[Any, list[int]]:
        return list(map(_tensor, outputs[:-1])), list(map(int, _members(outputs[-1])))

    return _passes(job, graph, finish)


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
