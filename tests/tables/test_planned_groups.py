"""Buckets, batches by key and whole packing, planned from a table."""

import random
from collections import Counter
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scored_data import COUNT, KINDS, everything, joined, leg, length, numbers_in, row, write_data, write_table
from shardsets import jpeg, seeds

import shardline as sl
from shardline.sources.audio import encode_audio
from shardline.stages.grouping import best_fit
from shardline.testing import check

pytestmark = pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
ALL = list(range(COUNT))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("planned"))


def bucket(pipeline, tokens=128, **options):
    return pipeline.decode().bucket(tokens, field="npy", length="tokens", **options)


def fixed(pipeline, **options):
    return bucket(pipeline, lengths=[8, 16, 32], **options)


def by_kind(pipeline, **options):
    return pipeline.decode().batched_by("kind", 4, collate=as_lists, **options)


def packed(pipeline, same_shape=False, **options):
    return pipeline.decode().pack(64, field="npy", whole=True, length="tokens", **options)


def as_lists(samples):
    return {name: [sample[name] for sample in samples] for name in samples[0]}


STAGES = [bucket, fixed, by_kind, packed]


def drawn(root, seed):
    """A random planned pipeline, the documents that it keeps, and its stage and options."""
    rng = random.Random(seed)
    kind, stage, lanes = rng.choice(KINDS), STAGES[seed % 4], rng.choice([None, None, 4, 12])
    options = {"window": rng.choice([16, 50, 4096]), "same_shape": rng.random() < 0.4}
    shuffle, least = rng.choice([None, 1, 30]), rng.choice([0, 0.4])

    def make(**ranks):
        pipeline = joined(root, kind, seed=seed, lanes=lanes, **ranks).where(lambda c: c["score"] >= least)
        pipeline = stage(pipeline.shuffle(shuffle) if shuffle else pipeline, **options)
        return pipeline.batched(2, collate=as_lists) if stage is packed else pipeline

    return make, [n for n in ALL if row(n)["score"] >= least], stage, options


@pytest.mark.parametrize("seed", seeds(80, quick=12))
def test_every_epoch_has_each_sample_once_in_len_steps_on_every_rank(root, seed):
    make, kept, stage, options = drawn(root, seed)
    world_size = random.Random(seed).choice([1, 2, 4])
    ranks = [make(rank=rank, world_size=world_size) for rank in range(world_size)]
    steps = len(ranks[0])
    for _ in range(3):
        epoch = [list(rank) for rank in ranks]
        assert everything(epoch) == kept
        assert [len(items) for items in epoch] == [len(rank) for rank in ranks] == [steps] * world_size
        for step in zip(*epoch):
            if stage in (bucket, fixed):
                assert all(batch["npy"].numel() <= 128 for batch in step)
                assert not options["same_shape"] or len({batch["npy"].shape[1] for batch in step}) == 1
            elif stage is by_kind:
                assert all(len(set(batch["kind"])) == 1 and len(batch["kind"]) <= 4 for batch in step)


@pytest.mark.parametrize("seed", seeds(120, quick=12))
def test_each_sample_comes_once_over_several_resizes(root, seed):
    (make, kept, _, _), rng = drawn(root, seed), random.Random(-seed)
    ending = rng.choice(["nothing", "nothing", "filter", "twice", "mix"])

    def whole(**ranks):
        if ending == "mix":
            return sl.mix([make(), make()], [2, 1]).split_by_rank(**ranks)
        pipeline = make(**ranks)
        return pipeline.select(bool) if ending == "filter" else pipeline.repeat(2) if ending == "twice" else pipeline

    state, legs, sizes = None, [], [1, 2, 4] if "lanes=4" in repr(make()) else [1, 2, 3, 4]
    for number in range(4):
        items, state = leg(whole, rng.choice(sizes), state, None if number == 3 else rng.randrange(3))
        legs.append(items)
        if state["epoch"]:
            break
    assert everything(*legs) == sorted(kept * (2 if ending in ("twice", "mix") else 1))


