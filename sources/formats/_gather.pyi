from typing import Any

import numpy as np
from numpy.typing import NDArray

def gather(descriptor: int, starts: NDArray[np.int64], out: NDArray[Any], /) -> bool:
    """Fill each row of `out` with the file's bytes from its start on. False if a read fails or falls short."""
