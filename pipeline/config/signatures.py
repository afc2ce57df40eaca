"""What a config may name: read off the builders, the fluent methods and the decoders themselves."""

from __future__ import annotations

import collections.abc
import importlib
import inspect
import os
import re
import sys
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any

import shardline
from shardline import formats

COMBINERS = ("mix", "interleave", "concat")

# Where a signature says less than a config needs to know.
_HINTS = {"tokenizer": typing.Union[Any, os.PathLike[str]]}  # noqa: UP007


def source_names() -> list[str]:
    """The functions of `shardline` that start a pipeline."""
    names = [name for name, home in shardline._HOMES.items() if home.startswith("builders.") and name not in COMBINERS]
    return [*(name for name in names if builder(name).__annotations__["return"] == "Pipeline"), *formats.names()]


def builder(name: str) -> Callable[..., Any]:
    """A source or a combiner."""
    function: Callable[..., Any] = formats.builder(name) if name in formats.names() else getattr(shardline, name)
    return function


@cache
def stages() -> dict[str, Callable[..., Any]]:
    """The methods of `Pipeline` that give a longer pipeline, or two."""
    from shardline.pipeline import Pipeline

    return {
        name: method
        for name, method in inspect.getmembers(Pipeline, inspect.isfunction)
        if not name.startswith("_") and method.__annotations__.get("return") in ("Self", "tuple[Self, Self]")
    }


@cache
def decoders() -> dict[str, Callable[..., Any]]:
    """The functions that make decoders, by names such as "image.center_crop"."""
    modules = {kind: importlib.import_module(f"shardline.sources.{kind}") for kind in ("image", "audio", "video")}
    return {
        f"{kind}.{name}": function
        for kind, module in modules.items()
        for name in module.__all__
        if inspect.isfunction(function := getattr(module, name))
        and function.__annotations__["return"] != "tuple[int, int]"
    }


@cache
def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """A function's parameters without `self`, their annotations evaluated and `**options` spelled out."""
    import torch

    # Aliases in quotes, and names imported for type checkers only, are not among the function's globals.
    names = {**vars(collections.abc), "os": os, "torch": torch, **vars(sys.modules[function.__module__])}
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if unpacked := re.fullmatch(r"Unpack\[(\w+)\]", str(parameter.annotation)):
            for key, hint in typing.get_type_hints(names[unpacked[1]]).items():
                found[key] = inspect.Parameter(key, parameter.KEYWORD_ONLY, default=None, annotation=hint)
        elif name != "self":
            found[name] = parameter.replace(annotation=_HINTS.get(name) or _evaluated(parameter.annotation, names))
    return found


def _evaluated(annotation: Any, names: dict[str, Any]) -> Any:
    try:
        hint = typing.get_type_hints(types.SimpleNamespace(__annotations__={"hint": annotation}), names)["hint"]
    except (NameError, TypeError, AttributeError):
        return Any
    return Any if hint is inspect.Parameter.empty else hint


def alternatives(hint: Any) -> list[tuple[Any, tuple[Any, ...]]]:
    """Each member of a union, as its class and that class's arguments."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return [each for member in typing.get_args(hint) for each in alternatives(member)]
    return [(typing.get_origin(hint) or hint, typing.get_args(hint))]
