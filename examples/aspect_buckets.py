"""Batch images and captions by aspect ratio, so that no image is squeezed and little is cropped.

    python examples/aspect_buckets.py                                        # on pictures that it draws

    shardline index "data/{0000..0099}.tar"                                  # on your shards, with jpg and txt
    shardline measure "data/{0000..0099}.tar" sizes.parquet --size
    python examples/aspect_buckets.py "data/{0000..0099}.tar" sizes.parquet

The batches are planned from the table of sizes, so their number is known before an image is read. Each batch is
then decoded to its own shape.
"""

import argparse
import random
import tempfile
from collections import Counter

import numpy as np
from PIL import Image, ImageDraw

import shardline as sl

RATIOS = (1 / 2, 3 / 4, 1, 4 / 3, 2)


def draw_shards(folder, count):
    """Pictures of a disc, in many shapes. Returns the shards, and a table of the pictures' sizes."""
    rng = random.Random(0)
    with sl.ShardWriter(f"{folder}/discs-%03d.tar", max_count=50) as writer:
        for number in range(count):
            width, height, colour = rng.randint(96, 256), rng.randint(96, 256), rng.choice(["red", "lime", "blue"])
            picture = Image.new("RGB", (width, height))
            x, y, radius = width // 2, height // 2, min(width, height) // 4
            ImageDraw.Draw(picture).ellipse((x - radius, y - radius, x + radius, y + radius), colour)
            writer.write({"__key__": f"{number:06d}", "jpg": picture, "txt": f"a {colour} disc"})
    sl.tools.measure(writer.urls, f"{folder}/sizes.parquet", size=True, workers=1)
    return writer.urls, f"{folder}/sizes.parquet"


def make_batches(urls, sizes, side, batch_size, **ranks):
    # (height, width) in multiples of 8, each with about side * side pixels.
    shapes = np.array([(8 * round(side / ratio**0.5 / 8), 8 * round(side * ratio**0.5 / 8)) for ratio in RATIOS])

    def nearest_shape(columns):
        ratios = columns["width"] / columns["height"]
        return shapes[np.abs(np.log(ratios[:, None] * shapes[:, 0] / shapes[:, 1])).argmin(1)]

    def decoders(shape):
        # A crop with the bucket's own proportions distorts nothing.
        ratio = shape[1] / shape[0]
        return {"jpg": sl.image.random_resized_crop(shape, scale=(0.9, 1), ratio=(ratio, ratio))}

    samples = sl.shards(urls, seed=0, **ranks).join(sizes, columns=["width", "height"]).shuffle(1000)
    return samples.batched_by(nearest_shape, batch_size, decode=decoders, planned=True).parallel(2)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("urls", nargs="?")
    parser.add_argument("sizes", nargs="?")
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args(arguments)
    if args.urls and not args.sizes:
        parser.error("Name the table of sizes after the shards.")

    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        urls, sizes = (args.urls, args.sizes) if args.urls else draw_shards(folder, 200)
        batches = make_batches(urls, sizes, args.side, args.batch_size)
        print(f"{len(batches)} steps in each epoch")
        for batch in batches:
            images, captions = batch["jpg"], batch["txt"]  # uint8 (N, 3, height, width), and N strings
            counts[tuple(images.shape[2:])] += len(captions)
    for (height, width), count in sorted(counts.items()):
        print(f"{height:4} x {width:<4} {count} images")
    return counts


if __name__ == "__main__":
    main()
