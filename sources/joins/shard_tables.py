"""Other shards as a table, read from their index alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardline.sources.errors import UsageError
from shardline.sources.extras import require
from shardline.sources.joins.ids import ids_of_values
from shardline.sources.joins.listing import Listing
from shardline.sources.joins.options import JoinOptions
from shardline.sources.joins.tables import Rows, Tables
from shardline.sources.shards import open_shards
from shardline.sources.shards.pages import PageCache, Table
from shardline.sources.shards.shard import Index
from shardline.sources.storage import Storage
from shardline.sources.tar import TarOptions

PLACE = "\0place"  # a column of the shard's number, shifted by ROW_BITS, plus the sample's row in it
ROW_BITS = 36


class ShardTables(Tables):
    """A row is a sample, and a column a field. A value is the field's size and checksum, which stand for its bytes.

    Attributes:
        catalog: Reads the fields that are joined.
    """

    def __init__(self, storage: Storage, files: Listing, options: JoinOptions) -> None:
        super().__init__(storage, files, options)
        if options.on not in (None, "key", "__key__"):
            raise UsageError(f"The shards {files.name} are joined by their keys, not by {options.on!r}. Leave on= out.")
        fields = None if options.wanted is None else frozenset(options.wanted)
        self.catalog = open_shards(storage, files.urls, TarOptions(fields, limits=storage.limits))
        if self.catalog.block is None:
            raise UsageError(
                f"To be joined, the shards {files.name} must be uncompressed and indexed. Run `shardline index URLS`, "
                "or if they are compressed, `shardline reshard`."
            )
        self.indexes: list[Index] = [index for index in self.catalog.indexes if index is not None]

    def read(self, number: int, wanted: Sequence[str] | None) -> Rows:
        pyarrow, (folder, entry) = require("pyarrow", "parquet"), self.indexes[number]
        keys: list[str] = []
        fields: dict[str, list[int | None]] = {}
        if count := entry.samples:
            table = Table(PageCache(self._storage), folder, entry, 0, count)
            keys = table.keys(0, count)
            for row, members in enumerate(table.members(0, count) if wanted != [] else ()):
                for field, _, size, crc in members:
                    if field not in fields:
                        fields[field] = [None] * count
                    fields[field][row] = (size & 0x7FFFFFFF) << 32 | crc
        self.seen.update(dict.fromkeys(fields))
        columns = {name: pyarrow.array(fields[name]) for name in fields if wanted is None or name in wanted}
        places = pyarrow.array(np.arange(count, dtype=np.int64) + (number << ROW_BITS))
        return Rows(ids_of_values(keys, entry.name), columns | {PLACE: places})
