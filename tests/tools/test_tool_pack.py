import io
import json
import os
import warnings

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
from faulty_http import serve
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tool_kit import by_shard, read_back, run, run_json, shard_paths, snapshot, write_files

import shardline as sl
from shardline.sources.loose.naming import unique_keys
from shardline.sources.shards.shard_file import pack as encode


def pack(source, out, **options):
    return sl.tools.pack(source, out, **{"workers": 1} | options)


def test_a_class_tree_keeps_every_file_whatever_its_name(tmp_path):
    names = [
        "a.1.jpg",
        "a.2.jpg",
        "a_1.jpg",
        "b c.JPEG",
        "b c.jpg",
        "b c.png",
        "deep/er/a.1.jpg",
        "é\n.jpg",
        "x" * 150 + ".jpg",
    ]
    files = {f"{kind}/{name}": f"{kind}/{name}" for kind in ("dog", "cat v1.0", "__x__") for name in names}
    hidden = {".DS_Store": "", "dog/._a.jpg": "", ".git/objects/a.jpg": "", "dog/Thumbs.db": ""}
    write_files(tmp_path / "in", files | hidden | {"README.md": "", "dog/LICENSE": ""})
    (tmp_path / "in/dog/loop").symlink_to(tmp_path / "in")
    with pytest.warns(sl.ShardlineWarning, match="left out: 1, such as") as caught:
        done = pack(tmp_path / "in", tmp_path / "out", shards=3)
    assert (done.layout, done.samples, done.hidden, done.ignored, len(caught)) == ("classes", len(files), 4, 2, 2)
    assert (
        json.loads((tmp_path / "out/classes.json").read_text())["classes"]
        == done.classes
        == ["__x__", "cat v1.0", "dog"]
    )
    samples = read_back(tmp_path / "out")
    contents = [(sample.get("jpg") or sample["png"]).decode() for sample in samples]
    assert sorted(contents) == sorted(files) != contents
    assert [done.classes[int(sample["cls"])] for sample in samples] == [path.split("/")[0] for path in contents]
    assert {s["__key__"]: s.get("jpg") for s in samples}["dog/a_1"] == b"dog/a_1.jpg"
    verified = sl.tools.verify(tmp_path / "out", work=tmp_path, workers=1)
    assert (verified.samples, verified.findings) == (len(files), [])


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("a._/2\n é", max_size=6), max_size=12))
def test_any_names_become_distinct_keys_that_the_writer_takes(wanted):
    keys = unique_keys(wanted)
    assert len(set(keys)) == len(wanted)
    assert [encode({"__key__": key, "txt": b""}).key for key in keys] == keys


def test_files_that_share_a_stem(tmp_path):
    files = {f"part/img.{n}.{e}": f"{n}{e}" for n in range(4) for e in ("jpg", "txt", "seg.png")}
    write_files(tmp_path / "in", files)
    with pytest.warns(sl.ShardlineWarning, match="seg.png as compound"):
        assert pack(tmp_path / "in", tmp_path / "apart").samples == 8
    done = pack(tmp_path / "in", tmp_path / "out", compound=["seg.png"], shuffle=False)
    assert (done.layout, done.renamed, done.classes) == ("stems", 4, [])
    assert read_back(tmp_path / "out") == [
        {"__key__": f"part/img_{n}", **{e: f"{n}{e}".encode() for e in ("jpg", "txt", "seg.png")}} for n in range(4)
    ]


def test_another_split_takes_the_same_class_numbers(tmp_path):
    write_files(tmp_path, {"train/a/1.jpg": "", "train/b/1.jpg": "", "val/b/2.jpg": "", "new/c/1.jpg": ""})
    pack(tmp_path / "train", tmp_path / "out/train-%03d.tar")
    classes = tmp_path / "out/train-classes.json"
    pack(tmp_path / "val", tmp_path / "out/val-%03d.tar", classes=classes)
    assert read_back(tmp_path / "out")[-1] == {"__key__": "b/2", "jpg": b"", "cls": b"1"}
    with pytest.raises(sl.DataError, match="class 'c' is not in"):
        pack(tmp_path / "new", tmp_path / "x", classes=classes)


def test_shrinking_keeps_what_it_cannot_decode(tmp_path):
    Image.new("RGB", (200, 100)).save(photo := io.BytesIO(), "JPEG")
    write_files(tmp_path / "in", {"a.jpg": photo.getvalue(), "b.jpg": "no photo"})
    with pytest.warns(sl.ShardlineWarning, match="b.jpg cannot be shrunk"):
        pack(tmp_path / "in", tmp_path / "out", max_side=50, shuffle=False)
    small, kept = read_back(tmp_path / "out")
    assert (Image.open(io.BytesIO(small["jpg"])).size, kept["jpg"]) == ((50, 25), b"no photo")


