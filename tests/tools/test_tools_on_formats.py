"""`info`, `verify`, `preview`, `ls` and `get` on every source other than tar shards."""

import gzip
import io
import json
import os
import pickle
import struct
import subprocess
import sys
import threading
import wave
import zipfile
from dataclasses import dataclass

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faulty_http import serve
from formats import test_mds, test_tfrecords
from PIL import Image
from tool_kit import COMMAND, run, run_json, write_dataset, write_files, write_tar

import shardline as sl
from shardline.sources.errors import DataError, NotFoundError, UsageError
from shardline.sources.storage import Storage
from shardline.tools import dataset
from shardline.tools.detecting import format_of
from shardline.tools.inspecting import Field

SECOND_FILE = 10**13


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)


def image(seed=0, kind="JPEG"):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 40, 3), np.uint8)).save(file, kind)
    return file.getvalue()


def sound():
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(np.arange(4000, dtype=np.int16).tobytes())
    return file.getvalue()


def table(rows, **options):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def faults(urls, **options):
    found = sl.tools.verify(urls, workers=1, **options).findings
    return [(f.kind, os.path.basename(f.shard), f.key) for f in found]


def shown(urls, **options):
    sl.tools.preview(urls, "page.html", overwrite=True, **options)
    with open("page.html", encoding="utf-8") as file:
        return file.read()


PARQUET, JPEG = table([{"n": 1}]), image()
MDS_INDEX = '{"shards": [{"column_encodings": ["int"]}], "version": 2}'


@pytest.mark.parametrize(
    ("files", "url", "expected"),
    [
        ({"a.jsonl.gz": gzip.compress(b"1\n"), "README.txt": "hi"}, "", "jsonl"),
        ({"a.txt": "hi", "stats.json": "{}"}, "", "lines"),
        ({"a.txt": "hi", "README.md": "hi"}, "*", "lines"),
        ({"a.parquet": PARQUET, "b.parquet": PARQUET, "logo.jpg": JPEG, "labels.csv": "a"}, "", "parquet"),
        ({"year=1/a.parquet": PARQUET, "_SUCCESS": ""}, "", "parquet"),
        ({"nameless": PARQUET}, "nameless", "parquet"),
        ({"a.rec": b"\0\0\0\0"}, "a.rec", "records"),
        ({"index.json": MDS_INDEX, "shard.00000.mds": b"\0"}, "", "mds"),
        ({"train-00000-of-01024": b"\0"}, "", "tfrecords"),
        ({"cat/1.jpg": JPEG, "dog/1.jpg": JPEG}, "", "files"),
        ({"1.jpg": JPEG, "1.txt": "a", "1.json": "{}", "metadata.csv": "a"}, "", "files"),
        ({"1.jpg": JPEG, "1.npy": b"\x93NUMPY"}, "", "files"),
        ({"logo.jpg": JPEG, "README.md": "hi", "data/a.parquet": PARQUET}, "", "parquet"),
        ({"a.bin": b"\1\0", "a.idx": b"MMIDIDX"}, "", "tokens"),
        ({"a.tar": b"", "a.parquet": PARQUET, "a_stats.json": "{}"}, "", None),
        ({"a.tar": b"", "a.parquet": PARQUET}, "*", None),
        ({"train/a.tar": b"", "notes.txt": "hi"}, "", None),
        ({"a.tar.aa": b"x", "notes.txt": "hi"}, "", None),
        ({"README.md": "hi"}, "", None),
        ({"odd": b"what is this"}, "odd", None),
        ({"a.txt": "hi"}, "gone", None),
        ({"a.txt": "hi"}, "gone*.txt", None),
    ],
)
def test_the_files_tell_the_format(tmp_path, files, url, expected):
    write_files(tmp_path / "data", files)
    with Storage() as storage:
        assert format_of(storage, f"data/{url}") == expected


@pytest.mark.parametrize("name", ["shard", "shard.bin", "shard.rec", "shard.txt.gz"])
def test_a_tar_is_a_tar_whatever_its_name(tmp_path, name):
    data = write_tar(tmp_path / "a.tar", [("1.txt", b"one")]).read_bytes()
    write_files(tmp_path, {name: gzip.compress(data) if name.endswith(".gz") else data})
    assert [sample.key for sample in sl.tools.ls(iter([name]))] == ["1"]


