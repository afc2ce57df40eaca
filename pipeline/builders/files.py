"""Pipelines over the files of any format."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, get_type_hints

from shardline.builders.options import SourceOptions, start
from shardline.pipeline import Pipeline
from shardline.sources.errors import UsageError
from shardline.sources.formats.base import Format
from shardline.sources.storage import Cache, Transport, Urls
from shardline.stages.inputs.files import Formatted


class FileOptions(SourceOptions, total=False):
    """The arguments that every source of files shares with `sl.shards`."""

    nodes: int | bool
    cache: Cache | str | os.PathLike[str] | None
    storage_options: Mapping[str, Any] | None
    transport: Transport | None


def _hints(kind: type[Format]) -> dict[str, Any]:
    """The types of a format's options. Python 3.10's `get_type_hints(kind)` fails on a dataclass's `_: KW_ONLY`."""
    hints, options = dict[str, Any](), inspect.signature(kind).parameters
    for base in reversed(kind.__mro__):
        own = {name: hint for name, hint in inspect.get_annotations(base).items() if name in options}
        names = {**vars(base), **getattr(sys.modules.get(base.__module__), "__dict__", {})}
        hints |= get_type_hints(SimpleNamespace(__annotations__=own), names)
    return hints


def builder(name: str, kind: type[Format]) -> Callable[..., Pipeline]:
    """The function that starts a pipeline over a format's files, with the format's options and docstring."""
    hints = _hints(kind)
    own = {
        name: each.replace(annotation=hints.get(name, Any)) for name, each in inspect.signature(kind).parameters.items()
    }
    if taken := own.keys() & {"urls", *FileOptions.__annotations__}:
        raise UsageError(f"Every source has the option {min(taken)!r}, so {kind.__name__} needs another name for it.")

    def build(urls: Urls, *arguments: Any, **options: Any) -> Pipeline:
        given = {option: options.pop(option) for option in own if option in options}
        return start(name, Formatted, urls, {"format": kind(*arguments, **given)}, options, FileOptions)

    first = inspect.Parameter("urls", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation="Urls")
    last = inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD, annotation="Unpack[FileOptions]")
    build.__signature__ = inspect.Signature([first, *own.values(), last])  # type: ignore[attr-defined]
    build.__name__, build.__qualname__, build.__doc__ = name, name, kind.__doc__
    return build


def __getattr__(name: str) -> Any:
    """Pickle looks a function up by its module and its name."""
    if name.startswith("_"):
        raise AttributeError(name)
    return importlib.import_module("shardline.formats").builder(name)
