"""LitData, on its own format.

As its README advises: the JPEG files are stored as they are, which it decodes with torchvision; chunks are
read in place from a local folder; and its own `StreamingDataLoader` drives it. Chunks are as many as the tar
shards, so that workers get equal shares. Small samples are stored as native values, with no JSON to parse.
"""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

import litdata
from litdata.streaming import Cache

from benchmarks.contenders import Job, transforms
from benchmarks.data.dataset import Dataset


def convert(dataset: Dataset, folder: Path) -> None:
    cache = Cache(str(folder), chunk_size=dataset.count // dataset.shards)
    for number, sample in enumerate(dataset.samples()):
        if "jpg" in sample:
            # By default it would encode these again at a lower quality, and so have less to decode.
            cache[number] = (litdata.Jpeg(bytes=sample["jpg"], max_quality=None), int(sample["cls"]))
        else:
            cache[number] = (json.loads(sample["json"]), sample["txt"].decode(), int(sample["cls"]))
    cache.done()
    cache.merge()


def _loader(job: Job, collate: Any, **options: Any) -> Any:
    dataset = litdata.StreamingDataset(str(job.converted), shuffle=job.recipe != "evaluate", **options)
    return litdata.StreamingDataLoader(
        dataset, batch_size=job.batch, collate_fn=collate, **transforms.loader_options(job)
    )


def _transform(recipe: str, sample: tuple[Any, int]) -> tuple[Any, int]:
    return transforms.on_tensors(recipe)(sample[0]), sample[1]


def train(job: Job) -> Any:
    return _loader(job, transforms.collate_images, transform=partial(_transform, job.recipe))


evaluate = train


def small(job: Job) -> Any:
    return _loader(job, transforms.collate_small)
