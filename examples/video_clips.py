"""Train a classifier on short clips, each decoded from a random place in its video.

    python examples/video_clips.py                                              # which way does the square move?
    python examples/video_clips.py "data/train-{0000..0099}.tar" --classes 400  # your shards, with mp4 and cls

Every epoch takes another clip of each video. Only the frames from the keyframe before it are decoded.
"""

import argparse
import tempfile

import numpy as np
import torch
from torch import nn

import shardline as sl

MOVES = [(0, 1), (0, -1), (1, 0), (-1, 0)]


def make_shards(folder, count):
    """A square that drifts right, left, down or up, and wraps round. No single frame tells which."""
    rng = np.random.default_rng(0)
    square = np.pad(np.full((10, 10, 3), 255, np.uint8), [(0, 22), (0, 22), (0, 0)])
    with sl.ShardWriter(f"{folder}/squares-%03d.tar", max_count=16) as writer:
        for number in range(count):
            label, start = number % len(MOVES), rng.integers(32, size=2)
            frames = np.stack([np.roll(square, start + step * np.array(MOVES[label]), (0, 1)) for step in range(32)])
            writer.write({"__key__": f"{number:06d}", "mp4": (frames, 30), "cls": label})
    return writer.urls


def make_batches(urls, side, batch_size):
    clip = sl.video.clip(4, stride=2, size=side)
    return sl.shards(urls, seed=0).shuffle(100).decode(mp4=clip).to_tuple("mp4", "cls").batched(batch_size).parallel(2)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("urls", nargs="?")
    parser.add_argument("--classes", type=int, default=len(MOVES))
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--side", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=8)
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv3d(3, 16, 3), nn.ReLU(), nn.AdaptiveMaxPool3d(1), nn.Flatten())
    model.append(nn.Linear(16, args.classes))
    optimizer, accuracies = torch.optim.Adam(model.parameters(), 0.02), []
    with tempfile.TemporaryDirectory() as folder:
        batches = make_batches(args.urls or make_shards(folder, 48), args.side, args.batch_size)
        for epoch in range(args.epochs):
            right = []
            for clips, labels in batches:  # uint8 (N, frames, height, width, 3)
                scores = model(clips.permute(0, 4, 1, 2, 3) / 255)
                optimizer.zero_grad()
                nn.functional.cross_entropy(scores, labels).backward()
                optimizer.step()
                right += (scores.argmax(1) == labels).tolist()
            accuracies.append(sum(right) / len(right))
            print(f"epoch {epoch}: {accuracies[-1]:.0%} of {len(right)} clips right")
    return accuracies


if __name__ == "__main__":
    main()
