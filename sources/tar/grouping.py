"""Check that members group into sound samples, and name the cause where they do not."""

from __future__ import annotations

from collections import Counter
from typing import Any

from shardline.sources.errors import DataError, LimitError
from shardline.sources.tar.dots import DOTS, is_word_and_numbers
from shardline.sources.tar.options import TarOptions

Shape = tuple[str, ...]  # a sample's fields, in the shard's order

_REMEMBERED = 4096


def unsorted(name: str, offset: int, key: str, before: Shape, now: Shape) -> DataError:
    merged = f" Are these files separate samples? {DOTS}" if is_word_and_numbers(key, before + now) else ""
    return DataError(
        f"{name}, offset {offset:,}: the members of sample {key!r} are apart, because the files were "
        f"packed unsorted: {now[0]!r} does not follow {before[0]!r}. Any sample here may lack fields. "
        f"Run `shardline reshard --regroup`, or pack the files again with `tar --sort=name`.{merged}"
    )


class Shapes:
    """Judges each combination of fields once."""

    def __init__(self, name: str, options: TarOptions) -> None:
        self._name, self._options = name, options
        self._sound: set[Shape] = set()

    def all_sound(self, keys: list[str], shapes: list[Shape]) -> bool:
        new = set(shapes) - self._sound
        return not (new and any(self.fault(key, shape, 0) for shape, key in dict(zip(shapes, keys)).items()))

    def fault(self, key: str, shape: Shape, offset: int) -> DataError | None:
        if shape in self._sound:
            return None
        if len(shape) > self._options.limits.members_per_sample:
            return self.crowded(key, len(shape), offset)
        if len({*shape, "__key__", "__url__"}) < len(shape) + 2:
            return self.twice(key, Counter([*shape, "__key__", "__url__"]).most_common(1)[0][0], offset)
        if len(self._sound) > 1024:
            self._sound.clear()
        self._sound.add(shape)
        self._options.warn_if_merged(self._name, key, shape)
        return None

    def twice(self, key: str, field: str, offset: int) -> DataError:
        return DataError(
            f"{self._name}, offset {offset:,}: sample {key!r} has the field {field!r} twice. "
            "Pack each name once; extensions that differ only in case count as one."
        )

    def repeated(self, key: str, field: str, offset: int) -> DataError:
        return DataError(
            f"{self._name}, offset {offset:,}: sample {key!r} has the field {field!r} twice, because an earlier "
            "sample of this shard has the same key. Write the shard again, with a key for each sample."
        )

    def crowded(self, key: str, count: int, offset: int) -> DataError | None:
        try:
            what = f"{self._name}, offset {offset:,}: the members of sample {key!r}"
            self._options.limits.check("members_per_sample", count, what)
        except LimitError as error:
            return LimitError(f"{error} {DOTS}")
        return None


class Keys:
    """Notices a key that comes back.

    If `bounded`, it remembers a shard's first keys and its latest. Unsorted packing brings back nearly
    every key, so it is found whatever the shard's size. A lone repeat from far back may pass.
    """

    def __init__(self, bounded: bool) -> None:
        self._most = _REMEMBERED if bounded else float("inf")
        self._first: dict[str, Shape] = {}
        self._older: dict[str, Shape] = {}
        self._latest = self._first
        self._other_archives: dict[str, Shape] = {}

    def add_if_new(self, keys: list[str], shapes: list[Shape]) -> bool:
        new = dict(zip(keys, shapes))
        if len(new) < len(keys):
            return False
        for known in (self._first, self._older, self._latest, self._other_archives):
            if known and not known.keys().isdisjoint(new.keys()):
                return False
        self._remember(new)
        return True

    def add(self, key: str, shape: Shape) -> Shape | None:
        """Remember one key, and return the shape that it had before, if it may not come back."""
        before = self._latest.get(key) or self._older.get(key) or self._first.get(key)
        if before is None:
            # Archives that were numbered apart and then concatenated share keys, and also fields.
            before = self._other_archives.get(key)
            before = before if before and set(before).isdisjoint(shape) else None
            self._remember({key: shape})
        return before

    def next_archive(self) -> None:
        if len(self._other_archives) > 4 * self._most:
            self._other_archives = {}
        for known in (self._first, self._older, self._latest):
            self._other_archives.update(known)
        self._first, self._older = {}, {}
        self._latest = self._first

    def _remember(self, new: dict[str, Any]) -> None:
        self._latest.update(new)
        if len(self._latest) >= self._most:
            self._older, self._latest = {} if self._latest is self._first else self._latest, {}
