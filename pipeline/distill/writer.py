"""The loop in which a teacher's outputs are stored."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from shardline.distill.batches import keys_in, narrowed
from shardline.pipeline import Pipeline
from shardline.sources.errors import UsageError
from shardline.sources.hashing import digest
from shardline.sources.teacher import Facts, Recording, Store, TinyViTStore
from shardline.sources.teacher.parts import not_unique
from shardline.sources.teacher.store import as_store
from shardline.stages.base.arguments import check_count
from shardline.stages.base.stage import PipelineStage, walk
from shardline.stages.decode import Decode
from shardline.stages.distill import MixPairs, RecordTeacher
from shardline.stages.distill.tags import Key


class Writer:
    """Records one epoch: iterate over it on every rank, and `write` the teacher's outputs for each batch.

    It gives the pipeline's batches, less the samples that an earlier run committed and a batch's own repeats.
    So to resume a killed recording, run it again, on any world size. An epoch is whole once every rank has
    iterated to the end; until then it cannot be replayed.

    Args:
        store: A path, an fsspec URL or a `Store`.
        batches: A batched pipeline with `record` in it, or a DataLoader of one. The writer sets its epoch.
        k: How many of the likeliest classes to keep.
        commit_seconds: How often to commit, and so the most of the teacher's work that a kill can cost.

    >>> import torch
    >>> crop = sl.stages.Decode({"jpg": sl.image.random_resized_crop(16)})
    >>> batches = sl.shards("data/train-0000.tar").record(crop).batched(32)
    >>> with sl.distill.Writer("outputs", batches, epoch=0, k=5) as writer:
    ...     for batch in writer:
    ...         writer.write(batch["__key__"], batch["__seed__"], batch["jpg"].flatten(1).float())
    >>> next(iter(sl.shards("data/train-0000.tar").replay("outputs", crop).batched(8)))["__values__"].shape
    torch.Size([8, 5])
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        batches: Iterable[Any],
        *,
        epoch: int,
        k: int,
        commit_seconds: float = 60.0,
    ) -> None:
        check_count("The epoch", epoch, 0)
        check_count("k", k)
        pipeline = getattr(batches, "dataset", batches)
        if not isinstance(pipeline, Pipeline):
            raise UsageError(f"The writer takes a pipeline or a DataLoader of one, not a {type(pipeline).__name__}.")
        if isinstance(store, TinyViTStore):
            raise UsageError("TinyViT's format is only read. Record into a path, a URL or an sl.distill.Store.")
        driver = pipeline._progress.driver
        if not any(isinstance(stage, RecordTeacher) for stage in driver.runtime.stages):
            raise UsageError("The writer's pipeline has no .record(...), which gives samples their keys and seeds.")
        _refuse_late_decoding(pipeline.stages)
        self._batches, self._pipeline, self._epoch, self._k = batches, pipeline, int(epoch), int(k)
        state = driver.fresh(self._epoch)
        self._mix = next((repr(stage.mix) for stage in driver.runtime.stages if isinstance(stage, MixPairs)), "")
        self._order = ""
        if self._mix:
            reading = "; ".join(state.stages[: state.stages.index("Pair")])
            known = ", ".join(source[0] for source in state.sources)
            self._order = f"lanes={state.layout[1]}, seed={state.seed}, {reading}, knowing {known}"
        workers = getattr(batches, "num_workers", 0)
        plan = digest([state.seed, state.stages, state.sources, state.settings, state.layout, workers])
        self._owed: dict[str, Key] = {}
        self._recording = Recording(as_store(store), self._epoch, state.rank, state.layout[0], plan, commit_seconds)
        if facts := self._recording.facts:
            try:
                self._recording.expect(self._facts(facts.classes))
            except UsageError:
                self.close()
                raise

    def _facts(self, classes: int) -> Facts:
        return Facts(self._k, classes, self._mix, self._order)

    def __iter__(self) -> Iterator[Any]:
        if not self._recording.finished:
            # Leaving the epoch drops a loaded position: only a pass from the start shows that nothing is missing.
            self._pipeline.set_epoch(self._epoch + 1)
            self._pipeline.set_epoch(self._epoch)
            for batch in self._batches:
                keys = keys_in(batch)
                if rows := self._owe(keys):
                    yield batch if len(rows) == len(keys) else narrowed(batch, rows, len(keys))
        if self._owed:
            raise UsageError(
                f"The epoch is over, but {len(self._owed):,} samples were never written, such as "
                f"{next(iter(self._owed))!r}. Call write() for every batch, inside the loop."
            )
        self._recording.finish()

    def _owe(self, keys: Sequence[Key]) -> list[int]:
        """The rows of the samples that the teacher has yet to see, which `write` then expects."""
        seeds, checks = np.array([key.seed for key in keys]), np.array([key.checks for key in keys], np.uint32)
        rows, taken = [], set()
        for row in np.flatnonzero(self._recording.lacks(keys, seeds, checks)).tolist():
            key = keys[row]
            first = self._owed.setdefault(str(key), key)
            if (first.seed, first.checks) != (key.seed, key.checks):
                raise not_unique(key)
            if key not in taken:
                rows.append(row)
                taken.add(key)
        return rows

    def write(self, keys: Sequence[Any], seeds: Any, outputs: Any, *, probabilities: bool = False) -> None:
        """Keep the top k of the teacher's outputs for some samples that this writer gave.

        Args:
            outputs: Logits, of shape (samples, classes), on any device. Their softmax is what is stored.
            probabilities: The outputs are probabilities already.
        """
        try:
            outputs, seeds = torch.as_tensor(outputs).detach(), torch.as_tensor(seeds).tolist()
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(
                "write takes the keys, then their seeds, then a tensor of logits (a transformers model's .logits), "
                f"but got a {type(seeds).__name__} and a {type(outputs).__name__} after the keys: {error}"
            ) from error
        if outputs.dim() != 2 or not len(keys) == len(seeds) == len(outputs) or outputs.shape[1] < self._k:
            raise UsageError(
                f"Expected a key, a seed and at least k={self._k} classes for each sample, but got {len(keys)} keys, "
                f"{len(seeds)} seeds and outputs of shape {tuple(outputs.shape)}."
            )
        for key, seed in zip(keys, seeds):
            if str(key) not in self._owed or self._owed[str(key)].seed != seed:
                raise UsageError(
                    f"The writer awaits no key {key!r} with seed {seed}. Iterate over the writer, not the pipeline, "
                    "and write each sample once, with its own seed."
                )
        values, indices = (outputs.float() if probabilities else outputs.float().softmax(1)).topk(self._k)
        facts = self._facts(outputs.shape[1])
        records = np.empty(len(keys), facts.record)
        records["seed"], records["indices"] = seeds, indices.cpu().numpy()
        records["values"] = values.half().cpu().numpy()
        for row in np.flatnonzero(~((records["values"] >= 0) & (records["values"] <= 1)).all(1)).tolist():
            raise UsageError(
                f"The teacher's output for {keys[row]!r} is NaN, or no probability. Check the model, and pass "
                "probabilities=True only after a softmax."
            )
        checks = np.array([self._owed[str(key)].checks for key in keys], np.uint32).reshape(-1, facts.checks)
        self._recording.add(facts, keys, records, checks)
        for key in keys:
            self._owed.pop(str(key), None)

    def close(self) -> None:
        """Commit what was written. It does not make the epoch whole: only iterating to the end does."""
        self._recording.close()

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _refuse_late_decoding(stages: Sequence[PipelineStage]) -> None:
    """A crop after `record` is in no checksum, and its seed moves with its place in the pipeline."""
    recorded = False
    for stage in stages:
        if recorded and isinstance(stage, Decode):
            raise UsageError(
                f"{stage!r} follows record(), so a replay could not tell if its pixels are the teacher's. Make it "
                "part of the augmentation: .record(sl.stages.Decode({'jpg': decoder}))."
            )
        recorded = recorded or any(isinstance(inner, RecordTeacher) for inner in walk([stage]))
