import numpy as np
from numpy.typing import NDArray

def fit(sizes: NDArray[np.int64], capacity: int, /) -> None:
    """Replace each size, from 1 to `capacity`, by the number of its bin: the first that it leaves least room in."""
