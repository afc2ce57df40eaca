def cut(
    data: bytes,
    region: tuple[int, int, int, int],
    margin: int,
    most_kept: float,
    check_below: bool,
    room: memoryview,
    /,
) -> tuple[int, int, int, int, int] | None:
    """Write a JPEG that covers the stored pixels (left, top, right, bottom) at the start of `room`.

    Returns its (bytes, left, top, width, height). Returns None if the JPEG is unusual or damaged, if more
    than the share `most_kept` would remain, or if `room` is under 4 * (len(data) + 4096) bytes. `margin`
    is the side of a decoded pixel, in stored pixels. `check_below` also walks the rows below the region.
    """
