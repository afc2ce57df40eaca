import numpy as np
from numpy.typing import NDArray

def flac(frames: memoryview, rate: int, channels: int, width: int, out: NDArray[np.float32], /) -> bool:
    """Decode a stream's frames into `out`, of shape (channels, time). False unless they are sound, and fill it."""

def pcm(data: memoryview, out: NDArray[np.float32], /) -> None:
    """Turn little-endian 16-bit samples into floats."""
