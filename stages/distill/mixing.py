"""Mixup and CutMix of the neighbours in a lane, which follow from the two stored seeds of a pair."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import UsageError
from shardline.sources.hashing import derive
from shardline.stages.base.buffers import Work
from shardline.stages.base.items import Items, as_list, describe
from shardline.stages.base.stage import Reordering, SampleStage
from shardline.stages.distill.augmenting import RecordTeacher, ReplayTeacher
from shardline.stages.distill.checksum import checksum
from shardline.stages.distill.tags import Key, Tag, tag_of


def partner_check(key: object) -> int:
    """What is stored of a sample's partner."""
    return checksum(str(key), 0)


@dataclass(frozen=True, eq=False, repr=False)
class Pair(Reordering):
    """Turn samples 2j and 2j + 1 of each lane into (a, b) and (b, a). An odd one out is its own partner.

    It follows `augmented`. After a replay it reads in the order of the recorded epoch, and checks each pair.
    """

    augmented: RecordTeacher | ReplayTeacher

    def __post_init__(self) -> None:
        object.__setattr__(self, "window", 32)

    def __repr__(self) -> str:
        return "Pair()"

    def signature(self) -> str:
        return "Pair"

    def arrange(self, window: Items, seed: int) -> Items:
        values, tags = as_list(window.values), list(map(tag_of, window.labels))
        others = [min(own ^ 1, len(tags) - 1) for own in range(len(tags))]
        paired = [tag._replace(partner=(tags[other].key, tags[other].seed)) for tag, other in zip(tags, others)]
        for tag in paired if isinstance(self.augmented, ReplayTeacher) else ():
            if tag.checks[1] != partner_check(tag.partner[0]):
                raise UsageError(
                    f"The recorded pairs cannot be restored: {describe(tag)} now lies beside {tag.partner[0]!r}, "
                    f"with which it was not mixed. {tag.unpaired}"
                )
        pairs = [(value, values[other]) for value, other in zip(values, others)]
        return Items(pairs, window.seeds, paired, window.own_ids, window.own_credits)


@dataclass(frozen=True)
class Mixup:
    """Mixup and CutMix, for `mix=` in `to_device`, `record` and `replay`. A pair draws one weight, from Beta(a, a).

    Args:
        mixup: The a of blending two images. 0 turns it off.
        cutmix: The a of swapping a box between them. 0 turns it off.
        probability: That a pair is mixed at all.
        switch: The probability of CutMix, if both are on.
        image: The field or tuple position of the image: a tensor or array whose last axes are height and
            width. By default, the sample's only one with two axes or more.
        label: A field or tuple position to replace by (its own value, the partner's, its own weight). It may
            differ between the recording and a replay.
    """

    mixup: float = 0.8
    cutmix: float = 1.0
    probability: float = 1.0
    switch: float = 0.5
    image: str | int | None = field(default=None, kw_only=True, repr=False)
    label: str | int | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        for name, most in (("mixup", math.inf), ("cutmix", math.inf), ("probability", 1), ("switch", 1)):
            if not isinstance(value := getattr(self, name), (int, float)) or not 0 <= value <= most:
                raise UsageError(f"{name} must be a number from 0 to {most}, not {value!r}.")
            object.__setattr__(self, name, float(value))  # Its text is stored and compared.
        if not (self.mixup or self.cutmix):
            raise UsageError("mixup and cutmix are both 0. To mix nothing, leave mix= out.")


class Mixing(NamedTuple):
    """What a pair drew: the weight of each image in its own result, and for CutMix the box that they swap."""

    weight: float
    box: tuple[slice, slice] | None = None


def draw_mixing(mix: Mixup, height: int, width: int, seed: int) -> Mixing:
    """That of one pair of images."""
    generator = np.random.Generator(np.random.PCG64(seed))
    chance, choice, down, across = generator.random(4).tolist()
    if chance >= mix.probability:
        return Mixing(1.0, (slice(0, 0), slice(0, 0)))
    if mix.mixup and not (mix.cutmix and choice < mix.switch):
        return Mixing(float(generator.beta(mix.mixup, mix.mixup)))
    half = math.sqrt(1 - generator.beta(mix.cutmix, mix.cutmix)) / 2
    rows, columns = (
        slice(round(max(centre - half, 0) * side), round(min(centre + half, 1) * side))
        for centre, side in zip((down, across), (height, width))
    )
    return Mixing(1 - (rows.stop - rows.start) * (columns.stop - columns.start) / (height * width), (rows, columns))


def _mixed(mix: Mixup, own: NDArray[Any], other: NDArray[Any], seed: int) -> tuple[NDArray[Any], float]:
    """A new image, and the weight of `own` in it."""
    weight, box = draw_mixing(mix, own.shape[-2], own.shape[-1], seed)
    if box is None:
        blend = own * np.float32(weight) + other * np.float32(1 - weight)
        return (blend if own.dtype.kind == "f" else np.rint(blend)).astype(own.dtype, copy=False), weight
    cut = own.copy("K")
    cut[..., box[0], box[1]] = other[..., box[0], box[1]]
    return cut, weight


def image_field(mix: Mixup, fields: Mapping[Any, Any], axes: int = 2) -> Any:
    """The field to mix, which has at least so many axes, after a check of those that the settings name."""
    if mix.label is not None and mix.label not in fields:
        raise UsageError(f"Mixup has label={mix.label!r}, but the sample has only {list(fields)}.")
    images = [name for name, value in fields.items() if getattr(value, "ndim", 0) >= axes]
    if mix.image in images or (mix.image is None and len(images) == 1):
        return images[0] if mix.image is None else mix.image
    raise UsageError(
        f"Mixup needs one image as a tensor or an array, and the sample's are {images}. Decode it before it is "
        "mixed (for distillation, within the augmentation) or, of several, name one with image=."
    )


@dataclass(frozen=True, eq=False, repr=False)
class MixPairs(SampleStage):
    """Mix each sample that `augmented` made with the partner that `Pair` gave it."""

    mix: Mixup
    augmented: RecordTeacher | ReplayTeacher = field(repr=False)

    skippable = False

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        return [self._sample(own, other, tag_of(label)) for (own, other), label in zip(values, work.labels)]

    def _sample(self, own: Any, other: Any, tag: Tag) -> Any:
        import torch

        fields: Any = dict(own) if isinstance(own, Mapping) else list(own)
        name = image_field(self.mix, own if isinstance(own, Mapping) else dict(enumerate(own)))
        first, second = np.asarray(own[name]), np.asarray(other[name])
        if first.shape != second.shape:
            raise UsageError(
                f"{describe(tag)} is {first.shape} and its partner {second.shape}. Crop all images to one shape."
            )
        image, weight = _mixed(self.mix, first, second, derive(*sorted((tag.seed, tag.partner[1]))))
        fields[name] = torch.from_numpy(image) if isinstance(own[name], torch.Tensor) else image
        if (label := self.mix.label) is not None:
            fields[label] = (own[label], other[label], weight)
        if isinstance(self.augmented, RecordTeacher):
            key = "__key__" if isinstance(own, Mapping) else -2
            fields[key] = Key.of(tag, (*own[key].checks, partner_check(tag.partner[0]), checksum(image, tag.seed)))
        elif tag.checks[2] and checksum(image, tag.seed) != tag.checks[2]:
            raise self.augmented.changed(tag)
        return fields if isinstance(own, Mapping) else tuple(fields)
