"""Stands in for simplejpeg in `make test-free-threaded`, where that has no wheel.

It decodes sound JPEGs by Pillow, and notices no damage. With it, the engine's tests reach shardline's own decoder in C.
"""

import io

import numpy as np
from PIL import Image


def encode_jpeg(image, colorsubsampling):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", subsampling=":".join(colorsubsampling))
    return file.getvalue()


def decode_jpeg(data, colorspace, buffer=None, min_height=0, min_width=0):
    try:
        image = Image.open(io.BytesIO(data))
        if min_height:
            image.draft("RGB", (min_width, min_height))
        return np.atleast_3d(np.array(image.convert("L" if colorspace == "GRAY" else colorspace)))
    except OSError as error:
        raise ValueError(str(error)) from error
