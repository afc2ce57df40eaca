"""Decode a part of a sound, and fetch only the bytes that it needs."""
