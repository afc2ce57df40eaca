import numpy as np
from numpy.typing import NDArray

def flac(
    frames: bytes | memoryview,
    rate: int,
    channels: int,
    width: int,
    out: NDArray[np.float32],
    first_frame: int = 0,
    first_sample: int = 0,
    /,
) -> bool:
    """Decode a stream's frames into `out`, of shape (channels, time). False unless they are sound, and fill it."""

def flac_headers(data: bytes, model: bytes, block: int, /) -> list[tuple[int, int, int]]:
    """Each frame's header with the rate and the width of `model`: its place, and the start and stop of its samples."""

def pcm(data: memoryview, out: NDArray[np.float32], /) -> None:
    """Turn little-endian 16-bit samples into floats."""
