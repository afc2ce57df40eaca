"""Who takes part, and the jobs that they are given.

A contender's module has a function for each recipe that it can run. The function takes a `Job` and returns
an iterable, each iteration of which is one whole pass over the data:

    raw         samples as dicts of bytes, in order
    train       shuffle, JPEG, antialiased random resized crop to 224, flip, batch: (images, labels)
    evaluate    JPEG, antialiased resize to 256, centre crop to 224, batch: (images, labels)
    own_map     like train, by the Pillow and torchvision code in transforms.py
    floats      like train, to float32 that is normalised by ImageNet's figures
    clip, deit  like train, with the augmentations in transforms.py
    dino        the same, with a list of ten views for the images
    small       shuffle, decode, batch: (json, txt, labels)

Images are a uint8 tensor of shape (N, 3, 224, 224), with whichever strides suit the loader.
A module with `convert(dataset, folder)` has its own format or index, which is made ahead and not timed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.data.dataset import Dataset

SIDE = 224
RESIZE = 256
STORED_SIDE = 256
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
AUGMENTED = ("clip", "deit", "dino")
# Each view's side, its share of the area, and the chances of blurring and of solarizing it.
DINO_VIEWS = [(SIDE, (0.32, 1), 1, 0), (SIDE, (0.32, 1), 0.1, 0.2), *[(96, (0.05, 0.32), 0.5, 0)] * 8]


@dataclass(frozen=True)
class Job:
    """One contender's work.

    Attributes:
        base: The URL that serves the dataset's folder, if it is not read from disk.
        window: The shuffle window, summed over all workers.
        converted: The folder that `convert` filled.
        take: Stop a pass of raw samples after so many.
    """

    recipe: str
    dataset: Dataset
    base: str = ""
    workers: int = 0
    window: int = 1000
    batch: int = 64
    converted: Path = Path()
    take: int | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def urls(self) -> list[str]:
        return [f"{self.base or self.dataset.folder}/{path.name}" for path in self.dataset.paths]

    @property
    def window_per_worker(self) -> int:
        return self.window // max(1, self.workers)


@dataclass(frozen=True)
class Contender:
    """`role` is "ours", "rival", "limit", or "special rival" for one that only some suites run.

    `variants` are options among which the trial picks the best.
    """

    module: str
    role: str = "rival"
    env: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    variants: tuple[dict[str, Any], ...] = ({},)
    converts: bool = False
    http: bool = True
    note: str = ""


class Passes:
    """Makes a generator function an iterable of many passes."""

    def __init__(self, one_pass: Callable[[], Iterator[Any]]) -> None:
        self._one_pass = one_pass

    def __iter__(self) -> Iterator[Any]:
        return self._one_pass()


_DECODERS = ({"decoder": "ffmpeg"}, {"decoder": "torchvision"})
_OWN_FORMAT = "own format; shuffles positions, so holds no window"

CONTENDERS = {
    "shardline": Contender("shardline", "ours", options={"index": False}),
    "shardline-indexed": Contender("shardline", "ours"),
    "shardline-to-device": Contender("shardline", "ours", options={"index": False}),
    "shardline-fused": Contender("shardline", "ours", options={"index": False, "fused": True}),
    "shardline-stored": Contender("shardline", "ours", options={"index": False}),
    "shardline-stored-whole": Contender("shardline", "ours", options={"index": False}),
    "shardline-mds": Contender("shardline_mds", "ours"),
    "shardline-files": Contender("shardline_files", "ours", converts=True),
    "shardline-dropin": Contender("dropin", "ours"),
    "webdataset": Contender("webdataset", env="webdataset", options={"decoder": "pillow"}),
    "webdataset-torchvision": Contender("webdataset", env="webdataset", options={"decoder": "torchvision"}),
    "dali": Contender("dali", env="dali", converts=True),
    "spdl": Contender("spdl", env="spdl", variants=_DECODERS),
    "litdata": Contender("litdata", env="litdata", converts=True, http=False, note=_OWN_FORMAT),
    "mosaic": Contender("mosaic", env="mosaic", converts=True, http=False, note=_OWN_FORMAT),
    "energon": Contender("energon", env="energon", converts=True, http=False),
    "zephon": Contender("zephon", "special rival", env="zephon"),
    "albumentations": Contender("albumentations", "special rival", env="albumentations"),
    "turboloader": Contender("turboloader", "special rival", env="turboloader", converts=True, http=False),
    "imagefolder": Contender(
        "loose_datasets", "special rival", converts=True, variants=({"decoder": "pillow"}, {"decoder": "torchvision"})
    ),
    "fsspec": Contender("loose_datasets", "special rival", converts=True),
    "fsspec-batches": Contender("loose_datasets", "special rival", converts=True, options={"batches": True}),
    "read": Contender("bare_read", "limit", note="limit: read() into one buffer, no parsing"),
    "download": Contender("bare_download", "limit", note="limit: 8 MB ranges, no parsing"),
    "entropy": Contender("entropy", "limit", note="limit: whole images from memory, at 1/8 scale in grey"),
}

IMAGE_LOADERS = ["shardline", *(name for name, entry in CONTENDERS.items() if entry.role == "rival")]
