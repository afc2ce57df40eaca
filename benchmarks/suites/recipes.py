"""The augmentations of CLIP, DeiT and DINO, from the transform objects that their users have."""

from collections.abc import Iterator

from benchmarks.contenders import Job
from benchmarks.harness.bench import Bench
from benchmarks.harness.race import Race, require_ratio
from benchmarks.harness.results import Table

RECIPES = {
    "clip": ("CLIP: bicubic crop", 2.5),
    "deit": ("DeiT: bicubic crop, flip, RandAugment", 3),
    "dino": ("DINO: 2 × 224 and 8 × 96, jitter, grey, blur, solarize", 5),
}
CONTENDERS = ["shardline", "webdataset", "webdataset-torchvision", "albumentations", "dali"]


def _race(bench: Bench, recipe: str) -> Race:
    data = bench.data.photos(per_shard=64 if recipe == "dino" else None)
    return Race(
        recipe, RECIPES[recipe][0], Job(recipe, data, window=min(1000, data.count // 2)), CONTENDERS, tuned=True
    )


def prepare(bench: Bench) -> None:
    for recipe in RECIPES:
        _race(bench, recipe).prepare(bench)


def run(bench: Bench) -> Iterator[Table]:
    for recipe, (_, target) in RECIPES.items():
        table = _race(bench, recipe).run(bench)
        require_ratio(table, "shardline", "webdataset", target)
        require_ratio(table, "shardline", "the fastest rival", 1.5)
        yield table
