"""The arithmetic of an epoch: pure functions, with no I/O."""
