"""Albumentations and OpenCV, fed by WebDataset under a DataLoader.

OpenCV's bicubic resize does not antialias, which is less work than the recipes ask for. RandAugment is put together
from Albumentations' own operations, at timm's magnitudes.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import albumentations as A
import cv2
import numpy as np
import torch

from benchmarks.contenders import DINO_VIEWS, SIDE, Job, webdataset

cv2.setNumThreads(0)  # As its manual advises under a DataLoader.


def _crop(side: int, scale: tuple[float, float]) -> Any:
    return A.RandomResizedCrop((side, side), scale, interpolation=cv2.INTER_CUBIC)


def _rand_augment() -> Any:
    warp = partial(A.Affine, interpolation=cv2.INTER_CUBIC, fill=(124, 116, 104), p=1)
    factor, off = (0.19, 1.81), (0, 0)
    operations = [
        A.AutoContrast(p=1),
        A.Equalize(p=1),
        A.InvertImg(p=1),
        A.Posterize(1, p=1),
        A.Solarize((0.1, 0.1), p=1),
        A.Solarize((0.5, 0.5), p=1),
        A.ColorJitter((1, 1), (1, 1), factor, off, p=1),
        A.RandomBrightnessContrast(off, (-0.81, 0.81), p=1),
        A.RandomBrightnessContrast(off, (-0.81, 0.81), p=1),
        A.Sharpen(p=1),
        warp(rotate=(-27, 27)),
        warp(shear={"x": (-15, 15), "y": off}),
        warp(shear={"x": off, "y": (-15, 15)}),
        warp(translate_percent={"x": (-0.4, 0.4), "y": off}),
        warp(translate_percent={"x": off, "y": (-0.4, 0.4)}),
    ]
    return A.OneOf(operations, p=0.5)


def _view(side: int, scale: tuple[float, float], blur: float, solarize: float) -> list[Any]:
    colours = [A.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8), A.ToGray(p=0.2), A.GaussianBlur((9, 9), (0.1, 2), p=blur)]
    return [_crop(side, scale), A.HorizontalFlip(), *colours, *[A.Solarize((0.5, 0.5), p=solarize)] * bool(solarize)]


def _apply(views: list[Any], data: bytes) -> Any:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    images = [torch.from_numpy(np.ascontiguousarray(view(image=pixels)["image"])).permute(2, 0, 1) for view in views]
    return images if len(images) > 1 else images[0]


def _loader(job: Job, *views: list[Any]) -> Any:
    return webdataset.images(webdataset.shuffled(job), partial(_apply, list(map(A.Compose, views))), job)


def clip(job: Job) -> Any:
    return _loader(job, [_crop(SIDE, (0.9, 1))])


def deit(job: Job) -> Any:
    return _loader(job, [_crop(SIDE, (0.08, 1)), A.HorizontalFlip(), _rand_augment(), _rand_augment()])


def dino(job: Job) -> Any:
    return _loader(job, *(_view(*view) for view in DINO_VIEWS))
