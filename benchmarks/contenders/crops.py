"""The distribution of torchvision's random resized crop, without torch."""

import math
import random

AREA = (0.08, 1.0)
ASPECT = (3 / 4, 4 / 3)
ATTEMPTS = 10


def random_box(width: int, height: int, rng: random.Random) -> tuple[int, int, int, int]:
    """A crop's left, top, width and height."""
    for _ in range(ATTEMPTS):
        area = width * height * rng.uniform(*AREA)
        aspect = math.exp(rng.uniform(*map(math.log, ASPECT)))
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            return rng.randint(0, width - across), rng.randint(0, height - down), across, down
    across, down = min(width, round(height * ASPECT[1])), min(height, round(width / ASPECT[0]))
    return (width - across) // 2, (height - down) // 2, across, down