def test_a_named_pipe_is_not_used_up_by_a_look(tmp_path):
    data = write_tar(tmp_path / "a.tar", [("1.txt", b"one")]).read_bytes()
    os.mkfifo("pipe")
    writer = threading.Thread(target=(tmp_path / "pipe").write_bytes, args=(data,), daemon=True)
    writer.start()
    assert sl.tools.info("pipe", workers=1).samples == 1
    writer.join()


def test_what_is_unclear_or_wrong_says_what_to_pass(tmp_path, capsys):
    write_files(tmp_path / "data", {"a.jsonl": "1\n2\n", "b.txt": "one\n"})
    write_dataset(tmp_path / "tars")
    for arguments, words in [
        (["data"], "--format jsonl or --format lines"),
        (["data", "--format", "jsonlines"], "Choose from: shards, lines, jsonl"),
        (["data", "--format", "lines", "--option", "blank=true"], "Its options are: encoding, keep_blank"),
        (["data", "--option", "blank"], "NAME=VALUE"),
        (["tars", "--option", "length=1"], "other formats than tar"),
    ]:
        status, _, errors = run(capsys, "info", *arguments)
        assert status == 2 and words in errors
    assert run_json(capsys, "info", "data", "--format", "jsonl")["samples"] == 2


def test_info_counts_fields_as_it_does_for_shards(tmp_path, capsys):
    first = [{"text": "é" * n, "label": n if n % 2 else None} for n in range(1, 5)]
    files = {"a.jsonl": jsonl(first), "b.jsonl.gz": gzip.compress(jsonl([{"text": "x", "ids": [1, 2, 3]}]))}
    write_files(tmp_path / "data", files)
    found = sl.tools.info("data", workers=1)
    assert found.fields == {
        "ids": Field(1, 4, 24, 24, 24),
        "label": Field(2, 3, 16, 8, 8),
        "text": Field(5, 0, 21, 1, 8),
    }
    assert [(s.url, s.samples, s.size, s.compressed) for s in found.shards] == [
        ("data/a.jsonl", 4, len(files["a.jsonl"]), False),
        ("data/b.jsonl.gz", 1, len(files["b.jsonl.gz"]), True),
    ]
    ours, tars = (run_json(capsys, "info", url, "-j", 1) for url in ("data", write_dataset(tmp_path / "tars")))
    assert ours.pop("format") == "jsonl"
    assert ours.keys() == tars.keys() and ours["shards"][0].keys() == tars["shards"][0].keys()


def test_options_reach_the_format(tmp_path, capsys):
    write_files(tmp_path, {"a.txt": "one\n\ntwo\n", "a.rec": b"\x02hi\x03you", "a.msgpack": msgpack.packb({"n": 1})})
    assert run_json(capsys, "info", "a.txt", "--option", "keep-blank=true")["fields"]["value"]["present"] == 3
    assert run_json(capsys, "info", "a.rec", "--option", "prefix=<B")["fields"]["value"]["size"] == 5
    assert list(sl.tools.info("a.msgpack").fields) == ["n"]


def test_counted_files_need_no_reading_without_fields(tmp_path):
    rows = [{"data": np.random.default_rng(n).bytes(50_000)} for n in range(40)]
    write_files(tmp_path, {"a.parquet": table(rows, row_group_size=10)})
    with serve(tmp_path) as server:
        found = sl.tools.info(f"{server.url}/a.parquet", fields=False)
        assert (found.samples, found.fields, found.size) == (40, {}, os.path.getsize("a.parquet"))
        assert server.bytes_sent < found.size / 4
        assert sl.tools.info(f"{server.url}/a.parquet", workers=1).fields["data"].size == 2_000_000


def test_info_does_not_count_past_damage_in_silence(tmp_path):
    write_files(tmp_path, {"a.jsonl": "1\n{oops\n3\n"})
    with pytest.raises(DataError, match=r"a\.jsonl, line 2"):
        sl.tools.info("a.jsonl")


