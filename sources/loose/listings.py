"""Find the samples in a listing: a row each, with columns for its files, label, caption and key."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardline.sources.errors import DataError, NotFoundError, ShardlineWarning, UsageError
from shardline.sources.listing import Row, read_rows
from shardline.sources.loose.labels import name_of
from shardline.sources.loose.naming import (
    KNOWN,
    UNKNOWN,
    File,
    Planned,
    Stored,
    column_field,
    spellings,
    split_extension,
)
from shardline.sources.loose.trees import describe
from shardline.sources.shards.background import concurrently
from shardline.sources.storage import Storage, basename, join, redact, refuse_command, sibling
from shardline.sources.storage.urls import local_path, origin

_FILES = ("path", "file", "filename", "file_name", "file name", "filepath", "file_path", "image_path", "audio_path")
_ROLES = {"label": ("label", "class", "cls", "category"), "text": ("caption", "text", "txt"), "key": ("__key__", "key")}
_MEDIA = ("image", "img", "audio", "video")


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named. The others are told from their names and values."""

    files: Sequence[str] | None
    label: str | None
    text: str | None
    key: str | None

    def roles(self, columns: Sequence[str], name: str) -> dict[str, str | None]:
        """Which of the columns of the table `name` are its label, its text and its key."""
        return {role: _column(columns, name, getattr(self, role), usual) for role, usual in _ROLES.items()}


def _column(columns: Sequence[str], table: str, given: str | None, usual: Sequence[str] = ()) -> str | None:
    by_name = {column.strip().lower(): column for column in reversed(columns)}
    if given is None:
        return next((by_name[name] for name in usual if name in by_name), None)
    if columns and given.lower() not in by_name:
        raise UsageError(f"{table} has no column {given!r}. Its columns are {list(columns)}.")
    return given if given in columns else by_name.get(given.lower())


def looks_like_file(value: Any) -> bool:
    return isinstance(value, str) and split_extension(value.strip().replace("\\", "/"))[1] in KNOWN


