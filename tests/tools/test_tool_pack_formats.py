import io
import json
import struct
import wave

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from faulty_http import serve
from PIL import Image
from tool_kit import read_back, run, snapshot, write_files

import shardline as sl


def pack(source, out, **options):
    return sl.tools.pack(source, out, **{"workers": 1} | options)


def image(shade, kind="PNG"):
    Image.new("RGB", (12, 8), (shade,) * 3).save(file := io.BytesIO(), kind)
    return file.getvalue()


def sound():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(80))
    return file.getvalue()


def table(path, rows, metadata=None):
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, metadata=metadata), path, row_group_size=7)
    return path


def hub(folder):
    noted = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["even", "odd"]}}}})}
    rows = [
        {
            "image": {"bytes": image(n, "JPEG" if n % 2 else "PNG"), "path": "wrong.gif" if n % 3 else None},
            "Voice Over": {"bytes": sound(), "path": None} if n % 5 else None,
            "raw": bytes([n]),
            "label": n % 2,
            "caption": f"number {n}",
            "n": n,
        }
        for n in range(40)
    ]
    return [table(folder / f"train-{at}.parquet", rows[at * 20 : at * 20 + 20], noted) for at in range(2)]


def test_the_images_and_sounds_of_a_hub_table_become_fields(tmp_path):
    hub(tmp_path / "in")
    done = pack(tmp_path / "in", tmp_path / "out", shards=3)
    assert (done.layout, done.samples, done.classes) == ("parquet", 40, ["even", "odd"])
    samples = read_back(tmp_path / "out")
    assert [sample["__key__"] for sample in samples] != sorted(sample["__key__"] for sample in samples)
    assert sorted(samples, key=lambda sample: sample["__key__"]) == [
        {
            "__key__": f"{n:09d}",
            "jpg" if n % 2 else "png": image(n, "JPEG" if n % 2 else "PNG"),
            **({"voice_over.wav": sound()} if n % 5 else {}),
            "raw.bin": bytes([n]),
            "txt": b"number %d" % n,
            "json": b'{%s"n": %d}' % (b'"image": {"path": "wrong.gif"}, ' if n % 3 else b"", n),
            "cls": b"%d" % (n % 2),
        }
        for n in range(40)
    ]
    assert len(sl.shards(tmp_path / "out")) == 40 and not list((tmp_path / "out").glob(".*"))
    with serve(tmp_path / "in") as server:
        pack(f"{server.url}/train-{{0..1}}.parquet", tmp_path / "remote", shards=3)
    assert read_back(tmp_path / "remote") == samples


def test_named_columns_lists_of_images_and_shrinking(tmp_path):
    rows = [{"id": f"a.{n}", "kind": "ba"[n], "views": [image(1), image(2)], "label": image(3)} for n in range(2)]
    options = {"key_column": "id", "label_column": "kind", "max_side": 6, "mask_fields": [], "shuffle": False}
    done = pack(table(tmp_path / "t.parquet", rows), tmp_path / "out", **options)
    first = read_back(tmp_path / "out")[0]
    assert (done.classes, done.renamed, first["__key__"], first["cls"]) == (["a", "b"], 2, "a_0", b"1")
    assert first.keys() == {"__key__", "views_0.png", "views_1.png", "png", "cls"}
    assert Image.open(io.BytesIO(first["views_1.png"])).size == (6, 4)


def test_text_files_are_listings_unless_a_format_is_named(tmp_path, capsys):
    write_files(tmp_path, {"a.jsonl": '{"path": "gone.jpg", "text": "one"}\n{"path": "x.jpg", "text": "two"}\n'})
    write_files(tmp_path, {"a.txt": "one\ntwo\n"})
    with pytest.raises(sl.DataError, match="does not exist"):
        pack(tmp_path / "a.jsonl", tmp_path / "out")
    with pytest.raises(sl.UsageError, match="--format jsonl"):
        pack(tmp_path / "*.jsonl", tmp_path / "out")
    status, out, _ = run(capsys, "pack", tmp_path / "a.jsonl", tmp_path / "out", "--format", "jsonl", "--no-shuffle")
    assert status == 0 and "2 samples (jsonl)" in out
    assert read_back(tmp_path / "out")[0] == {"__key__": "000000000", "txt": b"one", "json": b'{"path": "gone.jpg"}'}
    pack(tmp_path / "a.txt", tmp_path / "lines", format="lines")
    assert sorted(sample["txt"] for sample in read_back(tmp_path / "lines")) == [b"one", b"two"]
    write_files(tmp_path, {"a.csv": "text;label\none;b\ntwo;a\n"})
    assert pack(tmp_path / "a.csv", tmp_path / "csv", format="csv", shuffle=False).classes == ["a", "b"]
    assert read_back(tmp_path / "csv")[0] == {"__key__": "000000000", "txt": b"one", "cls": b"1"}


