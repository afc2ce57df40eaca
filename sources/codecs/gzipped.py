"""Fields whose names end in `.gz`."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardline.sources.codecs.decoder import Decoder
from shardline.sources.codecs.stacks import Room
from shardline.sources.errors import DataError
from shardline.sources.hashing import Seeds
from shardline.sources.limits import Limits

GZIP_MAGIC = b"\x1f\x8b\x08"


@dataclass(frozen=True)
class Gzipped(Decoder):
    """Decompresses a field, up to `Limits.field_bytes`, and hands it to `inner`, if there is one."""

    inner: Decoder | None = None

    def decode(self, data: bytes, seed: int, limits: Limits) -> Any:
        plain = _decompress(data, limits)
        return plain if self.inner is None else self.inner.decode(plain, seed, limits)

    def decode_all(self, fields: Sequence[bytes], seeds: Seeds, limits: Limits, room: Room) -> list[Any]:
        plain = [_decompress(data, limits) for data in fields]
        return plain if self.inner is None else self.inner.decode_all(plain, seeds, limits, room)

    @property
    def reads_fields(self) -> bool:
        return self.inner is not None and self.inner.reads_fields

    def given(self, sample: Mapping[str, Any]) -> Decoder:
        return self if self.inner is None else Gzipped(self.inner.given(sample))

    @property
    def companions(self) -> Mapping[str, bool]:
        return {} if self.inner is None else self.inner.companions

    def accompany(self, sample: dict[str, Any], data: bytes, seed: int, limits: Limits) -> None:
        if self.inner is not None:
            self.inner.accompany(sample, _decompress(data, limits), seed, limits)


def _decompress(data: bytes, limits: Limits) -> bytes:
    if not data.startswith(GZIP_MAGIC):
        raise DataError(f"The field is named .gz but is not gzip: it starts {data[:8]!r}.")
    members, size = [], 0
    while data:
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
        try:
            members.append(inflater.decompress(data, limits.field_bytes - size + 1))
        except zlib.error as error:
            raise DataError(f"The gzip data is damaged: {error}") from None
        size += len(members[-1])
        limits.check("field_bytes", size, "The field, decompressed")
        if not inflater.eof:
            raise DataError("The gzip data is cut short.")
        data = inflater.unused_data.lstrip(b"\0")
    return b"".join(members)


def compress(data: bytes) -> bytes:
    # gzip.compress() writes the operating system's number into the header in some versions of Python.
    file = io.BytesIO()
    with gzip.GzipFile(fileobj=file, mode="wb", compresslevel=6, mtime=0) as writer:
        writer.write(data)
    return file.getvalue()
