"""What a file format of your own is made of. See the manual's page on extending."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import shardline
from shardline.sources.catalog import Catalog, Reading, Run
from shardline.sources.errors import UsageError
from shardline.sources.formats.base import FileCatalog, Format
from shardline.sources.formats.files import File, list_files

if TYPE_CHECKING:
    from shardline.pipeline import Pipeline

__all__ = ["Catalog", "File", "FileCatalog", "Format", "Reading", "Run", "list_files", "register"]

_registered: dict[str, type[Format]] = {}


def register(name: str, kind: type[Format]) -> Callable[..., Pipeline]:
    """The source of a format: a function like `sl.jsonl`. In this process, configs and `sl.tools` know it by `name`."""
    if not (isinstance(kind, type) and issubclass(kind, Format)):
        raise UsageError(f"register takes a subclass of sl.formats.Format, not {kind!r}.")
    if name in shardline._HOMES or not name.isidentifier():
        raise UsageError(f"A format needs a name that is a Python identifier and is not in use, unlike {name!r}.")
    _registered[name] = kind
    try:
        return builder(name)
    except UsageError:
        del _registered[name]
        raise


def names() -> list[str]:
    """Those of the built-in formats, and then of the registered ones."""
    return [*(name for name, home in shardline._HOMES.items() if home.startswith(shardline._FORMATS)), *_registered]


def named(name: str) -> type[Format]:
    """One of them. Unlike its source, it does not import torch."""
    if name in _registered:
        return _registered[name]
    module, _, attribute = shardline._HOMES[name].partition(":")
    kind: type[Format] = getattr(importlib.import_module(f"shardline.{module}"), attribute)
    return kind


def builder(name: str) -> Callable[..., Pipeline]:
    """The source of one of them."""
    if name not in names():
        raise AttributeError(f"There is no format {name!r}.")
    kind: Any = named(name)
    return _builder(name, kind)


@cache
def _builder(name: str, kind: Any) -> Callable[..., Pipeline]:
    from shardline.builders import files

    return files.builder(name, kind)
