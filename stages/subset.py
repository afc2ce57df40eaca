"""A part of a dataset, chosen by key, with exact counts."""

from __future__ import annotations

import hashlib
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from shardline.sources.catalog import Catalog
from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.sources.hashing import derive, spread, uniform
from shardline.stages.base.source import Narrowing
from shardline.stages.key_sets import Matcher, PackedKeys, key_set, matcher

_KEY = "A key is a member's path without its extensions, as a string."


_MOST_HASHED = 100


def _short_hash(key: Any) -> str:
    return hashlib.blake2b(str(key).encode("utf-8", "surrogateescape"), digest_size=3).hexdigest()


@dataclass(frozen=True, eq=False, repr=False)
class Subset(Narrowing):
    """Read only some samples. See `Pipeline.subset`, `Pipeline.split` and `Pipeline.fold`.

    Each key has a fixed place in [0, 1) under `salt`. `between` keeps the keys whose place lies
    between two bounds, or with `outside`, all others.
    """

    keep: Collection[Any] | None = None
    drop: Collection[Any] | None = None
    between: tuple[float, float] | None = None
    outside: bool = False
    salt: str = ""
    _listed: Iterable[Any] = field(default=(), init=False, repr=False)  # The keys to drop, if they came in an order.

    def __post_init__(self) -> None:
        for name in ("keep", "drop"):
            keys = getattr(self, name)
            if isinstance(keys, (str, bytes)):
                raise UsageError(f"{name}= takes a collection of keys, not one string.")
            if keys is not None:
                keys = keys.tolist() if hasattr(keys, "tolist") else keys
                kept = key_set(keys)
                object.__setattr__(self, name, kept)
                if name == "drop" and isinstance(keys, Sequence):
                    listed = kept if isinstance(kept, PackedKeys) else tuple(dict.fromkeys(keys))
                    object.__setattr__(self, "_listed", listed)
        if self.between and not 0 <= self.between[0] <= self.between[1] <= 1:
            raise UsageError(f"A fraction of the data must lie between 0 and 1, not {self.between[1]!r}.")

    def summary(self) -> list[Any]:
        """For a state: how many keys are dropped, and if they are few, a short hash of each."""
        keys = self.drop or ()
        return [len(keys), "".join(sorted(map(_short_hash, keys))) if len(keys) <= _MOST_HASHED else ""]

    def as_it_was(self, summary: list[Any] | None) -> Subset | None:
        """The subset before more keys were dropped, as far as its `summary` of that time tells."""
        if summary is None:
            return None
        count, hashes = summary
        if count == len(self.drop or ()):
            return self
        known = {hashes[at : at + 6] for at in range(0, len(hashes), 6)}
        earlier = (
            (key for key in self.drop or () if _short_hash(key) in known) if known else islice(self._listed, count)
        )
        return replace(self, drop=list(earlier))

    def within_bounds(self, keys: list[Any]) -> Any:
        """Which of `keys` are kept by `between`, as an array of booleans."""
        if not self.between:
            return np.ones(len(keys), bool)
        texts = (str(key).encode("utf-8", "surrogateescape") for key in keys)
        hashes = np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts), "<u8")
        places = uniform(spread(derive(self.salt), hashes))
        return ((places >= self.between[0]) & (places < self.between[1])) != self.outside


def chosen_by_key(catalog: Catalog, subsets: Sequence[Subset], divides: bool = False) -> list[Any]:
    """For each part of a catalog with counts: which samples every subset keeps, as packed bits.

    `divides` says that the samples will be divided into segments, whose keys a subset cannot choose.
    """
    keeps = [matcher(subset.keep) for subset in subsets if subset.keep is not None]
    drops, matched = [matcher(subset.drop) for subset in subsets if subset.drop], set[Matcher]()

    def choose(part: int, count: int) -> Any:
        keys = catalog.keys(part, np.arange(count))
        masks = [subset.within_bounds(keys) for subset in subsets] + [keep.match(keys) for keep in keeps]
        for drop in drops:
            masks.append(~drop.match(keys))
            if not masks[-1].all():
                matched.add(drop)
        return np.packbits(np.logical_and.reduce(masks))

    with ThreadPoolExecutor(16) as pool:
        masks = list(pool.map(choose, range(len(catalog.names)), np.diff(catalog.bounds).tolist()))
    for keys in keeps + drops if divides else ():
        if segment := min((key for key in map(str, keys.unmatched()) if re.search(r"#[0-9]+\Z", key)), default=None):
            raise UsageError(
                f"{segment!r} names a segment, but a subset chooses whole files. Give the file's own key, or choose "
                "segments with .where(), for example on a table about them that is joined afterwards."
            )
    if wanted := {key for keep in keeps for key in keep.unmatched()}:
        raise UsageError(
            f"{len(wanted)} of the keys to keep are not in the data, such as {min(wanted, key=str)!r}. {_KEY}"
        )
    for drop in drops:
        if drop not in matched:
            message = f"None of the keys to drop is in the data, such as {min(drop.unmatched(), key=str)!r}. {_KEY}"
            warnings.warn(message, ShardlineWarning, stacklevel=2)
    return masks
