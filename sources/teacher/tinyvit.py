"""The stores that TinyViT's `save_logits.py` writes: for each rank, a file of keys and one of records."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardline.sources.codecs.charset import decode_text
from shardline.sources.errors import DataError, UsageError
from shardline.sources.storage import Storage, join, redact
from shardline.sources.teacher.keys import Hashes, KeyIndex, hash_keys
from shardline.sources.teacher.layout import Bytes, Facts
from shardline.sources.teacher.store import Records, Store, mapped, names_in

_ENDINGS = ("keys.txt", "values.bin")


@dataclass(frozen=True, repr=False)
class TinyViTStore(Store):
    """A store that TinyViT's own code wrote. Where several ranks hold a key, the lowest wins.

    It has no checksums, so a changed augmentation goes unnoticed. See `sl.distill.seed`.

    Args:
        url: The folder that holds `logits_top<k>_epoch<e>`: TinyViT's `TEACHER_LOGITS_PATH`.
        k: The k in those names.
        ranks: How many ranks recorded it. The files do not say, so without this, the loss of the last
            ranks' files shows only at the first key that they held.
        key: A function from a sample's key to TinyViT's. For an `sl.dataset` whose store has names, as
            ImageNet-22k's has, it turns an index into the name.
    """

    k: int
    ranks: int | None = field(default=None, kw_only=True)
    key: Callable[[Any], Any] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (("k", self.k), ("ranks", 1 if self.ranks is None else self.ranks)):
            if not isinstance(value, int) or value < 1:
                raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}.")
        if self.key is not None and not callable(self.key):
            raise UsageError(f"key takes a function, such as names.__getitem__, not a {type(self.key).__name__}.")

    def _pattern(self) -> str:
        return rf"logits_top{self.k}_epoch(\d+)"

    def _open(self, storage: Storage, epoch: int) -> Records:
        folder = join(os.fspath(self.url), f"logits_top{self.k}_epoch{epoch}")
        names = set(names_in(storage, folder))
        present = [int(match[1]) for name in names if (match := re.fullmatch(r"rank(\d+)-(keys.txt|values.bin)", name))]
        if not present:
            raise UsageError(
                f"{redact(folder)} is missing or empty, so there is no epoch {epoch} with k={self.k}. Check k, or "
                "reuse the first n epochs with cycle=n."
            )
        ranks = range(max(max(present) + 1, self.ranks or 0))
        if missing := [name for rank in ranks for end in _ENDINGS if (name := f"rank{rank}-{end}") not in names]:
            raise DataError(
                f"{redact(folder)} lacks {', '.join(missing[:8])}{' and more' * (len(missing) > 8)}, so not every "
                "rank finished. Copy or record the epoch again."
            )
        facts = Facts(self.k, classes=0)
        hashes, files = zip(*(_read_rank(storage, folder, rank, facts) for rank in ranks))
        hint = (
            f"It has the files of ranks 0 to {ranks[-1]}: were there more? Unless its dataset had get_keys(), "
            "TinyViT's keys are positions in that dataset, as those of sl.dataset are. Where the two differ, give "
            "TinyViTStore a key= function from one to the other."
        )
        return Records(redact(folder), facts, KeyIndex.of(np.concatenate(hashes)), files, None, hint, self.key)


def _read_rank(storage: Storage, folder: str, rank: int, facts: Facts) -> tuple[Hashes, Bytes]:
    keys_url, values_url = (join(folder, f"rank{rank}-{ending}") for ending in _ENDINGS)
    text = storage.read(keys_url)
    try:
        lines = decode_text(text).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    except DataError:
        raise DataError(f"{redact(keys_url)} is not text in a Unicode encoding. Save it as UTF-8.") from None
    keys = [key for line in lines if (key := line.strip().strip("\ufeff\x1a"))]
    values, size = mapped(storage, values_url), facts.record.itemsize
    if len(values) != len(keys) * size:
        raise DataError(
            f"{redact(values_url)} has {len(values):,} bytes, but the {len(keys):,} keys of rank{rank}-keys.txt need "
            f"{len(keys) * size:,} with k={facts.k}. One of the two is cut or edited: copy them again."
        )
    return hash_keys(keys), values.reshape(len(keys), size)
