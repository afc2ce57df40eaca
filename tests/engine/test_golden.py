"""The order for a seed, and stored checkpoints, are promises to later releases. Never regenerate golden/."""

import json
from pathlib import Path

import numpy as np
import pytest
from shardsets import flat

import shardline as sl
from shardline.engine.ordering.order import Blocks

GOLDEN = Path(__file__).with_name("golden")
SHARDS = str(GOLDEN / "s-{000..002}.tar")

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")


def shards(rank=1, world_size=2, **options):
    return sl.shards(SHARDS, seed=7, rank=rank, world_size=world_size, **options)


PIPELINES = {
    "indexed": lambda: shards().shuffle(5).batched(2),
    "lanes": lambda: shards(lanes=4).shuffle(3).batched(2),
    "counts": lambda: shards(index=False, counts=[9, 6, 8]).shuffle(5).batched(2),
    "plain": lambda: shards(index=False).shuffle(5).batched(2),
    "resampled": lambda: shards(resample=True).shuffle(5).batched(2).slice(6),
    "filtered": lambda: shards().select(lambda _: sl.rng().random() < 0.8).repeat(2).shuffle(4).batched(2),
    "split": lambda: shards().split(0.2)[0].batched(2),
    "mixed": lambda: sl.mix([shards(), shards(index=False)], [2, 1]).shuffle(4).batched(2),
    "resized": lambda: shards(2, 3).shuffle(5).batched(2),
}


@pytest.fixture(scope="module")
def stored():
    return json.loads((GOLDEN / "version-1.json").read_text())


@pytest.mark.parametrize("name", PIPELINES)
def test_the_order_for_a_seed(stored, name):
    pipeline = PIPELINES[name]()
    pipeline.set_epoch(3)
    assert flat(pipeline) == stored[name]["order"]


@pytest.mark.parametrize("name", PIPELINES)
def test_a_stored_checkpoint_resumes(stored, name):
    pipeline = PIPELINES[name]()
    pipeline.load_state_dict(stored[name]["state"])
    assert flat(pipeline) == stored[name]["rest"]


def test_the_order_of_a_large_dataset(stored):
    assert Blocks(10**9 + 7, 18, seed=5).at(np.arange(0, 10**9, 10**8)).tolist() == stored["blocks"]
