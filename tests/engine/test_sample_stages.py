import pickle
import random
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch
from shardsets import flat, jpeg, make_shards, write_tar

import shardline as sl
from shardline import stages


@pytest.fixture
def urls(tmp_path):
    return make_shards(tmp_path, [10, 10, 10])


def listed(*values):
    return sl.mock(None, 1).flat_map(lambda _: list(values))


def test_building_does_nothing_and_branching_leaves_the_original(tmp_path):
    threads = threading.active_count()
    base = sl.shards(tmp_path / "s-{000..001}.tar").map(lambda sample: sample["__key__"])
    branch = base.shuffle(5).batched(2).parallel(2).to_device("cpu")
    copy = pickle.loads(pickle.dumps(base))
    assert branch and threading.active_count() == threads
    make_shards(tmp_path, [2, 1])
    assert list(base) == list(copy) == ["000000", "000001", "000002"]


def test_stages_can_be_written_out_and_implied_ones_are_shown(urls):
    written = sl.Pipeline(
        stages.ListShards(urls, seed=3),
        stages.ShuffleShards(),
        stages.SplitByRank(),
        stages.SplitByWorker(),
        stages.ReadTar(),
        stages.Shuffle(7),
        stages.Decode(),
        stages.Batch(4),
        stages.Parallel(2),
        stages.ToDevice("cpu"),
    )
    fluent = sl.shards(urls, seed=3).shuffle(7).decode().batched(4).parallel(2).to_device("cpu")
    assert repr(written) == repr(fluent)
    assert "ShuffleShards()" in repr(fluent) and "ShuffleShards" not in repr(sl.shards(urls))
    assert flat(written) == flat(fluent)


def test_repr_hides_credentials():
    text = repr(sl.shards("https://me:hunter2@127.0.0.1/a.tar?token=hunter2", storage_options={"key": "hunter2"}))
    assert "a.tar" in text and "hunter2" not in text


@pytest.mark.parametrize("index", [True, False])
def test_order_follows_seed_and_epoch(urls, index):
    assert flat(sl.shards(urls, index=index)) == list(range(30))
    first, second = (sl.shards(urls, index=index, seed=1).shuffle(8) for _ in range(2))
    passes = [flat(first) for _ in range(4)]
    assert flat(second) == passes[0] and len({tuple(order) for order in passes}) == 4
    second.set_epoch(3)
    assert flat(second) == passes[3]
    assert flat(sl.shards(urls, index=index, seed=2).shuffle(8)) != passes[0]
    assert sorted(flat(sl.shards(urls, index=index).shuffle(10).shuffle_shards(False))[:10]) == list(range(10))


def test_three_shards_on_two_ranks_take_three_steps_each(tmp_path):
    urls = make_shards(tmp_path, [10, 10, 10], index=False)
    ranks = [list(sl.shards(urls, counts=10, rank=rank, world_size=2).batched(5)) for rank in range(2)]
    assert list(map(len, ranks)) == [3, 3]


def test_the_last_batches_are_halved_where_a_rank_would_get_one_more():
    def sizes(rank):
        return [len(batch) for batch in sl.mock(0, 17).split_by_rank(rank=rank, world_size=2).batched(4)]

    assert (sizes(0), sizes(1)) == ([4, 2, 3], [4, 2, 2])


def test_uneven_ends_and_shared_shards_are_said_once(urls):
    pipeline = sl.shards(urls, index=False, rank=0, world_size=2).batched(4)
    with pytest.warns(sl.ShardlineWarning) as said:
        list(pipeline), list(pipeline)
    assert len(said) == 2
    assert "read k times" in str(said[0].message) and "end_together" in str(said[1].message)
    with pytest.warns(sl.ShardlineWarning, match="drop_last=True or pad=True"):
        list(sl.shards(urls, rank=0, world_size=4).batched(1))


@pytest.mark.parametrize(
    "names", [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("PMI_RANK", "PMI_SIZE")]
)
def test_the_rank_comes_from_the_launcher(urls, monkeypatch, names):
    monkeypatch.setenv(names[0], "2")
    monkeypatch.setenv(names[1], "3")
    assert flat(sl.shards(urls)) == list(range(20, 30))
    assert len(sl.shards(urls).split_by_rank(False)) == 30


