"""The fluent methods that record a teacher's outputs and replay them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

from shardline.fluent.chain import Chain
from shardline.sources.errors import UsageError
from shardline.sources.teacher.store import Store, as_store
from shardline.stages.base.arguments import OnError, brief
from shardline.stages.base.stage import PipelineStage, SampleStage
from shardline.stages.distill import MixPairs, Mixup, Pair, RecordTeacher, ReplayTeacher

Self = TypeVar("Self", bound="DistillMethods")


class DistillMethods(Chain):
    """Part of `Pipeline`."""

    def record(
        self: Self,
        *augmentation: SampleStage | Callable[[Any], Any],
        mix: Mixup | None = None,
        on_error: OnError | None = None,
    ) -> Self:
        """Augment each sample for a teacher, under an int32 seed that `sl.distill.Writer` stores.

        A dict gains "__key__" and "__seed__". Anything else becomes a tuple that ends in the key and the seed.

        Args:
            augmentation: Functions of a sample, and per-sample stages such as `sl.stages.Decode`: all that
                is random. The `__getitem__` of an `sl.dataset` counts as part of it.
            mix: Then apply Mixup or CutMix to the neighbours in each lane.

        >>> crop = sl.stages.Decode({"jpg": sl.image.random_resized_crop(16)})
        >>> sample = next(iter(sl.shards("data/train-0000.tar").record(crop)))
        >>> sample["__key__"], 0 <= sample["__seed__"] < 2**31
        ('000000', True)
        """
        return self.compose(*_mixing(RecordTeacher(augmentation, on_error=on_error), mix))

    def replay(
        self: Self,
        store: Store | str | os.PathLike[str],
        *augmentation: SampleStage | Callable[[Any], Any],
        cycle: int | None = None,
        mix: Mixup | None = None,
        check: bool = True,
        on_error: OnError | None = None,
    ) -> Self:
        """Augment each sample as the teacher saw it in this epoch, and add the teacher's top k.

        A dict gains "__indices__" (int64), "__values__" (float16 probabilities, the largest first) and
        "__seed__". Anything else becomes a tuple that ends in those three. A missing key or epoch, or pixels
        that differ from the teacher's, raise `UsageError` whatever `on_error` says.

        Args:
            store: A path or URL, an `sl.distill.Store` or an `sl.distill.TinyViTStore`.
            augmentation: As it was given to `record`.
            cycle: Replay the recorded epoch `epoch % cycle`.
            mix: As it was given to `record`. The source's `seed` and `lanes` and the shuffle must then be
                those of the recording too.
            check: Compare each augmented sample with the checksum of what the teacher saw.
        """
        text = "" if mix is None else repr(mix)
        stage = ReplayTeacher(augmentation, as_store(store), cycle=cycle, check=check, mix=text, on_error=on_error)
        return self.compose(*_mixing(stage, mix))


def _mixing(stage: RecordTeacher | ReplayTeacher, mix: Mixup | None) -> list[PipelineStage]:
    if not isinstance(mix, Mixup | None):
        raise UsageError(f"mix takes an sl.distill.Mixup(...), not {brief(mix)}.")
    return [stage] if mix is None else [stage, Pair(stage), MixPairs(mix, stage)]
