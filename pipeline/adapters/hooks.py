"""What `Pipeline` calls. Each function lets the adapters of the frameworks on the stack act first."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from shardline.adapters.accelerate import Accelerate
from shardline.adapters.base import USE_DIRECTLY, Adapter, Callers, forget_other_epoch, held
from shardline.adapters.lightning import Lightning
from shardline.adapters.ray_train import RayTrain
from shardline.adapters.transformers import Transformers
from shardline.engine.progress import Progress
from shardline.engine.state import State
from shardline.sources.errors import StateError


def _adapters() -> list[Adapter]:
    callers, kinds = Callers(), (RayTrain, Accelerate, Lightning, Transformers)
    return [kind(package, callers) for kind in kinds for package in kind.packages if callers.include(package)]


def _first(hook: str, *arguments: Any) -> Any:
    """Call a hook of each adapter, until one gives something."""
    for adapter in _adapters():
        with adapter.relying():
            if result := getattr(adapter, hook)(*arguments):
                return result
    return None


def iterate(progress: Progress) -> Iterator[Any]:
    """A new pass."""
    held.pop(progress, None)
    return _first("iterate", progress) or progress.iterate()


def state(progress: Progress) -> State:
    """What the training step has received, which is less than a framework that reads ahead has."""
    step = held.get(progress) if get_worker_info() is None else None
    if isinstance(step, str):
        raise StateError(f"{step} reads ahead, so a resume from this state would skip samples. {USE_DIRECTLY}")
    return step or progress.state()


def load(progress: Progress, saved: State, strict: bool = True) -> None:
    """Go on from `saved`."""
    held.pop(progress, None)
    progress.load(saved, strict)


def set_epoch(progress: Progress, epoch: int) -> None:
    """Set the epoch."""
    forget_other_epoch(progress, epoch)
    if not _first("set_epoch", progress, epoch):
        progress.set_epoch(epoch)


def before_length(progress: Progress) -> None:
    """Call first in `len()`."""
    if get_worker_info() is None:
        _first("before_length", progress)


def checked_length(length: int, total: int | None = None, ranks: int = 1) -> int:
    """`length`, unless a framework would make too few batches of it, or unequal steps."""
    _first("check_length", length, total, ranks)
    return length


def accelerate_divides() -> bool:
    """Whether the caller is being read by a DataLoader of Accelerate's that divides it among ranks."""
    return any(isinstance(adapter, Accelerate) and adapter.divides() for adapter in _adapters())
