from typing import Any

KINDS: str
"""The names of the kinds of operation, in the order of their numbers."""

def run(
    views: tuple[tuple[bytes, int, Any, Any], ...], images: tuple[Any, ...], seeds: Any, most_pixels: int, jpeg: bool, /
) -> tuple[list[tuple[int, int]], list[tuple[int, int, int, int, int, int, bytes]]]:
    """Write each view of each image into its row of the view's output.

    A view is (program, salt, output, scaling). The output is `uint8` (N, H, W, C), or with a scaling `float32`
    (N, C, H, W). An image is a file's bytes, or (stored pixels, upright width, upright height, orientation, shrink).
    Without `jpeg`, no JPEG is decoded.

    Returns (image, status) for those not done, and (image, view, left, top, width, height, floats) for the
    patches that are to be erased after a `uint8` output has been normalised.
    """

def draw(
    views: tuple[tuple[bytes, int], ...], width: int, height: int, seed: int, /
) -> tuple[int, int, list[tuple[int, int, list[tuple[int, bytes]]]]]:
    """The status, how much a JPEG may be shrunk, and for each view its width, its height and its actions."""

def normalize(images: Any, out: Any, pixels: int, scaling: Any, from_planes: bool, to_planes: bool, /) -> None:
    """Scale RGB images of so many pixels each from `uint8` to `float32`. Planes stay planes."""

def cut(
    data: bytes, region: tuple[int, int, int, int], margin: int, room: memoryview, /
) -> tuple[int, int, int, int, int] | None:
    """For tests: write a JPEG that covers the stored pixels (left, top, right, bottom) at the start of `room`.

    Returns its (bytes, left, top, width, height). Returns None if the JPEG is unusual or damaged, or if `room` is
    under 4 * (len(data) + 4096) bytes. `margin` is the side of a decoded pixel, in stored pixels.
    """

def find_libjpeg(module: bytes, /) -> bool:
    """Whether the loaded extension module at this path brings a libjpeg-turbo that `run` can use."""
