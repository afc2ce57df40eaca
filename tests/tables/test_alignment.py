"""Which row each sample gets. The oracle is a dict from key to row."""

import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shardsets import make_shards, write_tar

import shardline as sl
from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.sources.formats import open_parquet
from shardline.sources.joins import JoinOptions, open_join, shard_fields
from shardline.sources.shards import open_shards
from shardline.sources.storage import Storage
from shardline.sources.tar import TarOptions


def write(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), path, **options)
    return path


def keyed_shards(folder, shards):
    """`shards` gives each file's name, and the fields of each key in it."""
    paths = [folder / name for name in shards]
    for path, samples in zip(paths, shards.values()):
        path.parent.mkdir(parents=True, exist_ok=True)
        samples = samples if isinstance(samples, dict) else {key: {"txt": b"t"} for key in samples}
        write_tar(path, [(f"{key}.{name}", data) for key, fields in samples.items() for name, data in fields.items()])
    sl.build_index(paths)
    return paths


def join(base, table, **options):
    base = base if hasattr(base, "counts") else open_shards(Storage(), base, TarOptions())
    return open_join(Storage(), base, JoinOptions(table, **options))


def read(catalog, part, rows):
    return [value for run in catalog.read(part, np.array(rows, np.int64)) for value in run.values]


def field(catalog, name):
    values = [each[name] for part, count in enumerate(catalog.counts) for each in read(catalog, part, range(count))]
    if name in catalog.column_names():
        assert catalog.column(name, range(len(catalog.names))).to_pylist() == values
    return values


@pytest.mark.parametrize("layout", ["one", "paired", "shifted", "others"])
@pytest.mark.parametrize("seed", range(3))
def test_against_a_dict(tmp_path, layout, seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 40, 150]) for _ in range(4)] + [60]
    paths = make_shards(tmp_path / "data", sizes)
    owners = [part for part, size in enumerate(sizes) for _ in range(size)]
    oracle = {
        f"{n:06d}": {"score": rng.random(), "text": "é" * rng.randrange(600), "tags": [n] * (n % 3)}
        for n in range(len(owners) + 9)
        if rng.random() > 0.1 * seed
    }
    files = {}
    for key in rng.sample(list(oracle), len(oracle)):
        own = owners[min(int(key), len(owners) - 1)]
        name = {"one": "all", "paired": f"s-{own:03d}", "shifted": f"s-{int(key) % 5:03d}"}.get(layout, f"{key[-1]}")
        files.setdefault(name, []).append({"key": key, **oracle[key]})
    for name, rows in files.items():
        write(tmp_path / "data" / f"{name}.parquet", rows, row_group_size=17)
        (tmp_path / "data" / f"{name}_stats.json").write_text("{}")
    joined = join(paths, tmp_path / "data")
    keys = [f"{n:06d}" for n in range(len(owners))]
    for name in ("score", "text", "tags"):
        assert field(joined, name) == [oracle.get(key, {}).get(name) for key in keys]
    assert joined.present(range(5)).tolist() == [key in oracle for key in keys]
    assert joined.present(range(4, 5)).tolist() == [key in oracle for key in keys[-60:]]
    assert joined.missing.tolist() == [sum(k not in oracle for k, o in zip(keys, owners) if o == p) for p in range(5)]

    def scattered(seed):
        rows = random.Random(seed).choices(range(60), k=80)
        samples = read(copy, 4, rows)
        assert [each["text"] for each in samples] == [oracle.get(keys[-60:][row], {}).get("text") for row in rows]
        lists = [each["tags"] for each in samples if each["tags"] is not None]
        assert len(set(map(id, lists))) == len(lists)

    copy = pickle.loads(pickle.dumps(joined))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(scattered, range(8)))


def test_the_digest_depends_only_on_the_values(tmp_path):
    paths = make_shards(tmp_path, [2, 2])
    rows = [{"key": f"{n:06d}", "n": n, "s": "ab"[n % 2], "v": [n / 2]} for n in range(4)]
    columns = (("n", "n"), ("s", "s"), ("v", "v"))

    def values(table, **options):
        return join(paths, table, **{"columns": columns} | options).describe()["table values"]

    expected = values(write(tmp_path / "a.parquet", rows))
    narrow = {
        "key": pa.int8(),
        "n": pa.int16(),
        "s": pa.dictionary(pa.int8(), pa.string()),
        "v": pa.list_(pa.float32()),
    }
    table = pa.Table.from_pylist([row | {"key": int(row["key"])} for row in rows[::-1]], pa.schema(narrow))
    assert values(write(tmp_path / "b.parquet", table), columns=columns[::-1]) == expected
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, [{"key": "x", "n": 0.5, "more": 1}, *rows])))
    assert values(tmp_path / "c.jsonl") == values(tmp_path / "c.jsonl", stored=str(tmp_path / "c")) == expected
    assert values([write(tmp_path / f"s-00{n}.parquet", rows[2 * n : 2 * n + 2]) for n in (0, 1)]) == expected
    changes = [{"n": 4}, {"n": None}, {"s": ""}, {"s": None}, {"v": []}, {"v": [1.25]}, {"v": [None]}]
    changed = {values(write(tmp_path / "d.parquet", [*rows[:3], rows[3] | change])) for change in changes}
    assert len(changed - {expected}) == len(changes)