@pytest.mark.parametrize("stage", [bucket, pytest.param(by_kind, marks=pytest.mark.slow), packed])
def test_the_contract_holds(root, stage):
    def make(**ranks):
        return stage(joined(root, **ranks).where(lambda c: c["score"] < 0.15).shuffle(8), window=16)

    expected = [n for n in ALL if row(n)["score"] < 0.15]
    check(make, expected=expected, samples=numbers_in, skip=[] if stage is by_kind else ["loader", "processes"])


@pytest.mark.parametrize("stage", STAGES)
def test_the_same_lanes_give_the_same_global_batches_and_a_state_is_one_number(root, stage):
    def make(**ranks):
        return stage(joined(root, lanes=4, **ranks).shuffle(30), window=30)

    (whole,), _ = leg(make, 1)
    head, state = leg(make, 4, None, 2)
    rest, _ = leg(make, 2, state)
    dealt = [item for ranks in (head, rest) for step in range(99) for items in ranks for item in items[step : step + 1]]
    assert list(map(numbers_in, dealt)) == list(map(numbers_in, whole))
    first = make(rank=0, world_size=1)
    assert sorted(map(int, first.keys(3))) == numbers_in(whole[3])
    next(iter(first))
    assert first.state_dict()["position"] == 1 and first.state_dict()["portable"]


def test_epochs_differ_and_pad_little_more_than_streaming_does(root):
    planned = bucket(joined(root).shuffle(1), window=120)
    first, second = list(planned), list(planned)
    assert len({tuple(numbers_in(b)) for b in first} & {tuple(numbers_in(b)) for b in second}) < len(first) / 3
    streamed = joined(root).shuffle(1).decode().bucket(128, field="npy", window=120)
    assert sum(b["npy"].numel() for b in first) < 1.03 * sum(b["npy"].numel() for b in streamed)


@pytest.mark.parametrize("stage", [fixed, by_kind])
def test_drop_short_gives_every_rank_the_very_same_shape(root, stage):
    def make(**ranks):
        return stage(joined(root, **ranks).shuffle(1), window=60, same_shape=True, drop_short=True)

    ranks = [make(rank=rank, world_size=2) for rank in range(2)]
    for _ in range(4):
        epoch = [list(rank) for rank in ranks]
        assert len(epoch[0]) == len(epoch[1]) == len(ranks[0]) > 4
        assert len(set(everything(epoch))) == len(everything(epoch))
        for one, other in zip(*epoch):
            if stage is fixed:
                assert one["npy"].shape == other["npy"].shape and one["npy"].numel() == 128
            else:
                assert one["kind"] == other["kind"] == one["kind"][:1] * 4


def test_a_key_too_rare_for_all_ranks_is_kept_with_a_warning(root):
    def make(**ranks):
        return by_kind(joined(root, **ranks), same_shape=True)

    with pytest.warns(sl.ShardlineWarning, match="too rare to give each of 8 lanes"):
        ranks, _ = leg(make, 8)
    assert everything(ranks) == ALL
    assert sum(len({batch["kind"][0] for batch in step}) > 1 for step in zip(*ranks)) == 1


def test_a_key_can_be_a_function_of_several_columns(root):
    def key(columns):
        return columns["kind"], columns["score"] > 0.5

    batches = list(joined(root).decode().batched_by(key, lambda key: 3 + key[1], planned=True, collate=as_lists))
    assert everything([batches]) == ALL
    for batch in batches:
        ((_, is_high),) = {(kind, score > 0.5) for kind, score in zip(batch["kind"], batch["score"])}
        assert len(batch["kind"]) <= 3 + is_high
    with pytest.raises(TypeError, match="has no length"):
        len(joined(root).select(bool).batched_by("kind", 4))


def one_longer(each):
    return each | {"tokens": each["tokens"] + (each["key"] == "000003")}


@pytest.mark.parametrize("stage", [bucket, packed])
def test_a_wrong_length_is_an_error(root, tmp_path, stage):
    table = write_table(tmp_path / "wrong.parquet", change=one_longer)
    message = f"key '000003' of .*0.tar: its length is {length(3)}, but the table says {length(3) + 1}"
    for on_error in ("raise", "skip", "replace"):
        with pytest.raises(sl.StaleIndexError, match=message):
            list(stage(joined(root, table=table, on_error=on_error)).parallel(2))


