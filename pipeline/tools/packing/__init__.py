"""Pack loose files, or the samples of another format, into shards."""
