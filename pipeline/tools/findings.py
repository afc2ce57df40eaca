"""Find all that is wrong with one shard."""

from __future__ import annotations

import ast
import re
import zlib
from collections import deque
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from shardline.sources import tar
from shardline.sources.codecs import Decoder, as_decoder, decoder_for
from shardline.sources.errors import DataError, NotFoundError, ReadError, StaleIndexError
from shardline.sources.loose.naming import IMAGE_EXTENSIONS
from shardline.sources.shards import manifest
from shardline.sources.shards.pages import PageCache, Table
from shardline.sources.shards.sidecar import CHECKSUMS, REINDEX
from shardline.tools.jobs.progress import reached
from shardline.tools.shard import Shard

_KINDS = {"split": "are apart, because", "duplicate": "Pack each name once", "truncated": r"truncated|cut short"}
_KEY = re.compile(r"""\b[Ss]ample ('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")

_PICKLES = {"pkl", "pickle", "pyd"}


@dataclass(frozen=True)
class Finding:
    """One fault.

    Attributes:
        kind: "truncated", "damaged", "checksum", "duplicate", "split", "stale index", "missing", "unreadable" or
            "undecodable".
        shard: Its URL, without credentials.
        key: The sample, or None if the fault is the whole shard's or hides the key.
        message: The cause, and the remedy if there is one.
    """

    kind: str
    shard: str
    key: str | None
    message: str


class _Expected:
    """What a shard's index says, and which of its samples have not been seen."""

    def __init__(self, shard: Shard) -> None:
        if shard.index is None:
            raise ValueError("the shard has no index")
        folder, self.entry = shard.index
        if manifest.load_entry(shard.storage, folder, self.entry.name) != self.entry:
            raise StaleIndexError(f"The shard's sidecar is missing, or is not the one in the manifest. {REINDEX}")
        count = self.entry.samples
        self.unseen: dict[str, deque[int]] = {}
        if count:
            self._table = Table(PageCache(shard.storage), folder, self.entry, 0, count)
            self._members = self._table.members(0, count)
            for row, key in enumerate(self._table.keys(0, count)):
                self.unseen.setdefault(key, deque()).append(row)

    def changed(self, key: str, fields: dict[str, bytes], end: int) -> list[str] | None:
        """The fields whose checksum fails, or None if the index describes another sample."""
        if not self.unseen.get(key):
            return None
        row = self.unseen[key].popleft()
        members = self._members[row]
        if {m.field: m.size for m in members} != {name: len(data) for name, data in fields.items()}:
            return None
        if self._table.offset(row + 1) != end:
            return None
        return [m.field for m in members if self.entry.flags & CHECKSUMS and zlib.crc32(fields[m.field]) != m.crc]


class _Check:
    def __init__(self, shard: Shard, decode: bool) -> None:
        self._shard, self._decode = shard, decode
        self.found: list[tuple[str, str | None, str]] = []
        self.keys: list[str] = []
        self.shapes: list[list[str]] = []
        self._expected: _Expected | None = None
        self._misfit: str | None = None  # the first key that the index does not describe
        self._damaged = self._unsorted = False

    def run(self) -> None:
        shard = self._shard
        try:
            self._expected = _Expected(shard) if shard.index else None
        except StaleIndexError as error:
            self.found.append(("stale index", None, str(error)))
        with closing(tar.scan(shard.storage, shard.url, shard.options, count=shard.count)) as reading:
            for run in reading:
                for value, cursor in zip(run.values, run.cursors):
                    if isinstance(value, DataError):
                        self._damage(value)
                    else:
                        self._sample(value, cursor)
                if shard.count:
                    reached(min(len(self.keys) / shard.count, 1.0))
        if self._unsorted and shard.storage.seekable(shard.url):
            self._list_split()
        self._compare_totals()

    def _damage(self, error: DataError) -> None:
        text = str(error).removeprefix(self._shard.name).lstrip(",: ")
        keys = _KEY.findall(text)
        bare = re.sub(r"'.*?'", "", text)  # a key may hold any words
        kind = next((kind for kind, words in _KINDS.items() if re.search(words, bare)), "damaged")
        self.found.append((kind, ast.literal_eval(keys[-1]) if keys else None, text))
        self._damaged, self._unsorted = True, self._unsorted or kind == "split"

    def _sample(self, sample: dict[str, Any], end: int) -> None:
        key, _ = sample.pop("__key__"), sample.pop("__url__")
        self.keys.append(key)
        self.shapes.append(list(sample))
        changed = self._expected.changed(key, sample, end) if self._expected else []
        if changed is None:
            self._misfit = self._misfit or key
        for field in changed or ():
            self.found.append(("checksum", key, f"The field {field!r} has changed since it was indexed."))
        for field, data in sample.items() if self._decode else ():
            if fault := decoding_fault(field, field, data):
                self.found.append(("undecodable", key, fault))

    def _list_split(self) -> None:
        """A scan ends at the first sample whose members are apart. This finds the others."""
        shard, rule = self._shard, self._shard.options.rule or tar.split_name
        fields: dict[str, list[str]] = {}
        apart: dict[str, None] = {}
        last = None
        with suppress(DataError):  # what follows damage stays unknown, in a shard that is already reported
            for name, _ in tar.members(shard.storage, shard.url, replace(shard.options, fields=None)):
                if pair := rule(name):
                    if pair[0] != last and pair[0] in fields:
                        apart[pair[0]] = None
                    fields.setdefault(last := pair[0], []).append(pair[1])
        told = {key for kind, key, _ in self.found if kind == "split"}
        message = "The sample's members are apart. Run `shardline reshard --regroup`."
        self.found += [("split", key, message) for key in apart if key not in told]
        self.keys, self.shapes = list(fields), list(fields.values())

    def _compare_totals(self) -> None:
        shard, expected = self._shard, self._expected
        if expected is None:
            if not (shard.index or self._damaged) and shard.count not in (None, len(self.keys)):
                message = f"It has {len(self.keys):,} samples, and the dataset's file of counts says {shard.count:,}."
                self.found.append(("stale index", None, message))
            return
        unseen = [key for key, rows in expected.unseen.items() if rows]
        if self._damaged and self._misfit is None:
            told = {key for _, key, _ in self.found}
            message = "The index lists this sample, which was lost to the damage."
            self.found += [("missing", key, message) for key in unseen if key not in told]
        elif self._misfit or unseen:
            message = f"The index and the shard differ from this sample on. {REINDEX}"
            self.found.append(("stale index", self._misfit or unseen[0], message))
        elif (size := shard.storage.stat(shard.url).size) not in (None, expected.entry.size):
            self.found.append(("stale index", None, f"It has {size:,} bytes, not {expected.entry.size:,}. {REINDEX}"))


@lru_cache(maxsize=1024)
def checking_decoder(field: str) -> Decoder | None:
    """The decoder that shows whether a field is sound, or None for pickles and unknown extensions."""
    extension = field.removesuffix(".gz").rpartition(".")[2]
    if extension in IMAGE_EXTENSIONS:  # as a PIL image, which needs no torch
        from shardline.sources import image

        return as_decoder(field, image.pil(None))
    return None if extension in _PICKLES else decoder_for(field)


def decoding_fault(field: str, kind: str, data: bytes) -> str | None:
    """Why a field does not decode as a file whose name ends in `kind`, if it does not."""
    try:
        if decoder := checking_decoder(kind):
            decoder(data)
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        return f"The field {field!r} does not decode: {error}"
    return None


def check_shard(decode: bool, shard: Shard) -> tuple[list[Any], list[str], list[list[str]]]:
    """The shard's findings as (kind, key, message), its keys, and each sample's fields."""
    check = _Check(shard, decode)
    try:
        check.run()
    except ReadError as error:
        check.found.append(("missing" if isinstance(error, NotFoundError) else "unreadable", None, str(error)))
    return check.found, check.keys, check.shapes
