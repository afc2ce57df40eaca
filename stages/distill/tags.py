"""What travels with a sample from the lookup to the augmentation, and from there to the writer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.errors import UsageError
from shardline.sources.hashing import Seeds, derive, spread
from shardline.stages.core.flow import Chunk, Chunks, Flow, Passing, Position
from shardline.stages.core.items import Items, as_list
from shardline.stages.core.randomness import current_scope

_ROOT = derive("teacher")
_LOOKED_UP_AT_ONCE = 1024


class Tag(NamedTuple):
    """A label with a sample's record. As a label, it reaches the workers whatever becomes of the value.

    Attributes:
        seed: The stored int32.
        record: The record's bytes, of the type `kind`.
        checks: The checksums stored beside it. 0 stands for none.
        missing: The message for a key without a record. It is an error only if the sample gets that far.
        partner: The key and the seed of the other sample in a pair.
    """

    place: str
    key: Any
    seed: int
    record: bytes = b""
    kind: Any = None
    checks: Any = (0, 0, 0)
    missing: str = ""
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


def places_and_keys(items: Items) -> list[tuple[str, Any]]:
    """Each item's label as a pair."""
    return [label[:2] if isinstance(label, tuple) else ("the dataset", label) for label in as_list(items.labels)]


class Tagged(Passing):
    """A source with tags for labels, and with seeds made from the stored ones.

    They change at the source so that a dataset's `__getitem__` runs under the stored seed, and so that
    no flow comes between per-sample stages that would be fused.
    """

    def __init__(self, upstream: Flow, tag: Callable[[Items], list[Tag]]) -> None:
        super().__init__(upstream)
        self._tag = tag

    def chunks(self, at: Position) -> Chunks:
        with self.upstream.open(at) as stream:
            while chunk := stream.pull(_LOOKED_UP_AT_ONCE):
                tags = self._tag(chunk.items)
                yield Chunk(Items(chunk.items.values, widened(tags), tags), chunk.after)