def test_keys_that_repeat_across_shards(tmp_path):
    paths = keyed_shards(tmp_path, {"a/0.tar": "xyz", "b/0.tar": "xyz"})
    tables = [
        write(tmp_path / "a/0.parquet", [{"key": key, "v": "a" + key} for key in "zx"]),
        write(tmp_path / "b/0.parquet", [{"key": key, "v": "b" + key} for key in "xyz"]),
    ]
    assert field(join(paths, tables[::-1]), "v") == ["ax", None, "az", "bx", "by", "bz"]
    assert field(join(paths[:1], tables, duplicates="first"), "v") == ["ax", None, "az"]
    assert field(join(paths, tables[1]), "v") == [None] * 3 + ["bx", "by", "bz"]
    with pytest.raises(DataError, match=r"'x' names a sample in .*a/0.tar and another in .*b/0.tar"):
        join(paths, write(tmp_path / "all.parquet", [{"key": "x", "v": 1}]))


@pytest.mark.parametrize(
    ("keys", "ids", "expected"),
    [
        (["d/a", "d/b"], ["d/b.jpg", "d/a.seg.png"], [1, 0]),
        (["000012", "000000", "100000"], [100000, 0, 12, None], [2, 1, 0]),
        (["12", "3"], ["003", "012"], [1, 0]),
        (["01", "02"], [2.0, float("nan"), 1.0], [2, 0]),
        (["_data_v1_2_a", "_data_b"], ["/data/b.wav", "/data/v1.2/a.flac"], [1, 0]),
        (["1", "01", "02"], [1, 2], [0, None, None]),
        (["01", "02"], ["01", "002"], [0, None]),
    ],
)
def test_forms_of_keys(tmp_path, keys, ids, expected):
    table = write(tmp_path / "t.parquet", [{"key": key, "row": row} for row, key in enumerate(ids)])
    assert field(join(keyed_shards(tmp_path, {"s.tar": keys}), table), "row") == expected


def test_duplicates(tmp_path):
    paths = keyed_shards(tmp_path, {"s.tar": "ab"})
    ids = ["z", "z", None, None, "a", "b", "a"]
    table = write(tmp_path / "t.parquet", [{"key": key, "row": row} for row, key in enumerate(ids)])
    with pytest.raises(DataError, match=r"several rows for 'a': .*t.parquet, row 5, and .*t.parquet, row 7"):
        join(paths, table)
    assert field(join(paths, table, duplicates="first"), "row") == [4, 5]
    assert field(join(paths, table, duplicates="last"), "row") == [6, 5]
    segments = [{"audio_filepath": name} for name in ("a.wav", "a-sub1.wav", "b.wav")]
    with pytest.raises(DataError, match="several rows for 'a'"):
        join(paths, write(table, segments), on="audio_filepath")


def test_mistakes_are_named(tmp_path):
    paths = make_shards(tmp_path, [2])
    table = write(tmp_path / "t.parquet", [{"id": "000000", "url": "x.jpg", "cls": 1}])
    for options, message in [
        ({}, r"no column \"key\".*\['id', 'url', 'cls'\]"),
        ({"on": "ID"}, "Did you mean 'id'"),
        ({"on": "id", "columns": (("u", "uri"),)}, "no column 'uri'"),
        ({"on": "url"}, r"such as 'x.jpg'.*such as '000000'"),
        ({"on": "id", "match": "json.uid"}, "No sample has 'json.uid'"),
        ({"on": "id", "columns": (("__key__", "url"),)}, "already have a field '__key__'"),
    ]:
        with pytest.raises(UsageError, match=message):
            join(paths, table, **options)
    with pytest.raises(UsageError, match=r'columns=\{"new_cls": "cls"\}'):
        read(join(paths, table, on="id"), 0, [1])
    with pytest.raises(UsageError, match="shardline index"):
        join(make_shards(tmp_path / "plain", [2], index=False), table, on="id")


