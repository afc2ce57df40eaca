"""transformers' `Trainer`, reading a pipeline directly."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from shardline.pipeline import Pipeline, assembly_of
from shardline.sources.errors import ShardlineWarning, StateError, UsageError
from shardline.sources.extras import require
from shardline.stages.base.stage import walk
from shardline.stages.batch import Batch, gives_batches
from shardline.stages.epochs import EndTogether
from shardline.stages.text.fields import BOUNDS, MASK, POSITIONS, TOKENS
from shardline.stages.text.packing import Packing
from shardline.trainers.all_ranks import AllRanks
from shardline.trainers.packed import OURS, is_transformer, transformer_in, with_boundaries, with_masked_labels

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
    _evaluated: Any = None

    def get_train_dataloader(self) -> Any:
        """This rank's batches."""
        pipeline, self._batches = self.train_dataset, None
        if not isinstance(pipeline, Pipeline):
            return super().get_train_dataloader()
        if not gives_batches(pipeline.stages):
            collate = self._get_collator_with_removed_columns(self.data_collator, description="Training")
            drop_last = self.args.dataloader_drop_last
            pipeline = _batched(pipeline, Batch(self._train_batch_size, collate=collate, drop_last=drop_last))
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

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """`Trainer`'s."""
        named = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        self._evaluated = _unbatched(self.eval_dataset if named is None else named, self.data_collator)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """`Trainer`'s."""
        self._evaluated = _unbatched(test_dataset, self.data_collator)
        return super().get_test_dataloader(test_dataset)

    def _is_packed(self, batch: Any, source: Any) -> bool:
        """Whether the batch holds blocks with boundaries, and no mask that the user has made for them."""
        return (
            isinstance(batch, Mapping)
            and getattr(batch.get(MASK), "ndim", 2) == 2
            and "cu_seq_lens_q" not in batch
            and self._needs_boundaries()
            and (BOUNDS in batch or _has_boundaries(source) or _warn_of_restarts(batch, source))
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
        with _documents_apart(model, self.model, inputs):
            return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s, with packed documents kept apart."""
        if not self._is_packed(inputs, self._evaluated):
            return super().prediction_step(model, inputs, *args, **kwargs)
        inputs = with_masked_labels(inputs, model)
        with _documents_apart(model, self.model, inputs):
            return super().prediction_step(model, inputs, *args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._batches is not None:
            self.state.stateful_callbacks[_KEY] = self._batches.state_dict()
        super()._save_checkpoint(*args, **kwargs)


def _batched(pipeline: Pipeline, batch: Batch) -> Pipeline:
    """The pipeline with `batch` as its last stage, or before `end_together`, which must see the steps."""
    stages = assembly_of(pipeline).given
    at = next((number for number, stage in enumerate(stages) if isinstance(stage, EndTogether)), None)
    if at is None:
        return pipeline.compose(batch)
    batched = Pipeline(*stages[:at], batch, *stages[at:])
    batched.set_epoch(pipeline.epoch)
    return batched


def _keeping_boundaries(collate: Any, samples: list[Any]) -> Any:
    """Collate, and put back what `Trainer` or the collator has dropped or rewritten of the blocks' boundaries."""
    batch = collate(samples)
    if not isinstance(batch, Mapping) or not all(isinstance(each, Mapping) and BOUNDS in each for each in samples):
        return batch
    batch, tokens = {**batch, BOUNDS: _column(samples, BOUNDS)}, batch.get(TOKENS)
    for name in (POSITIONS, *[MASK] * (MASK not in batch)):
        if all(name in each for each in samples) and isinstance(tokens, torch.Tensor):
            column = _column(samples, name)
            batch |= {name: column.reshape(tokens.shape)} if tokens.numel() == column.numel() else {}
    return batch


def _column(samples: list[Any], name: str) -> torch.Tensor:
    return torch.from_numpy(np.stack([each[name] for each in samples]))


def _warn_of_restarts(batch: Mapping[str, Any], source: Any) -> bool:
    """Position ids that begin again within a row may be those of stored blocks, or the user's own device."""
    positions, mask = batch.get(POSITIONS), batch.get(MASK)
    if isinstance(source, Pipeline) and isinstance(positions, torch.Tensor) and positions.dim() == 2:
        real = mask != 0 if isinstance(mask, torch.Tensor) and mask.shape == positions.shape else positions >= 0
        if ((positions[:, 1:] == 0) & real[:, 1:] & real[:, :-1]).any():
            message = (
                f"{POSITIONS} begin again within a row, but the batch has no {BOUNDS}, so the parts attend to each "
                f"other. If these are packed blocks, keep that field too, under the name {BOUNDS!r}."
            )
            warnings.warn(message, ShardlineWarning, stacklevel=1)
    return False


def _unbatched(dataset: Any, collator: Any) -> Any:
    """A collator of the user's may well take batches."""
    stacks = getattr(collator, "__module__", "").startswith("transformers.")
    if stacks and isinstance(dataset, Pipeline) and gives_batches(dataset.stages):
        raise UsageError("Trainer batches what it evaluates, so give it the pipeline without batched() or bucket().")
    return dataset


def _has_boundaries(dataset: Any) -> bool:
    stages = walk(dataset.stages) if isinstance(dataset, Pipeline) else []
    return any(isinstance(stage, Packing) and stage.boundaries for stage in stages)


def _accepted(module: Any, arguments: dict[str, Any], optional: Iterable[str]) -> dict[str, Any]:
    """The arguments, less those of the `optional` ones that the module would refuse."""
    known = inspect.signature(module.forward).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in known or name not in optional}


