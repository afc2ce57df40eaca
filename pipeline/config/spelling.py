"""What unquoted text means, in YAML and in overrides, and the nearest name to a misspelled one."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from typing import Any

from shardline.sources.errors import UsageError

TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_DIGITS = r"\d+(?:_\d+)*"
NUMBER = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)


class Word(str):
    """An unquoted yes, no, on or off. Whether it is text or a truth depends on what is asked for."""


def scalar(text: str) -> Any:
    """The value of unquoted text. 1e4 is a number; 007, 1:30 and dates stay text."""
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text.lower() in TRUTHS:
        return TRUTHS[text.lower()] if text.lower() in ("true", "false") else Word(text)
    if NUMBER.fullmatch(text) and not re.match(r"[-+]?0[\d_]", text):
        return number(text)
    return text


def number(text: str) -> int | float:
    """The value of text that matches `NUMBER`."""
    return float(text) if re.search(r"[.eE]", text) else int(text)


def nearest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or nothing if none is near."""
    plain = {other.lower(): other for other in known}
    found = difflib.get_close_matches(str(name).strip().lower().replace("-", "_"), plain, 1)
    return f" Did you mean {plain[found[0]]!r}?" if found else ""


def unknown(where: str, kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`."""
    known = sorted(known)
    choices = f" The choices are: {', '.join(known)}." if known else " It takes none."
    return UsageError(f"{where or 'The config'} has no {kind} {name!r}.{nearest(name, known) or choices}")


def inside(where: str, name: object) -> str:
    """The path of a key, as an override would spell it."""
    return f"{where}.{name}" if where else str(name)


def dtype(text: str, where: str) -> object:
    """The torch dtype of this name."""
    import torch

    dtypes = {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}
    if (name := text.removeprefix("torch.")) not in dtypes:
        raise unknown(where, "dtype", name, dtypes)
    return dtypes[name]
