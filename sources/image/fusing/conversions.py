"""Readers of the steps that close a transform: conversions, normalising and erasing."""

from __future__ import annotations

import math
import operator
from typing import cast

from shardline.sources.codecs.stacks import Scaling, Triple
from shardline.sources.image import operations
from shardline.sources.image.fusing.steps import Held, Step, Unknown, bounds, name_of, reads, shape_of, three
from shardline.sources.image.operations import Operation, Paint, maybe

NEED_TENSORS = ("ToDtype", "ConvertImageDtype", "Normalize", "RandomErasing", "ToPILImage")
TAKE_PIL = ("ToTensor", "PILToTensor", "ToImage", "MaybeToTensor", "MaybePILToTensor", "ToNumpy")


def _floats(held: Held, scale: float) -> Held:
    return held._replace(kind="floats", scaling=Scaling((scale, scale, scale), (0, 0, 0)))


def _tensor(step: Step) -> Held:
    if not step.held.torch:
        raise Unknown("it needs a tensor, and gets a PIL image")
    return step.held


def _pil(step: Step) -> Held:
    if step.held.torch:
        raise Unknown("it needs a PIL image, and gets a tensor")
    return step.held


@reads("ToTensor", "timm.MaybeToTensor", "open_clip.MaybeToTensor")
def _to_tensor(step: Step) -> Held:
    import torch

    if torch.get_default_dtype() != torch.float32:
        raise Unknown("torch's default dtype is not float32")
    name = name_of(step.original)
    if step.held.torch and (name in ("v2.ToTensor", "timm.MaybeToTensor") or (step.held.scaling and "Maybe" in name)):
        return step.held
    return _floats(step.held if name == "open_clip.MaybeToTensor" else _pil(step), 1 / 255)


@reads("PILToTensor", "timm.MaybePILToTensor", "timm.ToNumpy")
def _to_bytes(step: Step) -> Held:
    if step.held.torch and name_of(step.original) in ("v2.PILToTensor", "timm.MaybePILToTensor"):
        return step.held
    return _pil(step)._replace(kind="bytes")


@reads("v2.ToImage")
def _to_image(step: Step) -> Held:
    return step.held._replace(kind=step.held.kind if step.held.torch else "bytes", typed=True)


@reads("v2.ToPureTensor")
def _to_pure_tensor(step: Step) -> Held:
    return step.held._replace(typed=False)


@reads("ToPILImage")
def _to_pil(step: Step) -> Held:
    if step.mode is not None or step.held.kind == "floats":
        raise Unknown("it has a mode, or gets floats")
    return Held("pil", step.held.channels, mask_dtype=step.held.mask_dtype)


@reads("v2.RGB", "open_clip.MaybeConvertMode", "open_clip._convert_to_rgb", "clip._convert_image_to_rgb")
def _to_rgb(step: Step) -> Held:
    if step.get("mode", "RGB") != "RGB" or (step.held.channels == 1 and step.held.torch):
        raise Unknown("it converts to another mode, or a grey tensor")
    return step.held._replace(channels=3)


@reads("v2.ToDtype", "ConvertImageDtype")
def _to_dtype(step: Step) -> Held:
    wanted, scale = step.dtype, step.get("scale", True)
    if isinstance(wanted, dict):
        wanted, of_masks = step.by_type(wanted)
        step.held = step.held._replace(mask_dtype=of_masks or step.held.mask_dtype)
    if step.is_v2 and (wanted is None or not step.held.torch):
        return step.held  # It passes a PIL image on.
    held, dtype = _tensor(step), str(wanted)
    if dtype == ("torch.float32" if held.scaling else "torch.uint8"):
        return held
    if dtype != "torch.float32":
        raise Unknown(f"it converts to {dtype}")
    return _floats(held, 1 / 255 if scale else 1)


@reads("Normalize")
def _normalize(step: Step) -> Held:
    step.ignore("inplace")
    held = _tensor(step)
    if held.scaling is None:
        raise Unknown("it needs floats, and gets bytes")
    mean, deviation = three(step.mean, held.channels), three(step.std, held.channels)
    scale = tuple(each / by for each, by in zip(held.scaling.scale, deviation))
    shift = tuple((each - less) / by for each, less, by in zip(held.scaling.shift, mean, deviation))
    return held._replace(scaling=Scaling(cast(Triple, scale), cast(Triple, shift)))


@reads("v1.ImageClassification")
def _preset(step: Step) -> tuple[Operation, Held]:
    """What the `transforms()` of torchvision's pretrained classifiers give."""
    (shorter,), (side,) = step.resize_size, step.crop_size
    resize = operations.resize(operator.index(shorter), step.filter(step.interpolation, step.antialias))
    step.held = step.held if step.held.scaling else _floats(step.held, 1 / 255)
    return operations.sequence(resize, operations.window(shape_of((side, side)), operations.Border())), _normalize(step)


def rescaled(operation: Operation, before: Scaling, after: Scaling) -> Operation:
    """The operation with what it erases normalised too, from one scaling of the bytes to another."""
    if operation.kind != "erase" or not operation.values[6]:
        return operation._replace(parts=tuple(rescaled(part, before, after) for part in operation.parts))
    mean, deviation = operation.values[-6:-3], operation.values[-3:]
    factors = [new / old for old, new in zip(before.scale, after.scale)]
    means = [(each - old) * factor + new for each, old, new, factor in zip(mean, before.shift, after.shift, factors)]
    return operation._replace(values=(*operation.values[:-6], *means, *(d * f for d, f in zip(deviation, factors))))


def _paint(step: Step, noise: int, value: object = 0) -> Paint:
    held = _tensor(step)
    values = three(value, held.channels)
    if held.kind == "bytes" and (noise or not all(0 <= each <= 255 for each in values)):
        raise Unknown("it writes noise, or a value that is no byte, into bytes")
    return Paint(held.kind == "floats", noise, values)


@reads("RandomErasing")
def _erasing(step: Step) -> Operation:
    step.ignore("inplace")
    paint = _paint(step, 2) if step.value is None or step.value == "random" else _paint(step, 0, step.value)
    return maybe(step.p, operations.erase((1, 1), bounds(step.scale), bounds(step.ratio, above=0), paint))


@reads("timm.RandomErasing")
def _timm_erasing(step: Step) -> Operation:
    step.ignore("mode", "num_splits", "device")  # The two flags follow the mode, and splits are of batches.
    paint = _paint(step, max(2 * step.per_pixel, int(step.rand_color)))
    patches, area = bounds((step.min_count, step.max_count), above=0), bounds((step.min_area, step.max_area))
    ratio = sorted(map(math.exp, step.log_aspect_ratio))
    return maybe(step.probability, operations.erase(patches, area, ratio, paint))
