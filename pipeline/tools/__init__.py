"""Prepare and inspect datasets. Each function but `classes` is a command, and is imported on first use."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardline.tools.indexing import index
    from shardline.tools.inspecting import get, info, ls
    from shardline.tools.measuring.measure import measure
    from shardline.tools.packing.classes import classes
    from shardline.tools.packing.pack import pack
    from shardline.tools.plan import plan
    from shardline.tools.preview import preview
    from shardline.tools.profile import profile
    from shardline.tools.resharding.reshard import reshard
    from shardline.tools.verifying import verify

__all__ = [
    "classes",
    "get",
    "index",
    "info",
    "ls",
    "measure",
    "pack",
    "plan",
    "preview",
    "profile",
    "reshard",
    "verify",
]

_HOMES = {
    "classes": "packing.classes",
    "get": "inspecting",
    "index": "indexing",
    "info": "inspecting",
    "ls": "inspecting",
    "measure": "measuring.measure",
    "pack": "packing.pack",
    "plan": "plan",
    "preview": "preview",
    "profile": "profile",
    "reshard": "resharding.reshard",
    "verify": "verifying",
}


class _Tools(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing a module binds its name here, which would hide the function of the same name.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return __all__


sys.modules[__name__].__class__ = _Tools
