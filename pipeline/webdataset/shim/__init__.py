"""The folder that `install()` puts on `sys.path`."""
