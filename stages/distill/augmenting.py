"""The two stages that run an augmentation under a stored seed: one for the teacher, one for its students."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import UsageError
from shardline.sources.hashing import spread
from shardline.sources.teacher.store import Records, Store, open_epoch
from shardline.stages.base.arguments import brief, check_count
from shardline.stages.base.buffers import Work
from shardline.stages.base.items import Items, describe
from shardline.stages.base.randomness import current_scope
from shardline.stages.base.stage import PipelineStage, SampleStage
from shardline.stages.distill.checksum import checksum
from shardline.stages.distill.tags import Key, Tag, shards_and_keys, tag_of, widened
from shardline.stages.samples import Map

Augmentation = Sequence[SampleStage | Callable[[Any], Any]]

# The engine numbers the stages' seeds from 0, and an earlier stage must not share its numbers with one of these.
_FIRST_SEED_INDEX = 1 << 32


@dataclass(frozen=True, eq=False, repr=False)
class Augmenting(SampleStage):
    """Runs stages as one, seeded by the stored seed and their place in `augmentation`, and nothing else."""

    augmentation: Augmentation
    _stages: list[SampleStage] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for given in self.augmentation:
            stage = Map(given) if callable(given) and not isinstance(given, (PipelineStage, Decoder)) else given
            if not isinstance(stage, SampleStage) or stage.many:
                raise UsageError(
                    f"An augmentation is made of functions and stages that turn one sample into another, not "
                    f"{brief(given)}. A decoder goes into a stage: sl.stages.Decode({{'jpg': decoder}})."
                )
            if stage.on_error is not None:
                raise UsageError(f"Pass on_error to record() or replay(), not to {stage!r} within it.")
            self._stages.append(stage)

    @property
    def runs_user_code(self) -> bool:
        return any(stage.runs_user_code for stage in self._stages)

    @property
    def holds_gil(self) -> bool:
        return any(stage.holds_gil for stage in self._stages)

    @property
    def reads_images(self) -> bool:
        return any(stage.reads_images for stage in self._stages)  # A checksum can be taken of a row.

    def chosen_decoders(self) -> Mapping[str, Decoder]:
        return {name: decoder for stage in self._stages for name, decoder in stage.chosen_decoders().items()}

    def augment(self, values: list[Any], tags: list[Tag], work: Work) -> list[Any]:
        """The values after the augmentation."""
        seeds = widened(tags)
        for index, stage in enumerate(self._stages, _FIRST_SEED_INDEX):
            own = spread(seeds, index)
            if stage.runs_user_code:  # The engine then gives one value at a time, in its scope.
                current_scope().reseed(int(own[0]))
                values = [stage.apply(values[0])]
            else:
                values = stage.apply_all(values, work._replace(seeds=own, call=(work.call, index)))
        return values


def _extended(value: Any, names: tuple[str, ...], extras: tuple[Any, ...]) -> Any:
    if isinstance(value, tuple):
        return (*value, *extras)
    return {**value, **dict(zip(names, extras))} if isinstance(value, Mapping) else (value, *extras)


@dataclass(frozen=True, eq=False, repr=False)
class RecordTeacher(Augmenting):
    """Augment each sample under an int32 seed, and add its key and that seed. See `Pipeline.record`."""

    def tags(self, items: Items) -> list[Tag]:
        """The tag of each item."""
        seeds = (items.seeds >> np.uint64(33)).tolist()
        return [Tag(shard, key, seed) for (shard, key), seed in zip(shards_and_keys(items), seeds)]

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        tags = list(map(tag_of, work.labels))
        return [
            _extended(value, ("__key__", "__seed__"), (Key.of(tag, (checksum(value, tag.seed),)), tag.seed))
            for value, tag in zip(self.augment(values, tags, work), tags)
        ]


@dataclass(frozen=True, eq=False, repr=False)
class ReplayTeacher(Augmenting):
    """Augment each sample as the teacher saw it, and add the teacher's top k. See `Pipeline.replay`.

    `mix` is the text of the `Mixup` that later stages apply, if they do.
    """

    store: Store
    cycle: int | None = field(default=None, kw_only=True)
    check: bool = field(default=True, kw_only=True)
    mix: str = field(default="", kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("cycle", 1 if self.cycle is None else self.cycle)

    def records(self, epoch: int) -> Records:
        """Open the records of a recorded epoch."""
        records = open_epoch(self.store, epoch)
        if records.facts.mix != self.mix:
            raise UsageError(
                f"{records.name} was recorded with mix={records.facts.mix or None}, and this replay has "
                f"mix={self.mix or None}. They must be the same. (TinyViT's stores do not hold their pairs.)"
            )
        return records

    def tags(self, records: Records, order: str, items: Items) -> list[Tag]:
        """The tag of each item. `order` says how they are being read, for a message."""
        labels = shards_and_keys(items)
        unpaired = (
            f"Pairs are neighbours in a lane, so read as the recording of {records.name} did: {records.facts.order}. "
            f"Here {order}. Without counts, the DataLoader's workers must match too."
        )
        found, rows, checks = records.look_up([key for _, key in labels])
        kind, data, size = records.facts.record, rows.tobytes(), rows.shape[1]
        if not self.check:
            checks[:, ::2] = 0  # The partner's is of its key, not of pixels.
        seeds = np.frombuffer(data, kind)["seed"].tolist()
        tags = [
            Tag(shard, key, seed, data[at : at + size], kind, sums, unpaired=unpaired)
            for (shard, key), seed, at, sums in zip(labels, seeds, range(0, len(data), size), checks.tolist())
        ]
        for number in np.flatnonzero(~found).tolist():
            message = f"{records.name} has no record for {describe(labels[number])}. {records.hint}"
            tags[number] = tags[number]._replace(missing=message)
        return tags

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        tags = list(map(tag_of, work.labels))
        for tag in tags:
            if tag.missing:
                raise UsageError(tag.missing)
        values = self.augment(values, tags, work)
        for value, tag in zip(values, tags):
            if tag.checks[0] and checksum(value, tag.seed) != tag.checks[0]:
                raise self.changed(tag)
        records = np.frombuffer(b"".join([tag.record for tag in tags]), tags[0].kind)
        extras = zip(records["indices"].astype(np.int64), records["values"].copy(), [tag.seed for tag in tags])
        return [_extended(value, ("__indices__", "__values__", "__seed__"), top) for value, top in zip(values, extras)]

    def changed(self, tag: Tag) -> UsageError:
        """The error for a sample whose checksum is not the stored one."""
        return UsageError(
            f"The pixels of {describe(tag)} are not those that the teacher saw for {self.store!r}. The augmentation "
            "has changed since the recording, or is random before replay() or on threads; or the key is not unique "
            "and names another sample. If only rounding differs, as it may on another processor, pass check=False."
        )
