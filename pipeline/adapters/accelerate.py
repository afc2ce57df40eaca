"""Accelerate's DataLoaders divide an iterable among the ranks again, read ahead, and set the epoch themselves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

from torch.utils.data import get_worker_info

from shardline.adapters.base import USE_DIRECTLY, Adapter, held
from shardline.engine.progress import Progress, raising
from shardline.sources.errors import StateError, UsageError

_WRAPPERS = ("DataLoaderDispatcher", "DataLoaderShard", "IterableDatasetShard")


class Accelerate(Adapter):
    packages = ("accelerate",)
    relies_on: ClassVar = {"data_loader": [f"{name}.__iter__" for name in _WRAPPERS]}

    def _wrapper(self) -> Any:
        wrapper = self.caller("data_loader", "__iter__")
        return wrapper if type(wrapper).__name__ in _WRAPPERS else None

    def divides(self) -> bool:
        """Whether the caller is being read by a wrapper that divides it among ranks."""
        if (wrapper := self._wrapper()) is None:
            return False
        # The dispatcher has the number in its state, the shard wrapper itself, and the shard loader in that wrapper.
        holders = (wrapper, getattr(wrapper, "state", None), wrapper.dataset)
        return any(getattr(holder, "num_processes", 1) > 1 for holder in holders)

    def _refusal(self, progress: Progress, epoch: int | None = None) -> Exception | None:
        if self.divides() and (ranks := progress.assembly.ranks.find()[1].world_size) > 1:
            return UsageError(
                f"The pipeline gives each of {ranks} ranks its share, and Accelerate's DataLoader divides a share "
                f"again, so only 1 sample in {ranks} would arrive. {USE_DIRECTLY} Or let Accelerate do the dividing, "
                "as an eval_dataset must, with .split_by_rank(False)."
            )
        loaded, stateful = progress.loaded, getattr(self._wrapper(), "use_stateful_dataloader", False)
        overruled = loaded is not None and (loaded.begun or epoch not in (None, loaded.epoch))
        if self._wrapper() is not None and (overruled or stateful):
            return StateError(
                "Accelerate's DataLoader sets the epoch from its own count and reads ahead, so it cannot resume a "
                f"pipeline from a state. {USE_DIRECTLY} Save it with accelerator.register_for_checkpointing(pipeline)."
            )
        return None

    def iterate(self, progress: Progress) -> Iterator[Any] | None:
        error = self._refusal(progress)
        if get_worker_info() is not None:
            return raising(error) if isinstance(error, UsageError) else None
        if error:
            raise error
        if self._wrapper() is None:
            return None
        held.setdefault(progress, "Accelerate's DataLoader")
        return progress.iterate()

    def set_epoch(self, progress: Progress, epoch: int) -> bool:
        # Accelerate calls this in the training process of every rank, so all raise, with any workers.
        if error := self._refusal(progress, epoch):
            raise error
        return False