def test_verify_goes_on_after_damage(tmp_path, capsys):
    cut = gzip.compress(jsonl(range(9)))[:-6]
    write_files(tmp_path / "data", {"a.jsonl": "1\n{oops\n3\n]\n", "b.jsonl.gz": cut, "c.jsonl": "1\n"})
    assert faults("data/{a.jsonl,b.jsonl.gz,gone.jsonl,c.jsonl}") == [
        ("damaged", "a.jsonl", "2"),
        ("damaged", "a.jsonl", "10"),
        ("truncated", "b.jsonl.gz", None),
        ("missing", "gone.jsonl", None),
    ]
    status, output, _ = run(capsys, "verify", "data/a.jsonl")
    assert status == 1 and "data/a.jsonl, key '2': line 2 (byte 2)" in output
    assert run(capsys, "verify", "data/c.jsonl")[:2] == (0, "0 findings in 1 shard of 1 sample, read as jsonl.\n")
    assert not list((tmp_path / ".cache/shardline").iterdir())


def test_verify_tells_where_records_are_cut(tmp_path):
    write_files(tmp_path, {"a.rec": struct.pack("<I2sI2s", 2, b"hi", 9, b"yo")})
    done = sl.tools.verify("a.rec")
    assert done.samples == 1 and [f.kind for f in done.findings] == ["truncated"]
    assert "at byte 6" in done.findings[0].message


def test_tables_that_do_not_open_hide_neither_others_nor_their_keys(tmp_path):
    good = table([{"image": JPEG}, {"image": JPEG[:300]}])
    pointer = "version https://git-lfs.github.com/spec/v1"
    write_files(tmp_path / "data", {"a.parquet": good[:-20], "b.parquet": good, "c.parquet": pointer})
    key = str(SECOND_FILE + 1)
    expected = [("damaged", "a.parquet", None), ("damaged", "c.parquet", None), ("undecodable", "b.parquet", key)]
    assert faults("data", decode=True) == expected
    assert faults("data/a.parquet") == expected[:1]


def test_a_damaged_row_group_costs_only_its_rows(tmp_path):
    rows = [{"text": f"row {n}"} for n in range(30)]
    data = table(rows, row_group_size=10, compression=None, write_page_checksum=True, write_statistics=False)
    write_files(tmp_path, {"a.parquet": data.replace(b"row 15", b"row 51")})
    done = sl.tools.verify("a.parquet", workers=1)
    assert (done.samples, [f.kind for f in done.findings]) == (20, ["checksum"])
    assert "row group 1" in done.findings[0].message and "samples not read: 10" in done.findings[0].message


def test_decode_finds_images_and_sounds_by_content_and_by_path(tmp_path):
    def row(**changes):
        stored = {"bytes": image(kind="PNG"), "path": None}
        whole = {"image": stored, "pages": [stored], "audio": {"bytes": sound(), "path": "a.wav"}, "raw": JPEG}
        return whole | {"id": b"\xfe\x00"} | changes

    rows = [
        row(image={"bytes": JPEG[:300], "path": "a.jpg"}),
        row(image={"bytes": b"<html>", "path": None}),
        row(audio={"bytes": b"lost", "path": "a.flac"}),
        row(pages=[{"bytes": JPEG, "path": "misnamed.png"}, {"bytes": JPEG[:300], "path": None}]),
        row(raw=JPEG[:300]),
        row(image={"bytes": None, "path": "elsewhere/a.jpg"}),
        row(image=None, raw=None),
        row(raw=b"\0" + JPEG[1:]),
    ]
    write_files(tmp_path, {"a.parquet": table(rows)})
    assert faults("a.parquet") == []
    found = [(kind, key) for kind, _, key in faults("a.parquet", decode=True)]
    assert found == [*(("undecodable", key) for key in "01234"), ("missing", "5"), ("undecodable", "7")]
    page = shown("a.parquet")
    assert (page.count("<audio"), page.count('class="failed"')) == (7, 4) and "elsewhere/a.jpg" in page


class Trap:
    def __reduce__(self):
        return os.mkdir, ("loaded",)


