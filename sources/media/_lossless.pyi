import numpy as np
from numpy.typing import NDArray

def flac(frames: memoryview, rate: int, channels: int, width: int, out: NDArray[np.float32], /) -> bool:
    """Decode a stream's frames into `out`, of shape (channels, time). False unless they are sound, and fill it."""
