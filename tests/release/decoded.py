"""Prints a checksum of what each of many seeded decoders makes of each of many files, for whichever shardline runs."""

import io
import random
import zlib

from PIL import Image
from sklearn.datasets import load_sample_image

import shardline as sl


def any_file(rng, photo):
    sides = [rng.choice([rng.randint(1, 9), rng.randint(10, 200), rng.randint(10, 1500)]) for _ in range(2)]
    picture = photo.resize(sides).convert(rng.choice(["RGB", "RGB", "RGB", "L", "CMYK"]))
    kind = "JPEG" if picture.mode == "CMYK" else rng.choice(["JPEG"] * 5 + ["PNG", "PPM"])
    exif = Image.Exif()
    exif[0x0112] = rng.choice([1, rng.randint(1, 8)])
    options = {
        "subsampling": rng.randrange(3),
        "progressive": rng.random() < 0.2,
        "restart_marker_rows": rng.randrange(2),
    }
    picture.save(out := io.BytesIO(), kind, exif=exif, compress_level=1, **options)
    return out.getvalue()


def any_decoder(rng):
    size, antialias = (rng.randint(1, 130), rng.randint(1, 130)), rng.random() < 0.8
    return rng.choice(
        [
            sl.image.random_resized_crop(size, flip=rng.random() < 0.7, antialias=antialias),
            sl.image.random_resized_crop(rng.randint(2, 24), (0.5, 1)),
            sl.image.center_crop(size, rng.choice([None, rng.randint(1, 60), size[::-1]]), antialias),
            sl.image.resize(rng.choice([size, rng.randint(1, 20)]), antialias),
        ]
    )


if __name__ == "__main__":
    photo = Image.fromarray(load_sample_image("china.jpg"))
    for seed in range(400):
        data = any_file(rng := random.Random(seed), photo)
        for decoder in [any_decoder(rng) for _ in range(6)]:
            pixels = decoder(data, rng.getrandbits(64))
            print(seed, decoder, tuple(pixels.shape), zlib.crc32(pixels.contiguous().numpy()))
