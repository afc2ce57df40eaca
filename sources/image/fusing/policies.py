"""Readers of torchvision's AutoAugment, RandAugment and TrivialAugmentWide. The magnitudes come from the object."""

from __future__ import annotations

import math
from typing import Any

from shardline.sources.image.fusing.steps import Step, Unknown, choice, reads, shown
from shardline.sources.image.operations import Amount, Operation, maybe, sequence

_PLAIN = {"AutoContrast": "autocontrast", "Equalize": "equalize", "Invert": "invert", "Identity": "sequence"}
_FACTORS = {"Brightness": "brightness", "Color": "saturation", "Contrast": "contrast", "Sharpness": "sharpness"}
# The magnitudes are read for images with two sides, to find those that grow with the side.
_SIDE = 1 << 16


def _space(step: Step, bins: int, side: int) -> dict[str, tuple[list[float], bool]]:
    """For each operation, its magnitudes and whether they take either sign."""
    if step.is_v2:
        found = {name: (table(bins, side, side), signed) for name, (table, signed) in step._AUGMENTATION_SPACE.items()}
    elif shown(step.original) == "TrivialAugmentWide":
        found = step._augmentation_space(bins)
    else:
        found = step._augmentation_space(bins, (side, side))
    return {
        name: ([0.0] * bins if table is None or not table.ndim else table.tolist(), signed)
        for name, (table, signed) in found.items()
    }


def _operation(step: Step, name: str, magnitude: float, relative: bool) -> Operation:
    sampling, axis = step.sampling(step.interpolation, step.fill), name.endswith("Y")
    if name in _PLAIN:
        return Operation(_PLAIN[name])
    if name in _FACTORS:
        operation, magnitude = Operation(_FACTORS[name], (step.held.torch,)), 1 + magnitude
    elif name in ("Posterize", "Solarize"):
        operation, magnitude = Operation(name.lower()), magnitude * (255 if step.is_v2 and name == "Solarize" else 1)
    elif name in ("ShearX", "ShearY"):
        operation = Operation("shear", (axis, *sampling))
    elif name in ("TranslateX", "TranslateY"):
        operation = Operation("translate", (axis, relative, True, *sampling))
        magnitude /= -_SIDE if relative else -1
    elif name == "Rotate":
        operation = Operation("rotate", (False, math.nan, math.nan, *sampling))
    else:
        raise Unknown(f"its operation {name} is not known")
    return Amount(magnitude, magnitude).then(operation)


def _by_bin(step: Step, bins: int) -> dict[str, list[Operation]]:
    """Each operation at each of its magnitudes."""
    others, found = _space(step, bins, _SIDE // 2), {}
    for name, (magnitudes, signed) in _space(step, bins, _SIDE).items():
        relative, signs = magnitudes != others[name][0], (1, -1) if signed else (1,)
        found[name] = [choice([_operation(step, name, sign * m, relative) for sign in signs]) for m in magnitudes]
    return found


@reads("RandAugment")
def _rand_augment(step: Step) -> Operation:
    parts = [operations[step.magnitude] for operations in _by_bin(step, step.num_magnitude_bins).values()]
    return choice(parts, times=step.num_ops)


@reads("TrivialAugmentWide")
def _trivial_augment(step: Step) -> Operation:
    return choice([choice(operations) for operations in _by_bin(step, step.num_magnitude_bins).values()])


@reads("AutoAugment")
def _auto_augment(step: Step) -> Operation:
    step.ignore("policy")
    by_bin = _by_bin(step, 10)
    policies: Any = step._policies if step.is_v2 else step.policies
    return choice([sequence(*(maybe(p, by_bin[name][level or 0]) for name, p, level in each)) for each in policies])
