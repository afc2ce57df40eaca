"""Writes documents into a numbered row of Megatron's `.bin` files, each with its `.idx`."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.arguments import check_maxima
from shardline.sources.errors import NotFoundError, UsageError
from shardline.sources.formats.token_index import DTYPES, encode_index, index_url
from shardline.sources.formats.tokens import token_dtype
from shardline.sources.shards.manifest import names_in
from shardline.sources.shards.writer import parse_pattern, shard_url
from shardline.sources.storage import Storage, redact, sibling
from shardline.sources.storage.pending import exists_error

_BUFFER_BYTES = 1 << 20


def write_tokens(
    documents: Iterable[NDArray[Any]],
    pattern: str,
    dtype: Any,
    *,
    max_count: int | None,
    max_bytes: float | None,
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
) -> list[str]:
    """Return the URLs of the `.bin` files. The options are those of `ShardWriter`.

    A `.bin` gets its name last, so it is never there without its own index.
    """
    if (kind := token_dtype(dtype)) not in DTYPES.values():
        raise UsageError(f'Megatron\'s files cannot hold {kind}. Pass dtype="uint16" or "int32".')
    check_maxima(max_count=max_count, max_bytes=max_bytes)
    parsed, urls = parse_pattern(pattern), list[str]()
    most_count, most_bytes = (limit if limit and parsed.width else float("inf") for limit in (max_count, max_bytes))
    with closing(Storage(storage_options)) as storage:
        existing = parsed.numbers(names_in(storage, sibling(parsed.url(0), "") or "./"))
        if existing and not overwrite:
            raise exists_error(parsed.url(existing[0]))
        stored = (_narrowed(ids, kind, number) for number, ids in enumerate(documents))
        ids = next(stored, None)
        while ids is not None:
            url, lengths, size, buffer = shard_url(pattern, len(urls)), array("q"), 0, bytearray()
            with storage.create(url, overwrite) as file:
                while ids is not None and not (
                    lengths and (len(lengths) >= most_count or size + len(ids) > most_bytes)
                ):
                    lengths.append(len(ids) // kind.itemsize)
                    size += len(ids)
                    buffer += ids
                    if len(buffer) >= _BUFFER_BYTES:
                        file.write(buffer)
                        buffer = bytearray()
                    ids = next(stored, None)
                file.write(buffer)
                if parsed.first + len(urls) in existing:
                    _remove(storage, url)
                # An index with no .bin is what a writer left that failed just here.
                with storage.create(str(index_url(url)), overwrite=True) as index:
                    index.write(encode_index(np.array(lengths, np.int64), kind))
            urls.append(redact(url))
        following = parsed.first + len(urls)
        for number in existing:  # Without this, a shorter dataset would end in the old one's documents.
            if number == following or following < number < 10 ** (parsed.width or 0):
                _remove(storage, parsed.url(number))
                following = number + 1
    return urls


def _narrowed(ids: NDArray[Any], dtype: np.dtype[Any], number: int) -> bytes:
    low, high = (int(ids.min()), int(ids.max())) if len(ids) else (0, 0)
    if low < 0 or high > np.iinfo(dtype).max:
        remedy = "Ids cannot be negative" if low < 0 else f"That does not fit {dtype}: pass a wider dtype="
        raise UsageError(f"Item {number:,} has the id {low if low < 0 else high:,}. {remedy}.")
    if len(ids) >= 1 << 31:
        raise UsageError(f"Item {number:,} has {len(ids):,} tokens, more than an .idx can state. Split it.")
    return ids.astype(dtype).tobytes()


def _remove(storage: Storage, url: str) -> None:
    for each in (url, str(index_url(url))):
        with suppress(NotFoundError):
            storage.remove(each)
