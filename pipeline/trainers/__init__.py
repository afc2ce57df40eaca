"""Adapters for training frameworks. Most of them take a pipeline as it is, and need neither."""

from typing import TYPE_CHECKING, Any

from shardline.trainers.all_ranks import AllRanks

if TYPE_CHECKING:
    from shardline.trainers.hugging_face import HFTrainer

__all__ = ["AllRanks", "HFTrainer"]


def __getattr__(name: str) -> Any:
    if name != "HFTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from shardline.trainers.hugging_face import HFTrainer

    return HFTrainer
