"""Keep the samples that were read lately, so that the segments of one need not each fetch it again."""

from __future__ import annotations

import copy
import sys
import threading
import weakref
from collections import Counter, OrderedDict
from typing import Any

from shardline.sources.storage.lazy import LazyFile

_OVERHEAD, _FIELD_OVERHEAD = 500, 100  # what Python spends on keeping a sample, and on each of its fields
_LARGE = 16 << 10  # A smaller field is not worth keeping only to save a copy of it.
_UNCHANGING = (bytes, str, int, float, LazyFile, type(None))

Place = tuple[int, int]
"""A sample's part and row."""


class Slot:
    """Holds one sample, once it has been read. The readings that wait for the same sample have the same slot."""

    __slots__ = ("__weakref__", "key", "largest", "nbytes", "place", "sample")

    def __init__(self, place: Place) -> None:
        self.place, self.nbytes, self.largest = place, 0, b""
        self.key: Any = None
        self.sample: dict[str, Any] | None = None

    def fill(self, sample: dict[str, Any], mean_bytes: int) -> None:
        """`mean_bytes` is the size of those that it was read with, which stands for fields of other types."""
        nbytes = sum(len(value) for value in sample.values() if isinstance(value, bytes))
        self.nbytes = max(nbytes, mean_bytes) + _OVERHEAD + _FIELD_OVERHEAD * len(sample)
        self.largest = max((value for value in sample.values() if isinstance(value, bytes)), key=len, default=b"")
        self.sample = sample


def copy_of(sample: dict[str, Any]) -> dict[str, Any]:
    """A copy that a stage may change in place. It shares the sample's bytes."""
    return {name: value if isinstance(value, _UNCHANGING) else copy.deepcopy(value) for name, value in sample.items()}


class RecentSamples:
    """The latest 32 MB of samples, and beyond them all whose bytes are in memory anyway. Threads may share it."""

    BYTES = 32 << 20

    def __init__(self) -> None:
        self._lock, self._added = threading.Lock(), 0
        self._slots: weakref.WeakValueDictionary[Place, Slot] = weakref.WeakValueDictionary()
        self._kept: OrderedDict[Place, Slot] = OrderedDict()

    def __contains__(self, place: Place) -> bool:
        return place in self._slots

    def claim(self, place: Place) -> tuple[Slot, bool]:
        """The sample's slot, and whether it is new, so that the caller must read the sample."""
        with self._lock:
            if (slot := self._slots.get(place)) is None:
                slot = self._slots[place] = Slot(place)
                return slot, True
            if place in self._kept:
                self._kept.move_to_end(place)
            return slot, False

    def keep(self, slot: Slot) -> None:
        """Hold on to a slot that has just been filled."""
        with self._lock:
            if self._added > self.BYTES // 4:
                self._sweep()
            self._kept[slot.place] = slot
            self._added += slot.nbytes

    def _sweep(self) -> None:
        room, self._added, slots = self.BYTES, 0, list(self._kept.values())
        in_use = _in_use([slot for slot in slots if len(slot.largest) >= _LARGE])
        for slot in reversed(slots):
            if slot not in in_use:
                room -= slot.nbytes
                if room < 0:
                    del self._kept[slot.place]


def _in_use(slots: list[Slot]) -> set[Slot]:
    """Those whose largest field some segment still holds. A wrong answer costs only memory or another read.

    Bytes take no weak reference, so their references are counted: those of the slots, and the argument's.
    """
    own = Counter(id(value) for slot in slots for value in (slot.largest, *(slot.sample or {}).values()))
    return {slot for slot in slots if sys.getrefcount(slot.largest) > own[id(slot.largest)] + 1}
