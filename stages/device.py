"""The stage that moves batches to the device. `engine.running.movers` does the moving."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from shardline.sources.errors import UsageError
from shardline.stages.base.stage import PipelineStage
from shardline.stages.distill.mixing import Mixup

if TYPE_CHECKING:
    import torch

Normalize = str | tuple[Sequence[float], Sequence[float]] | None

_STATISTICS = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "unit": ((0.0,), (1.0,)),
}


@dataclass(frozen=True, eq=False, repr=False)
class ToDevice(PipelineStage):
    """Move each batch to `device`. See `Pipeline.to_device`."""

    device: torch.device | str | int
    normalize: Normalize = None
    dtype: torch.dtype | None = None
    channels_last: bool = False
    images: Sequence[str | int] | None = None
    mix: Mixup | None = None

    level = "rank"

    def __post_init__(self) -> None:
        self.statistics()
        if self.mix is not None and (not isinstance(self.mix, Mixup) or self.mix.label is None):
            raise UsageError('mix takes the field or position of the labels, as in sl.distill.Mixup(label="cls").')

    @property
    def is_cpu(self) -> bool:
        """Whether the batches stay where they are."""
        return str(self.device).startswith("cpu")

    def statistics(self) -> tuple[Any, Any] | None:
        """The mean and the deviation of each channel, on a scale of 0 to 1."""
        if self.normalize is None:
            return None
        try:
            given = _STATISTICS[self.normalize] if isinstance(self.normalize, str) else self.normalize
            mean, deviation = np.broadcast_arrays(*(np.array(side, float).reshape(-1) for side in given))
        except (KeyError, TypeError, ValueError):
            mean = deviation = np.zeros(1)
        if not deviation.all():
            raise UsageError(f"normalize must be one of {list(_STATISTICS)} or (mean, std), not {self.normalize!r}.")
        return mean, deviation

    def signature(self) -> None:
        return None
