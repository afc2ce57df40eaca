"""Rewrite shards through a temporary copy, from which any sample can be read by its number."""