def test_a_batch_script_that_runs_one_python_reads_everything(urls, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert len(sl.shards(urls)) == 30


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
def test_nodes_keep_to_their_own_samples(tmp_path, index):
    urls = make_shards(tmp_path, [6] * 8, index=index)
    ranks = [sl.shards(urls, rank=rank, world_size=4, nodes=2).shuffle(4) for rank in range(4)]
    epochs = [[set(flat(pipeline)) for pipeline in ranks] for _ in range(4)]
    assert len({frozenset(epoch[0] | epoch[1]) for epoch in epochs}) == 1
    assert len({frozenset(epoch[0]) for epoch in epochs}) > 1


def test_len_reads_no_shard_and_is_a_type_error_when_unknown(urls, tmp_path):
    with pytest.raises(TypeError, match="shardline index"):
        len(sl.shards(urls, index=False))
    with pytest.raises(TypeError, match="endless"):
        len(sl.shards(urls).repeat())
    assert len(sl.shards(urls, index=False).with_length(7)) == 7
    for shard in tmp_path.glob("*.tar"):
        shard.write_bytes(b"")
    assert len(sl.shards(urls).batched(7)) == 5


def test_resampling_is_endless_seeded_and_differs_between_ranks(urls):
    def draw(rank):
        return flat(sl.shards(urls, resample=True, rank=rank, world_size=2).slice(200))

    assert draw(0) == draw(0) != draw(1)
    assert len(draw(0)) == 200 and set(draw(0)) == set(range(30))


def test_repeat_and_with_epoch(urls):
    assert flat(sl.shards(urls).repeat(2)) == list(range(30)) * 2
    assert flat(sl.shards(urls).repeat(2, items=40)) == flat(sl.shards(urls).with_epoch(40)) == [*range(30), *range(10)]
    assert len(sl.shards(urls).repeat(1, items=40)) == 30
    assert list(sl.mock(0, 0).with_epoch(5)) == []
    assert flat(sl.shards(urls).slice(3, 12, 4)) == [3, 7, 11]


def test_subsets_keep_exact_counts(tmp_path):
    base = sl.shards(make_shards(tmp_path, [120, 0, 80]))
    assert flat(base.subset(keep=["000150", "000003"])) == [3, 150]
    assert flat(base.subset(drop=["000000"]).subset(keep=["000000", "000001"])) == [1]
    small, large = (base.subset(fraction=fraction).shuffle(9) for fraction in (0.2, 0.5))
    assert set(flat(small)) < set(flat(large)) and 25 < len(small) == len(flat(small)) < 55
    train, validation = base.split(0.25)
    assert sorted(flat(train) + flat(validation)) == list(range(200)) and 35 < len(validation) < 65
    assert sorted(number for fold in range(3) for number in flat(base.fold(fold, 3)[1])) == list(range(200))
    repacked = sl.shards(make_shards(tmp_path / "other", [50, 50, 50, 90])).split(0.25)[1]
    assert [number for number in flat(repacked) if number < 200] == flat(validation)
    with pytest.raises(sl.UsageError, match="'nothing'"):
        len(base.subset(keep=["nothing"]))


def test_reshaping_stages():
    sample = {"__key__": "k", "png": 1, "cls": 2}
    assert list(listed(sample).rename(image="jpg;png")) == [{"__key__": "k", "image": 1, "cls": 2}]
    assert list(listed(sample).rename(image="jpg;png", keep=False)) == [{"__key__": "k", "image": 1}]
    assert list(listed(sample).map_dict(cls=str)) == [{"__key__": "k", "png": 1, "cls": "2"}]
    assert list(listed(sample).to_tuple("jpg;png", "cls", "txt", defaults={"txt": 0}).map_tuple(None, str)) == [
        (1, "2", 0)
    ]
    assert list(listed(1, 2, 3).select(lambda n: n != 2).flat_map(lambda n: [n] * n).map(str)) == ["1", "3", "3", "3"]
    assert sample == {"__key__": "k", "png": 1, "cls": 2}


def test_default_collate_and_its_inverse():
    Point = namedtuple("Point", "x y")
    samples = [
        {"n": n, "f": n / 2, "s": "a", "a": np.full(2, n), "t": torch.ones(3), "j": {f"k{n}": n}, "p": Point(n, "b")}
        for n in range(2)
    ]
    (batch,) = listed(*samples).batched(2)
    assert (batch["n"].dtype, batch["f"].dtype) == (torch.int64, torch.float64)
    assert batch["a"].tolist() == [[0, 0], [1, 1]] and batch["t"].shape == (2, 3) and batch["s"] == ["a", "a"]
    assert batch["j"] == [{"k0": 0}, {"k1": 1}] and batch["p"].x.tolist() == [0, 1]
    assert [(int(s["n"]), s["j"]) for s in listed(batch).unbatched()] == [(0, {"k0": 0}), (1, {"k1": 1})]


def test_a_field_that_one_sample_of_a_batch_lacks(tmp_path):
    write_tar(tmp_path / "a.tar", [("a.cls", b"1"), ("b.cls", b"2"), ("b.txt", b"x")])
    base = sl.shards(tmp_path / "a.tar").decode()
    with pytest.raises(sl.DataError, match=r"key 'a' of .*a\.tar has no field 'txt'"):
        list(base.batched(2))
    with pytest.raises(sl.DataError, match=r"key 'a' of .*a\.tar.* no field 'txt'"):
        list(base.to_tuple("txt"))
    assert next(iter(base.batched(2, defaults={"txt": ""})))["txt"] == ["", "x"]


def test_images_of_two_sizes_in_a_batch_name_both_keys(tmp_path):
    write_tar(tmp_path / "a.tar", [("a.jpg", jpeg(0)), ("b.jpg", jpeg(1, 20))])
    with pytest.raises(sl.DataError, match=r"key 'a'.*key 'b'.*center_crop"):
        list(sl.shards(tmp_path / "a.tar").decode().to_tuple("jpg").batched(2))


def test_decode_chooses_by_field_and_unpickles_only_on_request(tmp_path):
    members = [
        ("a.seg.json", b"[1]"),
        ("a.json", b"2"),
        ("a.jpeg", jpeg(0)),
        ("a.txt", b"x"),
        ("a.pkl", pickle.dumps(3)),
    ]
    write_tar(tmp_path / "a.tar", members)
    base = sl.shards(tmp_path / "a.tar")
    (sample,) = base.decode({"seg.json": len}, txt=None, jpg=sl.image.center_crop(8), allow_pickle=True)
    assert [sample[name] for name in ("seg.json", "json", "txt", "pkl")] == [3, 2, b"x", 3]
    assert sample["jpeg"].shape == (3, 8, 8)
    with pytest.raises(sl.UsageError, match="allow_pickle"):
        list(base.decode(on_error="skip"))


def test_user_code_is_seeded_by_sample_and_the_callers_generators_are_untouched(urls):
    def draw(sample):
        return sample["__key__"], random.random(), np.random.rand(), torch.rand(()).item(), sl.rng().random()

    def callers():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed()
    expected = callers()
    seed()
    plain = list(sl.shards(urls).map(draw).compose(lambda items: (item for item in items if random.random() < 2)))
    assert callers() == expected
    assert len({number for row in plain for number in row[1:]}) == 4 * 30
    assert sorted(sl.shards(urls).shuffle(9).map(draw)) == plain
    twice = sl.shards(urls).map(lambda _: random.random()).map(lambda first: first == random.random())
    assert not any(twice)


def test_kept_batches_are_never_overwritten(tmp_path):
    urls = make_shards(tmp_path, [48], images=True)
    crops = sl.shards(urls).decode(jpg=sl.image.random_resized_crop(224))
    expected = torch.stack([sample["jpg"] for sample in crops])
    crops.set_epoch(0)
    kept = [batch["jpg"][1] for batch in crops.batched(8).parallel(2)]
    assert torch.equal(torch.stack(kept), expected[1::8])


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda p: p.parallel(2).parallel(2), "once"),
        (lambda p: p.to_device("cpu").parallel(2), "after parallel"),
        (lambda p: p.end_together().parallel(2), "before end_together"),
        (lambda p: p.batched(0), "at least 1"),
        (lambda p: p.batched(2, pad=True, drop_last=True), "Choose one"),
        (lambda p: p.shuffle(1.5), "whole number"),
        (lambda p: p.map("upper"), "takes a function"),
        (lambda p: p.map(str, on_error="ignore"), "on_error must be"),
        (lambda p: p.decode("pil"), "sl.image.pil"),
        (lambda p: p.split_by_rank(rank=2, world_size=2), "Rank 2"),
        (lambda p: len(p.split_by_rank(rank=0, world_size=2, lanes=3)), "multiple"),
        (lambda p: p.to_device("cpu", normalize="image"), "imagenet"),
        (lambda p: p.read_tar(), "does not apply"),
        (lambda p: sl.rng(), "only inside"),
    ],
)
def test_misuse_is_refused_with_the_remedy(build, words):
    with pytest.raises(sl.UsageError, match=words):
        build(sl.mock(0, 4))


def test_batches_buckets_and_windows_find_a_field_by_its_name_in_the_tar():
    (batch,) = sl.dataset([{"__key__": "0", "caml.txt": "a"}, {"__key__": "1"}]).batched(
        2, defaults={"camL.txt": "none"}
    )
    assert batch == {"__key__": ["0", "1"], "caml.txt": ["a", "none"]}
    (batch,) = sl.dataset([{"__key__": "", "ids.npy": [1] * n} for n in (1, 2)]).bucket(size=2, field="IDs.npy")
    assert batch.keys() == {"__key__", "ids.npy", "attention_mask"} and batch["ids.npy"].shape == (2, 2)
    frames = sl.dataset([{"__key__": "", "ep": 0, "caml": n} for n in range(2)]).windows({"camL": 2}, episode="EP")
    assert [window["caml"].tolist() for window in frames] == [[0, 1], [1, 1]]
    assert list(sl.mock({"t": 5}, 1).to_tuple("t", "T", defaults={"T": -1})) == [(5, -1)]  # It is from no tar.
