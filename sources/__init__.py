"""Bytes and formats. Nothing here imports torch until a value needs it."""
