"""Pack loose files into shards."""