def test_token_files_and_tfrecords(tmp_path):
    np.arange(64, dtype=np.uint16).tofile(tmp_path / "t.bin")
    options = {"length": 8, "dtype": "uint16"}
    pack(tmp_path / "t.bin", tmp_path / "out", format_options=options)
    blocks = [sample["input_ids.npy"].tolist() for sample in sl.shards(tmp_path / "out").decode()]
    assert sorted(blocks) == np.arange(64).reshape(8, 8).tolist() != blocks
    record = bytes.fromhex("1200000000000000241f64250a100a0e0a056c6162656c12051a030a0107368c84b9")
    pack(write_files(tmp_path / "records", {"a.tfrecord": record * 3}), tmp_path / "examples")
    assert [sample["cls"] for sample in read_back(tmp_path / "examples")] == [b"7"] * 3


def test_an_mds_folder(tmp_path):
    rows = [struct.pack("<Iq", len(image(n)), n) + image(n) for n in range(3)]
    edges = np.cumsum([20, *map(len, rows)], dtype="<u4")
    data = struct.pack("<I", 3) + edges.tobytes() + b"".join(rows)
    shard = {"format": "mds", "version": 2, "samples": 3, "raw_data": {"basename": "shard.0.mds", "bytes": len(data)}}
    shard |= {"column_names": ["class", "x"], "column_encodings": ["int", "png"], "column_sizes": [8, None]}
    write_files(tmp_path / "in", {"shard.0.mds": data, "index.json": json.dumps({"version": 2, "shards": [shard]})})
    assert pack(tmp_path / "in", tmp_path / "out", shuffle=False).layout == "mds"
    assert read_back(tmp_path / "out") == [{"__key__": f"{n:09d}", "png": image(n), "cls": b"%d" % n} for n in range(3)]


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([{"a": {"bytes": b"x", "path": "a.jpg"}}, {"a": {"bytes": None, "path": "b.jpg"}}], {}, "sample 1.*not hold"),
        ([{"a": b"x", "id": 1}] * 2, {"key_column": "id"}, "Two samples have the key '1'"),
        ([{"a": b"x"}], {"label_column": "b"}, "no column 'b'"),
        ([{"a": b"x"}], {"format": "parquet", "root": "."}, "apply to loose files"),
        ([{"a": b"x"}], {"format": "shards"}, "reshard"),
    ],
)
def test_what_cannot_be_packed_says_why(tmp_path, rows, options, cause):
    with pytest.raises(sl.ShardlineError, match=cause):
        pack(table(tmp_path / "t.parquet", rows), tmp_path / "out", **options)
    assert not list(tmp_path.glob("out/*.tar"))


@pytest.mark.slow
@pytest.mark.parametrize("action", ["Copying", "Writing"])
def test_the_bytes_depend_neither_on_workers_nor_on_an_interruption(tmp_path, action):
    hub(tmp_path / "in")
    pack(tmp_path / "in", tmp_path / "whole", shards=4, workers=2)

    def interrupt(progress):
        if progress.action == action and progress.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pack(tmp_path / "in", tmp_path / "out", shards=4, progress=interrupt)
    pack(tmp_path / "in", tmp_path / "out", shards=4)
    whole, continued = (
        {name: data for name, data in snapshot(tmp_path / out).items() if name.endswith(".tar")}
        for out in ("whole", "out")
    )
    assert len(whole) == 4 and continued == whole
