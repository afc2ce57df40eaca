"""sl.mds, on shards that are written here. test_mds_makers.py has those of MosaicML's own writer."""

import bz2
import gzip
import hashlib
import io
import json
import pickle
import random
import struct
import sys
import time
from contextlib import closing
from itertools import accumulate, islice, pairwise

import numpy as np
import pyarrow
import pytest
import zstandard
from faulty_http import serve
from PIL import Image

import shardline as sl
from shardline.sources.errors import DataError, LimitError, NotFoundError, StateError, UsageError
from shardline.sources.formats import mds_offsets
from shardline.sources.formats.mds import Mds
from shardline.sources.storage import Storage

PACKERS = {
    "zstd:7": zstandard.compress,
    "gz": lambda data: gzip.compress(data, mtime=0),
    "bz2:1": bz2.compress,
    "br": lambda data: pyarrow.compress(data, "brotli", asbytes=True),
    "snappy": lambda data: pyarrow.compress(data, "snappy", asbytes=True),
}
COLUMNS = {"meta": "json", "n": "int", "text": "str"}


def sample(n):
    return {"meta": {"half": n / 2}, "n": n, "text": "é" * (n % 7)}


def fields(n):
    return [json.dumps(sample(n)["meta"]).encode(), struct.pack("<q", n), sample(n)["text"].encode()]


def write(folder, shards, columns=COLUMNS, compression=None, hashes=(), keep_plain=False):
    """`shards` has, for each shard and each of its samples, the bytes of each column."""
    folder.mkdir(parents=True, exist_ok=True)
    sizes, entries = [8 if kind == "int" else None for kind in columns.values()], []

    def stored(name, data, keep=True):
        if keep:
            (folder / name).write_bytes(data)
        return {"basename": name, "bytes": len(data), "hashes": {h: hashlib.new(h, data).hexdigest() for h in hashes}}

    for number, rows in enumerate(shards):
        bodies = [b"".join([struct.pack("<I", len(f)) for f, size in zip(r, sizes) if not size] + r) for r in rows]
        edges = accumulate(map(len, bodies), initial=4 * len(rows) + 10)
        data = struct.pack(f"<{len(rows) + 2}I", len(rows), *edges) + b"{}" + b"".join(bodies)
        name = f"shard.{number:05}.mds"
        entry = {"format": "mds", "version": 2, "samples": len(rows), "compression": compression}
        entry |= {"column_names": list(columns), "column_encodings": list(columns.values()), "column_sizes": sizes}
        entry["raw_data"] = stored(name, data, keep_plain or not compression)
        entry["zip_data"] = compression and stored(f"{name}.{compression.split(':')[0]}", PACKERS[compression](data))
        entries.append(entry)
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": entries}))
    return folder


def numbered(folder, counts=(9, 0, 14, 7), first=0, **options):
    edges = list(accumulate(counts, initial=first))
    return write(folder, [[fields(n) for n in range(a, b)] for a, b in pairwise(edges)], **options)


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index)
    (folder / "index.json").write_text(json.dumps(index))


def patch(path, at, new):
    data = bytearray(path.read_bytes())
    data[at : at + len(new)] = new
    path.write_bytes(data)


def numbers(pipeline):
    return [each["n"] for each in pipeline]


def read(catalog, part, rows):
    with closing(catalog.read(part, np.array(rows, np.int64))) as reading:
        return [value for run in reading for value in run.values]


ALL = [sample(n) for n in range(30)]


@pytest.mark.parametrize("compression", [None, *PACKERS])
def test_samples_and_length(tmp_path, compression):
    pipeline = sl.mds(numbered(tmp_path, compression=compression, hashes=["sha256"]))
    assert (len(pipeline), list(pipeline)) == (30, ALL)


@pytest.mark.slow
@pytest.mark.parametrize("compression", [None, "zstd:7"])
@pytest.mark.parametrize("remote", [False, True])
def test_contract(tmp_path, compression, remote):
    with serve(numbered(tmp_path, compression=compression)) as server:
        url = server.url if remote else tmp_path
        sl.testing.check(lambda **options: sl.mds(url, **options).shuffle(4), expected=ALL)


