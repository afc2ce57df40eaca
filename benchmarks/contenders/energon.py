"""Megatron-Energon, on the same tar files with its own index.

As its manual advises: a prepared crude dataset with automatic decoding off, so that the window holds encoded
samples; a stateless task encoder; and 100 samples a sequence. Images go to torchvision's decoder. The plain
loader is used, which keeps no checkpoints, without its watchdog, and without the full garbage collection that
would weigh on the start of each short pass.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from megatron import energon
from megatron.energon.flavors import BaseWebdatasetFactory
from megatron.energon.savable_loader import BasicDataLoader

from benchmarks.contenders import Job, transforms
from benchmarks.data.dataset import Dataset


def convert(dataset: Dataset, folder: Path) -> None:
    for path in dataset.paths:
        os.link(path, folder / path.name)
    names = [path.name for path in dataset.paths]
    BaseWebdatasetFactory.prepare_dataset(folder, names, split_parts_ratio=[("train", 1.0)], workers=1)
    (folder / ".nv-meta" / "dataset.yaml").write_text("__module__: megatron.energon\n__class__: CrudeWebdataset\n")


@dataclass(kw_only=True, slots=True)
class _Sample(energon.Sample):
    fields: Any


@energon.stateless
def _cook(crude: dict[str, Any]) -> _Sample:
    return _Sample(**energon.basic_sample_keys(crude), fields=crude)


class _Encoder(energon.TaskEncoder):
    cookers = (energon.Cooker(_cook),)
    decoder = None

    def __init__(self, recipe: str) -> None:
        super().__init__()
        self.recipe = recipe

    @energon.stateless
    def batch(self, samples: list[_Sample]) -> dict[str, Any]:
        raw = [sample.fields for sample in samples]
        if self.recipe == "small":
            rows = [(msgspec.json.decode(s["json"]), s["txt"].decode(), int(s["cls"])) for s in raw]
            return {"batch": transforms.collate_small(rows)}
        pairs = [(transforms.by_torchvision(self.recipe, s["jpg"]), int(s["cls"])) for s in raw]
        return {"batch": transforms.collate_images(pairs)}


class _Unwrapped:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Any:
        return (item["batch"] for item in self._loader)


def train(job: Job) -> Any:
    shared = {
        "split_part": "train",
        "worker_config": energon.WorkerConfig(rank=0, world_size=1, num_workers=job.workers),
        "batch_size": job.batch,
        "task_encoder": _Encoder(job.recipe),
    }
    if job.recipe == "evaluate":
        dataset = energon.get_val_dataset(job.converted, **shared)
    else:
        dataset = energon.get_train_dataset(
            job.converted,
            shuffle_buffer_size=job.window_per_worker,
            max_samples_per_sequence=100,
            repeat=False,
            **shared,
        )
    return _Unwrapped(BasicDataLoader(dataset, gc_collect_every_n_steps=0, watchdog_timeout_seconds=None))


evaluate = small = train
