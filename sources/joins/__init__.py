"""Add a table's columns to the samples of a catalog.

`listing`, `tables` and `text_tables` read the table, and `sample_ids` what names the samples. `pairing`, `matching`
and `aligning` find each sample's row. The result is one file, the alignment: `store` gives its format, `pages` reads
it, and `freshness` checks a stored one. `catalog` serves its values, and `shard_fields` those of other shards.
"""

from shardline.sources.joins.catalog import Joined
from shardline.sources.joins.opening import open_join
from shardline.sources.joins.options import JoinOptions

__all__ = ["JoinOptions", "Joined", "open_join"]
