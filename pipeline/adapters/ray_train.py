"""Ray Train's `prepare_data_loader` reads ahead."""

from __future__ import annotations

from typing import ClassVar

from shardline.adapters.base import Adapter, held
from shardline.engine.progress import Progress


class RayTrain(Adapter):
    packages = ("ray.train",)
    relies_on: ClassVar = {"torch.train_loop_utils": ["_WrappedDataLoader.__iter__"]}

    def iterate(self, progress: Progress) -> None:
        if self.caller("torch.train_loop_utils", "__iter__") is not None:
            held[progress] = "Ray Train's prepare_data_loader"
