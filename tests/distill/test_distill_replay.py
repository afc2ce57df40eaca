import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from distill_kit import CLASSES, COUNT, CROP, SIDE, SIZES, assert_replays, record, record_all, teacher
from shardsets import make_shards, stop_after
from torch.utils.data import DataLoader

import shardline as sl
from shardline.stages.base.buffers import BatchBuffers
from shardline.stages.distill.checksum import checksum

MIX = sl.distill.Mixup(label="cls")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return partial(sl.shards, make_shards(tmp_path_factory.mktemp("shards"), SIZES, images=True))


@pytest.fixture(scope="module")
def recorded(shards, tmp_path_factory):
    """A store of two epochs, and each one's images."""
    store = tmp_path_factory.mktemp("store")

    def make(**ranks):
        return shards(**ranks).shuffle(8).record(CROP).batched(5)

    return store, [record_all(store, make, 2, epoch=epoch) for epoch in range(2)]


@pytest.fixture(scope="module")
def mixed(shards, tmp_path_factory):
    store = tmp_path_factory.mktemp("mixed")

    def make(**ranks):
        return shards(lanes=6, **ranks).shuffle(5).record(CROP, mix=MIX).batched(4)

    return store, [record_all(store, make, 2, epoch=epoch) for epoch in range(2)]


def all_ranks(make, world_size, epoch=0):
    for rank in range(world_size):
        pipeline = make(rank=rank, world_size=world_size)
        getattr(pipeline, "dataset", pipeline).set_epoch(epoch)
        yield from pipeline


@pytest.mark.parametrize(
    ("world_size", "size", "threads", "index"), [(1, 64, 0, True), (3, 2, 2, True), (2, 7, 3, False)]
)
@pytest.mark.filterwarnings("ignore:The . ranks may end")
def test_the_fused_crop_replays_on_any_layout(shards, recorded, world_size, size, threads, index):
    store, seen = recorded

    def make(**ranks):
        before = shards(seed=9, index=index, **ranks).rename(label="cls").shuffle(11)
        return before.replay(store, CROP, cycle=2).rename(number="label").batched(size).parallel(threads)

    for epoch in range(3):
        assert_replays(all_ranks(make, world_size, epoch), seen[epoch % 2])
    assert len(seen[0]) == COUNT
    assert not any(torch.equal(seen[0][key], seen[1][key]) for key in seen[0])


def test_the_fused_crop_stays_on_threads_and_fills_its_batch(shards, recorded, monkeypatch):
    filled, whole = [], BatchBuffers.whole
    monkeypatch.setattr(BatchBuffers, "whole", lambda *given: filled.append(whole(*given)) or filled[-1])
    pipeline = shards().replay(recorded[0], CROP).to_tuple("jpg", "__values__").batched(16).parallel(2)
    assert len(list(pipeline)) == len(filled) == 3
    assert all(array is not None for array in filled)


def test_global_generators_replay_in_processes_that_are_kept(shards, tmp_path):
    from torchvision.transforms import v2

    transform = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandAugment(), v2.PILToTensor()])
    stages = (sl.stages.Decode({"jpg": sl.image.pil()}), sl.stages.MapDict({"jpg": transform}))
    seen = [dict(record(tmp_path, shards().record(*stages).batched(8), epoch)) for epoch in range(2)]
    assert_replays(shards(seed=1).map(dict).shuffle(9).replay(tmp_path, *stages).batched(3), seen[0])

    # The workers of this one need not import torchvision.
    def noise(sample):
        import os

        drawn = random.getrandbits(7) + np.random.randint(64) + int(sl.rng().integers(32))
        return {**sample, "jpg": sample["jpg"] ^ torch.randint(drawn + 1, (3, 12, 12)).byte(), "pid": os.getpid()}

    store = tmp_path / "noise"
    seen = [dict(record(store, shards().record(CROP, noise).batched(8), epoch)) for epoch in range(2)]
    pipeline = shards().shuffle(9).replay(store, CROP, noise).batched(5).parallel(1)
    epochs = [list(pipeline), list(pipeline)]
    pipeline.close()
    for batches, images in zip(epochs, seen):
        assert_replays(batches, images)
    assert len({int(batch["pid"][0]) for batches in epochs for batch in batches}) == 1


