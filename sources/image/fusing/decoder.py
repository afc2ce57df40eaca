"""The decoder that runs a user's own transform."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, Protocol

from shardline.sources.codecs.decoder import Decoder, Failed
from shardline.sources.codecs.stacks import Room
from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.sources.hashing import Seeds
from shardline.sources.image import whole
from shardline.sources.image.fusing.companions import Companions
from shardline.sources.image.fusing.following import moves_of
from shardline.sources.image.fusing.recipes import Recipe, recipe_of
from shardline.sources.image.fusing.steps import shown
from shardline.sources.image.options import ImageDecoder, colour
from shardline.sources.image.rendering import draw, render, render_one
from shardline.sources.limits import Limits
from shardline.sources.storage.lazy import Encoded, LazyFile


class Transform(Protocol):
    """A function of an image. A config builds one for an argument of this type."""

    def __call__(self, image: Any, /) -> Any: ...


@dataclass(frozen=True, repr=False, eq=False)
class Fused(ImageDecoder):
    """See `fuse`."""

    recipes: Sequence[Recipe]
    single: bool
    others: Companions

    def __repr__(self) -> str:
        return "Fused()" if self.single else f"Fused({len(self.recipes)} views)"

    @property
    def is_random(self) -> bool:
        return any(recipe.is_random for recipe in self.recipes)

    @property
    def runs_user_code(self) -> bool:
        return any(len(recipe.stretches) > 1 for recipe in self.recipes)

    @property
    def float_images(self) -> Sequence[int]:
        return [recipe.view.channels for recipe in self.recipes if recipe.view.scaling and len(recipe.stretches) == 1]

    @property
    def companions(self) -> Mapping[str, bool]:
        return self.others.fields()

    def details(self) -> list[tuple[str, str]]:
        rows = []
        for notes, group in groupby(enumerate(self.recipes), lambda entry: entry[1].notes):
            first, *more = (number for number, _ in group)
            rows += [(f"views {first} to {more[-1]}:" if more else f"view {first}:", "")] * (not self.single)
            rows += [("  " * (not self.single) + name, f"as it is: {why}" if why else "native") for name, why in notes]
        return rows

    def decode(self, data: bytes, seed: int, limits: Limits) -> Any:
        values = render_one(self, [recipe.view for recipe in self.recipes], data, seed, limits)
        if self.runs_user_code:
            values = tuple(recipe.go_on(value, seed, limits) for recipe, value in zip(self.recipes, values))
        return values[0] if self.single else values

    def decode_all(self, fields: Sequence[bytes], seeds: Seeds, limits: Limits, room: Room) -> list[Any | Failed]:
        if self.runs_user_code:
            return super().decode_all(fields, seeds, limits, room)
        return render(self, [recipe.view for recipe in self.recipes], fields, seeds, limits, room, self.single)

    def accompany(self, sample: dict[str, Any], data: bytes, seed: int, limits: Limits) -> None:
        size = whole.size(data)
        views = [list(moves_of(each, *size)) for each in draw([recipe.view for recipe in self.recipes], *size, seed)]
        self.others.move(sample, views, [recipe.mask_dtype for recipe in self.recipes], size, self.single, limits)

    def __call__(self, data: Encoded, seed: int | None = None) -> Any:
        if self.companions:
            raise UsageError("A transform with masks, boxes, keypoints or crop needs the sample. Give it to decode().")
        if not isinstance(data, (bytes, bytearray, memoryview, Mapping, LazyFile)):
            raise UsageError(f"A fused transform takes a file's bytes, not {shown(data)}. Give it to decode().")
        return super().__call__(data, seed)


def _names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return tuple(given) if isinstance(given, (list, tuple)) else () if given is None else (given,)  # type: ignore[return-value]


def fuse(
    transform: Transform | Sequence[Transform],
    *,
    masks: str | Sequence[str] | None = None,
    boxes: str | Sequence[str] | None = None,
    keypoints: str | Sequence[str] | None = None,
    box_format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy",
    crop: str | None = None,
    takes: Literal["pil", "tensor"] | None = None,
    truncated: bool = False,
    background: Sequence[int] | None = None,
) -> Decoder:
    """Decode an image and apply a transform of torchvision's, timm's or open_clip's to it, in native code.

    The result has the type and the distribution that the transform gives the upright RGB image, with a tensor
    (channels, height, width) in place of a PIL image. A step that is not known runs as it is, with a warning.
    Known steps are read now: later changes to them have no effect.

    Args:
        transform: A `Compose` or one step. A list gives a tuple of that many independent views of one decode.
        masks, boxes, keypoints: The names of the sample's fields that follow the image's geometry. A slash leads
            into a dict, as in "json/boxes".
        box_format: That of boxes which are no `tv_tensors.BoundingBoxes`. All coordinates are in pixels.
        crop: The name of a new field that says which part of the image is shown. It is a dict: "original_size" and
            "size" as (height, width); "top_left" at the output's scale, as SDXL takes it; "box" as (left, top, right,
            bottom) in the image's own pixels; and "flipped".
        takes: What the transform is given. By default a PIL image, unless it needs a tensor and makes none itself.
        truncated, background: As in `random_resized_crop`.

    >>> from torchvision import transforms as T
    >>> own = T.Compose([T.RandomResizedCrop(32), T.RandAugment(), T.ToTensor()])
    >>> image = next(iter(sl.shards("data/train-0000.tar").decode(jpg=sl.image.fuse(own))))["jpg"]
    >>> image.shape, image.dtype
    (torch.Size([3, 32, 32]), torch.float32)
    """
    single = not isinstance(transform, (list, tuple))
    transforms: list[Callable[[Any], Any]] = [transform] if single else list(transform)  # type: ignore[list-item,arg-type]
    if not transforms or not all(callable(each) and not isinstance(each, (Decoder, type)) for each in transforms):
        raise UsageError("fuse takes a transform, such as torchvision's Compose([...]), or a list of them for views.")
    if takes not in (None, "pil", "tensor"):
        raise UsageError(f'takes must be "pil" or "tensor", not {takes!r}.')
    recipes = [recipe_of(each, number, takes) for number, each in enumerate(transforms)]
    others = Companions(_names(masks), _names(boxes), _names(keypoints), crop, box_format)
    unknown = dict.fromkeys(f"{name} ({why})" for recipe in recipes for name, why in recipe.notes if why)
    if unknown and others.fields():
        raise UsageError(
            f"{', '.join(others.fields())} cannot follow the image through {', '.join(unknown)}. Replace that by a "
            "step that is fused or, if it changes only colours, apply it in a later map."
        )
    if unknown:
        message = f"These steps are not fused, and run as they are, more slowly: {', '.join(unknown)}."
        warnings.warn(message, ShardlineWarning, stacklevel=2)
    return Fused(recipes, single, others, truncated=bool(truncated), background=colour(background))
