from shardline.sources.image.geometry import Pixels, Plan

def footprint(plan: Plan, shrink: int, /) -> tuple[int, int, int, int]:
    """(left, top, right, bottom) of the stored pixels that `resample` depends on."""

def resample(
    plan: Plan, shrink: int, pixels: Pixels, left: int, top: int, out: Pixels, portable: bool = False, /
) -> None:
    """Fill `out` from `pixels`: the stored image from (left, top) on, made `shrink` times smaller."""

def has_avx2() -> bool: ...