def test_sizes_are_even_and_bytes_follow_the_seed_alone(tmp_path):
    write_files(tmp_path / "in", {f"{n:03d}.bin": bytes(n * 40) for n in range(100)})
    for name, options in {"a": {}, "b": {"workers": 2}, "c": {"seed": 1}}.items():
        pack(tmp_path / "in", tmp_path / name, shard_size=60_000, **options)
    sizes = [path.stat().st_size for path in shard_paths(tmp_path / "a")]
    assert len(sizes) == 5 and max(sizes) - min(sizes) <= 2 * 4608
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b") != snapshot(tmp_path / "c")
    pack(tmp_path / "in", tmp_path / "d", shard_samples=30)
    assert [len(shard) for shard in by_shard(tmp_path / "d")] == [25] * 4


def test_nothing_is_replaced_unless_asked(tmp_path, capsys):
    source, out = write_files(tmp_path / "in", {f"k{n % 2}/{n}.txt": "x" for n in range(6)}), tmp_path / "in/out"
    assert len(run_json(capsys, "pack", source, out, "--shards", 3, "-j1")["urls"]) == 3
    before = snapshot(out)
    status, _, error = run(capsys, "pack", source, out)
    assert status == 2 and "--overwrite" in error and snapshot(out) == before
    assert run_json(capsys, "pack", source, out, "--overwrite", "--compress", "gz", "--layout", "stems")["samples"] == 6
    assert sorted(snapshot(out)) == ["shard-000000.tar.gz", "shard-000000.tar.gz.shardline.index", "shardline.manifest"]
    (out / "mine.tar").write_bytes(b"")
    assert "holds other shards" in run(capsys, "pack", source, out, "--overwrite")[2]


def test_a_remote_tree_into_remote_shards(tmp_path):
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.pipe({f"{root}/in/{name}": name.encode() for name in ("cat/a.jpg", "dog/a.jpg", "dog/.hidden.jpg")})
    done = pack(f"{root}/in", f"{root}/out")
    assert (done.classes, done.hidden) == (["cat", "dog"], 1)
    assert sl.tools.get("dog/a", f"{root}/out")["jpg"] == b"dog/a.jpg"
    assert len(memory.find(f"{root}/out")) == 4
    memory.rm(root, recursive=True)


CLEAN = 'path,label,caption,width\nim/é 1.jpg,dog,"one, ""two""",10\nim/b.jpg,cat,drei;vier,\nim/c.png,cat,,30\n'
SEMICOLONS = 'path;label;caption;width\nim/é 1.jpg;dog;"one, ""two""";10\nim/b.jpg;cat;"drei;vier";\nim/c.png;cat;;30\n'
EXPECTED = [
    {"__key__": "im/é 1", "jpg": b"1", "txt": b'one, "two"', "json": b'{"width": "10"}', "cls": b"1"},
    {"__key__": "im/b", "jpg": b"2", "txt": b"drei;vier", "json": b'{"width": ""}', "cls": b"0"},
    {"__key__": "im/c", "png": b"3", "json": b'{"width": "30"}', "cls": b"0"},
]
ROWS = [
    {"path": "im/é 1.jpg", "label": "dog", "caption": 'one, "two"', "width": "10"},
    {"path": "im/b.jpg", "label": "cat", "caption": "drei;vier", "width": ""},
    {"path": "im/c.png", "label": "cat", "caption": None, "width": "30"},
]


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16 tabs": SEMICOLONS.replace(";", "\t").replace("drei\t", "drei;").encode("utf-16"),
    "cp1252": SEMICOLONS.encode("cp1252"),
    "empty rows": ";;;\n" + SEMICOLONS.replace("\n", "\n;;;\n\n"),
    "title": "Photos, spring;;;\nBy;me\n\n" + SEMICOLONS,
    "title that is a column's name": "Image\n" + CLEAN,
    "sep": "sep=;\n" + SEMICOLONS,
    "backslashes": CLEAN.replace("im/", ".\\im\\"),
    "capitals and spaces": CLEAN.replace("path,label,caption", " Path , LABEL,Caption").replace(",cat,", ", cat ,"),
    "other name": CLEAN.replace("path", "Bild"),
    "joined": CLEAN.replace("im/b", "path,label,caption,width\nim/b"),
    "jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
    "json array": json.dumps(ROWS, indent=2),
    "parquet": parquet(ROWS),
}


@pytest.fixture
def photos(tmp_path):
    return write_files(tmp_path, {"im/é 1.jpg": "1", "im/b.jpg": "2", "im/c.png": "3"})


@pytest.mark.parametrize("form", SAVED)
def test_a_listing_however_it_was_saved(photos, form):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sl.ShardlineWarning)
        done = pack(write_files(photos, {"list": SAVED[form]}) / "list", photos / "out", shuffle=False)
    assert (read_back(photos / "out"), done.classes) == (EXPECTED, ["cat", "dog"])
    assert any("Windows-1252" in str(warning.message) for warning in caught) == (form == "cp1252")


