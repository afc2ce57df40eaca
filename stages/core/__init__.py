"""The protocol between stages and the engine."""
