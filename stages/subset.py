"""A part of a dataset, chosen by key, with exact counts."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardline.sources.catalog import Catalog, Reading
from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.sources.hashing import Numbers, derive, spread, uniform
from shardline.stages.base.source import Directive

_KEY = "A key is a member's path without its extensions, as a string."


_MOST_HASHED = 100


def _short_hash(key: Any) -> str:
    return hashlib.blake2b(str(key).encode("utf-8", "surrogateescape"), digest_size=3).hexdigest()


@dataclass(frozen=True, eq=False, repr=False)
class Subset(Directive):
    """Read only some samples. See `Pipeline.subset`, `Pipeline.split` and `Pipeline.fold`.

    Each key has a fixed place in [0, 1) under `salt`. `between` keeps the keys whose place lies
    between two bounds, or with `outside`, all others.
    """

    keep: Collection[Any] | None = None
    drop: Collection[Any] | None = None
    between: tuple[float, float] | None = None
    outside: bool = False
    salt: str = ""
    _listed: Sequence[Any] = field(default=(), init=False, repr=False)  # The keys to drop, if they came in an order.

    def __post_init__(self) -> None:
        for name in ("keep", "drop"):
            keys = getattr(self, name)
            if isinstance(keys, (str, bytes)):
                raise UsageError(f"{name}= takes a collection of keys, not one string.")
            if keys is not None:
                keys = keys.tolist() if hasattr(keys, "tolist") else keys
                object.__setattr__(self, name, frozenset(keys))
                if name == "drop" and isinstance(keys, Sequence):
                    object.__setattr__(self, "_listed", tuple(dict.fromkeys(keys)))
        if self.between and not 0 <= self.between[0] <= self.between[1] <= 1:
            raise UsageError(f"A fraction of the data must lie between 0 and 1, not {self.between[1]!r}.")

    def summary(self) -> list[Any]:
        """For a state: how many keys are dropped, and if they are few, a short hash of each."""
        keys = self.drop or ()
        return [len(keys), "".join(sorted(map(_short_hash, keys))) if len(keys) <= _MOST_HASHED else ""]

    def as_it_was(self, summary: list[Any]) -> Subset:
        """The subset before more keys were dropped, as far as its `summary` of that time tells."""
        count, hashes = summary
        if count == len(self.drop or ()):
            return self
        known = {hashes[at : at + 6] for at in range(0, len(hashes), 6)}
        return replace(
            self, drop=[k for k in self.drop or () if _short_hash(k) in known] if known else self._listed[:count]
        )

    def chosen(self, keys: list[Any]) -> Any:
        """Which of `keys` are kept, as an array of booleans."""
        mask = np.ones(len(keys), bool)
        if self.keep is not None:
            mask &= np.fromiter(map(self.keep.__contains__, keys), bool, len(keys))
        if self.drop is not None:
            mask &= ~np.fromiter(map(self.drop.__contains__, keys), bool, len(keys))
        if self.between:
            texts = (str(key).encode("utf-8", "surrogateescape") for key in keys)
            hashes = np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts), "<u8")
            places = uniform(spread(derive(self.salt), hashes))
            mask &= ((places >= self.between[0]) & (places < self.between[1])) != self.outside
        return mask


class Selection(Catalog):
    """The samples of a catalog that every one of `subsets` keeps, numbered afresh."""

    def __init__(self, whole: Catalog, subsets: tuple[Subset, ...]) -> None:
        if whole.counts is None:
            raise UsageError(
                "A subset needs the keys before anything is read. Index the shards (shardline index URLS), "
                "or filter while reading with .select()."
            )
        self._whole, self.names, self.block, self.nbytes = whole, whole.names, whole.block, whole.nbytes
        self.urls = whole.urls
        wanted = {key for subset in subsets for key in subset.keep or ()}
        drops, matched = [frozenset(subset.drop) for subset in subsets if subset.drop], set[int]()

        def choose(part: int, count: int) -> Any:
            keys = whole.keys(part, np.arange(count))
            wanted.difference_update(keys)
            matched.update(id(drop) for drop in drops if not drop.isdisjoint(keys))
            return np.packbits(np.logical_and.reduce([subset.chosen(keys) for subset in subsets]))

        with ThreadPoolExecutor(16) as pool:
            self._masks = list(pool.map(choose, range(len(whole.counts)), whole.counts.tolist()))
        if wanted:
            raise UsageError(
                f"{len(wanted)} of the keys to keep are not in the data, such as {min(wanted, key=str)!r}. {_KEY}"
            )
        for drop in drops:
            if id(drop) not in matched:
                message = f"None of the keys to drop is in the data, such as {min(drop, key=str)!r}. {_KEY}"
                warnings.warn(message, ShardlineWarning, stacklevel=2)
        self.counts = np.array([np.unpackbits(mask).sum() for mask in self._masks], np.int64)
        self._latest: tuple[int, Numbers] = (-1, self.counts)

    def _rows(self, part: int, rows: Numbers) -> Numbers:
        latest = self._latest
        if latest[0] != part:
            latest = self._latest = (part, np.flatnonzero(np.unpackbits(self._masks[part])))
        return latest[1][rows]

    def describe(self) -> dict[str, Any]:
        chosen = hashlib.blake2b(b"".join(mask.tobytes() for mask in self._masks), digest_size=8)
        return self._whole.describe() | {"subset": chosen.hexdigest()}

    def read(self, part: int, rows: Numbers) -> Reading:
        return self._whole.read(part, self._rows(part, rows))

    def expect(self, part: int, rows: Numbers) -> None:
        self._whole.expect(part, self._rows(part, rows))

    def close(self) -> None:
        self._whole.close()

    def keys(self, part: int, rows: Numbers) -> list[Any]:
        return self._whole.keys(part, self._rows(part, rows))