def is_empty(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


class Listing:
    """The rows of one file. Their paths are relative to `root`, or else to the file's folder.

    Unless `exact`, remote files are not asked for their sizes, and a missing file is left for its reader to report.
    """

    def __init__(self, storage: Storage, url: str, root: str | None, columns: Columns, exact: bool) -> None:
        self._exact = exact
        self._storage, self._name, self._trusted = storage, redact(url), columns.files is not None
        root = root or (sibling(url, "") if storage.seekable(url) else "") or "./"
        self._root = os.path.abspath(local_path(root)) if storage.is_local(root) else root
        given = [name.lower() for name in (*(columns.files or ()), columns.label, columns.text, columns.key) if name]
        expected = {*_FILES, *_MEDIA, *given, *(name for names in _ROLES.values() for name in names)}
        self._rows = read_rows(storage.read(url), self._name, expected, looks_like_file)
        self._columns = list(dict.fromkeys(column for row in self._rows for column in row.values))
        self._roles = columns.roles(self._columns, self._name)
        if columns.files is None:
            self._files = [c for c in self._columns if c not in self._roles.values() and self._names_files(c)]
        else:
            self._files = [column for name in columns.files if (column := _column(self._columns, self._name, name))]
        if self._rows and not self._files and not self._roles["text"] and columns.files is None:
            raise DataError(
                f"{self._name}: no column names files in {redact(self._root)}. The columns are {self._columns}. Name "
                "them with files= (--files), and their folder with root= (--root)."
            )

    def _names_files(self, column: str) -> bool:
        if column.strip().lower() in _FILES:
            return True
        values = [row.values[column] for row in self._rows if not is_empty(row.values.get(column))][:100]
        paths = [value for value in values if looks_like_file(value) and "://" not in value]
        return 2 * len(paths) > len(values)

    def _file(self, row: Row, column: str) -> tuple[str, str, File] | None:
        """The stem, the extension's field and the file that a cell names."""
        value, where = row.values.get(column), f"{self._name}, {row.where}"
        if is_empty(value):
            return None
        if not isinstance(value, str):
            raise DataError(f"{where}: the column {column!r} must hold paths, not {type(value).__name__}.")
        path = refuse_command(value, where).strip()
        if "://" not in path:
            path = path.replace("\\", "/")
            if re.match("[A-Za-z]:/", path):
                raise DataError(f"{where}: {value} is on a Windows drive. Make the paths relative to the listing.")
            url = path if path[0] == "/" and self._storage.is_local(self._root) else join(self._root, path.lstrip("/"))
            path = path.removeprefix(self._root + "/")
        elif self._trusted or (origin(path) and origin(path) == origin(self._root) and "::" not in path):
            url, path = path, basename(path)
        else:  # the storage options may hold credentials, which the listing must not be able to send elsewhere
            raise DataError(
                f"{where}: {redact(path)} is elsewhere. To fetch it, name its column with files= (--files)."
            )
        stem, field = split_extension(path)
        try:
            file = self._describe(url)
        except NotFoundError:
            raise DataError(
                f"{where}: {redact(url)} does not exist. Correct or delete the row, or name the files' folder with "
                "root= (--root)."
            ) from None
        except ValueError as error:
            if isinstance(error, UsageError):
                raise
            raise DataError(
                f"{where}: this system cannot open {redact(url)!r}: {error}. Is its locale UTF-8?"
            ) from None
        if not field or (self._storage.is_local(url) and not file.version and file.size != UNKNOWN):
            raise DataError(f"{where}: {redact(url)} is not a file with an extension, which would name its field.")
        return stem, field, file

    def _describe(self, url: str) -> File:
        for spelling in spellings(url) if self._exact or self._storage.is_local(url) else ():
            with suppress(NotFoundError):
                return describe(self._storage, spelling)
        if self._exact:
            raise NotFoundError(redact(url))
        return File(url, UNKNOWN, "")

    def _sample(self, number: int) -> Planned:
        row = self._rows[number]
        label, text, key = (row.values.get(column) if column else None for column in self._roles.values())
        rest = {name: value for name, value in row.values.items() if name not in (*self._files, *self._roles.values())}
        if isinstance(text, list | dict):
            rest[str(self._roles["text"])], text = text, None
        if isinstance(label, list | dict):
            rest[str(self._roles["label"])], label = label, None
        try:
            values: dict[str, Stored | bytes] = {} if is_empty(text) else {"txt": str(text).encode()}
            if rest:
                values["json"] = json.dumps(rest, ensure_ascii=False, default=_as_text).encode()
        except (TypeError, UnicodeError) as error:
            raise DataError(f"{self._name}, {row.where}: {error}.") from None
        fields: dict[str, Stored | bytes] = {}
        for at, column in enumerate(self._files):
            if found := self._file(row, column):
                stem, field, file = found
                if at or (field == "txt" and self._roles["text"]) or (field == "json" and rest) or field == "cls":
                    field = column_field(column, field)
                if field in fields:
                    raise DataError(f"{self._name}: two columns would give the field {field!r}. Rename one.")
                fields[field], key = file, stem if is_empty(key) else key
        if not (fields if self._files else values):
            raise DataError(f"{self._name}, {row.where}: the row names no file. Fill it in or delete it.")
        name = None if is_empty(label) else name_of(label)
        return Planned(
            f"{number:09d}" if is_empty(key) else str(key), fields | values, name, f"{self._name}, {row.where}"
        )

    def samples(self) -> Iterator[Planned]:
        numbers = range(len(self._rows))
        near = self._storage.is_local(self._root) and not any(
            "://" in str(row.values.get(column)) for row in self._rows[:1] for column in self._files
        )
        yield from map(self._sample, numbers) if near or not self._exact else concurrently(self._sample, numbers)
        for role, noun, field in (("label", "label", "cls"), ("text", "caption", "txt")):
            column = self._roles[role]
            if column and (bare := [row.where for row in self._rows if is_empty(row.values.get(column))]):
                message = f"{self._name}: rows without a {noun} get no {field} field: {len(bare):,}, such as {bare[0]}."
                warnings.warn(message, ShardlineWarning, stacklevel=2)


def _as_text(value: object) -> str:
    """Dates and decimals, for JSON."""
    if isinstance(value, bytes):
        raise TypeError("a column holds bytes, where a listing names files. Use sl.parquet, or pack --format parquet")
    return str(value)
