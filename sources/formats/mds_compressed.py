"""A compressed MDS shard. It is checked whole before any sample is given, since most have no checksum of their own."""

from __future__ import annotations

import hashlib
import warnings
from contextlib import suppress

from shardline.sources.compression import Decompressed, detect
from shardline.sources.errors import DataError, ShardlineWarning
from shardline.sources.extras import require
from shardline.sources.formats.mds_index import Shard, Stored
from shardline.sources.formats.mds_offsets import check_size
from shardline.sources.limits import Limits
from shardline.sources.storage import ByteStream

_STREAMED = {"zstd": "zstd", "gz": "gzip", "bz2": "bzip2"}


def unpack(stream: ByteStream, name: str, shard: Shard, stored: Stored, limits: Limits) -> bytes:
    """The plain shard that `stream` holds in the form `stored`."""
    size, kind = shard.raw_data.bytes, str(shard.compression).partition(":")[0]
    limits.check("member_bytes", max(size, stored.bytes), f"{name}, which is decompressed in memory")
    packed = stream.readall()
    check_size(name, len(packed) if stream.size is None else stream.size, stored.bytes, packed)
    check_hash(name, stored, packed)
    if kind not in _STREAMED:
        data = _by_arrow(name, kind, packed, size)
    elif detect(packed) != _STREAMED[kind]:
        raise DataError(f"{name} is not {kind} data at byte 0, as its index.json says. Copy both again.")
    else:
        pieces, total = [], 0
        with Decompressed(stream, name, packed, limits) as content:
            while total <= size and (piece := content.piece()):
                pieces.append(piece)  # Each is a view of a byte string of its own.
                total += len(piece)
        data = b"".join(pieces)
    if len(data) != size:
        raise DataError(f"{name} does not decompress to the {size:,} bytes that its index.json says. Copy both again.")
    return data


def check_hash(name: str, stored: Stored, data: bytes) -> None:
    """One hash is enough, so the fastest at hand is taken."""
    for kind in sorted(stored.hashes, key=lambda kind: (not kind.startswith("xxh"), kind != "sha1", kind)):
        found = None
        with suppress(ImportError, AttributeError, TypeError, ValueError):
            hasher = (
                getattr(require("xxhash", "all"), kind)(data) if kind.startswith("xxh") else hashlib.new(kind, data)
            )
            found = hasher.hexdigest()
        if found == stored.hashes[kind]:
            return
        if found:
            raise DataError(
                f"{name} has the {kind} hash {found}, and its index.json says {stored.hashes[kind]}. "
                "It is damaged, or belongs to another index. Copy both again."
            )
    if stored.hashes:
        message = f"The hashes of MDS shards ({', '.join(stored.hashes)}) cannot be checked. Run: pip install xxhash"
        warnings.warn(message, ShardlineWarning, stacklevel=2)


def _by_arrow(name: str, kind: str, packed: bytes, size: int) -> bytes:
    """Brotli and Snappy, which pyarrow has built in. At most one byte more than `size` is made."""
    arrow = require("pyarrow", "parquet")
    try:
        if kind == "br":
            return bytes(arrow.CompressedInputStream(arrow.BufferReader(packed), "brotli").read(size + 1))
        # Snappy starts with the size, seven bits to a byte. pyarrow would pad a smaller content with stray memory.
        last = next((at for at, octet in enumerate(packed[:5]) if octet < 128), -1)
        if sum((octet & 127) << 7 * at for at, octet in enumerate(packed[: last + 1])) != size:
            return b""
        return bytes(arrow.decompress(packed, size, "snappy", asbytes=True))
    except (OSError, arrow.ArrowInvalid) as error:
        raise DataError(f"{name}: the {kind} data is damaged ({error}). Copy or download the file again.") from None
