def read(data: bytes, /) -> tuple[int, int, int, int, bool] | None:
    """(upright width, upright height, orientation, components, has an end marker); None if not a JPEG.

    Raises ValueError for a broken header.
    """
