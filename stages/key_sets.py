"""Sets of sample keys that stay small when they have millions of members, and matching keys against them."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, compress, pairwise
from typing import Any

import numpy as np

_FEWEST_PACKED = 10_000  # A frozenset of this many takes about a megabyte.
_BLOCK = 1 << 14  # keys that are compressed together
_NUMBERS = (int, float, np.integer, np.floating)


class PackedKeys(Collection[Any]):
    """Distinct keys in their given order, all strings without NUL or all 64-bit integers, in compressed blocks.

    `in` reads every block. Use a `matcher` to look up many keys.
    """

    def __init__(self, keys: Sequence[Any], are_text: bool) -> None:
        self.are_text, self._count = are_text, len(keys)
        # One buffer, since separate blocks would keep the freed memory between them resident.
        self._data, self._bounds = bytearray(), [0]
        for at in range(0, len(keys), _BLOCK):
            self._data += self._pack(keys[at : at + _BLOCK])
            self._bounds.append(len(self._data))

    def _pack(self, keys: Sequence[Any]) -> bytes:
        if not self.are_text:
            return zlib.compress(np.array(keys, "<i8").tobytes(), 1)
        text = "\0".join(keys)
        if text.count("\0") >= len(keys):
            raise ValueError("A key holds the separator.")
        data = text.encode("utf-8", "surrogatepass")
        # In random identifiers, coding the chance repeats takes more room than coding each character.
        by_character = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
        return min(zlib.compress(data, 1), by_character.compress(data) + by_character.flush(), key=len)

    def blocks(self) -> Iterator[list[Any]]:
        """The keys, some thousands at a time."""
        for start, stop in pairwise(self._bounds):
            data = zlib.decompress(self._data[start:stop])
            if self.are_text:
                yield data.decode("utf-8", "surrogatepass").split("\0")
            else:
                yield np.frombuffer(data, "<i8").tolist()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.blocks())

    def __contains__(self, key: object) -> bool:
        return any(key in block for block in self.blocks())


def key_set(keys: Iterable[Any]) -> Collection[Any]:
    """The distinct keys: packed if they are many and of one kind, and otherwise as a frozenset."""
    if isinstance(keys, PackedKeys):
        return keys
    listed = keys if isinstance(keys, list | tuple) else list(keys)
    if len(listed) >= _FEWEST_PACKED:
        kinds = set(map(type, listed))
        are_text = kinds <= {str, np.str_}
        if are_text or all(kind is int or issubclass(kind, np.signedinteger) for kind in kinds):
            try:
                return PackedKeys(_distinct(listed), are_text)
            except (ValueError, OverflowError):  # a NUL, or more than 64 bits
                pass
    return frozenset(listed)


def _hashes(keys: Iterable[Any]) -> Any:
    return np.fromiter(map(hash, keys), np.int64)


def _distinct(keys: Sequence[Any]) -> Sequence[Any]:
    """The first of equal keys. Sorted hashes show that there are no others, in far less memory than a dict."""
    hashes = _hashes(keys)
    hashes.sort()
    return list(dict.fromkeys(keys)) if (hashes[1:] == hashes[:-1]).any() else keys


class Matcher(ABC):
    """Looks keys up in a set, from any thread, and remembers which members it has met."""

    @abstractmethod
    def match(self, keys: list[Any]) -> Any:
        """Which of `keys` are members, as an array of booleans."""

    @abstractmethod
    def unmatched(self) -> Iterable[Any]:
        """The members that no call of `match` has met."""


def matcher(members: Collection[Any]) -> Matcher:
    """A matcher for a result of `key_set`. It takes several times the memory of packed keys, so drop it after use."""
    return _PackedMatcher(members) if isinstance(members, PackedKeys) else _SetMatcher(members)


class _SetMatcher(Matcher):
    def __init__(self, members: Collection[Any]) -> None:
        self._members, self._unmatched = members, set(members)

    def match(self, keys: list[Any]) -> Any:
        self._unmatched.difference_update(keys)
        return np.fromiter(map(self._members.__contains__, keys), bool, len(keys))

    def unmatched(self) -> Iterable[Any]:
        return self._unmatched


class _PackedMatcher(Matcher):
    """Compares codes of 128 bits: a first half by which the members are sorted, and a second that confirms."""

    def __init__(self, members: PackedKeys) -> None:
        self._members = members
        first, self._second = np.empty(len(members), np.int64), np.empty(len(members), np.int64)
        for at, block in zip(range(0, len(members), _BLOCK), members.blocks()):
            first[at : at + _BLOCK], self._second[at : at + _BLOCK] = self._codes(block)
        self._order = np.argsort(first)
        first.sort()
        self._first, self._met = first, np.zeros(len(members), bool)

    def _codes(self, keys: list[Any]) -> tuple[Any, Any]:
        if self._members.are_text:  # Python's hashes differ between processes, but these never leave this one.
            return _hashes(keys), _hashes([key + "\0" for key in keys])
        numbers = np.array(keys, np.int64)
        return numbers, numbers

    def match(self, keys: list[Any]) -> Any:
        if self._members.are_text:
            possible: list[Any] = [isinstance(key, str) for key in keys]
        else:  # As in a set, 1.0 matches 1.
            possible = [isinstance(key, _NUMBERS) and -(2**63) <= key < 2**63 and key % 1 == 0 for key in keys]
        first, second = self._codes(list(compress(keys, possible)))
        found = np.zeros(len(first), bool)
        sought = np.argsort(first)  # A search in order stays in the cache.
        places = np.searchsorted(self._first, first[sought])
        while len(sought):  # more than once, since two members may share a first half
            same = self._first.take(places, mode="clip") == first[sought]
            same &= places < len(self._first)
            sought, places = sought[same], places[same]
            members = self._order[places]
            confirmed = self._second[members] == second[sought]
            found[sought[confirmed]] = self._met[members[confirmed]] = True
            sought, places = sought[~confirmed], places[~confirmed] + 1
        mask = np.array(possible, bool)
        mask[mask.nonzero()] = found
        return mask

    def unmatched(self) -> Iterable[Any]:
        return () if self._met.all() else compress(self._members, ~self._met)
