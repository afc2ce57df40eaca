"""The sources that are not tar shards."""
