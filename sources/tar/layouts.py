"""Where each sample and member of a shard lies: what an index stores."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import DataError
from shardline.sources.storage import Storage
from shardline.sources.tar.archive import Archive
from shardline.sources.tar.options import TarOptions
from shardline.sources.tar.samples import Sampler
from shardline.sources.tar.walker import Load


class Members(NamedTuple):
    """One entry for each member that belongs to a sample, in the shard's order.

    Attributes:
        sample: The number of its sample.
        field: Its field's name.
        offset: Where its content starts in the uncompressed tar. For a link, its target's.
        size: The length of its content.
        crc32: `zlib.crc32` of its content, if checksums were asked for.
    """

    sample: NDArray[np.int64]
    field: list[str]
    offset: NDArray[np.int64]
    size: NDArray[np.int64]
    crc32: NDArray[np.uint32] | None


class Layout(NamedTuple):
    """The samples of one shard.

    Attributes:
        size: The length of the file as it is stored; 0 for a pipe.
        compressed: Whether the file is compressed.
        keys: Each sample's key.
        offsets: One more than there are samples: sample i is in [offsets[i], offsets[i + 1]).
        members: The members of all samples.
        plain: False if links or sparse members mean that a field is not one range inside its sample's.
    """

    size: int
    compressed: bool
    keys: list[str]
    offsets: NDArray[np.int64]
    members: Members
    plain: bool


def layout(storage: Storage, url: str, options: TarOptions, *, checksums: bool = False) -> Layout:
    """List a shard's samples and all their members, whatever `options.fields` is.

    Contents are read only for `checksums`, or where they cannot be passed over. Damage raises.
    """
    keys: list[str] = []
    offsets = [0]
    with closing(Archive(storage, url)) as archive:
        load: Load = "checksum" if checksums else "nothing"
        sampler = Sampler(archive, replace(options, fields=None), load, None, record=True)
        with closing(sampler.runs()) as runs:
            for run in runs:
                if run.damaged:
                    raise next(value for value in run.values if isinstance(value, DataError))
                keys += run.keys
                offsets += run.cursors
    found, shapes = sampler.grouped
    members = Members(
        sample=np.repeat(np.arange(len(keys), dtype=np.int64), np.fromiter(map(len, shapes), np.intp)),
        field=list(chain.from_iterable(shapes)),
        offset=np.fromiter(map(itemgetter(4), found), np.int64, len(found)),
        size=np.fromiter(map(itemgetter(5), found), np.int64, len(found)),
        crc32=np.fromiter(map(itemgetter(2), found), np.uint32, len(found)) if checksums else None,
    )
    size = archive.size or (storage.seekable(url) and storage.stat(url).size) or 0
    return Layout(size, archive.compressed, keys, np.array(offsets, np.int64), members, sampler.walker.plain)