def test_plain_shards_are_shuffled_in_blocks(tmp_path):
    order = numbers(sl.mds(numbered(tmp_path, [400, 400]), seed=1).shuffle(1))
    assert sorted(order) == list(range(800))
    assert np.count_nonzero(np.diff(np.array(order) // 400)) > 2


def test_ways_to_name_datasets(tmp_path):
    a, b = numbered(tmp_path / "a", [4, 6]), numbered(tmp_path / "b", [20], first=10, compression="gz")
    for urls in [a, b / "index.json"], f"{tmp_path}/{{a,b}}/", f"{tmp_path}/*", f"{tmp_path}/*/index.json":
        assert list(sl.mds(urls)) == ALL
    assert list(sl.mds([a / "shard.00001.mds", b / "shard.00000.mds.gz"])) == ALL[4:]
    shards = [(f.name, entry) for f in (a, b) for entry in json.loads((f / "index.json").read_text())["shards"]]
    for name, entry in shards:
        for form in filter(None, [entry["raw_data"], entry["zip_data"]]):
            form["basename"] = f"{name}/{form['basename']}"
    with pytest.raises(NotFoundError, match=r"/\*/index.json"):
        list(sl.mds(tmp_path))
    (tmp_path / "index.json").write_text(json.dumps({"version": 2, "shards": [e for _, e in shards]}), "utf-8-sig")
    assert list(sl.mds(tmp_path)) == ALL
    with pytest.raises(UsageError, match="would come twice"):
        list(sl.mds(f"{tmp_path}/**/index.json"))


def test_a_catalog_is_the_same_wherever_it_lies(tmp_path):
    with Storage() as storage:
        a, b = (Mds().open(storage, numbered(tmp_path / name, hashes=["md5"]), None) for name in "ab")
        again = Mds().open(storage, a.urls, None)
        assert a.describe() == b.describe() == again.describe() == json.loads(json.dumps(a.describe()))
        assert read(pickle.loads(pickle.dumps(a)), 2, [0, 3, 3, 13]) == [sample(n) for n in (9, 12, 12, 22)]
        assert Mds(columns=["n"]).open(storage, a.urls, None).describe() != a.describe()


def test_a_state_is_refused_for_other_data(tmp_path):
    pipeline = sl.mds(numbered(tmp_path / "a"))
    next(iter(pipeline))
    other = sl.mds(numbered(tmp_path / "b", first=1))
    with pytest.raises(StateError):
        other.load_state_dict(pipeline.state_dict())
        list(other)


@pytest.mark.parametrize("compression", [None, "gz"])
def test_a_folder_can_be_added_within_an_epoch(tmp_path, compression):
    a = numbered(tmp_path / "a", [8, 12], compression=compression)
    b = numbered(tmp_path / "b", [4, 6], first=20, compression=compression)
    pipeline, grown = sl.mds(a).shuffle(3), sl.mds([a, b]).shuffle(3)
    head = numbers(islice(pipeline, 7))
    with pytest.warns(sl.ShardlineWarning, match="1 more files"):
        grown.load_state_dict(pipeline.state_dict(), strict=False)
    assert sorted(head + numbers(grown)) == list(range(30))


@pytest.mark.parametrize("gone", ["*.mds", "*.gz", "nothing"])
def test_either_form_of_a_compressed_shard_gives_the_same_order(tmp_path, gone):
    expected = numbers(sl.mds(numbered(tmp_path / "a", compression="gz"), seed=3).shuffle(2))
    folder = numbered(tmp_path / "b", compression="gz", keep_plain=True)
    for path in folder.glob(gone):
        path.unlink()
    with serve(folder) as server:
        for url in folder, server.url:
            assert numbers(sl.mds(url, seed=3).shuffle(2)) == expected


def test_remote_tables_come_ahead_of_time_in_pages_and_few_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(mds_offsets, "PAGE_ROWS", 4)
    monkeypatch.setattr(mds_offsets, "_MOST_PAGES", 3)
    asked = []

    def wait_for(count):
        deadline = time.monotonic() + 10
        while len(asked) < count and time.monotonic() < deadline:
            time.sleep(0.005)

    def note(handler):
        if handler.command == "GET" and handler.path.endswith(".mds"):
            asked.append(handler.headers["Range"])

    with (
        serve(numbered(tmp_path, [30]), intercept=note) as server,
        Storage() as storage,
        closing(Mds().open(storage, server.url + "/", None)) as catalog,
    ):
        assert len(asked) == 1 and asked.pop()  # for a checksum, since the index has no hashes
        catalog.expect(0, np.array([5, 6]))
        wait_for(1)
        assert asked == ["bytes=16-39"]
        with closing(catalog.read(0, np.array([5, 6]))) as reading:
            wait_for(2)
            assert len(asked) == 2
            assert [value for run in reading for value in run.values] == ALL[5:7]
        assert len(asked) == 2
        assert read(catalog, 0, range(30)) == ALL
        assert len(catalog._offsets._kept) == 3
        catalog.close()
        assert read(catalog, 0, [0, 29]) == [ALL[0], ALL[29]]


def test_messages_hold_no_credentials(tmp_path):
    patch(numbered(tmp_path) / "shard.00000.mds", 0, b"\x01")
    with serve(tmp_path) as server, pytest.raises(DataError, match="at byte 0") as caught:
        list(sl.mds(f"{server.url}?token=hunter22"))
    assert "hunter22" not in str(caught.value)


def test_columns_and_pickles(tmp_path):
    columns = {"a": "str", "b": "pkl", "c": "bytes", "d": "future"}
    write(tmp_path, [[[b"x", pickle.dumps({1}), b"y", b""]]], columns)
    assert [list(each.items()) for each in sl.mds(tmp_path, columns=["c", "a"])] == [[("c", b"y"), ("a", "x")]]
    assert list(sl.mds(tmp_path, columns="b", allow_pickle=True)) == [{"b": {1}}]
    for options, words in [
        ({"on_error": "skip"}, "allow_pickle=True"),
        ({"columns": ["z"]}, "no column 'z'"),
        ({"columns": []}, "one name or more"),
        ({"allow_pickle": "no"}, "True or False"),
    ]:
        with pytest.raises(UsageError, match=words):
            list(sl.mds(tmp_path, **options))
    with pytest.raises(DataError, match="unknown encoding 'future'"):
        list(sl.mds(tmp_path, allow_pickle=True))


def raw_image(image):
    return struct.pack("<3I", *image.size, len(image.mode)) + image.mode.encode() + image.tobytes()


def test_every_kind_of_image_goes_to_the_image_decoders(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
    image, png = Image.fromarray(pixels), io.BytesIO()
    image.save(png, "PNG")
    raw = raw_image(image)
    row = [
        png.getvalue(),
        raw,
        raw_image(image.convert("RGBA")),
        struct.pack("<4I", 0, 2, len(raw), len(raw)) + raw * 2,
    ]
    write(tmp_path, [[row]], {"a": "png", "b": "pil", "c": "pil", "d": "list[pil]"})
    (decoded,) = sl.mds(tmp_path).decode({"a;b;c;d": sl.image.tensor()})
    for tensor in decoded["a"], decoded["b"], decoded["c"], *decoded["d"]:
        assert np.array_equal(tensor.permute(1, 2, 0), pixels)
    with pytest.raises(LimitError, match="image_pixels"):
        list(sl.mds(tmp_path, limits=sl.Limits(image_pixels=50)))


def test_arrays_are_writable_and_apart(tmp_path):
    a, b = (each["x"] for each in sl.mds(write(tmp_path, [[[b"\x10\x04\x02\x01\0\x02\0"]] * 2], {"x": "ndarray"})))
    a += 1
    assert (a.tolist(), b.tolist(), a.dtype) == ([2, 3], [1, 2], np.uint16)


@pytest.mark.parametrize(("shift", "words"), [(0, "its columns need"), (8, "column 'meta' is not valid json")])
def test_a_damaged_sample_costs_only_itself(tmp_path, shift, words):
    path = numbered(tmp_path) / "shard.00002.mds"
    (start,) = struct.unpack_from("<I", path.read_bytes(), 4 + 4 * 3)
    patch(path, start + shift, b"\xff")
    with pytest.raises(DataError, match=f"shard.00002.mds, the sample at byte {start}: .*{words}"):
        list(sl.mds(tmp_path))
    assert list(sl.mds(tmp_path, on_error="skip")) == ALL[:12] + ALL[13:]


@pytest.mark.parametrize("compression", [None, "zstd:7", "br", "snappy"])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "ends at byte"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\0\0"), "ends at byte"),
        (lambda path: path.write_bytes(b""), "ends at byte 0"),
        (lambda path: path.write_bytes(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: patch(path, 11, b"\xfe"), "offsets is damaged near byte 8|md5 hash"),
        (lambda path: path.unlink(), ""),
    ],
)
def test_a_damaged_shard_costs_only_itself(tmp_path, compression, damage, words):
    damage(*numbered(tmp_path, compression=compression, hashes=["md5"]).glob("shard.00002.*"))
    with pytest.raises(DataError, match=f"shard.00002.mds.*({words})"):
        list(sl.mds(tmp_path))
    assert list(sl.mds(tmp_path, on_error="skip")) == ALL[:9] + ALL[23:]


@pytest.mark.parametrize("compression", PACKERS)
@pytest.mark.parametrize("change", [-1, 1])
def test_the_decompressed_size_is_checked(tmp_path, compression, change):
    numbered(tmp_path, [5], compression=compression)
    edit_index(tmp_path, lambda i: (raw := i["shards"][0]["raw_data"]).update(bytes=raw["bytes"] + change))
    with pytest.raises(DataError, match="does not decompress to"):
        list(sl.mds(tmp_path))


def test_missing_packages_are_named(tmp_path, monkeypatch):
    numbered(tmp_path / "a", compression="br")
    numbered(tmp_path / "b", compression="gz")
    edit_index(tmp_path / "b", lambda index: index["shards"][0]["zip_data"].update(hashes={"xxh64": "0"}))
    with pytest.raises(DataError, match="xxh64 hash"):
        list(sl.mds(tmp_path / "b"))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.setitem(sys.modules, "xxhash", None)
    with pytest.raises(ImportError, match="pip install"):
        list(sl.mds(tmp_path / "a", on_error="skip"))
    with pytest.warns(sl.ShardlineWarning, match="pip install xxhash"):
        assert list(sl.mds(tmp_path / "b")) == ALL


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": "json"}, "format 'json'.*sl.jsonl"),
        ({"format": "csv"}, "format 'csv'.*sl.csv"),
        ({"version": 3}, "version 3"),
        ({"samples": -1}, "samples"),
        ({"samples": 8}, "has 9 samples"),
        ({"samples": 10**9}, "too few bytes"),
        ({"column_sizes": [None]}, "pair up"),
        ({"column_sizes": [None, 4, None]}, "cannot have size 4"),
        ({"raw_data": {"basename": "../shard.mds", "bytes": 99}}, "within the index's folder"),
        ({"raw_data": {"basename": "a.mds", "bytes": 1 << 32}}, "size_limit"),
        ({"zip_data": {"basename": "a.lz4", "bytes": 9}, "compression": "lz4"}, "unknown compression"),
    ],
)
def test_bad_indexes(tmp_path, change, words):
    edit_index(numbered(tmp_path), lambda index: index["shards"][0].update(change))
    with pytest.raises(DataError, match=words) as caught:
        list(sl.mds(tmp_path))
    assert "index.json" in str(caught.value)