@pytest.mark.parametrize(
    ("listing", "cause"),
    [
        ("im/b.jpg,cat\nim/c.png,dog\n", "no header"),
        ("path,label\nim/b.jpg,cat\nim/gone.jpg,dog\n", r"line 3: .*gone.jpg does not exist"),
        ("path,caption\nim/b.jpg,one, two\nim/c.png,x\n", "line 2: 3 cells under 2"),
        ('path,caption\nim/b.jpg,"one\nim/c.png,two\n', "line 2: a quote is not closed"),
        ("path,label\n,cat\n", "line 2: the row names no file"),
        ("path,path\nim/b.jpg,im/c.png\n", "two columns are named"),
        ("path,label\nC:\\im\\b.jpg,cat\n", "Windows drive"),
        ("path,label\nim/b.jpg,1\nim/c.png,2\nim/b.jpg,#N/A\n", "'#N/A' is not a whole"),
        ("name,size\nb,1\n", "no column names files"),
        ('{"path": "im/b.jpg"}\n{"path": \n', "line 3: not JSON"),
        ("path,label\n", "no samples"),
        ('# photos\n{"path": "im/b.jpg", "label": 1}\n', "line 1: not JSON"),
        (b"PK\x03\x04", "workbook"),
        ("path,caption\nim/b.jpg,é".encode() + b"\xe9", "mixes encodings"),
        (parquet(ROWS)[:-9], "cut short"),
        (parquet([{"path": "im/b.jpg", "blob": None}] * 40 + [{"path": "im/b.jpg", "blob": b"x"}]), "holds bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_listing_names_the_cause_and_writes_nothing(photos, listing, cause):
    with pytest.raises(sl.DataError, match=cause):
        pack(write_files(photos, {"list": listing}) / "list", photos / "out")
    assert not (photos / "out").exists()


def test_labels_and_paths_that_are_spelled_apart(photos):
    rows = "path,label\nim/e\u0301 1.jpg,e\u0301\nim/b.jpg,é\nim/c.png,É.\nim/c.png,\n"
    with pytest.warns(sl.ShardlineWarning) as caught:
        done = pack(write_files(photos, {"list": rows}) / "list", photos / "out", shuffle=False)
    assert done.classes == ["É.", "é"]
    assert [sample.get("cls") for sample in read_back(photos / "out")] == [b"1", b"1", b"0", None]
    assert "such as line 5" in str(caught[0].message) and "are two classes" in str(caught[1].message)


@pytest.mark.parametrize("files", [None, ["path"]])
def test_a_command_in_a_listing_is_never_run(photos, files):
    write_files(photos, {"list.csv": f"path\npipe:touch {photos}/ran.jpg\n"})
    with pytest.raises(sl.DataError, match="never run"):
        pack(photos / "list.csv", photos / "out", files=files)
    assert not os.path.exists(photos / "ran.jpg")


def test_columns_by_name_and_files_over_http(photos):
    with serve(photos) as server:
        write_files(photos, {"list.csv": f"id,path,mask,n\nk.1,{server.url}/im/b.jpg,im/c.png,7.0\n"})
        with pytest.raises(sl.DataError, match="is elsewhere"):
            pack(photos / "list.csv", photos / "out")
        assert server.requests == 0
        pack(photos / "list.csv", photos / "out", files=["path", "mask"], key_column="id", label_column="n")
        pack(f"{server.url}/list.csv", photos / "web", key_column="id", label_column="n")
    expected = [{"__key__": "k_1", "jpg": b"2", "mask.png": b"3", "cls": b"7"}]
    assert read_back(photos / "out") == read_back(photos / "web") == expected


@pytest.mark.parametrize("rows", ['1.jpg\t"so it goes\n2.jpg\ta disk of 5"\n', '"so\t1.jpg\nof 5"\t2.jpg\n'])
def test_a_stray_quote_does_not_swallow_rows_silently(tmp_path, rows, recwarn):
    header = "path\tcaption\n" if rows[0] == "1" else "caption\tpath\n"
    sound = 'path,caption\n1.jpg,"two lines,\nof text"\n2.jpg,"of 1.jpg, again"\n'
    write_files(tmp_path, {"1.jpg": "1", "2.jpg": "2", "stray.tsv": header + rows, "sound.csv": sound})
    assert pack(tmp_path / "sound.csv", tmp_path / "a").samples == 2 and not recwarn
    with pytest.warns(sl.ShardlineWarning, match="line 2: a quoted cell runs over lines that look like rows"):
        pack(tmp_path / "stray.tsv", tmp_path / "b")


def test_splits_taken_for_classes_warn(tmp_path):
    source = write_files(tmp_path / "in", {"train/cat/1.jpg": "1", "train/dog/1.jpg": "2", "val/cat/1.jpg": "3"})
    with pytest.warns(sl.ShardlineWarning, match="look like splits"):
        assert pack(source, tmp_path / "out").classes == ["train", "val"]


def test_an_odd_label_and_an_empty_caption_are_named_by_their_line(tmp_path):
    write_files(tmp_path, {"a.jpg": "", "rows.csv": "path,label,caption\na.jpg,1,x\na.jpg,2,\na.jpg,n/a,y\n"})
    with (
        pytest.warns(sl.ShardlineWarning, match="without a caption get no txt field: 1, such as line 3"),
        pytest.raises(sl.DataError, match=r"rows\.csv, line 4: the labels are numbers"),
    ):
        pack(tmp_path / "rows.csv", tmp_path / "out")