def test_batches_of_one_row_need_drop_short_for_equal_steps(root):
    def make(**options):
        return lambda **ranks: bucket(joined(root, **ranks), None, size=1, **options)

    with pytest.warns(sl.ShardlineWarning, match="hangs DDP.*drop_short=True"):
        assert everything(leg(make(), 7)[0]) == ALL
    with pytest.raises(sl.UsageError, match="drop_short=True"):
        leg(make(same_shape=True), 7)
    for same_shape in (False, True):
        ranks, _ = leg(make(drop_short=True, same_shape=same_shape), 7)
        assert list(map(len, ranks)) == [COUNT // 7] * 7 and len(set(everything(ranks))) == COUNT // 7 * 7


def test_tolerance_allows_for_rounding(root, tmp_path):
    source = joined(root, table=write_table(tmp_path / "t.parquet", change=lambda r: r | {"tokens": r["tokens"] // 3}))
    options = {"field": "npy", "length": lambda columns: columns["tokens"] * 3}
    assert everything([source.decode().bucket(128, tolerance=2, **options)]) == ALL
    with pytest.raises(sl.StaleIndexError, match="tolerance="):
        list(source.decode().bucket(128, tolerance=1, **options))


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_a_damaged_sample_costs_no_other(tmp_path, on_error):
    write_data(tmp_path)
    with open(tmp_path / "tar/0.tar", "r+b") as file:
        file.seek(file.read().index(b"000005.npy") + 130)
        file.write(b"\xff" * 20)
    with pytest.raises(sl.DataError, match="000005"):
        list(bucket(joined(tmp_path)))
    for stage in (bucket, by_kind, packed):
        seen = Counter(everything([stage(joined(tmp_path, on_error=on_error))]))
        assert set(seen) == set(ALL) - {5} and seen.total() == COUNT - (on_error == "skip" or stage is packed)


def test_large_samples_are_read_a_few_batches_at_a_time(tmp_path):
    write_data(tmp_path, filler=600_000, sizes=[70])
    pipeline = bucket(joined(tmp_path, fields=None).shuffle(1), 64).parallel(2)
    assert everything([pipeline]) == ALL[:70]
    fresh = bucket(joined(tmp_path), 64)
    next(iter(fresh))
    assert fresh.stats().stages[0].items < 70


def test_tokens_are_counted_and_the_plan_is_explained(root, capsys):
    pipeline = packed(joined(root), eos=999).batched(2).parallel(2)
    for _ in pipeline:
        state = pipeline.state_dict()
    assert pipeline.consumed(state)["source"].tokens == sum(length(n) + 1 for n in ALL)
    pipeline.explain()
    stages, promises = capsys.readouterr().out.split("Promises")
    assert "planned in windows of 4,096" in stages and promises.count("yes") == 6


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: bucket(p.select(bool)), "not Select"),
        (lambda p: bucket(p.repeat()), "not Repeat"),
        (lambda p: bucket(p.parallel(2)), "not Parallel"),
        (lambda p: bucket(sl.mix([p, p])), "each pipeline before combining"),
        (lambda p: bucket(p, 30), "from 0 to 30, but key '0000.*' of .* has 31"),
        (lambda p: p.pack(31, whole=True, length="tokens", eos=1), "from 0 to 30"),
        (lambda p: p.pack(64, length="tokens"), "whole=True"),
        (lambda p: p.pack(whole=True, length="tokens"), "size of a block"),
        (lambda p: p.bucket(64, length="token"), "Did you mean 'tokens'"),
        (lambda p: p.bucket(64, length="kind"), "must be numbers"),
        (lambda p: p.bucket(64, same_shape=True), "planned from a table"),
        (lambda p: sl.dataset([[1]]).bucket(64, length="n"), "needs shards with an index"),
    ],
)
def test_what_cannot_be_planned_says_why(root, build, message):
    with pytest.raises(sl.UsageError, match=message):
        len(build(joined(root)))


def test_pack_still_takes_its_size_as_length():
    assert [len(block["input_ids"]) for block in sl.mock([1, 2], 3).pack(length=4, whole=True)] == [4, 4]
    assert [len(block["input_ids"]) for block in sl.mock([1, 2], 3).pack(length=3)] == [3, 3]


@pytest.mark.parametrize("seed", range(5))
def test_best_fit_puts_each_item_where_it_leaves_least_room(seed):
    sizes, rooms, bins = -np.sort(-np.random.default_rng(seed).integers(1, 51, 200)), [], []
    for number, size in enumerate(sizes):
        _, chosen = min(((room, n) for n, room in enumerate(rooms) if room >= size), default=(0, len(rooms)))
        rooms, bins = rooms + [50] * (chosen == len(rooms)), bins + [[]] * (chosen == len(rooms))
        rooms[chosen], bins[chosen] = rooms[chosen] - size, [*bins[chosen], number]
    assert [members.tolist() for members in best_fit(sizes, 50).each()] == bins


@pytest.mark.parametrize("stage", [bucket, by_kind, packed])
def test_files_and_filters_can_be_added_in_the_middle_of_an_epoch(root, stage):
    def make(files, filters, **ranks):
        pipeline = joined(root, files=files, **ranks).shuffle(20)
        return stage(pipeline.where(lambda c: c["score"] > 0.2) if filters else pipeline, window=40)

    head, state = leg(partial(make, 3, False), 2, None, 3)
    middle, state = leg(partial(make, None, False), 3, state, 2, strict=False)
    rest, _ = leg(partial(make, None, True), 2, state, None, strict=False)
    seen = everything(head, middle)
    assert len(set(seen)) == len(seen)
    assert everything(rest) == [n for n in ALL if n not in seen and row(n)["score"] > 0.2]


@pytest.mark.parametrize("mono", [True, False])
@pytest.mark.parametrize("workers", [0, 2])
def test_sounds_and_images_that_are_decoded_into_their_batch_are_their_own(tmp_path, mono, workers):
    rng = np.random.default_rng(0)
    sounds = [rng.integers(-9999, 9999, (1, rng.integers(100, 900))).astype(np.int16) for _ in range(40)]
    with sl.ShardWriter(tmp_path / "data/%d.tar") as writer:
        for n, sound in enumerate(sounds):
            fields = {"wav": encode_audio((sound, 8000), ["wav", "flac"][n % 2]), "flac": (-sound, 8000)}
            writer.write({"__key__": str(n), "jpg": b"bad" if n == 7 else jpeg(n), **fields})
    pq.write_table(
        pa.table({"key": range(40), "frames": [s.shape[1] for s in sounds], "side": [8, 12] * 20}),
        tmp_path / "t.parquet",
    )
    source = sl.shards(tmp_path / "data", on_error="replace").join(tmp_path / "t.parquet").shuffle(9)
    decoded = source.decode({"wav;flac": sl.audio.waveform(mono=mono), "jpg": sl.image.center_crop(8)})
    buckets = decoded.bucket(4000, field="wav", pad_id=2, pad_fields={"flac": 3}, length="frames")
    batches = list(buckets.parallel(workers))
    assert {key for batch in batches for key in batch["__key__"]} == set(map(str, range(40))) - {"7"}
    for batch in batches:
        for key, wav, flac, image in zip(*(batch[name] for name in ("__key__", "wav", "flac", "jpg"))):
            own, rest = sounds[int(key)][0] / 32768, len(wav) - sounds[int(key)].shape[1]
            assert wav.ravel().tolist() == [*own, *[2] * rest] and flac.ravel().tolist() == [*-own, *[3] * rest]
            assert image.equal(sl.image.center_crop(8)(jpeg(int(key))))
    images = (
        decoded.map_dict(wav=len, flac=len).decode().bucket(size=4, field="jpg", length=lambda c: c["side"] * 0 + 3)
    )
    plain = source.decode({"jpg": sl.image.center_crop(8), "wav;flac": None})
    for one, other in zip(images, plain.bucket(size=4, field="jpg", length=lambda c: c["side"] * 0 + 3), strict=True):
        assert one["jpg"].equal(other["jpg"])
    options = {"planned": True, "decode": lambda side: {"jpg": sl.image.center_crop(side), "wav;flac": None}}
    for batch in source.batched_by("side", 6, **options).parallel(workers):
        for key, side, image in zip(batch["__key__"], batch["side"].tolist(), batch["jpg"]):
            assert image.equal(sl.image.center_crop(side)(jpeg(int(key))))
