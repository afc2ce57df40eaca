import numpy as np
from numpy.typing import NDArray

def mix(values: NDArray[np.uint64], factor: int, offset: int, /) -> None:
    """Replace each value of a contiguous array by the finalised `value * factor + offset`, modulo 2**64."""
