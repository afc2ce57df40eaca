"""WebDataset under a DataLoader.

As its README advises, samples are shuffled while still encoded and batched inside the workers, and the
DataLoader has `batch_size=None`. The window is filled before the first sample, like everyone's.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import webdataset as wds
from torch.utils.data import DataLoader

from benchmarks.contenders import Job, transforms


def raw(job: Job) -> Any:
    return wds.WebDataset(job.urls, shardshuffle=False, empty_check=False)


def shuffled(job: Job) -> Any:
    shards = wds.WebDataset(job.urls, shardshuffle=job.dataset.shards, empty_check=False)
    return shards.shuffle(job.window_per_worker, initial=job.window_per_worker)


def _loader(batches: Any, job: Job) -> Any:
    if not job.workers:
        return batches
    return DataLoader(batches, batch_size=None, collate_fn=tuple, **transforms.loader_options(job))


def images(samples: Any, decode: Callable[[bytes], Any], job: Job) -> Any:
    pairs = samples.to_tuple("jpg", "cls").map_tuple(decode, int)
    return _loader(pairs.batched(job.batch, collation_fn=transforms.collate_images), job)


def _images(samples: Any, recipe: str, job: Job) -> Any:
    decode = transforms.by_pillow if job.options["decoder"] == "pillow" else transforms.by_torchvision
    return images(samples, partial(decode, recipe), job)


def train(job: Job) -> Any:
    return _images(shuffled(job), "train", job)


def evaluate(job: Job) -> Any:
    return _images(raw(job), "evaluate", job)


def augmented(job: Job) -> Any:
    return _images(shuffled(job), job.recipe, job)


own_map = train
clip = deit = dino = augmented


def small(job: Job) -> Any:
    fields = shuffled(job).decode().to_tuple("json", "txt", "cls")
    return _loader(fields.batched(job.batch, collation_fn=transforms.collate_small), job)
