"""Every source keeps the contract, in its own order and shuffled into batches."""

import gzip
import json
import struct
from functools import partial

import msgpack
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch

import shardline as sl
from shardline.testing import check

COUNT = 17
ALL = range(COUNT)
KEYS = [f"{n:03d}" for n in ALL]
PARTS = [ALL[:8], ALL[8:9], ALL[9:13], ALL[13:]]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    for name, index in [("indexed/%d.tar", True), ("plain/%d.tar", False), ("compressed/%d.tar.gz", False)]:
        with sl.ShardWriter(root / name, max_count=5, index=index) as writer:
            for key in KEYS:
                writer.write({"__key__": key, "cls": int(key)})
    (root / "a.txt").write_text("\r\n".join(KEYS), encoding="utf-16")
    (root / "a.jsonl").write_text("".join(json.dumps({"__key__": key}) + "\n" for key in KEYS))
    for n, part in enumerate(PARTS):
        (root / f"{n}.txt.gz").write_bytes(gzip.compress("\n".join(KEYS[m] for m in part).encode()))
        (root / f"{n}.rec").write_bytes(b"".join(struct.pack("<I", 3) + KEYS[m].encode() for m in part))
        (root / f"{n}.msgpack").write_bytes(b"".join(msgpack.packb(KEYS[m]) for m in part))
    table = pa.table({"__key__": KEYS, "n": list(ALL)})
    pyarrow.parquet.write_table(table, root / "a.parquet", row_group_size=5)
    pyarrow.feather.write_feather(table, root / "a.arrow", chunksize=5)
    return root


def strided():
    number, count = sl.reader()
    yield from KEYS[number::count]


SOURCES = {
    "indexed": lambda data, **r: sl.shards(data / "indexed", block_bytes=3000, **r),
    "counted": lambda data, **r: sl.shards(data / "plain", counts=[5, 5, 5, 2], **r),
    "unindexed": lambda data, **r: sl.shards(data / "plain", **r),
    "compressed": lambda data, **r: sl.shards(data / "compressed", **r),
    "compressed, counted": lambda data, **r: sl.shards(data / "compressed", counts=[5, 5, 5, 2], **r),
    "lanes": lambda data, **r: sl.shards(data / "indexed", lanes=6, **r),
    "lines": lambda data, **r: sl.lines(data / "a.txt", part_bytes=37, **r),
    "compressed lines": lambda data, **r: sl.lines(data / "{0..3}.txt.gz", **r),
    "jsonl": lambda data, **r: sl.jsonl(data / "a.jsonl", part_bytes=50, **r),
    "parquet": lambda data, **r: sl.parquet(data / "a.parquet", **r),
    "arrow": lambda data, **r: sl.parquet(data / "a.arrow", **r),
    "records": lambda data, **r: sl.records(data / "*.rec", **r).map(bytes.decode),
    "msgpack": lambda data, **r: sl.records(data / "*.msgpack", prefix="msgpack", **r),
    "dataset": lambda data, **r: sl.dataset(KEYS, **r),
    "strided": lambda data, **r: sl.dataset(KEYS, share="strided", **r),
    "runs": lambda data, **r: sl.dataset(KEYS, run_length=3, **r),
    "generate": lambda data, **r: sl.generate(strided, **r),
    "iterable": lambda data, **r: sl.iterable(lambda: iter(KEYS), **r),
    "sized iterable": lambda data, **r: sl.iterable(KEYS, **r),
}
COUNTABLE = {"indexed", "counted", "compressed, counted", "lanes", "parquet", "arrow", "dataset", "strided", "runs"}
# Starting workers is most of the cost. One source for each way of dividing gets its own; the others share some.
DIVIDING = {"lanes", "unindexed", "generate", "sized iterable"}
IN_PROCESS = {"skip": ["loader", "processes"]}


@pytest.mark.parametrize("name", SOURCES)
def test_in_order(data, name):
    check(lambda **r: SOURCES[name](data, **r), expected=KEYS, only=["once", "length", "resume"], world_sizes=[3])


