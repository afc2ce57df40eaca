"""transformers' `Trainer`, reading a pipeline directly."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shardline.pipeline import Pipeline
from shardline.sources.errors import StateError
from shardline.sources.extras import require
from shardline.stages.batch import Collating, Unbatch
from shardline.trainers.all_ranks import AllRanks

if TYPE_CHECKING:
    Trainer = Any
else:
    Trainer = require("transformers", "transformers").Trainer

_KEY = "shardline"


class HFTrainer(Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose `train_dataset` may be a pipeline.

    Each rank reads its own share, the position is saved in `trainer_state.json`, and a resume goes straight
    to it. A pipeline of samples is batched by `per_device_train_batch_size` and the data collator. One that
    makes batches itself is used as it is. The `dataloader_*` arguments do not apply, but for `dataloader_drop_last`.

    It combines with subclasses of `Trainer`: `class Mine(sl.trainers.HFTrainer, Seq2SeqTrainer)`.
    """

    _batches: _Batches | None = None

    def get_train_dataloader(self) -> Any:
        """This rank's batches."""
        pipeline, self._batches = self.train_dataset, None
        if not isinstance(pipeline, Pipeline):
            return super().get_train_dataloader()
        grouping = [stage for stage in pipeline.stages if isinstance(stage, (Collating, Unbatch))]
        if not grouping or isinstance(grouping[-1], Unbatch):
            collate = self._get_collator_with_removed_columns(self.data_collator, description="Training")
            drop_last = self.args.dataloader_drop_last
            pipeline = pipeline.batched(self._train_batch_size, collate=collate, drop_last=drop_last)
        self._batches = _Batches(pipeline, self)
        return self._batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The same batches: they go on from the saved position, so there is nothing to read and discard."""
        if not isinstance(dataloader, _Batches):
            return super().get_resumed_dataloader(dataloader, num_batches)
        if _KEY not in self.state.stateful_callbacks:
            raise StateError(
                "The checkpoint is from the middle of an epoch, and has no pipeline's position in it. Pass "
                "ignore_data_skip=True to start that epoch afresh."
            )
        return dataloader

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._batches is not None:
            self.state.stateful_callbacks[_KEY] = self._batches.state_dict()
        super()._save_checkpoint(*args, **kwargs)


class _Batches:
    """What `Trainer` takes for a DataLoader."""

    def __init__(self, pipeline: Pipeline, trainer: HFTrainer) -> None:
        self._ranks, self._trainer, self._begun = AllRanks(pipeline), trainer, False

    def __iter__(self) -> Iterator[Any]:
        return iter(self._ranks)

    def __len__(self) -> int:
        return len(self._ranks)

    def _updates(self) -> int | None:
        """Optimizer steps in an epoch, if that is known."""
        try:
            return -(-len(self) // int(self._trainer.args.gradient_accumulation_steps))
        except TypeError:
            return None

    def state_dict(self) -> dict[str, Any]:
        return self._ranks.state_dict() | {"updates": self._updates()}

    def set_epoch(self, epoch: int) -> None:
        saved = self._trainer.state.stateful_callbacks.get(_KEY)
        if saved and not self._begun and not self._trainer.args.ignore_data_skip:
            self._resume(saved)
        self._begun = True
        # Without a length, Trainer counts epochs from 0 after every resume, so the pipeline keeps the count.
        if self._updates() is not None:
            self._ranks.set_epoch(epoch)

    def _resume(self, saved: dict[str, Any]) -> None:
        if saved.get("updates") != self._updates():
            raise StateError(
                f"An epoch had {saved.get('updates')} optimizer steps at the checkpoint and has {self._updates()} "
                "now. Trainer finds its place from that number, so it would cut the epoch short. Keep the total "
                "batch size, or pass ignore_data_skip=True to start an epoch afresh."
            )
        self._ranks.load_state_dict(saved)
