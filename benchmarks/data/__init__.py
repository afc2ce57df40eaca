"""The photos and shards that the suites read."""
