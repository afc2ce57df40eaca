"""The per-sample code and the batching that the rivals built on torchvision share."""

from __future__ import annotations

import io
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import transforms
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms import v2

from benchmarks.contenders import DINO_VIEWS, IMAGENET, RESIZE, SIDE, Job

BICUBIC = transforms.InterpolationMode.BICUBIC


def _dino_view(api: Any, side: int, scale: tuple[float, float], blur: float, solarize: float) -> list[Any]:
    return [
        api.RandomResizedCrop(side, scale, interpolation=BICUBIC),
        api.RandomHorizontalFlip(),
        api.RandomApply([api.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
        api.RandomGrayscale(0.2),
        api.RandomApply([api.GaussianBlur(9, (0.1, 2))], blur),
        *[api.RandomSolarize(128, solarize)] * bool(solarize),
    ]


def _composed(api: Any, recipe: str, closing: list[Any]) -> Any:
    if recipe == "dino":
        return [api.Compose([*_dino_view(api, *view), *closing]) for view in DINO_VIEWS]
    # timm applies each of two operations half of the time. On tensors, torchvision warps no better than bilinearly.
    one = api.RandomApply([api.RandAugment(1, 27, interpolation=api.InterpolationMode.BILINEAR, fill=[124, 116, 104])])
    steps = {
        "train": [api.RandomResizedCrop(SIDE), api.RandomHorizontalFlip()],
        "evaluate": [api.Resize(RESIZE), api.CenterCrop(SIDE)],
        "clip": [api.RandomResizedCrop(SIDE, (0.9, 1), interpolation=BICUBIC)],
        "deit": [api.RandomResizedCrop(SIDE, interpolation=BICUBIC), api.RandomHorizontalFlip(), one, one],
    }
    return api.Compose([*steps[recipe], *closing])


@cache
def on_pillow(recipe: str) -> Any:
    """A transform, or a list of them for views. The first API has less overhead on Pillow's images."""
    if recipe == "deit":
        from timm.data import create_transform

        policy = "rand-m9-mstd0.5-inc1"
        return create_transform(SIDE, is_training=True, auto_augment=policy, interpolation="bicubic", normalize=False)
    if recipe == "floats":
        return _composed(transforms, "train", [transforms.ToTensor(), transforms.Normalize(*IMAGENET)])
    return _composed(transforms, recipe, [transforms.PILToTensor()])


@cache
def on_tensors(recipe: str) -> Any:
    """Only the second API works on `uint8` tensors natively."""
    return _composed(v2, recipe, [])


def _applied(transform: Any, image: Any) -> Any:
    return [view(image) for view in transform] if isinstance(transform, list) else transform(image)


def open_rgb(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data))
    return image if image.mode == "RGB" else image.convert("RGB")


def by_pillow(recipe: str, data: bytes) -> Any:
    return _applied(on_pillow(recipe), open_rgb(data))


def by_torchvision(recipe: str, data: bytes) -> Any:
    return _applied(on_tensors(recipe), decode_jpeg(torch.frombuffer(data, dtype=torch.uint8), ImageReadMode.RGB))


def collate_images(samples: Sequence[tuple[Any, int]]) -> tuple[Any, Any]:
    """Stack in the images' own layout, which spares a transposition, and in shared memory in a worker."""
    images, labels = zip(*samples)
    return list(map(_stacked, zip(*images))) if isinstance(images[0], list) else _stacked(images), list(labels)


def _stacked(images: Sequence[Any]) -> Any:
    if images[0].stride(0) == 1:
        return default_collate([image.permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)
    return default_collate(list(images))


def collate_small(samples: Sequence[tuple[Any, ...]]) -> tuple[list[Any], ...]:
    """Lists, since a small tensor costs a worker more to hand over than the numbers in it."""
    return tuple(map(list, zip(*samples)))


def loader_options(job: Job) -> dict[str, Any]:
    """For a DataLoader. Persistent workers spare every pass but the first their start."""
    return {"num_workers": job.workers, "persistent_workers": job.workers > 0}