def test_set_epoch_reaches_persistent_workers(shards, recorded):
    store, seen = recorded
    pipeline = shards().shuffle(6).replay(store, CROP).batched(4)
    loader = DataLoader(pipeline, batch_size=None, num_workers=2, persistent_workers=True)
    for epoch in (1, 0):
        pipeline.set_epoch(epoch)
        assert_replays(loader, seen[epoch])


def test_a_dataloader_records_and_resumes(shards, tmp_path):
    seen = record(tmp_path, shards().shuffle(9).record(CROP).batched(7), stop_after=2)
    seen += record(tmp_path, DataLoader(shards().record(CROP), batch_size=4, num_workers=2))
    assert len(seen) == COUNT
    assert_replays(shards().replay(tmp_path, CROP).batched(8), dict(seen))


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return {"jpg": torch.randint(256, (3, SIDE, SIDE)).byte() ^ random.getrandbits(8), "cls": index}


@pytest.mark.parametrize("mix", [None, sl.distill.Mixup()])
def test_a_dataset_may_augment_in_getitem(tmp_path, mix):
    seen = record_all(tmp_path, lambda **r: sl.dataset(Noisy(), lanes=6, **r).shuffle(4).record(mix=mix).batched(4), 2)
    assert sorted(map(int, seen)) == list(range(21))

    def make(**ranks):
        source = sl.dataset(Noisy(), lanes=6, seed=0 if mix else 5, **ranks)
        samples = (source.shuffle(4) if mix else source.map(dict).shuffle(7)).replay(tmp_path, mix=mix)
        return samples.map(lambda sample: {**sample, "__key__": str(sample["cls"])}).batched(5)

    assert_replays(all_ranks(make, 3), seen)


def test_padding_is_recorded_once_and_replays_as_its_original(shards, tmp_path):
    seen = record_all(tmp_path, lambda **ranks: shards(**ranks).record(CROP).batched(6, pad=True), 3)
    assert len(sl.sources.teacher.store.open_epoch(sl.distill.Store(tmp_path), 0).files[0]) == COUNT
    *_, last = shards().replay(tmp_path, CROP).batched(5, pad=True)
    assert last["__pad__"].tolist() == [False, False, True, True, True]
    assert torch.equal(last["jpg"], torch.stack([seen[key] for key in last["__key__"]]))
    assert torch.equal(last["__values__"][:2], last["__values__"][2:4])


def test_with_all_classes_the_loss_is_the_live_teachers(shards, tmp_path):
    record(tmp_path, shards().record(CROP).batched(8), k=CLASSES)
    (batch,) = shards().shuffle(20).replay(tmp_path, CROP).batched(COUNT)
    logits = torch.randn(COUNT, CLASSES, generator=torch.Generator().manual_seed(1)) * 3
    live = torch.nn.functional.cross_entropy(logits, teacher(batch["jpg"]).float().softmax(1), reduction="none")
    replayed = sl.distill.loss(logits, batch["__indices__"], batch["__values__"], "none")
    torch.testing.assert_close(replayed, live, rtol=2**-11, atol=1e-5)


def test_the_loss_is_that_of_the_dense_distribution():
    generator = torch.Generator().manual_seed(0)
    values, indices = torch.randn(6, 20, generator=generator).softmax(1).topk(4)
    logits = torch.randn(6, 20, generator=generator, requires_grad=True)
    dense = sl.distill.dense(indices, values.half(), 20)
    torch.testing.assert_close(dense.sum(1), torch.ones(6))
    torch.testing.assert_close(dense.min(1).values, (1 - values.half().float().sum(1)) / 16)
    ours, theirs = sl.distill.loss(logits, indices, values.half()), torch.nn.functional.cross_entropy(logits, dense)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in (ours, theirs)))
    with pytest.raises(sl.UsageError, match="indices and then values"):
        sl.distill.loss(logits, values, indices)


