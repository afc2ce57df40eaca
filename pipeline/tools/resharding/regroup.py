"""Bring the members of each sample together: first within each shard, then across shards."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardline.sources import tar
from shardline.sources.errors import DataError
from shardline.sources.storage.urls import local_path
from shardline.tools.resharding.spill import Place, Sample, Spill
from shardline.tools.shard import Shard

_ROWS = 4096


class Pieces(NamedTuple):
    """Where a shard's samples come from: its `rows`, with `joins` added to some, and `moved` left out."""

    part: int
    rows: int
    joins: dict[int, list[Place]]
    moved: set[int]


def gather(spill: Spill, task: tuple[int, Shard]) -> tuple[bytes, list[list[str]]]:
    """Copy a shard with each key's members together. Returns a hash of each key, and its fields."""
    part, shard = task
    rule = shard.options.rule or tar.split_name
    found: dict[str, dict[str, tuple[int, int]]] = {}
    folder = local_path(spill.folder) if spill.storage.is_local(spill.folder) else None
    with tempfile.TemporaryFile(dir=folder) as file:
        for name, content in tar.members(shard.storage, shard.url, shard.options):
            if pair := rule(name):
                fields = found.setdefault(pair[0], {})
                if pair[1] in fields:
                    raise DataError(
                        f"{shard.name}: sample {pair[0]!r} has the field {pair[1]!r} twice, so it is not clear "
                        "which members belong together. Pack each name once."
                    )
                fields[pair[1]] = file.tell(), len(content)
                file.write(content)

        def read(offset: int, size: int) -> bytes:
            file.seek(offset)
            return file.read(size)

        spill.write(
            part, ({"__key__": key, **{f: read(*at) for f, at in fields.items()}} for key, fields in found.items())
        )
    hashes = (hashlib.blake2b(key.encode("utf-8", "surrogateescape"), digest_size=8).digest() for key in found)
    return b"".join(hashes), [list(fields) for fields in found.values()]


def match(gathered: Iterator[Sequence[Any]]) -> list[Pieces]:
    """Join the pieces that have one key and no field in common. Each sample goes where its first piece was."""
    hashes, numbers = [], []
    shapes: dict[tuple[str, ...], int] = {}
    for keys, fields in gathered:
        hashes.append(np.frombuffer(keys, "<u8"))
        numbers.append(np.array([shapes.setdefault(tuple(shape), len(shapes)) for shape in fields], np.int32))
    pieces = [Pieces(part, len(keys), {}, set()) for part, keys in enumerate(hashes)]
    starts, named = np.cumsum([0, *map(len, hashes)]), list(shapes)
    every, shape_of = np.concatenate(hashes), np.concatenate(numbers)
    order = np.argsort(every, kind="stable")
    edges = np.flatnonzero(np.r_[True, np.diff(every[order]) != 0, True])
    for at in np.flatnonzero(np.diff(edges) > 1).tolist():
        alike = order[edges[at] : edges[at + 1]]
        fields = [field for number in shape_of[alike].tolist() for field in named[number]]
        if len(set(fields)) == len(fields):
            parts = starts.searchsorted(alike, "right") - 1
            (part, row), *others = zip(parts.tolist(), (alike - starts[parts]).tolist())
            pieces[part].joins[row] = others
            for part, row in others:
                pieces[part].moved.add(row)
    return pieces


def joined(spill: Spill, pieces: Pieces) -> Iterator[Sample]:
    """A shard's whole samples."""
    for start in range(0, pieces.rows, _ROWS):
        rows = [row for row in range(start, min(start + _ROWS, pieces.rows)) if row not in pieces.moved]
        found = spill.read([place for row in rows for place in [(pieces.part, row), *pieces.joins.get(row, ())]])
        for row in rows:
            samples: dict[str, Sample] = {}  # by key, since two keys may share a hash
            for _ in range(1 + len(pieces.joins.get(row, ()))):
                piece = next(found)
                samples.setdefault(piece["__key__"], {}).update(piece)
            yield from samples.values()