@pytest.mark.parametrize("compression", [None, *PACKERS])
def test_fuzz(tmp_path, compression):
    """Whatever is changed, there is a value for each row, or a DataError that names a file."""
    rng, raw = random.Random(str(compression)), raw_image(Image.new("LA", (2, 1)))
    columns = {**COLUMNS, "x": "ndarray", "y": "list[pil]", "z": "str_decimal"}
    more = [b"\x10\x04\x02\x01\0\x02\0", struct.pack("<3I", 0, 1, len(raw)) + raw, b"1.5"]
    write(tmp_path, [[fields(n) + more for n in range(4)]], columns, compression)
    noticed = 0
    with Storage(limits=sl.Limits(image_pixels=1000)) as storage:
        for _ in range(40 if compression else 150):
            path = rng.choice(sorted(tmp_path.iterdir()))
            sound = path.read_bytes()
            patch(path, rng.randrange(len(sound)), rng.choice([rng.randbytes(1), b"7", b"\xff" * 4, b"\0"]))
            try:
                values = read(Mds().open(storage, tmp_path, None), 0, range(4))
                assert len(values) == 4
            except DataError as error:
                values = [error]
            errors = [value for value in values if not isinstance(value, dict)]
            assert all(isinstance(error, DataError) and str(tmp_path) in str(error) for error in errors)
            noticed += bool(errors)
            path.write_bytes(sound)
    assert noticed > 20
