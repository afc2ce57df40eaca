"""A set of shards on disk, and what it is known to hold."""

from __future__ import annotations

import tarfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Dataset:
    """`checksum` is the sum of every sample's `checksum`. A sample's `cls` is its number."""

    folder: Path
    shards: int
    count: int
    checksum: int
    image: str = "jpg"

    @property
    def paths(self) -> list[Path]:
        return [self.folder / shard_name(number) for number in range(self.shards)]

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    @property
    def pattern(self) -> str:
        return self.pattern_at(str(self.folder))

    def pattern_at(self, base: str) -> str:
        """The shards' brace pattern, where `base` serves the folder."""
        return f"{base}/shard-{{0000..{self.shards - 1:04}}}.tar"

    def samples(self) -> Iterator[dict[str, bytes]]:
        """The samples in order, as the standard library reads them."""
        for path in self.paths:
            found: dict[str, dict[str, bytes]] = {}
            with tarfile.open(path) as tar:
                for member in tar:
                    key, _, extension = member.name.partition(".")
                    if content := tar.extractfile(member):
                        found.setdefault(key, {})[extension] = content.read()
            yield from found.values()


def shard_name(number: int) -> str:
    return f"shard-{number:04}.tar"


def checksum(sample: Mapping[str, Any]) -> int:
    """A checksum of a raw sample's key and members."""
    total = zlib.crc32(sample["__key__"].encode())
    for name in sorted(sample):
        if not name.startswith("__"):
            total = zlib.crc32(sample[name], zlib.crc32(name.encode(), total))
    return total


def small_fields(number: int) -> tuple[dict[str, Any], str]:
    """The decoded `json` and `txt` of a small sample."""
    metadata = {"id": number, "width": 300 + number % 400, "height": 200 + number % 300, "source": "camera"}
    return metadata, f"a photo of object number {number}, taken outdoors on a bright day"