def test_pickles_are_never_loaded(tmp_path):
    data = pickle.dumps(Trap())
    write_files(tmp_path, {"a.parquet": table([{"pkl": data, "file": {"bytes": data, "path": "a.pkl"}}])})
    assert faults("a.parquet", decode=True) == []
    assert "a.pkl" in shown("a.parquet") and not os.path.exists("loaded")


def test_preview_shows_text_as_text(tmp_path, capsys):
    write_files(tmp_path, {"rows.json": jsonl({"text": f"<b>{n}</b>"} for n in range(500))})
    assert run_json(capsys, "preview", "rows.json", "--format", "jsonl", "-n", 3)["samples"] == 3
    page = (tmp_path / "preview.html").read_text()
    assert "&lt;b&gt;2&lt;/b&gt;" in page and "<b>" not in page
    assert "&lt;b&gt;2&lt;" not in shown("rows.json", format="jsonl", count=3, shuffle=True)


def test_ls_and_get(tmp_path, capsys):
    rows = [{"image": {"bytes": image(n), "path": "a.jpg"}, "a/b": [n]} for n in range(4)]
    files = {"a.parquet": table(rows[:1]), "b.parquet": table(rows[1:], row_group_size=2)}
    write_files(tmp_path / "data", files)
    last = list(sl.tools.ls("data"))[-1]
    assert (last.key, last.shard) == (str(SECOND_FILE + 2), "data/b.parquet")
    assert last.fields == {"image": len(image(3)), "a/b": 8}
    assert run(capsys, "get", last.key, "data", "--out", "out")[0] == 0
    saved = {path.name.partition(".")[2]: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert saved == {"image": image(3), "a_b": b"[3]"}
    with pytest.raises(NotFoundError, match="No sample has the key"):
        sl.tools.get("1", "data")
    write_files(tmp_path, {"a.txt": "one\ntwo\n"})
    assert sl.tools.get("4", "a.txt")["value"] == "two"


def replace_in(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize("compression", [None, "zstd:7"])
def test_mds_shards(tmp_path, compression):
    shards = [[[JPEG, b"one"], [JPEG[:300], b"two"]], [[JPEG, b"three"]], [[JPEG, b"four"]]]
    folder = test_mds.write(tmp_path / "data", shards, {"image": "jpeg", "text": "str"}, compression, ["sha1"])
    first, second, third = sorted(folder.glob("shard*"))
    with serve(tmp_path) as server:
        found = sl.tools.info(f"{server.url}/data", workers=1)
    assert (found.samples, found.fields["text"].size, [s.samples for s in found.shards]) == (4, 15, [2, 1, 1])
    assert found.size == sum(path.stat().st_size for path in (first, second, third))
    assert faults("data", decode=True) == [("undecodable", first.name, "1")]
    assert shown("data").count("<img") == 3
    second.write_bytes(second.read_bytes()[:-1] + b"?")
    third.unlink()
    assert sorted(faults("data")) == [("checksum", second.name, None), ("missing", third.name, None)]


def test_pickled_columns_are_refused_and_can_be_left_out(tmp_path, capsys):
    test_mds.write(tmp_path / "data", [[[pickle.dumps(Trap()), b"one"]]], {"object": "pkl", "text": "str"})
    status, _, errors = run(capsys, "verify", "data", "--decode")
    assert status == 2 and "is pickled" in errors
    assert run(capsys, "verify", "data", "--option", "columns=text")[0] == 0 and not os.path.exists("loaded")


def test_examples(tmp_path):
    examples = [{"image/encoded": [data], "id": [b"n01"], "tags": [b"a", b"b"]} for data in (JPEG, JPEG[:300], JPEG)]
    records = [test_tfrecords.framed(test_tfrecords.example(each)) for each in examples]
    write_files(tmp_path, {"data/train-00000-of-00001": b"".join(records), "odd": gzip.compress(records[0])})
    assert sl.tools.info("data").fields["tags"] == Field(3, 0, 6, 2, 2)
    assert sl.tools.info("odd").samples == 1
    page = shown("data")
    assert [page.count(mark) for mark in ("<img", 'class="failed"', ">n01<")] == [2, 1, 3]
    (tmp_path / "data/train-00000-of-00001").write_bytes(b"".join(records).replace(b"n01", b"n02", 1)[:-1])
    found = [(kind, key) for kind, _, key in faults("data", decode=True)]
    assert found == [("checksum", "0"), ("undecodable", str(len(records[0]))), ("truncated", None)]


@pytest.mark.parametrize("zipped", [False, True])
def test_loose_files(tmp_path, zipped):
    files = {"cat/1.jpg": JPEG, "cat/2.jpg": b"<html>", "dog/1.png": image(kind="PNG")}
    write_files(tmp_path / "pets", files)
    with zipfile.ZipFile("pets.zip", "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    url = "pets.zip" if zipped else "pets"
    fields = sl.tools.info(url).fields
    assert {name: field.present for name, field in fields.items()} == {"cls": 3, "jpg": 2, "png": 1}
    assert faults(url, decode=True) == [("undecodable", url, "cat/2")]
    assert sl.tools.get("dog/1", url)["png"] == files["dog/1.png"]
    assert shown(url).count("<img") == 2


def test_token_files(tmp_path, capsys):
    ids = np.arange(1, 5001, dtype="uint16")
    write_files(tmp_path / "data", {"a.bin": ids.tobytes(), "tokenizer.json": "{}"})
    np.save("data/b.npy", ids[:100])
    assert [shard.samples for shard in sl.tools.info("data", workers=1).shards] == [3, 1]
    assert run_json(capsys, "info", "data", "--option", "length=100", "--no-fields")["samples"] == 51
    documents = {"documents": True, "eos": 50}
    assert sl.tools.info("data", format_options=documents, workers=1).fields["input_ids"].size == 8 * 5100
    assert ">2049 2050 2051 " in shown("data")
    assert faults("data") == []
    (tmp_path / "data/b.npy").write_bytes((tmp_path / "data/b.npy").read_bytes()[:-2])
    ids[2500] = 60_000
    ids.tofile("data/a.bin")
    found = faults("data", format_options={"vocab_size": 6000})
    assert found == [("damaged", "b.npy", None), ("damaged", "a.bin", "1")]


def test_csv(tmp_path, capsys):
    write_files(
        tmp_path, {"a.csv": '\ufeffname;score\r\nAda;1,5\r\n"Bo,\nJr.";\r\n', "b.tsv": "a\tb\n1\t2\n1\t2\t3\n4\t5\n"}
    )
    fields = run_json(capsys, "info", "a.csv", "--option", 'types={"score": "float"}')["fields"]
    assert (fields["name"]["size"], fields["score"]["missing"]) == (10, 1)
    assert faults("b.tsv", format_options={"separator": "\t"}) == [("damaged", "b.tsv", "8")]
    assert ">Ada<" in shown("a.csv")


def test_partition_folders(tmp_path):
    write_files(tmp_path / "data", {"year=1/a.parquet": PARQUET, "year=2/a.parquet": PARQUET, "_SUCCESS": ""})
    assert sl.tools.info("data", workers=1).fields["year"].present == 2
    (tmp_path / "data/year=1/a.parquet").write_bytes(PARQUET[:-9])
    done = sl.tools.verify("data", workers=1)
    assert (done.shards, done.samples, [f.shard for f in done.findings]) == (2, 1, ["data/year=1/a.parquet"])


@pytest.mark.parametrize("elsewhere", [None, "index"])
def test_verify_holds_files_to_their_index(tmp_path, elsewhere):
    path = write_files(tmp_path / "data", {"a.jsonl": jsonl(range(10_000, 20_000)), "b.jsonl": "1\n"}) / "a.jsonl"
    sl.tools.index("data", out=elsewhere, workers=1)
    index = elsewhere or True
    assert [shard.indexed for shard in sl.tools.info("data", index=index, workers=1).shards] == [True, True]
    assert faults("data", index=index) == []
    assert sl.tools.get("12", "data", index=index)["value"] == 10_002
    replace_in(path, b"19990\n19991\n", b"19990 19991\n")  # the same size, and one line fewer
    damage = ("damaged", "a.jsonl", str(6 * 9990))
    assert faults("data", index=index) == [("stale index", "a.jsonl", None), damage]
    replace_in(path, b"19999\n", b"")
    assert [kind for kind, _, _ in faults("data", index=index)] == ["stale index", "damaged"]
    assert faults("data", index=False) == [damage]


@dataclass(frozen=True)
class Digits(sl.formats.Format):
    """Each byte is a sample. Its catalog cannot be pickled."""

    base: int

    suffixes = (".digits",)

    def open(self, storage, urls, known):
        files = sl.formats.list_files(storage, urls, self.suffixes, lambda file, _: file)
        catalog = sl.formats.FileCatalog(storage, files, {}, [file.size for file in files])
        catalog.lock = threading.Lock()
        catalog.read = lambda part, rows: catalog.read_spans(part, rows, rows, rows + 1, self.parse)
        return catalog

    def parse(self, data):
        if not data.isdigit() or int(data) >= self.base:
            raise DataError("It is no digit.")
        return int(data)


@pytest.fixture
def digits(tmp_path, monkeypatch):
    monkeypatch.setattr(sl.formats, "_registered", {})
    sl.formats.register("digits", Digits)
    write_files(tmp_path / "data", {"a.digits": "01010", "b.digits": "0171"})


def test_a_registered_format_is_known_and_its_large_parts_are_divided(digits, monkeypatch):
    monkeypatch.setattr(dataset, "_LARGEST_STRETCH", 512)
    with pytest.raises(UsageError, match="needs --option base="):
        sl.tools.info("data")
    assert sl.tools.info("data", format_options={"base": 8}, workers=1).samples == 9
    assert faults("data", format_options={"base": 2}) == [("damaged", "b.digits", str(SECOND_FILE + 2))]
    assert ">7</p>" in shown("data", format_options={"base": 8})


def test_a_copy_for_a_worker_opens_its_own_catalog_and_notices_a_change(digits, tmp_path):
    with Storage() as storage:
        source = dataset.find_source(storage, "data", None, {"base": 8}, True)
        first, second = (pickle.dumps(dataset.Dataset(source)) for _ in range(2))
        assert [value for _, value in pickle.loads(first).samples(dataset.Stretch(1))] == [0, 1, 7, 1]
        (tmp_path / "data/a.digits").write_text("0")
        with pytest.raises(UsageError, match="changed while"):
            pickle.loads(second).tasks()


@pytest.mark.slow
def test_workers_give_the_same_result_and_torch_is_not_imported(tmp_path):
    rows = [{"n": n, "image": JPEG[: 300 if n == 1234 else None]} for n in range(6000)]
    write_files(tmp_path, {"a.parquet": table(rows, row_group_size=20)})
    assert sl.tools.info("a.parquet", workers=2) == sl.tools.info("a.parquet", workers=1)
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "verify", "a.parquet", "--decode", "-j2", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    result = json.loads(done.stdout)
    assert (result["samples"], [f["key"] for f in result["findings"]]) == (6000, ["1234"])
    assert " torch\n" not in done.stderr


@pytest.mark.slow
def test_parquet_as_the_hub_holds_it(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = {"image": datasets.Image(), "audio": datasets.Audio(decode=False), "text": datasets.Value("string")}
    columns = {
        "image": [Image.open(io.BytesIO(image(0, "PNG"))), {"bytes": JPEG[:300], "path": "cut.jpg"}, None],
        "audio": [{"bytes": sound(), "path": f"{n}.wav"} for n in range(3)],
        "text": ["one", "two", "three"],
    }
    columns["image"] = [each and features["image"].encode_example(each) for each in columns["image"]]
    rows = datasets.Dataset.from_dict(columns).cast(datasets.Features(features))
    write_files(tmp_path / "repo", {"README.md": "A dataset.", "data/.keep": ""})
    rows.to_parquet("repo/data/train-00000-of-00001.parquet")
    fields = sl.tools.info("repo/data").fields
    assert (fields["image"].missing, fields["audio"].size) == (1, 3 * len(sound()))
    assert faults("repo/data", decode=True) == [("undecodable", "train-00000-of-00001.parquet", "1")]
    page = shown("repo/data")
    assert [page.count(mark) for mark in ("<img", "<audio", 'class="failed"', ">three<")] == [1, 3, 1, 1]
