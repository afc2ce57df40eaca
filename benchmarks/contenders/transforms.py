"""The per-sample code and the batching that the rivals built on torchvision share."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import transforms
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms import v2

from benchmarks.contenders import RESIZE, SIDE, Job

# The first API has less overhead on Pillow's images; only the second resizes uint8 tensors natively.
ON_PILLOW = {
    "train": transforms.Compose(
        [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    ),
    "evaluate": transforms.Compose([transforms.Resize(RESIZE), transforms.CenterCrop(SIDE), transforms.PILToTensor()]),
}
ON_TENSORS = {
    "train": v2.Compose([v2.RandomResizedCrop(SIDE, antialias=True), v2.RandomHorizontalFlip()]),
    "evaluate": v2.Compose([v2.Resize(RESIZE, antialias=True), v2.CenterCrop(SIDE)]),
}


def open_rgb(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    return image if image.mode == "RGB" else image.convert("RGB")


def by_pillow(recipe: str, data: bytes) -> Any:
    return ON_PILLOW[recipe](open_rgb(data))


def by_torchvision(recipe: str, data: bytes) -> Any:
    return ON_TENSORS[recipe](decode_jpeg(torch.frombuffer(data, dtype=torch.uint8), ImageReadMode.RGB))


def collate_images(samples: Sequence[tuple[Any, int]]) -> tuple[Any, Any]:
    """Stack in the images' own layout, which spares a transposition, and in shared memory in a worker."""
    images, labels = zip(*samples)
    if images[0].stride(0) == 1:
        stacked = default_collate([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)
    else:
        stacked = default_collate(list(images))
    return stacked, list(labels)


def collate_small(samples: Sequence[tuple[Any, ...]]) -> tuple[list[Any], ...]:
    """Lists, since a small tensor costs a worker more to hand over than the numbers in it."""
    return tuple(map(list, zip(*samples)))


def loader_options(job: Job) -> dict[str, Any]:
    """For a DataLoader. Persistent workers spare every pass but the first their start."""
    return {"num_workers": job.workers, "persistent_workers": job.workers > 0}
