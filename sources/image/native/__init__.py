"""The C code that decodes and transforms images without the GIL. `_transform.c` lists its parts."""
