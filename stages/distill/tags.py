"""What travels with a sample from the lookup to the augmentation, and from there to the writer."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from shardline.sources.errors import UsageError
from shardline.sources.hashing import Seeds, derive, spread
from shardline.stages.base.items import Items, as_list
from shardline.stages.base.randomness import current_scope

_ROOT = derive("teacher")


class Tag(NamedTuple):
    """A label with a sample's record. As a label, it reaches the workers whatever becomes of the value.

    Attributes:
        seed: The stored int32.
        record: The record's bytes, of the type `kind`.
        checks: The checksums stored beside it. 0 stands for none.
        missing: The message for a key without a record. It is an error only if the sample gets that far.
        unpaired: What to say if the sample no longer lies beside its partner.
        partner: The key and the seed of the other sample in a pair.
    """

    shard: str
    key: Any
    seed: int
    record: bytes = b""
    kind: Any = None
    checks: Any = (0, 0, 0)
    missing: str = ""
    unpaired: str = ""
    partner: tuple[Any, int] = ("", 0)


class Key(str):
    """A sample's key, as a string that also brings the writer the sample's seed and checksums."""

    seed: int
    checks: tuple[int, ...]

    @staticmethod
    def of(tag: Tag, checks: tuple[int, ...]) -> Key:
        """The key of a tagged sample."""
        key = Key(tag.key)
        key.seed, key.checks = tag.seed, checks
        return key


def tag_of(label: Any) -> Tag:
    """The tag in a label. A repeat that pads a batch has that of its original."""
    tag = getattr(label, "of", label)
    if not isinstance(tag, Tag):
        raise UsageError("The sample has no stored seed: it is not one that record() or replay() got from the source.")
    return tag


def seed() -> int:
    """The sample's stored int32 seed, inside an augmentation that `record` or `replay` is running.

    An augmentation with a generator of its own, as TinyViT's has, seeds that with it.

    >>> sample = next(iter(sl.shards("data/train-0000.tar").record(lambda _: {"used": sl.distill.seed()})))
    >>> sample["used"] == sample["__seed__"]
    True
    """
    return tag_of(current_scope("sl.distill.seed()").label).seed


def widened(tags: list[Tag]) -> Seeds:
    """The 64-bit seed that each stored seed stands for."""
    return spread(_ROOT, np.array([tag.seed for tag in tags], np.int64))


def shards_and_keys(items: Items) -> list[tuple[str, Any]]:
    """Each item's label as a pair."""
    return [label[:2] if isinstance(label, tuple) else ("the dataset", label) for label in as_list(items.labels)]
