"""Record a teacher once, and train a student from its stored outputs, on scikit-learn's digits.

    python examples/distill.py work/

Run it again and the recorded epochs are reused; kill it while it records and it goes on from there.
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import shardline as sl

HELD_OUT = 297
AUGMENTATION = sl.stages.Decode({"png": sl.image.random_resized_crop(8, scale=(0.8, 1.0))})


def write_shards(folder):
    """Returns the pipelines of the training and the validation samples."""
    digits = load_digits()
    pixels = (digits.images * 255 / 16).round().astype("uint8")
    order = torch.randperm(len(pixels), generator=torch.Generator().manual_seed(0)).tolist()
    for name, numbers in (("train", order[HELD_OUT:]), ("validation", order[:HELD_OUT])):
        if not (folder / name).exists():
            with sl.ShardWriter(str(folder / name / "%04d.tar")) as shards:
                for number in numbers:
                    shards.write({"__key__": f"{number:04}", "png": pixels[number], "cls": int(digits.target[number])})
    return sl.shards(folder / "train"), sl.shards(folder / "validation")


def batches(samples, *fields):
    return samples.to_tuple("png", *fields).batched(32).to_device("cpu", normalize="unit")


def network(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, width), nn.ReLU(), nn.Linear(width, 10))


def fit(model, pipeline, loss, epochs):
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for epoch in range(epochs):
        pipeline.set_epoch(epoch)
        for images, *targets in pipeline:
            optimizer.zero_grad()
            loss(model(images), *targets).backward()
            optimizer.step()
    return model.eval()


@torch.no_grad()
def accuracy(model, samples):
    pipeline = batches(samples.decode(png=sl.image.resize(8)), "cls")
    return torch.cat([model(images).argmax(1) == labels for images, labels in pipeline]).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the shards and the store")
    parser.add_argument("--epochs", type=int, default=12, help="of training")
    parser.add_argument("--recorded", type=int, default=3, help="epochs of the teacher's outputs, which then cycle")
    parser.add_argument("-k", type=int, default=4, help="classes to keep of each output")
    args = parser.parse_args()
    torch.manual_seed(0)
    train, validation = write_shards(args.folder)
    store = args.folder / "teacher"

    labelled = batches(train.shuffle(2000).compose(AUGMENTATION), "cls")
    teacher = fit(network(256), labelled, nn.functional.cross_entropy, args.epochs)
    print(f"teacher: {accuracy(teacher, validation):.3f}")

    recording = batches(train.record(AUGMENTATION), "__key__", "__seed__")
    for epoch in range(args.recorded):
        with sl.distill.Writer(store, recording, epoch=epoch, k=args.k) as writer, torch.no_grad():
            for images, keys, seeds in writer:
                writer.write(keys, seeds, teacher(images))

    # The student meets neither the teacher nor a label.
    replayed = train.shuffle(2000).replay(store, AUGMENTATION, cycle=args.recorded)
    student = fit(network(32), batches(replayed, "__indices__", "__values__"), sl.distill.loss, args.epochs)
    print(f"student: {accuracy(student, validation):.3f}")


if __name__ == "__main__":
    main()
