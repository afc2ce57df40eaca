"""Add a table's columns to the samples of a catalog.

`listing`, `tables` and `text_tables` read the table, and `sample_ids` what names the samples. `pairing`, `matching`
and `aligning` find each sample's row. The result is one file, the alignment: `store` gives its format, `pages` reads
it, and `freshness` checks a stored one. `catalog` serves its values, and `shard_fields` those of other shards.
Where a sample has many rows, `divided` makes a sample for each, and `sharing` saves them from each reading it.
"""

from shardline.sources.joins.catalog import Joined, JoinedRows
from shardline.sources.joins.divided import Divided
from shardline.sources.joins.opening import open_join
from shardline.sources.joins.options import JoinOptions
from shardline.sources.joins.sharing import Slot

__all__ = ["Divided", "JoinOptions", "Joined", "JoinedRows", "Slot", "open_join"]
