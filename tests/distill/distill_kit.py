"""A small teacher, and the loops that record and replay it."""

import torch

import shardline as sl

SIDE, CLASSES, SIZES = 12, 10, [13, 9, 15]
COUNT = sum(SIZES)
CROP = sl.stages.Decode({"jpg": sl.image.random_resized_crop(SIDE, flip=True)})
WEIGHTS = torch.randn(3 * SIDE * SIDE, CLASSES, generator=torch.Generator().manual_seed(0), dtype=torch.float64) / 800


def teacher(images):
    return (images.flatten(1) - 128.0).double() @ WEIGHTS


def record(store, batches, epoch=0, k=3, stop_after=None, **options):
    """Record one rank's share, and return the (key, image) pairs that the teacher saw."""
    seen = []
    with sl.distill.Writer(store, batches, epoch=epoch, k=k, **options) as writer:
        for step, batch in enumerate(writer):
            if step == stop_after:
                break
            writer.write(batch["__key__"], batch["__seed__"], teacher(batch["jpg"]))
            seen += zip(map(str, batch["__key__"]), batch["jpg"])
    return seen


def record_all(store, make, world_size=1, **options):
    """Record with `make(rank=, world_size=)` on each rank in turn, and return the images by key."""
    ranks = [make(rank=rank, world_size=world_size) for rank in range(world_size)]
    return dict(pair for batches in ranks for pair in record(store, batches, **options))


def assert_replays(batches, seen):
    """Every sample comes once, with the teacher's pixels and the teacher's output for them."""
    keys = []
    for batch in batches:
        keys += batch["__key__"]
        assert torch.equal(batch["jpg"], torch.stack([seen[key] for key in batch["__key__"]]))
        values, indices = teacher(batch["jpg"]).float().softmax(1).topk(batch["__values__"].shape[1])
        assert torch.equal(batch["__indices__"], indices)
        assert torch.equal(batch["__values__"], values.half())
    assert sorted(keys) == sorted(seen)
