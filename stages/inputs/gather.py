"""Minibatches of tensors that are already in memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardline.sources.errors import UsageError
from shardline.sources.hashing import Numbers
from shardline.stages.base.buffers import BatchBuffers
from shardline.stages.base.items import Items
from shardline.stages.base.stage import PipelineStage
from shardline.stages.batch import Batch, Collate
from shardline.stages.collate import marked_as_padding


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Batch):
    """Turn each `size` indices into those rows of `ids`. The types of a dict are numbered on, one after another."""

    ids: Any = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.ids, Mapping):
            object.__setattr__(self, "ids", {kind: _tensor(ids, f"ids[{kind!r}]") for kind, ids in self.ids.items()})
        else:
            object.__setattr__(self, "ids", _tensor(self.ids, "ids"))

    def lengths(self) -> list[int]:
        """The number of rows of each type."""
        return [len(ids) for ids in (self.ids.values() if isinstance(self.ids, dict) else [self.ids])]

    def signature(self) -> str:
        return f"Gather({self.lengths()})"

    def parts(self) -> tuple[PipelineStage, ...]:
        return self, _Rows(self)

    def batch(self, members: Items, buffers: BatchBuffers | None) -> Any:
        rows = np.asarray(members.values, np.int64)
        if not isinstance(self.ids, dict):
            batch = _rows(self.ids, rows)
            return marked_as_padding(batch, _beside(batch, _padding(members))) if self.pad else batch
        batches, masks, start = {}, {}, 0
        padding = _padding(members)
        for kind, ids in self.ids.items():
            chosen = (rows >= start) & (rows < start + len(ids))
            batches[kind] = _rows(ids, rows[chosen] - start)
            if self.pad:
                masks[kind] = _beside(ids, padding[chosen])
            start += len(ids)
        return marked_as_padding(batches, masks) if self.pad else batches


class _Rows(Collate):
    # A pool would only add a copy, and its processes cannot reach the caller's device.
    pooled = False
    # One batch costs less than the engine spends on a task.
    gathers = True


def _tensor(ids: Any, name: str) -> Any:
    import torch

    try:
        tensor = torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} must be a tensor, an array or a list of numbers ({error}).") from None
    if not tensor.dim():
        raise UsageError(f"{name} is a single number. For the ids below it, pass torch.arange({tensor.item()}).")
    if tensor.dtype == torch.bool and tensor.dim() == 1:
        raise UsageError(f"{name} is a mask of booleans. For the ids that it marks, pass mask.nonzero().flatten().")
    return tensor


def _padding(members: Items) -> Any:
    """An index's label is a number, and that of a repeat is a tuple."""
    if isinstance(members.labels, np.ndarray):
        return np.zeros(len(members), bool)
    return np.array([isinstance(label, tuple) for label in members.labels], bool)


def _beside(tensor: Any, array: Any) -> Any:
    import torch

    return torch.from_numpy(array).to(tensor.device)


def _rows(ids: Any, rows: Numbers) -> Any:
    import torch

    if type(ids) is torch.Tensor and ids.is_cpu and ids.dtype in (torch.int64, torch.int32) and ids.is_contiguous():
        return torch.from_numpy(ids.numpy().take(rows, axis=0))  # For a few rows, NumPy's is the faster.
    return ids.index_select(0, _beside(ids, rows))