def test_matching_on_a_field_and_on_an_earlier_column(tmp_path):
    samples = {key: {"json": json.dumps({"uid": key * 2}).encode(), "txt": b"t"} for key in "abc"}
    paths = keyed_shards(tmp_path, {"s.tar": samples | {"d": {"json": b"{", "txt": b"t"}}})
    uids = write(tmp_path / "u.parquet", [{"uid": key * 2, "speaker": n // 2} for n, key in enumerate("cba")])
    speakers = write(tmp_path / "v.parquet", [{"speaker": 1, "name": "Ann"}, {"speaker": 0, "name": "Bo"}])
    with pytest.warns(ShardlineWarning, match="cannot be read in 1 of the samples"):
        first = join(open_shards(Storage(), paths, TarOptions(frozenset({"txt"}))), uids, on="uid", match="json.uid")
    second = join(first, speakers, on="speaker", match="speaker")
    assert field(second, "name") == ["Ann", "Bo", "Bo", None]
    assert second.column_names() == ["speaker", "name"] and field(second, "speaker") == [1, 0, 0, None]
    assert "json" not in read(second, 0, [0])[0]
    assert second.describe()["table values"] != first.describe()["table values"]


def test_a_parquet_source(tmp_path):
    write(tmp_path / "rows/0.parquet", [{"id": n, "x": n, "text": "t"} for n in range(5)], row_group_size=2)
    with pa.ipc.new_stream(
        tmp_path / "rows/1.arrow", (more := pa.table({"text": ["u"], "id": [7], "x": [0.5]})).schema
    ) as f:
        f.write_table(more)
    with pa.ipc.new_file(tmp_path / "rows/2.arrow", (more := pa.table({"id": [8], "text": ["v"]})).schema) as f:
        f.write_table(more)
    source = open_parquet(Storage(), tmp_path / "rows", columns=["text"])
    assert source.column_names() == ["id", "x", "text"]
    assert source.column("x", range(1, 5)).to_pylist() == [2, 3, 4, 0.5, None]
    assert source.column("x", range(0)).type == source.column("x", range(1)).type == pa.float64()
    table = write(tmp_path / "t.parquet", [{"id": n, "y": -n} for n in (8, 7, 4, 3, 1, 0)])
    assert field(join(source, table, on="id"), "y") == [0, -1, None, -3, -4, -7, -8]
    with pytest.raises(UsageError, match="source has no column 'key'"):
        join(source, table)
    batched = open_parquet(Storage(), tmp_path / "rows", batch_rows=2)
    assert batched.column_names() == []
    with pytest.raises(UsageError, match="batch_rows"):
        join(batched, table, on="id")


def test_other_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_fields, "_PIECE_BYTES", 10_000)
    paths, order = make_shards(tmp_path / "data", [30, 20]), random.Random(0).sample(range(1, 55), 54)
    shards = {f"{n}.tar": {f"{k:06d}": {"npy": b"<%d>" % k, "cls": b"-"} for k in order[n::3]} for n in range(3)}
    others = keyed_shards(tmp_path / "latents", shards)
    joined = join(paths, tmp_path / "latents", columns=(("latent", "npy"),))
    expected = [None] + [b"<%d>" % n for n in range(1, 50)]
    assert field(joined, "latent") == expected and joined.column_names() == [] and joined.missing.tolist() == [1, 0]
    assert [each["latent"] for each in read(joined, 0, [9, 0, 9, 2])] == [expected[n] for n in (9, 0, 9, 2)]
    with pytest.raises(UsageError, match="no column 'npz'"):
        join(paths, others, columns=(("latent", "npz"),))
    with pytest.raises(UsageError, match="uncompressed and indexed"):
        join(paths, make_shards(tmp_path / "gz", [3], gzip=True))

    victim = next(key for key in order[3::3] if key < 30)
    data = others[0].read_bytes()
    at = data.index(b"%06d.npy" % victim)
    others[0].write_bytes(data[:at] + b"?" * 100 + data[at + 100 :])
    others[1].unlink()
    runs = list(join(paths, others, columns=(("latent", "npy"),)).read(0, np.arange(30)))
    assert all(run.damaged == any(isinstance(each, DataError) for each in run.values) for run in runs)
    values = [None if isinstance(each, DataError) else each["latent"] for run in runs for each in run.values]
    assert values == [None if n == victim or n in order[1::3] else expected[n] for n in range(30)]


def test_a_damaged_sample_keeps_its_place(tmp_path):
    (path,) = keyed_shards(tmp_path, {"s.tar": "abc"})
    path.write_bytes(path.read_bytes().replace(b"b.txt\0\0\0", b"????????"))
    joined = join(path, write(tmp_path / "t.parquet", [{"key": key, "v": key} for key in "abc"]))
    first, lost, last = read(joined, 0, range(3))
    assert (first["v"], last["v"]) == ("a", "c") and isinstance(lost, DataError)
