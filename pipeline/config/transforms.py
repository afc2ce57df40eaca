"""Builds the image transforms that a config describes, with torchvision, timm or open_clip."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from shardline.config.spelling import dtype, inside, unknown
from shardline.sources.errors import UsageError
from shardline.sources.extras import require

LIBRARIES = ("torchvision", "timm", "open_clip")


def build(library: str, value: Any, named: Mapping[str, Any], where: str) -> Any:
    """The transform for a list of torchvision's steps, or for another library's keywords.

    `named` has the objects that the caller has allowed, which may stand among the steps.
    """
    if library == "torchvision":
        return require("torchvision.transforms.v2", "torchvision").Compose(_steps(value, named, where))
    if not isinstance(value, dict):
        raise UsageError(f"{where} takes its arguments by name.")
    if library == "timm":
        return _call(require("timm.data", "timm").create_transform, _with_tuples(value), where)
    return _call(require("open_clip", "open-clip").image_transform, _with_tuples(value), where)


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_tuples(each) for name, each in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _steps(values: Any, named: Mapping[str, Any], where: str) -> list[Any]:
    if not isinstance(values, list) or not values:
        raise UsageError(f"{where} takes a list of steps, such as [{{RandomResizedCrop: 224}}, ToTensor].")
    return [_step(value, named, inside(where, number)) for number, value in enumerate(values)]


def _step(value: Any, named: Mapping[str, Any], where: str) -> Any:
    from torchvision import transforms
    from torchvision.transforms import v2

    if callable(value):
        return value
    if not isinstance(value, str) and not (isinstance(value, dict) and len(value) == 1):
        raise UsageError(f"{where} must be one step: its name, or a mapping from that to its arguments.")
    name, arguments = (value, None) if isinstance(value, str) else next(iter(value.items()))
    if name in named and arguments is None:
        return named[name]
    classes = {own: kind for own, kind in vars(v2).items() if isinstance(kind, type) and issubclass(kind, v2.Transform)}
    classes["ToTensor"] = transforms.ToTensor  # That of the second API warns that it is deprecated.
    del classes["Lambda"], classes["Transform"]  # A function is named by itself.
    if name not in classes:
        raise unknown(where, "step", name, [*classes, *named])
    here = inside(where, name)
    if not isinstance(arguments, dict):
        first = next(iter(inspect.signature(classes[name]).parameters), "")
        if isinstance(arguments, (list, tuple)) and first != "transforms":
            raise UsageError(f"{here} has a list, which could be one argument or several. Name them: {{{first}: ...}}.")
        arguments = {} if arguments is None else {first: arguments}
    keywords = {key: _argument(key, each, named, inside(here, key)) for key, each in arguments.items()}
    return _call(classes[name], keywords, here)


def _argument(name: str, value: Any, named: Mapping[str, Any], where: str) -> Any:
    """The argument of a step, with objects in place of their names."""
    from torchvision.transforms import AutoAugmentPolicy, InterpolationMode

    if name == "transforms":
        return _steps(value, named, where)
    if name == "dtype" and isinstance(value, str):
        return dtype(value.lower(), where)
    choices: dict[str, dict[str, Any]] = {
        "interpolation": {mode.value: mode for mode in InterpolationMode},
        "policy": {policy.value: policy for policy in AutoAugmentPolicy},
    }
    if name not in choices or not isinstance(value, str):
        return _with_tuples(value)
    if (word := value.lower()) not in choices[name]:
        raise unknown(where, name, word, choices[name])
    return choices[name][word]


def _call(function: Callable[..., Any], keywords: dict[str, Any], where: str) -> Any:
    known = inspect.signature(function).parameters
    for name in keywords.keys() - known.keys():
        raise unknown(where, "key", name, known)
    try:
        return function(**keywords)
    except (TypeError, ValueError, AssertionError, LookupError) as error:
        raise UsageError(f"{where}: {error or 'these arguments do not fit together'}") from None
