"""transformers' plain `Trainer` stops at a DataLoader's `len()`."""

from __future__ import annotations

from typing import ClassVar

from shardline.adapters.base import Adapter, check_batches_fit_length


class Transformers(Adapter):
    packages = ("transformers",)
    relies_on: ClassVar = {"trainer": ["Trainer.set_initial_training_values"]}

    def check_length(self, length: int, total: int | None, ranks: int) -> None:
        if self.caller("trainer", "set_initial_training_values") is not None:
            check_batches_fit_length(self.callers.loader, length)
