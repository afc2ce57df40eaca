"""on_error="replace": a bad sample's place goes to a marked repeat, and the pipeline stays countable."""

import random

import pytest
import torch
from shardsets import jpeg, seeds, stop_after, write_tar

import shardline as sl
from shardline.sources.image.native import _transform
from shardline.stages.base.buffers import BatchBuffers

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
BAD = {3: b"no image", 4: jpeg(4, 60, 90)[:-400], 17: jpeg(17, 60, 90)[:700], 31: b""}


@pytest.fixture(scope="module")
def dirty(tmp_path_factory):
    path = tmp_path_factory.mktemp("dirty") / "a.tar"
    write_tar(path, [(f"{n:02}.jpg", BAD.get(n, jpeg(n, 60, 90))) for n in range(32)])
    sl.build_index(path)
    return path


@pytest.mark.parametrize("workers", [0, 2])
def test_images_are_replaced_inside_their_batchs_own_memory(dirty, workers, monkeypatch):
    found, decoded, whole, run = [], [], BatchBuffers.whole, _transform.run
    monkeypatch.setattr(BatchBuffers, "whole", lambda *given: found.append(whole(*given)) or found[-1])
    monkeypatch.setattr(_transform, "run", lambda *given: decoded.extend(given[1]) or run(*given))
    crop = sl.image.random_resized_crop(16)
    batches = sl.shards(dirty, on_error="replace").decode(jpg=crop).batched(8, pad=True).parallel(workers)
    assert len(batches) == 4
    keys, marks, images = zip(*((b["__key__"], b["__pad__"], b["jpg"]) for b in batches))
    assert all(array is not None for array in found) and len(found) == 4 and len(decoded) <= 30 + len(BAD)
    keys = [key for some in keys for key in some]
    good = {s["__key__"]: s["jpg"] for s in sl.shards(dirty, on_error="skip").decode(jpg=crop)}
    assert torch.cat(marks).nonzero().flatten().tolist() == sorted(BAD) and batches.skipped == len(BAD)
    assert [keys[n] for n in sorted(BAD)] == ["05", "05", "18", "24"]
    assert all(image.equal(good[key]) for key, image in zip(keys, torch.cat(images)))


def failing(bad):
    return lambda n: {"n": n, "list": [n]} if n not in bad else 1 / 0


@pytest.mark.parametrize("seed", seeds(100, quick=16))
def test_every_good_sample_comes_once_unmarked_in_equal_steps_and_resumes(seed):
    rng = random.Random(seed)
    size, batch, bad = (
        rng.randrange(8, 40),
        rng.choice([1, 2, 5]),
        set(rng.sample(range(40), rng.choice([2, 25]))) - {0},
    )
    late, mixed = rng.random() < 0.5, rng.random() < 0.3

    def make(rank, world_size):
        samples = sl.dataset(range(size), rank=rank, world_size=world_size, on_error="replace")
        samples = samples.map(failing(bad)).shuffle(7) if late else samples.shuffle(7).map(failing(bad))
        samples = sl.mix([samples], tag="source") if mixed else samples
        return samples.map(dict).batched(batch, pad=True).map(dict)

    def unmarked(batches):
        assert all(len(each["n"]) == batch and not bad & set(each["n"].tolist()) for each in batches)
        return [n for each in batches for n in each["n"][~each["__pad__"]].tolist()]

    whole = [list(make(rank, 3)) for rank in range(3)]
    assert {len(batches) for batches in whole} == {len(make(0, 3))}
    assert sorted(unmarked([each for batches in whole for each in batches])) == sorted(set(range(size)) - bad)
    steps = rng.randrange(1, len(whole[0]) + 1)
    state, same, others = stop_after(make(0, 3), steps)[1], make(1, 3), [make(rank, 2) for rank in range(2)]
    for pipeline in (same, *others):
        pipeline.load_state_dict(state)
    assert [each["n"].tolist() for each in same] == [each["n"].tolist() for each in whole[1][steps:]]
    resized = [each for batches in whole for each in batches[:steps]] + [each for other in others for each in other]
    assert sorted(unmarked(resized)) == sorted(set(range(size)) - bad)


def test_without_batches_a_hole_gets_a_copy_of_the_next_good_sample():
    samples = list(sl.dataset(range(6)).map(failing({0, 2, 3, 5}), on_error="replace"))
    assert [sample["n"] for sample in samples] == [1, 1, 4, 4, 4, 1]
    assert len({id(sample["list"]) for sample in samples}) == 6
    with pytest.raises(sl.ShardlineError, match=r"No sample is sound.*ZeroDivisionError"):
        list(sl.dataset(range(3)).map(failing({0, 1, 2}), on_error="replace"))


def test_a_lost_shard_keeps_its_places_and_replacing_can_begin_at_a_resume(tmp_path):
    paths = [tmp_path / f"{shard}.tar" for shard in "abc"]
    for path in paths:
        write_tar(path, [(f"{path.stem}{n}.txt", b"x") for n in range(4)])
    sl.build_index(paths)
    head, state = stop_after(sl.shards(paths).batched(3, pad=True), 1)
    rest = sl.shards(paths, on_error="replace").batched(3, pad=True)
    rest.load_state_dict(state)
    paths[1].unlink()
    keys = [key for batch in head + list(rest) for key, repeat in zip(batch["__key__"], batch["__pad__"]) if not repeat]
    assert keys == [f"{s}{n}" for s in "ac" for n in range(4)] and rest.skipped == 4


def test_elastic_lanes_choose_the_same_replacements_on_any_world_size():
    def steps(world_size):
        ranks = [sl.dataset(range(48), rank=r, world_size=world_size, lanes=4, elastic=True) for r in range(world_size)]
        ranks = [r.shuffle(5).map(failing(set(range(0, 48, 3))), on_error="replace") for r in ranks]
        return [
            sorted(n for b in step for n in b["n"].tolist())
            for step in zip(*(r.batched(4 // world_size) for r in ranks))
        ]

    assert steps(1) == steps(2) == steps(4) and len(steps(1)) == 12


def test_a_frame_of_an_episode_is_never_replaced():
    with pytest.raises(sl.UsageError, match="another frame"):
        list(sl.dataset(range(4)).map(failing({1}), on_error="replace").windows(2, episode="n"))


def test_where_the_count_is_lost_anyway_nothing_is_repeated():
    samples = sl.dataset(range(12), on_error="replace").map(failing({0, 5, 11})).shuffle(4).rename(input_ids="list")
    kept = [n for n in range(12) if n not in (0, 5, 11)]
    assert sorted(n for batch in samples.bucket(size=2, window=5) for n in batch["n"].tolist()) == kept
    assert sorted(n for block in samples.pack(3) for n in block["input_ids"].tolist()) == kept
