"""The bytes of a store's files: a header, and then arrays. docs/distillation.md describes them."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import DataError, UsageError
from shardline.sources.storage import PendingFile, redact

VERSION = 1
HEADER = 4096
_MAGIC = b"shardline teacher\n"
_ALIGNMENT = 64  # NumPy copies a whole array in order to search it, unless it is aligned.
_MOST_NARROW_CLASSES = 32_767

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Facts:
    """What holds for all the records of an epoch.

    Attributes:
        classes: The length of the teacher's output. 0 if that is not known.
        mix: The settings of Mixup and CutMix, if samples were mixed in pairs.
        order: What fixed those pairs, in words.
    """

    k: int
    classes: int
    mix: str = ""
    order: str = ""

    @property
    def record(self) -> np.dtype[np.void]:
        """The type of a record."""
        index = "<i2" if self.classes <= _MOST_NARROW_CLASSES else "<i4"
        return np.dtype([("seed", "<i4"), ("indices", index, (self.k,)), ("values", "<f2", (self.k,))])

    @property
    def checks(self) -> int:
        """The checksums beside a record: of the sample and, in a pair, of its partner's key and of the mixture."""
        return 3 if self.mix else 1


@dataclass(frozen=True)
class Header:
    """The start of a file. `key_bytes` is above 0 in a part, which holds its keys and is not sorted."""

    facts: Facts
    count: int
    key_bytes: int = 0

    def sections(self) -> dict[str, tuple[int, str, tuple[int, ...]]]:
        """The offset, type and shape of each array, in the order of the file."""
        count = self.count
        shapes: dict[str, tuple[str, tuple[int, ...]]]
        if self.key_bytes:
            shapes = {"hashes": ("<u8", (count, 2)), "seeds": ("<i4", (count,)), "keys": ("u1", (self.key_bytes,))}
        else:
            shapes = {"first": ("<u8", (count,)), "second": ("<u8", (count,)), "rows": ("<i8", (count,))}
        shapes["checks"] = ("<u4", (count, self.facts.checks))
        shapes["records"] = ("u1", (count, self.facts.record.itemsize))
        sections, offset = {}, HEADER
        for name, (kind, shape) in shapes.items():
            sections[name] = (offset, kind, shape)
            offset += math.prod(shape) * np.dtype(kind).itemsize
            offset += -offset % _ALIGNMENT
        return sections

    @property
    def records_at(self) -> int:
        """The offset of the records, which end the file."""
        return self.sections()["records"][0]

    def array(self, data: Any, name: str) -> NDArray[Any]:
        """A view of one array in the file's bytes."""
        offset, kind, shape = self.sections()[name]
        return np.frombuffer(data, kind, math.prod(shape), offset).reshape(shape)

    def write(self, file: PendingFile, arrays: Mapping[str, Iterable[NDArray[Any]]]) -> None:
        """Write a whole file. Each array comes in pieces."""
        text = json.dumps({"version": VERSION, "count": self.count, "key_bytes": self.key_bytes, **asdict(self.facts)})
        if len(_MAGIC) + len(text) > HEADER:
            raise UsageError(f"The settings of the recording do not fit a header of {HEADER} bytes: {text}")
        written = file.write((_MAGIC + text.encode()).ljust(HEADER))
        for name, (offset, kind, _) in self.sections().items():
            written += file.write(bytes(offset - written))
            for piece in arrays[name]:
                written += file.write(np.ascontiguousarray(piece, kind).data)

    @staticmethod
    def read(head: bytes, size: int, url: str) -> Header:
        """The header at the start of a file of `size` bytes."""
        damaged = f"{redact(url)} is not a file of teacher outputs, or its header is damaged. Record it again."
        try:
            found = json.loads(head[len(_MAGIC) : HEADER]) if head.startswith(_MAGIC) else {}
            if found["version"] != VERSION:
                raise UsageError(
                    f"{redact(url)} has version {found['version']!r}, and this is {VERSION}. Upgrade shardline."
                )
            facts = Facts(int(found["k"]), int(found["classes"]), str(found["mix"]), str(found["order"]))
            header = Header(facts, int(found["count"]), int(found["key_bytes"]))
            expected = header.records_at + header.count * facts.record.itemsize
        except UsageError:
            raise
        except (ValueError, LookupError, TypeError):
            raise DataError(damaged) from None
        if size != expected:
            raise DataError(
                f"{redact(url)} has {size:,} bytes, but its {header.count:,} records need {expected:,}. "
                "Copy or record it again."
            )
        return header
