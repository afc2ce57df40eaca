"""transformers' `Trainer`, reading a pipeline directly."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from shardline.pipeline import Pipeline
from shardline.sources.errors import StateError
from shardline.sources.extras import require
from shardline.stages.base.stage import walk
from shardline.stages.batch import gives_batches
from shardline.stages.text.fields import BOUNDS, MASK, POSITIONS, TOKENS
from shardline.stages.text.packing import Packing
from shardline.trainers.all_ranks import AllRanks
from shardline.trainers.packed import transformer_in, with_boundaries, with_masked_labels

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

    Blocks from `pack(boundaries=True)` reach a transformers model as `packed_inputs` gives them.

    It combines with subclasses of `Trainer`: `class Mine(sl.trainers.HFTrainer, Seq2SeqTrainer)`.
    """

    _batches: _Batches | None = None

    def get_train_dataloader(self) -> Any:
        """This rank's batches."""
        pipeline, self._batches = self.train_dataset, None
        if not isinstance(pipeline, Pipeline):
            return super().get_train_dataloader()
        if not gives_batches(pipeline.stages):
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

    def _get_collator_with_removed_columns(self, *args: Any, **kwargs: Any) -> Any:
        collate = super()._get_collator_with_removed_columns(*args, **kwargs)
        return partial(_keeping_boundaries, collate) if self._needs_boundaries() else collate

    def _needs_boundaries(self) -> bool:
        """False for a model of the user's own, and for one that reads `cu_seqlens` itself."""
        inner = transformer_in(self.model)
        return inner is not None and BOUNDS not in inspect.signature(self.model.forward).parameters

    def _is_packed(self, batch: Any, source: Any = None) -> bool:
        """Whether the batch holds blocks with boundaries, and no mask that the user has made for them."""
        stages = walk(source.stages) if isinstance(source, Pipeline) else []
        return (
            isinstance(batch, Mapping)
            and (BOUNDS in batch or any(isinstance(stage, Packing) and stage.boundaries for stage in stages))
            and getattr(batch.get(MASK), "ndim", 2) == 2
            and "cu_seq_lens_q" not in batch
            and self._needs_boundaries()
        )

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        """Labels are masked here, before `Trainer` counts them to scale the loss."""
        batches = (
            with_masked_labels(batch, self.model_wrapped) if self._is_packed(batch, self.train_dataset) else batch
            for batch in epoch_iterator
        )
        return super().get_batch_samples(batches, *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s, with packed documents kept apart."""
        if not self._is_packed(inputs, self.train_dataset):
            return super().training_step(model, inputs, *args, **kwargs)
        with _documents_apart(model, inputs):
            return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s, with packed documents kept apart."""
        if not self._is_packed(inputs):
            return super().prediction_step(model, inputs, *args, **kwargs)
        inputs = with_masked_labels(inputs, model)
        with _documents_apart(model, inputs):
            return super().prediction_step(model, inputs, *args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._batches is not None:
            self.state.stateful_callbacks[_KEY] = self._batches.state_dict()
        super()._save_checkpoint(*args, **kwargs)


def _keeping_boundaries(collate: Any, samples: list[Any]) -> Any:
    """Collate, and put back what `Trainer` or the collator has dropped or rewritten of the blocks' boundaries."""
    batch = collate(samples)
    if isinstance(batch, Mapping) and all(
        isinstance(each, Mapping) and {BOUNDS, POSITIONS} <= each.keys() for each in samples
    ):
        tokens = batch.get(TOKENS)
        batch = {**batch, BOUNDS: torch.from_numpy(np.concatenate([each[BOUNDS][None] for each in samples]))}
        for name in (POSITIONS, MASK):
            if name == POSITIONS or (name not in batch and all(name in each for each in samples)):
                column = torch.from_numpy(np.stack([each[name] for each in samples]))
                if isinstance(tokens, torch.Tensor) and tokens.numel() == column.numel():
                    batch[name] = column.reshape(tokens.shape)
    return batch


@contextmanager
def _documents_apart(model: Any, batch: Mapping[str, Any]) -> Iterator[None]:
    """Change the model's arguments as it is called, so that a subclass's `compute_loss` still gets the whole batch."""
    shape = with_boundaries(batch, model)[POSITIONS].shape  # Any trial of the model is made before the hook is set.

    def hook(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tokens = args[0] if args else kwargs.get(TOKENS, kwargs.get("inputs_embeds"))
        if not isinstance(tokens, torch.Tensor) or getattr(kwargs.get(MASK), "ndim", 2) != 2:
            return None
        if POSITIONS not in kwargs and tokens.shape[:2] == shape:
            kwargs = {**kwargs, POSITIONS: batch[POSITIONS].to(tokens.device)}
        return args, with_boundaries(kwargs, model)

    with model.register_forward_pre_hook(hook, with_kwargs=True):
        yield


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
