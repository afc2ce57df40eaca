"""Real photos that scikit-image and scikit-learn ship, and Pillow as the oracle for a box."""

import functools
import importlib.util
import io
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

FILES = {
    "astronaut": ("skimage", "data/astronaut.png"),
    "chelsea": ("skimage", "data/chelsea.png"),
    "coffee": ("skimage", "data/coffee.png"),
    "china": ("sklearn", "datasets/images/china.jpg"),
    "flower": ("sklearn", "datasets/images/flower.jpg"),
}


@functools.cache
def photo(name="coffee", size=None):
    package, path = FILES[name]
    image = Image.open(Path(importlib.util.find_spec(package).origin).parent / path).convert("RGB")
    return Image.fromarray(np.asarray(image.resize(size) if size else image))


def saved(image, kind="JPEG", orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def chunk(kind, body):
    """A chunk of a PNG."""
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def opened(data, mode="RGB"):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode)


def rendered(image, box, interpolation="bilinear"):
    image = image.crop((box.left, box.top, box.left + box.width, box.top + box.height))
    image = image.resize((box.resized_width, box.resized_height), Image.Resampling[interpolation.upper()])
    image = image.crop((box.out_left, box.out_top, box.out_left + box.out_width, box.out_top + box.out_height))
    return ImageOps.mirror(image) if box.flip else image


def difference(tensor, image):
    ours, theirs = tensor.permute(1, 2, 0).numpy(), np.atleast_3d(np.asarray(image))
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(np.int32) - theirs)
