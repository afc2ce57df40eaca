"""Tell files that the dots in their names have merged from the views or frames of one sample."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence

from shardline.sources.errors import ShardlineWarning

DOTS = (
    "A key ends at the first dot of the base name, so dots in names merge samples. "
    "Rename the files, or pass key= with a rule of your own."
)
_MOST_VIEWS = 100
_SERIAL = re.compile(r"(?=.*\d)[0-9a-f_-]{5,}")  # a sample's number or hash


def _stems(fields: Sequence[str]) -> set[str]:
    """What lies between the key and each extension. Nothing if a file has none, and so describes the whole sample."""
    stems = set()
    for field in fields:
        if not (stem := field.removesuffix(".gz").rpartition(".")[0]):
            return set()
        stems.add(stem)
    return stems


def is_word_and_numbers(key: str, fields: Sequence[str]) -> bool:
    """Whether the names are like cat.0.jpg and cat.1.jpg, where only the number can tell one sample from another."""
    name, stems = key.rpartition("/")[2], _stems(fields)
    is_word = not any(map(str.isdigit, name)) and name in (name.lower(), name.upper(), name.title(), name.capitalize())
    return is_word and len(stems) > 1 and all(stem[0].isdigit() for stem in stems)


class DotWatch:
    """Warns once for each shard. Merged files can look just like the frames of a clip, so they are no error."""

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._latest: dict[str, set[str]] = {}  # by shard, the stems of the last sample of numbered files

    def check(self, shard: str, key: str, fields: Sequence[str], alone: bool = False) -> None:
        """Judge a sample by all of its fields. It is `alone` if the shard has no other."""
        stems = _stems(fields)
        if len(stems) < 2 or shard in self._warned:
            return
        numbered = all(any(map(str.isdigit, stem)) for stem in stems)
        merged = is_word_and_numbers(key, fields)
        if not _SERIAL.fullmatch(key.rpartition("/")[2]) or len(stems) > _MOST_VIEWS:
            merged |= alone or (numbered and (len(stems) > _MOST_VIEWS or len(fields) >= 2 * len(stems)))
        if numbered and not merged:  # views have the same numbers in every sample
            merged, self._latest[shard] = stems.isdisjoint(self._latest.get(shard, stems)), stems
        if merged:
            self._warned.add(shard)
            warnings.warn(
                f"{shard}: {len(fields):,} files make the one sample {key!r}, with the fields "
                f"{fields[0]!r} to {fields[-1]!r}. {DOTS} If this is intended, pass key=split_name.",
                ShardlineWarning,
                stacklevel=2,
            )
