"""TurboLoader's fast path, which gives only floats. It reads one tar file, so the shards are joined ahead.

It has no labels: a sample's index stands for its label. Its resize of stored pixels does not antialias.
"""

from __future__ import annotations

import itertools
import tarfile
from pathlib import Path
from typing import Any

import torch  # noqa: F401 (a training script has imported it before the clock starts)
import turboloader

from benchmarks.contenders import SIDE, STORED_SIDE, Job, Passes
from benchmarks.data.dataset import Dataset


def convert(dataset: Dataset, folder: Path) -> None:
    with tarfile.open(folder / "all.tar", "w") as joined:
        for path in dataset.paths:
            with tarfile.open(path) as shard:
                for member in shard:
                    joined.addfile(member, shard.extractfile(member))
    turboloader.preprocess_to_tbl(str(folder / "all.tar"), str(folder / "all.tbl"), image_size=STORED_SIDE)


def _passes(loader: Any) -> Passes:
    epochs = itertools.count()

    def one_pass() -> Any:
        loader.set_epoch(next(epochs))
        return ((images, notes["indices"]) for images, notes in loader)

    return Passes(one_pass)


def floats(job: Job) -> Passes:
    options = {"image_size": SIDE, "output_format": "pytorch", "train_aug": True, "antialias": True}
    path, normalize = str(job.converted / "all.tar"), turboloader.ImageNetNormalize()
    return _passes(turboloader.DataLoader(path, job.batch, job.workers, shuffle=True, transform=normalize, **options))


def stored_floats(job: Job) -> Passes:
    path = str(job.converted / "all.tbl")
    return _passes(turboloader.TblRawImageLoader(path, job.batch, image_size=SIDE, train_aug=True, hflip_prob=0.5))
