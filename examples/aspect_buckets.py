"""Batch images and captions by aspect ratio, so that no image is squeezed and little is cropped.

    python examples/aspect_buckets.py                              # on pictures that it draws
    python examples/aspect_buckets.py "data/train-{0000..0099}.tar"  # on your shards, with jpg and txt

Samples are sorted by their image's header, still encoded. Each batch is then decoded to its own shape.
"""

import argparse
import math
import random
import tempfile
from collections import Counter

from PIL import Image, ImageDraw

import shardline as sl

RATIOS = (1 / 2, 3 / 4, 1, 4 / 3, 2)


def draw_shards(folder, count):
    """Pictures of a disc, in many shapes."""
    rng = random.Random(0)
    with sl.ShardWriter(f"{folder}/discs-%03d.tar", max_count=50) as writer:
        for number in range(count):
            width, height, colour = rng.randint(96, 256), rng.randint(96, 256), rng.choice(["red", "lime", "blue"])
            picture = Image.new("RGB", (width, height))
            x, y, radius = width // 2, height // 2, min(width, height) // 4
            ImageDraw.Draw(picture).ellipse((x - radius, y - radius, x + radius, y + radius), colour)
            writer.write({"__key__": f"{number:06d}", "jpg": picture, "txt": f"a {colour} disc"})
    return writer.urls


def make_batches(urls, side, batch_size):
    # (height, width) in multiples of 8, each with about side * side pixels.
    shapes = [(8 * round(side / ratio**0.5 / 8), 8 * round(side * ratio**0.5 / 8)) for ratio in RATIOS]

    def nearest_shape(sample):
        width, height = sl.image.size(sample["jpg"])
        return min(shapes, key=lambda shape: abs(math.log(width / height * shape[0] / shape[1])))

    def decoders(shape):
        # A crop with the bucket's own proportions distorts nothing.
        ratio = shape[1] / shape[0]
        return {"jpg": sl.image.random_resized_crop(shape, scale=(0.9, 1), ratio=(ratio, ratio))}

    return sl.shards(urls, seed=0).shuffle(1000).batched_by(nearest_shape, batch_size, decode=decoders).parallel(2)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("urls", nargs="?")
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args(arguments)

    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for batch in make_batches(args.urls or draw_shards(folder, 200), args.side, args.batch_size):
            images, captions = batch["jpg"], batch["txt"]  # uint8 (N, 3, height, width), and N strings
            counts[tuple(images.shape[2:])] += len(captions)
    for (height, width), count in sorted(counts.items()):
        print(f"{height:4} x {width:<4} {count} images")
    return counts


if __name__ == "__main__":
    main()
