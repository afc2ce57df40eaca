"""Answer to the name `webdataset`."""

from __future__ import annotations

import sys
from pathlib import Path

from shardline.sources.errors import UsageError

_PACKAGE = "shardline.webdataset"
_SHIM = str(Path(__file__).with_name("shim"))


def install() -> None:
    """Make `import webdataset`, and the import of its submodules, give this package.

    It holds in this process and in those that `multiprocessing` starts from it, such as DataLoader
    workers. Calling it again does nothing.

    Raises:
        UsageError: If the real webdataset was imported already.
    """
    ours = sys.modules[_PACKAGE]
    if sys.modules.setdefault("webdataset", ours) is not ours:
        raise UsageError(
            "The real webdataset is imported already, and the code that imported it would go on using it. Call "
            "shardline.webdataset.install() at the top of the main script, before importing open_clip, timm or "
            "anything else that imports webdataset."
        )
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGE + "."):
            sys.modules[name.removeprefix("shardline.")] = module
    if _SHIM not in sys.path:  # a spawned process inherits the path, and no modules
        sys.path.insert(0, _SHIM)
