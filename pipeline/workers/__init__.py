"""Worker processes, for `parallel` and for the tools."""
