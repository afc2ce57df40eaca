"""MosaicML Streaming, on its own format.

As its manual advises: uncompressed MDS shards read in place from a local folder, the dataset told the batch
size, its default shuffle algorithm, and persistent workers. Images are stored as bytes, so that they can go
to torchvision's decoder and not to Pillow's. The shuffle block is the others' window.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from streaming import MDSWriter, StreamingDataset
from torch.utils.data import DataLoader

from benchmarks.contenders import Job, transforms
from benchmarks.data.dataset import Dataset

_COLUMNS: dict[str, tuple[str, Any]] = {
    "jpg": ("bytes", bytes),
    "cls": ("int", int),
    "json": ("json", json.loads),
    "txt": ("str", bytes.decode),
}


def convert(dataset: Dataset, folder: Path) -> None:
    columns = {name: _COLUMNS[name][0] for name in next(dataset.samples())}
    with MDSWriter(out=str(folder), columns=columns) as writer:
        for sample in dataset.samples():
            writer.write({name: _COLUMNS[name][1](data) for name, data in sample.items()})


class _Decoded(StreamingDataset):
    def __init__(self, job: Job) -> None:
        super().__init__(
            local=str(job.converted),
            batch_size=job.batch,
            shuffle=job.recipe != "evaluate",
            shuffle_block_size=job.window,
        )
        self.recipe = job.recipe

    def __getitem__(self, at: int) -> tuple[Any, ...]:
        sample = super().__getitem__(at)
        if self.recipe == "small":
            return sample["json"], sample["txt"], sample["cls"]
        return transforms.by_torchvision(self.recipe, sample["jpg"]), sample["cls"]


def train(job: Job) -> Any:
    collate: Any = transforms.collate_small if job.recipe == "small" else transforms.collate_images
    return DataLoader(_Decoded(job), job.batch, collate_fn=collate, **transforms.loader_options(job))


evaluate = small = train
