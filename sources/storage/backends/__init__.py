"""One module for each kind of storage."""
