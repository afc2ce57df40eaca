"""Adapters for training frameworks. Most of them take a pipeline as it is, and need none."""

import importlib
from typing import TYPE_CHECKING, Any

from shardline.trainers.all_ranks import AllRanks

if TYPE_CHECKING:
    from shardline.trainers.hugging_face import HFTrainer
    from shardline.trainers.packed import packed_inputs

__all__ = ["AllRanks", "HFTrainer", "packed_inputs"]
_HOMES = {"HFTrainer": "hugging_face", "packed_inputs": "packed"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
