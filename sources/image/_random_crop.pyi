def draw(
    width: int, height: int, seed: int, scale: tuple[float, float], ratio: tuple[float, float], /
) -> tuple[int, int, int, int, bool]:
    """(left, top, width, height, a fair coin), distributed as torchvision's RandomResizedCrop."""
