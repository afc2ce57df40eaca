"""Number the classes, and record their names."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Sequence

from shardline.sources.errors import DataError
from shardline.sources.listing import decode_saved
from shardline.sources.storage import Storage, redact

FILE = "classes.json"
VERSION = 1
_WHOLE = re.compile(r"-?[0-9]{1,18}(?:[.,]0)?")


def encode(classes: Sequence[str]) -> bytes:
    return json.dumps({"version": VERSION, "classes": list(classes)}, indent=1).encode() + b"\n"


def load(storage: Storage, classes: Sequence[str] | str | os.PathLike[str]) -> list[str]:
    """The names themselves, those in a file that `pack` wrote, or those in a file of one a line."""
    if not isinstance(classes, str | os.PathLike):
        names = list(classes)
    else:
        name = redact(classes)
        text = decode_saved(storage.read(os.fspath(classes)), name).strip()
        names = [line.strip() for line in text.splitlines() if line.strip()]
        if text.startswith(("{", "[")):
            try:
                stored = json.loads(text)
                names = list(stored if isinstance(stored, list) else {VERSION: stored["classes"]}[stored["version"]])
            except (ValueError, KeyError, TypeError):
                raise DataError(f"{name} is not a {FILE} of version {VERSION}, nor a list of names.") from None
    if len(set(map(str, names))) < len(names):
        raise DataError("A class is named twice in the list of classes.")
    return list(map(str, names))


def number(labels: Iterable[str], classes: list[str] | None, literal: bool) -> tuple[dict[str, int], list[str]]:
    """Each label's number, and the names to record. If `literal`, labels that all are whole numbers stay so."""
    found = sorted(set(labels))
    if classes is not None:
        numbers = {name: at for at, name in enumerate(classes)}
        if unknown := [label for label in found if label not in numbers]:
            raise DataError(f"The class {unknown[0]!r} is not in the list of classes. Add it at the list's end.")
        return numbers, classes
    whole = {label: int(re.split("[.,]", label)[0]) for label in found if literal and _WHOLE.fullmatch(label)}
    if len(whole) == len(found):
        return whole, []
    odd = next(label for label in found if label not in whole)
    if 2 * len(whole) > len(found) or (literal and all(re.fullmatch(r"[-+0-9.,eE ]+", label) for label in found)):
        raise DataError(
            f"The labels are numbers, but {odd!r} is not a whole one. Correct it, rename the column to keep its values "
            "in the json field, or list the labels with classes= (--classes)."
        )
    return {name: at for at, name in enumerate(found)}, found
