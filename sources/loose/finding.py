"""From a folder, a listing or a zip to samples with their final keys and labels."""

from __future__ import annotations

import hashlib
import os
import warnings
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.sources.loose import labels, trees, zips
from shardline.sources.loose.listings import Columns, Listing
from shardline.sources.loose.naming import Planned, Stored, restored, unique_keys
from shardline.sources.storage import Storage, basename, redact
from shardline.sources.storage.urls import local_path

LISTINGS = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx", ".xls")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}

Fields = dict[str, Stored | bytes]


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The options of `pack` and `sl.files` that decide what the samples are."""

    layout: str | None = None
    compound: Sequence[str] = ()
    classes: Sequence[str] | str | os.PathLike[str] | None = None
    root: str | os.PathLike[str] | None = None
    files: Sequence[str] | None = None
    label_column: str | None = None
    text_column: str | None = None
    key_column: str | None = None

    def __post_init__(self) -> None:
        if self.layout not in (None, "classes", "stems", "listing"):
            raise UsageError(f'layout is "classes", "stems", "listing" or None, not {self.layout!r}.')

    @property
    def columns(self) -> Columns:
        files = [self.files] if isinstance(self.files, str) else self.files
        return Columns(files, self.label_column, self.text_column, self.key_column)

    def kind_of(self, storage: Storage, source: str) -> str:
        """Whether `source` is a "folder", a "listing" or a "zip"."""
        name = basename(source).lower()
        if self.layout == "listing":
            return "listing"
        if storage.is_local(source) and os.path.isdir(local_path(source)):
            return "folder"
        if name.endswith(".zip") and storage.seekable(source):
            return "zip"
        is_listing = storage.is_local(source) or not storage.seekable(source) or name.endswith(LISTINGS)
        return "listing" if is_listing and self.layout is None else "folder"


class _Rows:
    """Plain values in one buffer, since a million small objects would take several times the room.

    Even a few that outlive the listing, scattered among its other objects, keep all that memory from the system.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        self._data, self._edges = bytearray(), array("q", [0])
        pack = msgpack.Packer(unicode_errors="surrogatepass").pack
        for value in values:
            self._data += pack(value)
            self._edges.append(len(self._data))

    def __getitem__(self, row: int) -> Any:
        return msgpack.unpackb(self._data[self._edges[row] : self._edges[row + 1]], unicode_errors="surrogatepass")


class Samples:
    """The samples of a source, in the order of their paths or rows.

    Args:
        out: A folder to pass over.
        exact: Whether every file must exist now, and tell its size and version.

    Attributes:
        layout: As given, or as it was told from the source.
        keys: Each sample's, by row.
        numbers: Each sample's class, where `is_labelled`.
        nbytes: The size of the fields, as far as it is known.
        digest: Of the keys, the fields' names, the labels and what a listing holds itself.
        tally: How many files were "hidden" or "ignored", and how many keys were "renamed".
    """

    def __init__(
        self, storage: Storage, source: str, rules: Rules, out: str | None = None, exact: bool = False
    ) -> None:
        self.tally: Counter[str] = Counter()
        self.layout, planned = _planned(storage, source, rules, out, exact, self.tally)
        self.nbytes, content = 0, hashlib.blake2b(digest_size=8)
        wanted, codes, places, seen, folders = (
            list[str](),
            array("i"),
            dict[str, str](),
            dict[str, int](),
            dict[str, int](),
        )

        def records() -> Iterator[dict[str, Any]]:
            for key, fields, label, where in planned:
                if label is not None:
                    if "cls" in fields:
                        raise DataError(
                            f"{key}.cls lies in a class's folder, which gives it a cls too. Use the stems layout."
                        )
                    if label not in seen:
                        seen[label], places[label] = len(seen), where or redact(source)
                wanted.append(key)
                codes.append(-1 if label is None else seen[label])
                record: dict[str, Any] = dict(fields)
                for field, value in fields.items():
                    self.nbytes += len(value) if isinstance(value, bytes) else max(value.size, 0)
                    if not isinstance(value, bytes):  # the URL's folder is kept once for all its files
                        cut = value.url.rfind("/") + 1
                        record[field] = folders.setdefault(value.url[:cut], len(folders)), value.url[cut:], *value[1:]
                inline = [value for value in fields.values() if isinstance(value, bytes)]
                content.update(ascii((key, label, list(fields), inline)).encode())
                yield record

        self._fields = _Rows(records())
        self._folders = _Rows(folders)
        if not wanted:
            raise DataError(f"{redact(source)} holds no samples.")
        keys = unique_keys(wanted)
        self.tally["renamed"] = sum(map(str.__ne__, keys, wanted))
        self.keys = _Rows(keys)
        given = None if rules.classes is None else labels.load(storage, rules.classes)
        numbers, classes = labels.number(places, given, self.layout == "listing")
        self._classes = _Rows([classes])
        self.is_labelled = np.array(codes) >= 0
        self.numbers = np.array([*map(numbers.__getitem__, seen), 0], np.int64)[np.array(codes)]
        content.update(self.numbers.astype("<i8").tobytes())
        self.digest = content.hexdigest()
        if self.layout == "classes" and given is None and {name.lower() for name in classes} <= _SPLITS:
            message = f"The classes are {classes}, which look like splits. If they are, take each folder by itself."
            warnings.warn(message, ShardlineWarning, stacklevel=2)

    @property
    def classes(self) -> list[str]:
        """The name of each class, by its number."""
        return list(self._classes[0])

    def __len__(self) -> int:
        return len(self.numbers)

    def fields(self, row: int) -> Fields:
        """A sample's bytes, and the files that hold the rest."""
        fields = {
            field: value if isinstance(value, bytes) else restored([self._folders[value[0]] + value[1], *value[2:]])
            for field, value in self._fields[row].items()
        }
        if self.is_labelled[row]:
            fields["cls"] = b"%d" % self.numbers[row]
        return fields


def _planned(
    storage: Storage, source: str, rules: Rules, out: str | None, exact: bool, tally: Counter[str]
) -> tuple[str, Iterator[Planned]]:
    kind, root = rules.kind_of(storage, source), None if rules.root is None else os.fspath(rules.root)
    if kind == "listing":
        return kind, Listing(storage, source, root, rules.columns, exact).samples()
    if (root is not None and kind == "folder") or any(value is not None for value in vars(rules.columns).values()):
        raise UsageError(
            f"{redact(source)} is a {kind}. A root and columns apply only to a listing, or a root to a zip."
        )
    given = [rules.compound] if isinstance(rules.compound, str) else rules.compound
    endings = sorted((ending.lower().lstrip(".") for ending in given), key=len, reverse=True)
    if kind == "zip":
        return trees.group(zips.members(storage, source, root, rules.layout, tally), rules.layout, endings, tally)
    return trees.group(trees.walk(storage, source, out, exact, tally), rules.layout, endings, tally)