@pytest.mark.parametrize("name", SOURCES)
def test_shuffled_into_batches(data, name):
    skip = ["processes"] if name in DIVIDING else IN_PROCESS["skip"]
    check(lambda **r: SOURCES[name](data, seed=3, **r).shuffle(4).batched(4), expected=KEYS, skip=skip)


@pytest.mark.parametrize("countable", [True, False])
def test_the_others_under_one_loader(data, countable):
    names = [name for name in SOURCES if name not in DIVIDING and (name in COUNTABLE) == countable]

    def make(**ranks):
        return sl.concat([SOURCES[name](data, **ranks).map(partial(tagged, name)) for name in names]).shuffle(4)

    expected = [(name, key) for name in names for key in KEYS]
    check(lambda **ranks: make(**ranks).batched(5), expected=expected, only=["loader"])


def tagged(name, sample):
    return name, sample["__key__"] if isinstance(sample, dict) else sample


def test_all_of_them_under_one_pool_of_processes(data):
    def make(**ranks):
        return sl.concat([source(data, **ranks) for name, source in SOURCES.items() if name != "lanes"])

    check(lambda **ranks: make(**ranks).map(lambda value: (value, torch.rand(1))), only=["processes"])


def test_column_batches(data):
    def make(**ranks):
        return sl.parquet(data / "a.parquet", batch_rows=2, **ranks).shuffle(3)

    check(make, expected=ALL, samples=lambda batch: batch["n"], **IN_PROCESS)


@pytest.mark.parametrize("ending", [{}, {"pad": True}, {"drop_last": True}], ids=str)
def test_tensors(ending):
    def make(**ranks):
        return sl.tensors(torch.arange(COUNT) * 2, 3, shuffle=True, **ending, **ranks)

    check(make, expected=range(0, 2 * COUNT, 2), drops="drop_last" in ending, **IN_PROCESS)


def test_tensors_by_type():
    ids = {"user": torch.arange(6), "none": torch.arange(0), "item": torch.arange(11)}

    def pairs(batch):
        return [(kind, n) for kind in ids for n in batch[kind].tolist()]

    def real(batch):
        return pairs({kind: batch[kind][~batch["__pad__"][kind]] for kind in ids})

    check(
        lambda **r: sl.tensors(ids, 4, shuffle=True, pad=True, **r), expected=pairs(ids), samples=real, skip="processes"
    )


@pytest.mark.parametrize(
    ("order", "waived"),
    [
        ({"drop_last": True}, {"drops": True}),
        ({"pad": True}, {"repeats": True}),
        ({"weights": [1] * COUNT, "draws": 10}, {"drops": True, "repeats": True}),
    ],
    ids=["drop_last", "pad", "weights"],
)
def test_orders_that_drop_or_repeat(order, waived):
    check(lambda **r: sl.dataset(KEYS, shuffle=True, **order, **r), expected=KEYS, **IN_PROCESS, **waived)


def test_weighted_draws_are_the_same_on_any_ranks():
    check(lambda **r: sl.dataset(KEYS, weights=ALL, draws=12, **r), only=["once", "reshard"])


def test_a_generator_with_a_count():
    def noise():
        while True:
            yield sl.rng().random()

    # Each reader makes numbers of its own, so only their count is the same on every world size.
    options = {"expected": [0] * COUNT, "samples": lambda batch: [0] * len(batch), "skip": ["processes"]}
    check(lambda **r: sl.generate(noise, COUNT, **r).batched(3), **options)


def test_declared_refusals():
    options = {"expected": KEYS, "skip": ["processes"]}
    check(lambda **r: sl.generate(strided, live=True, **r).batched(3), resumable=False, **options)
    check(lambda **r: sl.generate(strided, ordered=True, **r).batched(3), splittable=False, **options)
    check(
        lambda **r: sl.iterable(KEYS, live=True, **r).batched(3),
        resumable=False,
        splittable=False,
        **options | IN_PROCESS,
    )


def test_mock():
    check(lambda **_: sl.mock(1, 7).batched(2), expected=[1] * 7, world_sizes=[], skip=["processes"])


def test_resampled(data):
    def make(**ranks):
        return sl.shards(data / "plain", resample=True, **ranks).batched(3).with_epoch(4)

    check(make, expected=KEYS, drops=True, repeats=True, skip=["processes"])
