"""Number the classes, and record their names."""

from __future__ import annotations

import json
import os
import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence

from shardline.sources.errors import DataError, ShardlineWarning
from shardline.sources.listing import decode_saved
from shardline.sources.storage import Storage, redact

FILE = "classes.json"
VERSION = 1
_WHOLE = re.compile(r"-?[0-9]{1,18}(?:[.,]0)?")


def name_of(label: object) -> str:
    """A cell of a label column as a class's name."""
    return composed(str(int(label) if isinstance(label, bool) else label).strip())


def composed(name: str) -> str:
    """macOS spells an accent as a character of its own, which would make one name two."""
    return unicodedata.normalize("NFC", name)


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
    return [composed(str(name)) for name in names]


def number(labels: Mapping[str, str], classes: list[str] | None, literal: bool) -> tuple[dict[str, int], list[str]]:
    """Each label's number, and the names to record. If `literal`, labels that all are whole numbers stay so.

    `labels` has the place where each first stands.
    """
    found = sorted(labels)
    if classes is not None:
        numbers = {name: at for at, name in enumerate(classes)}
        if unknown := [label for label in found if label not in numbers]:
            raise DataError(
                f"{labels[unknown[0]]}: the class {unknown[0]!r} is not in the list of classes. Add it at the end."
            )
        return numbers, classes
    whole = {label: int(re.split("[.,]", label)[0]) for label in found if literal and _WHOLE.fullmatch(label)}
    if len(whole) == len(found):
        return whole, []
    odd = next(label for label in found if label not in whole)
    if 2 * len(whole) >= len(found) or (literal and all(re.fullmatch(r"[-+0-9.,eE ]+", label) for label in found)):
        raise DataError(
            f"{labels[odd]}: the labels are numbers, but {odd!r} is not a whole one. Correct it, rename the column to "
            "keep its values in the json field, or list the labels with classes= (--classes)."
        )
    _warn_of_likeness(found)
    return {name: at for at, name in enumerate(found)}, found


def _warn_of_likeness(names: Sequence[str]) -> None:
    """Two spellings may be one class, or two as in "a" and "A", so they are neither merged nor refused."""
    seen: dict[str, str] = {}
    for name in names:
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()).strip(".,;")
        if (other := seen.setdefault(plain, name)) != name:
            message = f"{other!r} and {name!r} are two classes. If they are one, spell them alike."
            warnings.warn(message, ShardlineWarning, stacklevel=2)
