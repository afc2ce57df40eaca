"""Import an optional dependency on first use."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Return `module`, or raise an `ImportError` that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which did not import ({error}). Run: pip install 'shardline[{extra}]'"
        ) from error