@contextmanager
def _documents_apart(model: Any, own: Any, batch: Mapping[str, Any]) -> Iterator[None]:
    """Change the arguments as each transformers module is called, however the user's `compute_loss` gets there.

    `model` is the user's `own`, in the wrappers that `Trainer` has put around it.
    """
    positions, told = with_boundaries(batch, model)[POSITIONS], []
    # Each module's whole model, such as a student or its teacher. They are tried before the hooks are set.
    wholes, refusals = dict[Any, Any](), dict[Any, Exception]()
    for outer in (module for module in model.modules() if is_transformer(module) and module not in wholes):
        whole = outer if wholes else model
        wholes |= dict.fromkeys(filter(is_transformer, outer.modules()), whole)
        try:
            with_boundaries(batch, whole)
        except Exception as error:  # It may never be given the blocks.
            refusals[whole] = error

    def tell(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = [*args[:1], kwargs.get(TOKENS), kwargs.get("inputs_embeds")]
        tokens = next((each for each in given if isinstance(each, torch.Tensor)), None)
        mine = positions if kwargs.get(POSITIONS) is None else kwargs[POSITIONS]
        if getattr(kwargs.get(MASK), "ndim", 2) == 2 and len(args) < 2:
            if tokens is None or tokens.shape[:2] != mine.shape:
                return None
            if wholes[module] in refusals:
                raise refusals[wholes[module]]
            changed = with_boundaries({**kwargs, POSITIONS: mine.to(tokens.device)}, wholes[module])
            kwargs = _accepted(module, changed, changed.keys() - kwargs.keys())
        told.append(len(args) < 2)
        return args, kwargs

    def tidy(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, _accepted(own, kwargs, (*OURS, POSITIONS))

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(tidy, with_kwargs=True))
        for module in wholes:
            hooks.enter_context(module.register_forward_pre_hook(tell, with_kwargs=True))
        yield
    if not any(told):
        raise UsageError(
            "HFTrainer could not tell the model where the packed documents begin, so they attended to each other. "
            f"In compute_loss, call the model with keywords, and pass {POSITIONS} cut as the tokens are."
        )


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
