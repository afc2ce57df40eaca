"""Readers of timm's and open_clip's own steps."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from shardline.sources.image import operations
from shardline.sources.image.fusing.steps import Step, Unknown, bounds, choice, name_of, reads, shape_of, shown
from shardline.sources.image.operations import Amount, Operation, maybe, sequence

_TOP_LEVEL = 10
# By timm's name for the function: what a level from 0 to 1 becomes, and whether the slope takes either sign.
_LEVELS: dict[str, tuple[dict[str, Any], bool]] = {
    "rotate": ({"slope": 30}, True),
    "shear": ({"slope": 0.3}, True),
    "enhance": ({"slope": 1.8, "offset": 0.1}, False),
    "enhance_increasing": ({"slope": 0.9, "offset": 1, "least": 0.1}, True),
    "posterize": ({"slope": 4, "whole": True}, False),
    "posterize_increasing": ({"slope": -4, "whole": True, "offset": 4}, False),
    "posterize_original": ({"slope": 4, "whole": True, "offset": 4}, False),
    "solarize": ({"slope": 256, "whole": True, "most": 256}, False),
    "solarize_increasing": ({"slope": -256, "whole": True, "offset": 256, "least": 0}, False),
    "solarize_add": ({"slope": 110, "whole": True, "most": 128}, False),
}
_COLOURS = {
    **{name: Operation(name) for name in ("invert", "equalize", "solarize", "solarize_add", "posterize")},
    **{name: Operation(name, (False,)) for name in ("contrast", "brightness", "sharpness")},
    "auto_contrast": Operation("autocontrast"),
    "color": Operation("saturation", (False,)),
    "desaturate": Amount(0, 0, "latest", slope=-1, offset=1, least=0, most=1).then(Operation("saturation", (False,))),
    "gaussian_blur": Operation("box_blur"),
    "gaussian_blur_rand": Amount(0.1, 2, "below latest").then(Operation("box_blur")),
}


def _each(interpolation: Any) -> Sequence[Any]:
    """timm chooses at random from a list."""
    return interpolation if isinstance(interpolation, (list, tuple)) else [interpolation]


def _any_of(parts: list[Operation]) -> Operation:
    return parts[0] if len(parts) == 1 else choice(parts)


@reads("timm.RandomResizedCropAndInterpolation")
def _resized_crop(step: Step) -> Operation:
    shape, scale, ratio = shape_of(step.size), bounds(step.scale), bounds(step.ratio, above=0)
    return _any_of(
        [operations.resized_crop(shape, step.filter(how), scale, ratio) for how in _each(step.interpolation)]
    )


@reads("timm.ResizeKeepRatio", "open_clip.ResizeKeepRatio")
def _keep_ratio(step: Step) -> Operation:
    scale = (step.random_scale_prob, *bounds(step.random_scale_range, above=0), step.get("random_scale_area", False))
    aspect = (step.random_aspect_prob, *bounds(step.random_aspect_range, above=0))
    if aspect[0] and name_of(step.original).startswith("open_clip."):
        raise Unknown("it has random_aspect_prob")
    filters = map(step.filter, _each(step.interpolation))
    return _any_of([operations.keep_ratio(shape_of(step.size), how, step.longest, scale, aspect) for how in filters])


@reads("timm.CenterCropOrPad", "timm.RandomCropOrPad", "open_clip.CenterCropOrPad")
def _crop_or_pad(step: Step) -> Operation:
    border = step.border(step.fill, step.get("padding_mode", "constant"))
    return operations.window(shape_of(step.size), border, random=shown(step.original) == "RandomCropOrPad")


@reads("open_clip.color_jitter", "open_clip.gray_scale")
def _by_chance(step: Step) -> Operation:
    return maybe(step.p, *step.inner([step.transf]))


@reads("timm.RandAugment")
def _rand_augment(step: Step) -> Operation:
    return choice(step.inner(step.ops), step.choice_weights, step.num_layers, again=step.choice_weights is None)


@reads("timm.AutoAugment")
def _auto_augment(step: Step) -> Operation:
    return choice([sequence(*step.inner(each)) for each in step.policy])


@reads("timm.AugmentOp")
def _augment_op(step: Step) -> Operation:
    if step.held.torch or step.kwargs.keys() != {"fillcolor", "resample"}:
        raise Unknown("it gets a tensor, or has further arguments")
    step.ignore("name")
    operation, amounts = _action(step), _amounts(step)
    return maybe(step.prob, _any_of([amount.then(operation) for amount in amounts]) if amounts else operation)


def _action(step: Step) -> Operation:
    library, _, name = name_of(step.aug_fn).partition(".")
    kind, axis, relative = name.partition("_")[0], "_y" in name, name.endswith("_rel")
    firsts = {"rotate": (False, math.nan, math.nan), "shear": (axis,), "translate": (axis, relative, False)}
    if library == "timm" and name in _COLOURS:
        return _COLOURS[name]
    if library != "timm" or not re.fullmatch("rotate|shear_[xy]|translate_[xy]_(rel|abs)", name):
        raise Unknown(f"its function {name} is not known")
    samplings = [step.sampling(how, step.kwargs["fillcolor"]) for how in _each(step.kwargs["resample"])]
    return _any_of([Operation(kind, (*firsts[kind], *sampling)) for sampling in samplings])


def _amounts(step: Step) -> list[Amount]:
    """The equally likely ways to draw the operation's argument."""
    level, deviation = step.magnitude / _TOP_LEVEL, step.magnitude_std / _TOP_LEVEL
    high, settings, function = (step.magnitude_max or _TOP_LEVEL) / _TOP_LEVEL, step.hparams, step.level_fn
    if function is None:
        return []
    keywords = function.keywords if isinstance(function, partial) else {}
    name = name_of(getattr(function, "func", function)).removeprefix("timm._").removesuffix("_level_to_arg")
    least, most = keywords.get("min_val", 0), keywords.get("max_val", 1)
    levels = _LEVELS | {
        "translate_abs": ({"slope": settings.get("translate_const")}, True),
        "translate_rel": ({"slope": settings.get("translate_pct", 0.45)}, True),
        "minmax": ({"slope": most - least, "offset": least, "least": least, "most": most}, False),
    }
    if name not in levels:
        raise Unknown(f"its function {name} is not known")
    drawn = Amount(0, level) if deviation == math.inf else Amount(level, max(deviation, 0), "normal")
    amount = drawn._replace(low=0, high=high, **levels[name][0])
    amounts = [amount, amount._replace(slope=-amount.slope)] if levels[name][1] else [amount]
    _compare(amounts, function, settings)
    return amounts


def _compare(amounts: list[Amount], function: Any, settings: Any) -> None:
    """Raise `Unknown` unless timm's function gives these amounts: it has changed between versions."""
    state = random.getstate()  # It draws the sign from the caller's generator.
    try:
        for level in (0, 0.33 * amounts[0].high, amounts[0].high):
            (theirs,) = function(level * _TOP_LEVEL, settings)
            if not any(math.isclose(theirs, amount.of_level(level), abs_tol=1e-9) for amount in amounts):
                raise Unknown("its magnitudes are not those of the known versions")
    finally:
        random.setstate(state)