def test_what_cannot_be_replayed_is_never_skipped(shards, recorded, tmp_path):
    store, _ = recorded
    data = shards(on_error="skip")
    other = sl.stages.Decode({"jpg": sl.image.random_resized_crop(SIDE, scale=(0.5, 1), flip=True)})
    with pytest.raises(sl.UsageError, match=r"pixels of key '000000'.*augmentation has changed"):
        list(data.replay(store, other))
    assert len(list(data.replay(store, other, check=False))) == COUNT
    later = data.replay(store, CROP)
    later.set_epoch(2)
    with pytest.raises(sl.UsageError, match=r"no epoch 2, only 2 from 0 to 1.*cycle="):
        list(later)
    more = sl.shards(make_shards(tmp_path, [2], images=True, first=COUNT - 1), on_error="skip")
    with pytest.raises(sl.UsageError, match=f"no record for key '{COUNT:06}'"):
        list(more.replay(store, CROP))
    assert len(list(more.select(lambda sample: int(sample["cls"]) < COUNT).replay(store, CROP))) == 1


def test_a_change_of_one_pixel_under_the_same_name_is_noticed(tmp_path):
    def make(value):
        def augment(_):
            image = np.zeros((3, 64, 64), np.uint8)
            image[1, 33, 17] = value
            return image

        return augment

    data = sl.shards(make_shards(tmp_path, [150]))
    with sl.distill.Writer(tmp_path, data.record(make(1)).batched(50), epoch=0, k=1) as writer:
        for _, keys, seeds in writer:
            writer.write(keys, seeds, torch.zeros(50, 2))
    assert len(list(data.replay(tmp_path, make(1)))) == 150
    with pytest.raises(sl.UsageError, match="has changed"):
        list(data.replay(tmp_path, make(2)))


def test_stored_seeds_and_checksums_keep_their_meaning():
    image = torch.arange(3 * 40 * 40).reshape(3, 40, 40).byte()
    last = image.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    assert [checksum({"a": image, "b": 1}, seed) for seed in (0, 1)] == [901542623, 1516420593]
    assert [checksum((last.numpy(), "text"), seed) for seed in (0, 1)] == [901542623, 1516420593]
    tag = sl.stages.distill.tags.Tag("", "", 12345)
    stage = sl.stages.distill.RecordTeacher([lambda _: random.getrandbits(32)])
    with sl.stages.base.randomness.Scope(True, sl.Limits(), (0, 1)).entered():
        assert stage.augment([None], [tag], None) == [779347145]


@pytest.mark.parametrize(("world_size", "size", "workers"), [(1, 5, 0), (3, 1, 0), (6, 3, 0), (1, 3, 2), (1, None, 2)])
@pytest.mark.filterwarnings("ignore:The epoch's")
def test_mixed_pairs_replay_on_another_layout(shards, mixed, world_size, size, workers):
    store, seen = mixed

    def make(**ranks):
        samples = shards(lanes=6, **ranks).shuffle(5).replay(store, CROP, mix=MIX, cycle=2)
        if size is None:
            return DataLoader(samples, batch_size=3, num_workers=workers)
        batches = samples.batched(size)
        return DataLoader(batches, batch_size=None, num_workers=workers) if workers else batches.parallel(2)

    for epoch in (3,) if workers else (0, 3):
        assert_replays(all_ranks(make, world_size, epoch), seen[epoch % 2])


