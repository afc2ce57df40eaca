"""Readers of torchvision's geometric and colour steps, and of those that hold others."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Any

from shardline.sources.image import operations
from shardline.sources.image.fusing.steps import Held, Step, Unknown, bounds, choice, reads, shape_of, shown
from shardline.sources.image.operations import MOST_TAPS, Amount, Border, Operation, maybe, sequence

_MIDDLE = (math.nan, math.nan)
_CHANCES = {
    "RandomHorizontalFlip": "flip_x",
    "RandomVerticalFlip": "flip_y",
    "RandomInvert": "invert",
    "RandomAutocontrast": "autocontrast",
    "RandomEqualize": "equalize",
}
_AMOUNTS = {
    "RandomPosterize": ("posterize", "bits"),
    "RandomSolarize": ("solarize", "threshold"),
    "RandomAdjustSharpness": ("sharpness", "sharpness_factor"),
}


@reads("Compose")
def _compose(step: Step) -> Operation:
    return sequence(*step.inner(step.transforms))


@reads("torch.Sequential")
def _sequential(step: Step) -> Operation:
    return sequence(*step.inner(step.original))


@reads("v2.Identity", "torch.Identity")
def _identity(step: Step) -> Operation:
    return sequence()


@reads("RandomApply")
def _random_apply(step: Step) -> Operation:
    return maybe(step.p, _compose(step))


@reads("RandomChoice")
def _random_choice(step: Step) -> Operation:
    return choice(step.inner(step.transforms), step.p)


@reads("RandomOrder")
def _random_order(step: Step) -> Operation:
    return choice(step.inner(step.transforms), times=len(step.transforms), again=False)


@reads("RandomResizedCrop")
def _resized_crop(step: Step) -> Operation:
    how = step.filter(step.interpolation, step.antialias)
    return operations.resized_crop(shape_of(step.size), how, bounds(step.scale), bounds(step.ratio, above=0))


@reads("Resize")
def _resize(step: Step) -> Operation:
    how, longest = step.filter(step.interpolation, step.antialias), step.max_size or 0
    size: Any = [step.size] if isinstance(step.size, Integral) else step.size
    if size is None:
        return operations.resize(0, how, longest)
    if longest and (len(size) != 1 or longest <= size[0]):
        raise Unknown("its max_size does not fit its size")
    return operations.resize(shape_of([*size, *size])[0] if len(size) == 1 else shape_of(size), how, longest)


@reads("CenterCrop")
def _center_crop(step: Step) -> Operation:
    return operations.window(shape_of(step.size), Border())


def _padding(padding: Any, border: Border) -> Operation:
    sides: list[Any] = [padding] if isinstance(padding, Integral) else list(padding)
    left, top, right, bottom = sides * (4 // len(sides))
    if any(side < 0 or side != int(side) for side in sides):
        raise Unknown(f"its padding is {padding!r}")
    return operations.pad(left, top, right, bottom, border)


@reads("Pad")
def _pad(step: Step) -> Operation:
    return _padding(step.padding, step.border(step.fill, step.padding_mode))


@reads("RandomCrop")
def _random_crop(step: Step) -> Operation:
    shape, border, padding = shape_of(step.size), step.border(step.fill, step.padding_mode), step.padding
    if step.is_v2 and padding:
        if step.pad_if_needed and step.padding_mode in ("reflect", "symmetric"):
            raise Unknown("it mirrors its edges for both padding and pad_if_needed")
        padding = [padding[side] for side in (0, 2, 1, 3)]  # It keeps them as left, right, top, bottom.
    return sequence(
        *([_padding(padding, border)] if padding else []),
        *([operations.pad_up_to(shape, border)] if step.pad_if_needed else []),
        operations.window(shape, None, random=True),
    )


@reads("RandomRotation")
def _rotation(step: Step) -> Operation:
    if step.expand and step.center is not None:
        raise Unknown("it has both expand and center")
    x, y = _MIDDLE if step.center is None else step.center
    rotation = Operation("rotate", (bool(step.expand), x, y, *step.sampling(step.interpolation, step.fill)))
    return Amount(*bounds(step.degrees)).then(rotation)


@reads("RandomAffine")
def _affine(step: Step) -> Operation:
    shear = [*(step.shear or ()), 0, 0, 0, 0]
    (x, y), (across, down) = _MIDDLE if step.center is None else step.center, step.translate or (0, 0)
    return operations.affine(
        bounds(step.degrees),
        (across, down),
        bounds(step.scale or (1, 1), above=0),
        (*bounds(shear[:2]), *bounds(shear[2:4])),
        (x, y),
        step.sampling(step.interpolation, step.fill),
    )


@reads("ColorJitter")
def _colour_jitter(step: Step) -> Operation:
    parts = [
        Amount(*bounds(step.get(kind))).then(Operation(kind, (step.held.torch,)))
        for kind in ("brightness", "contrast", "saturation", "hue")
        if step.get(kind) is not None
    ]
    return choice(parts, times=len(parts), again=False) if len(parts) > 1 else sequence(*parts)


@reads("Grayscale")
def _grey(step: Step) -> tuple[Operation, Held]:
    if step.num_output_channels not in (1, 3):
        raise Unknown(f"it makes {step.num_output_channels} channels")
    return Operation("grey", (step.held.torch,)), step.held._replace(channels=step.num_output_channels)


@reads("RandomGrayscale")
def _random_grey(step: Step) -> Operation:
    return maybe(step.p, Operation("grey", (step.held.torch,)))


@reads("GaussianBlur")
def _blur(step: Step) -> Operation:
    if max(step.kernel_size) > MOST_TAPS:
        raise Unknown(f"its kernel is wider than {MOST_TAPS}")
    return Amount(*bounds(step.sigma, above=0)).then(Operation("blur", shape_of(step.kernel_size)))


@reads(*_CHANCES)
def _by_chance(step: Step) -> Operation:
    return maybe(step.p, Operation(_CHANCES[shown(step.original)]))


@reads(*_AMOUNTS)
def _by_amount(step: Step) -> Operation:
    kind, option = _AMOUNTS[shown(step.original)]
    amount = float(getattr(step, option))
    if amount < 0 or (kind == "posterize" and amount not in range(9)):
        raise Unknown(f"its {option} is {amount:g}")
    return maybe(step.p, Amount(amount, amount).then(Operation(kind)))
