"""Loose files under a DataLoader: torchvision's `ImageFolder` from disk, and a dataset on fsspec from a server."""

from __future__ import annotations

import csv
import urllib.request
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import fsspec
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder

from benchmarks.contenders import Job, transforms
from benchmarks.data.loose import LISTING, TREE, convert

__all__ = ["convert", "train"]


class Remote(Dataset):
    """Fetches a file when it is asked for its sample."""

    def __init__(self, base: str) -> None:
        with urllib.request.urlopen(f"{base}/{LISTING}") as answer:  # fsspec's thread must not start before the fork
            rows = list(csv.DictReader(answer.read().decode().splitlines()))
        self.urls, self.labels = [f"{base}/{row['path']}" for row in rows], [int(row["label"]) for row in rows]

    @cached_property
    def filesystem(self) -> Any:
        return fsspec.filesystem("http", skip_instance_cache=True)

    def __len__(self) -> int:
        return len(self.urls)

    def __getitem__(self, row: int) -> tuple[Any, int]:
        return transforms.by_torchvision("train", self.filesystem.cat_file(self.urls[row])), self.labels[row]


class RemoteBatches(Remote):
    """Fetches all the files of a batch at once."""

    def __getitems__(self, rows: list[int]) -> list[tuple[Any, int]]:
        contents = self.filesystem.cat_ranges([self.urls[row] for row in rows], None, None, on_error="raise")
        return [(transforms.by_torchvision("train", data), self.labels[row]) for row, data in zip(rows, contents)]


def _read(path: str) -> bytes:
    return Path(path).read_bytes()


def train(job: Job) -> Any:
    if job.base:
        dataset = (RemoteBatches if job.options.get("batches") else Remote)(f"{job.base}/{job.converted.name}")
    else:
        decode = transforms.by_pillow if job.options["decoder"] == "pillow" else transforms.by_torchvision
        dataset = ImageFolder(job.converted / TREE, partial(decode, "train"), loader=_read)
    options = transforms.loader_options(job)
    return DataLoader(dataset, job.batch, shuffle=True, collate_fn=transforms.collate_images, **options)
