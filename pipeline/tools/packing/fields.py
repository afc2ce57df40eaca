"""Turn a sample of any format into the fields of a shard, by the rules of a listing where they apply."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardline.sources.codecs import encode
from shardline.sources.errors import DataError, UsageError
from shardline.sources.loose.labels import name_of
from shardline.sources.loose.listings import Columns, is_empty, looks_like_file
from shardline.sources.loose.naming import IMAGES, KNOWN, column_field, split_extension
from shardline.tools.values import binaries, is_stored_file, sniff

_PLAIN = "bin"
_STARTS = {"npy": rb"\x93NUMPY", "pdf": rb"%PDF-", "ppm": rb"P6\s\d+\s\d+\s", "pgm": rb"P5\s\d+\s\d+\s"}
_OTHERS = {kind: re.compile(start) for kind, start in _STARTS.items()}
_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")  # too weak a sign for bytes that may be no file


def as_row(sample: Any) -> dict[str, Any]:
    """What is no dict becomes one, with the column "text" for a string."""
    if isinstance(sample, Mapping):
        return {str(name): value for name, value in sample.items() if name != "__url__"}
    return {"text" if isinstance(sample, str) else "value": sample}


def _extension(value: Any) -> str:
    """By a file's content, or else its path. The path wins where it names the same container more exactly."""
    data, path = (value["bytes"] or b"", value["path"]) if isinstance(value, dict) else (value, None)
    named = split_extension(path.replace("\\", "/"))[1] if isinstance(path, str) else ""
    told = sniff(data) or next((kind for kind, start in _OTHERS.items() if start.match(data)), "")
    if not (told or named) and isinstance(value, dict) and _MP3_FRAME.match(data):
        return "mp3"
    same = {"ogg": ("opus",), "mp4": ("m4a", "m4v", "mov"), "mkv": ("webm",)}.get(told, ())
    return named if not told or named in same else told


def _is_file(value: Any) -> bool:
    return isinstance(value, bytes) or is_stored_file(value)


def _is_picture(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.")


def _single(value: Any) -> Any:
    """A label, a caption or a key as a plain value. TFRecord has arrays for numbers, and bytes for text."""
    if isinstance(value, np.ndarray | np.generic):
        return value.item() if value.size == 1 else value.tolist()
    return value.decode() if isinstance(value, bytes) else value


def _for_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


class Fields:
    """How one source's rows become samples. It is settled from the first rows, so that all name their fields alike.

    Attributes:
        roles: The columns of the label, the text and the key, where there are any.
        has_files: Whether those rows hold any bytes.
    """

    def __init__(self, first: Sequence[Any], columns: Columns, name: str) -> None:
        rows = list(map(as_row, first))
        names = list(dict.fromkeys(column for row in rows for column in row))
        self.roles = columns.roles(names, name)
        if columns.key is None and self.roles["key"] != "__key__":  # nothing says that it is unique
            self.roles["key"] = None
        told: dict[str, Counter[str]] = {}
        for row in rows:
            for column, value in row.items():
                if _is_file(value) or _is_picture(value):
                    told.setdefault(column, Counter())[_extension(value) if _is_file(value) else "png"] += 1
        # A label or a caption may be text as bytes, but a mask named "label" is none.
        self.roles = {role: None if any(told.get(c or "", ())) else c for role, c in self.roles.items()}
        told = {column: told[column] for column in names if column in told and column not in self.roles.values()}
        self._usual = {column: counts.most_common(1)[0][0] for column, counts in told.items()}
        self._first = next((column for column, usual in self._usual.items() if usual), None)
        if names == ["value"]:
            self._first = "value"
        arrays = [(c, value.size) for row in rows for c, value in row.items() if isinstance(value, np.ndarray)]
        self._scalars = {c for c, _ in arrays} - {c for c, size in arrays if size != 1} - {"value", "input_ids"}
        # Beside paths, bytes of no known kind are a checksum or the like, and the table is a listing.
        is_listing = self._first is None and any(looks_like_file(value) for row in rows for value in row.values())
        self.has_files = not is_listing and any(
            isinstance(found, bytes) or found["bytes"] is not None
            for row in rows
            for column, value in row.items()
            if column not in self.roles.values()
            for _, found in binaries(column, value)
        )

    def of(self, sample: Any) -> tuple[str | None, str | None, dict[str, bytes]]:
        """The key, the label and the other fields."""
        row, fields, rest = as_row(sample), dict[str, bytes](), dict[str, Any]()
        try:
            label, text, key = (self._take(row, column) for column in self.roles.values())
            for column, value in row.items():
                stored = list(self._stored(column, value))
                if not stored and not (value is None and column in self._usual):
                    rest[column] = value
                elif is_stored_file(value) and value["path"]:
                    rest[column] = {"path": value["path"]}
                for field, data in stored:
                    if field in fields:
                        raise DataError(f"two columns would give the field {field!r}. Rename one.")
                    fields[field] = data
            if text is not None:
                fields["txt"] = str(text).encode()
            if rest or not fields:
                whole = rest if isinstance(sample, Mapping) or not rest else sample
                fields["json"] = json.dumps(whole, ensure_ascii=False, default=_for_json).encode()
        except (TypeError, UnicodeError, UsageError) as error:
            raise DataError(f"it cannot be stored: {error}") from None
        return None if key is None else str(key), None if label is None else name_of(label), fields

    def _take(self, row: dict[str, Any], column: str | None) -> Any:
        """Remove a role's value from the row. One of several values stays there."""
        if column not in row or isinstance(value := _single(row[column]), list | dict):
            return None
        del row[column]
        return None if is_empty(value) else value

    def _stored(self, column: str, value: Any) -> Iterator[tuple[str, bytes]]:
        """The fields of a value that JSON would not suit."""
        if _is_file(value):
            data = value if isinstance(value, bytes) else value["bytes"]
            if data is None and value["path"]:
                raise DataError(
                    f"the column {column!r} names a file that it does not hold. Save the table with its files' bytes, "
                    "or pack a listing of their paths."
                )
            # Raw numbers may start like an image by chance.
            usual = self._usual.get(column)
            extension = _PLAIN if usual == "" and isinstance(value, bytes) else _extension(value) or usual or _PLAIN
            if data is not None:
                yield self._field(column, extension), data
        elif _is_picture(value):
            yield self._field(column, "png"), encode("png", value)
        elif isinstance(value, np.ndarray) and value.dtype != object and column not in self._scalars:
            yield self._field(column, "npy"), encode("npy", value)
        elif isinstance(value, list) and value and all(_is_file(each) or _is_picture(each) for each in value):
            for number, each in enumerate(value):
                yield from self._stored(f"{column}_{number}", each)
        elif any(True for _ in binaries(column, value)):
            yield column_field(column, "msgpack"), encode("msgpack", value)

    def _field(self, column: str, extension: str) -> str:
        stem, own = split_extension("x." + column)
        if own in KNOWN and (extension in (own, _PLAIN) or {own, extension} <= IMAGES) and own not in ("txt", "json"):
            return own if stem == "x" else column_field(stem[2:], own)  # It is named as a field already.
        is_bare = column == self._first and extension not in ("txt", "json", "cls")
        return extension if is_bare else column_field(column, extension)
