"""The document boundaries of a whole batch, as variable-length attention kernels take them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardline.sources.errors import UsageError
from shardline.stages.base.buffers import Work
from shardline.stages.base.stage import SampleStage
from shardline.stages.text.fields import BOUNDS


@dataclass(frozen=True, eq=False, repr=False)
class Varlen(SampleStage):
    """Join the cumulative lengths of a batch's blocks. See `Pipeline.varlen`."""

    skippable = False

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        return [_joined(batch) for batch in values]


def _joined(batch: Any) -> dict[str, Any]:
    import torch

    if not isinstance(batch, Mapping) or getattr(batch.get(BOUNDS), "ndim", 0) != 2:
        raise UsageError("varlen needs batches of blocks. Put .pack(length, boundaries=True).batched(size) before it.")
    sizes = np.diff(np.asarray(batch[BOUNDS])).ravel()
    bounds = np.concatenate([[0], np.cumsum(sizes[sizes > 0])]).astype(np.int32)
    return {**batch, BOUNDS: torch.from_numpy(bounds), "max_seqlen": int(sizes.max(initial=0))}
