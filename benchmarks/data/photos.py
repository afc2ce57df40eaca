"""JPEG files of ImageNet's shape, cut from photos that Python packages ship."""

from __future__ import annotations

import importlib.util
import io
import random
from pathlib import Path

import numpy as np
from PIL import Image

SHAPE = (500, 375)
MEAN_BYTES = 110_000

_SKIMAGE = "astronaut.png chelsea.png coffee.png hubble_deep_field.jpg ihc.png motorcycle_left.png"
ORIGINALS = {
    "skimage": [f"data/{name}" for name in [*_SKIMAGE.split(), "retina.jpg", "rocket.jpg"]],
    "sklearn": ["datasets/images/china.jpg", "datasets/images/flower.jpg"],
    "matplotlib": ["mpl-data/sample_data/grace_hopper.jpg"],
}


def _originals() -> list[Image.Image]:
    images = []
    for package, names in ORIGINALS.items():
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"{package} is missing: pip install -r benchmarks/requirements.txt")
        images += [Image.open(Path(spec.origin).parent / name).convert("RGB") for name in names]
    return images


def _cut(originals: list[Image.Image], number: int, quality: int) -> bytes:
    """One cut in four stands upright, and one in four has subsampled chroma."""
    rng = random.Random(number)
    photo = originals[number % len(originals)]
    width, height = SHAPE if rng.random() < 0.75 else SHAPE[::-1]
    scale = min(photo.width / width, photo.height / height) * rng.uniform(0.7, 0.99)
    left = rng.uniform(0, photo.width - width * scale)
    top = rng.uniform(0, photo.height - height * scale)
    box = (left, top, left + width * scale, top + height * scale)
    cut = photo.resize((width, height), Image.Resampling.LANCZOS, box)
    return _jpeg(cut, quality, "4:4:4" if rng.random() < 0.75 else "4:2:0")


def _jpeg(image: Image.Image, quality: int, subsampling: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, subsampling=subsampling)
    return buffer.getvalue()


def write_cuts(folder: Path, count: int) -> None:
    """Write different cuts, with the quality moving up and down so that their mean size is ImageNet's."""
    originals = _originals()
    written, quality = 0, 97
    for number in range(count):
        written += (folder / f"{number:04}.jpg").write_bytes(_cut(originals, number, quality))
        if (number + 1) % len(originals) == 0:
            quality = 96 if written > (number + 1) * MEAN_BYTES else 97


def find(folder: Path) -> list[Path]:
    """The JPEG files under a folder, in a fixed order that mixes its subfolders."""
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        raise FileNotFoundError(f"There is no .jpg or .jpeg file under {folder}.")
    random.Random(0).shuffle(files)
    return files


def as_npy(file: Path, side: int | None) -> bytes:
    with Image.open(file) as photo:
        np.save(out := io.BytesIO(), np.asarray(photo.convert("RGB").resize((side, side) if side else photo.size)))
    return out.getvalue()


def calibration_card() -> bytes:
    """A picture whose crops tell where they were cut: red is x, green is y, blue is one-pixel stripes."""
    width, height = SHAPE
    y, x = np.mgrid[:height, :width]
    planes = [(x + 0.5) / width * 255, (y + 0.5) / height * 255, 64 + x % 2 * 128]
    return _jpeg(Image.fromarray(np.stack(planes, -1).round().astype(np.uint8)), 100, "4:4:4")


def is_spoiled(number: int) -> bool:
    return number % 100 == 7


def spoil(jpeg: bytes, number: int) -> bytes:
    """Sample `number` of dirty data. Of the bad ones, every other is cut short, and the rest are no image."""
    if not is_spoiled(number):
        return jpeg
    return b"<html><body>404 Not Found</body></html>" if number // 100 % 2 else jpeg[: len(jpeg) // 2]