@pytest.mark.parametrize("mix", [sl.distill.Mixup(cutmix=0, label=1), sl.distill.Mixup(mixup=0, label=1)])
def test_a_mixed_image_holds_each_sample_by_its_weight(shards, mix):
    def flat(sample):
        return torch.full((3, 20, 20), float(sample["cls"])), int(sample["cls"])

    samples = list(shards().record(flat, mix=mix))
    assert [label[1] for _, label, _, _ in samples] == [min(n ^ 1, COUNT - 1) for n in range(COUNT)]
    assert len({label[2] for _, label, _, _ in samples}) > 10
    for image, (own, other, weight), _, _ in samples:
        assert image.mean().item() == pytest.approx(own * weight + other * (1 - weight), abs=1e-4)
        assert len(image.unique()) == 1 if mix.mixup else set(image.unique().tolist()) <= {own, other}


def test_a_setting_that_cannot_restore_the_pairs_is_an_error(shards, mixed, recorded):
    for source in (shards(lanes=2).shuffle(5), shards(lanes=6).shuffle(6), shards(lanes=6, seed=1).shuffle(5)):
        with pytest.raises(sl.UsageError, match=r"cannot be restored.*lanes=6, seed=0.*Shuffle\(5\)"):
            list(source.replay(mixed[0], CROP, mix=MIX, check=False))
    for store, mix in ((mixed[0], None), (mixed[0], sl.distill.Mixup(0.2)), (recorded[0], MIX)):
        with pytest.raises(sl.UsageError, match="recorded with mix="):
            list(shards(lanes=6).shuffle(5).replay(store, CROP, mix=mix))


def test_mixed_pairs_resume_on_another_world_size(shards, mixed):
    store, seen = mixed

    def make(size, **ranks):
        return shards(lanes=6, **ranks).shuffle(5).replay(store, CROP, mix=MIX).batched(size)

    firsts, states = zip(*(stop_after(make(3, rank=rank, world_size=2), 3) for rank in range(2)))
    rests = [make(4, rank=rank, world_size=3) for rank in range(3)]
    for rest in rests:
        rest.load_state_dict(states[0])
    assert_replays(itertools.chain(*firsts, *rests), seen[0])


@pytest.mark.parametrize("mixing", [False, True])
@pytest.mark.parametrize("replaying", [False, True])
def test_the_contract(shards, recorded, mixed, replaying, mixing):
    store, mix = (mixed[0], MIX) if mixing else (recorded[0], None)

    def make(**ranks):
        source = shards(lanes=6 if mixing else None, **ranks).shuffle(5)
        samples = source.replay(store, CROP, mix=mix, cycle=2) if replaying else source.record(CROP, mix=mix)
        return samples.batched(6)

    sl.testing.check(make, expected=[f"{n:06}" for n in range(COUNT)], skip=["processes", "loader"])
    assert make(rank=0, world_size=1).keys(1) == list(make(rank=0, world_size=1))[1]["__key__"]


def test_one_pipeline_has_one_teacher(shards, recorded):
    with pytest.raises(sl.UsageError, match="not two"):
        list(shards().replay(recorded[0], CROP).replay(recorded[0]))


@pytest.mark.parametrize("stage", [sl.stages.Select(bool), sl.stages.Batch(2), sl.image.center_crop(8), "jpg"])
def test_an_augmentation_turns_one_sample_into_one(shards, stage):
    with pytest.raises(sl.UsageError, match="An augmentation is made of"):
        shards().record(stage)


def test_a_crop_that_no_checksum_covers_is_refused(shards, tmp_path):
    for recorded in (shards().record(), sl.concat([shards().record()])):
        with pytest.raises(sl.UsageError, match="follows record"):
            record(tmp_path, recorded.compose(CROP).batched(5))
    assert len(record(tmp_path, shards().compose(CROP).record().batched(5))) == COUNT


def test_the_writer_names_the_order_of_its_arguments(shards, tmp_path):
    with sl.distill.Writer(tmp_path, shards().record(CROP).batched(5), epoch=0, k=3) as writer:
        batch = next(iter(writer))
        keys, seeds, logits = batch["__key__"], batch["__seed__"], teacher(batch["jpg"])
        for arguments in ((seeds, keys, logits), (keys, seeds, {"logits": logits})):
            with pytest.raises(sl.UsageError, match="the keys, then their seeds"):
                writer.write(*arguments)
