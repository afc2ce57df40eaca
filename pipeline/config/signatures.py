"""What a config may name: read off the builders, the fluent methods and the decoders themselves."""

from __future__ import annotations

import collections.abc
import importlib
import inspect
import os
import sys
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any

import shardline

COMBINERS = ("mix", "interleave", "concat")


def source_names() -> list[str]:
    """The functions of `shardline` that start a pipeline."""
    return [name for name, home in shardline._HOMES.items() if home.startswith("builders.") and name not in COMBINERS]


def builder(name: str) -> Callable[..., Any]:
    """A source or a combiner."""
    function: Callable[..., Any] = getattr(shardline, name)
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
    """A function's parameters without `self`, their annotations evaluated."""
    import torch

    # Aliases in quotes, and names imported for type checkers only, are not among the function's globals.
    names = {**vars(collections.abc), "os": os, "torch": torch, **vars(sys.modules[function.__module__])}
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        holder = types.SimpleNamespace(__annotations__={name: parameter.annotation})
        try:
            hint = typing.get_type_hints(holder, names)[name]
        except (NameError, TypeError, AttributeError):
            hint = Any
        if name != "self":
            found[name] = parameter.replace(annotation=Any if hint is parameter.empty else hint)
    return found


def alternatives(hint: Any) -> list[tuple[Any, tuple[Any, ...]]]:
    """Each member of a union, as its class and that class's arguments."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return [each for member in typing.get_args(hint) for each in alternatives(member)]
    return [(typing.get_origin(hint) or hint, typing.get_args(hint))]
