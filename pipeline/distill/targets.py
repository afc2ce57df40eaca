"""From a teacher's top k to a distribution and a loss, on the student's device."""

from __future__ import annotations

from typing import Literal

import torch

from shardline.sources.errors import UsageError
from shardline.stages.base.arguments import check_choice


def _rest(indices: torch.Tensor, values: torch.Tensor, classes: int) -> torch.Tensor:
    """The probability of each class outside the top k."""
    if indices.shape != values.shape or not values.is_floating_point() or values.shape[-1] > classes:
        raise UsageError(
            f"Expected indices and then values, of one shape and at most {classes} a sample, but got "
            f"{indices.dtype} {tuple(indices.shape)} and {values.dtype} {tuple(values.shape)}."
        )
    others = classes - values.shape[-1]
    # Rounding to float16 can take the sum past 1.
    return (1 - values.float().sum(-1, keepdim=True)).clamp_min(0) * (1 / others if others else 0.0)


def dense(indices: torch.Tensor, values: torch.Tensor, classes: int) -> torch.Tensor:
    """The float32 distribution with these top k, and the remaining mass spread evenly over the other classes.

    >>> import torch
    >>> sl.distill.dense(torch.tensor([[2]]), torch.tensor([[0.5]]), 3).tolist()
    [[0.25, 0.25, 0.5]]
    """
    rest = _rest(indices, values, classes)
    return rest.expand(*rest.shape[:-1], classes).scatter(-1, indices.to(values.device).long(), values.float())


def loss(
    logits: torch.Tensor,
    indices: torch.Tensor,
    values: torch.Tensor,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> torch.Tensor:
    """The cross-entropy of a student's logits against `dense(indices, values, classes)`, which it never builds.

    It is computed in float32 on the device of `logits`, without waiting for it.

    >>> import torch
    >>> round(sl.distill.loss(torch.zeros(1, 4), torch.tensor([[2]]), torch.tensor([[0.5]])).item(), 3)
    1.386
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if logits.shape[:-1] != values.shape[:-1]:
        raise UsageError(f"The logits are {tuple(logits.shape)}, but the teacher's values {tuple(values.shape)}.")
    indices, values = indices.to(logits.device), values.to(logits.device)
    rest, logs = _rest(indices, values, logits.shape[-1]), logits.float().log_softmax(-1)
    losses = -((values.float() - rest) * logs.gather(-1, indices.long())).sum(-1) - rest[..., 0] * logs.sum(-1)
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()
