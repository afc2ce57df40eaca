"""`shardline measure`: its columns, its files, and runs that fail or are killed."""

import gzip
import io
import os
import pickle
import subprocess
import sys

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import tokenizers
from faulty_http import serve
from PIL import Image
from tool_kit import COMMAND, run, run_json, snapshot, start, wait_for, write_dataset, write_files, write_tar

import shardline as sl
from shardline.sources.codecs import encode


def measure(urls, out, **options):
    return sl.tools.measure(urls, out, **{"workers": 1} | options)


def rows(path):
    return pq.read_table(path).to_pylist()


def types(path):
    return {field.name: str(field.type) for field in pq.read_schema(path)}


def measured(tmp_path, members, **options):
    """The rows of one shard with these members."""
    measure(write_tar(tmp_path / "0.tar", members), tmp_path / "all.parquet", overwrite=True, **options)
    return rows(tmp_path / "all.parquet")


def picture(width, height, kind="JPEG", orientation=1):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.new("RGB", (width, height), "teal").save(file, kind, exif=exif)
    return file.getvalue()


def sound(extension, frames, rate):
    return encode(extension, (np.sin(np.arange(frames) / 9) / 2, rate))


def movie(extension, frames, fps):
    return encode(extension, (np.arange(frames, dtype=np.uint8).repeat(16 * 16 * 3).reshape(-1, 16, 16, 3), fps))


def label(sample):
    return {"label": int(sample["cls"])}


@pytest.fixture
def tokenizer(tmp_path):
    """A file whose tokenizer gives [CLS] and a token for each word, and asks to pad and truncate."""
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "[CLS]": 1}, "?"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.post_processor = tokenizers.processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 1)])
    made.enable_padding(length=3)
    made.enable_truncation(3)
    made.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


def test_sizes_are_those_of_the_upright_image(tmp_path):
    members = [
        ("d.jpg", picture(30, 20)),
        ("d.txt", b"no image"),
        ("c.JPEG", picture(30, 20, orientation=6)),
        ("b.left.png", picture(7, 5, "PNG", orientation=8)),
        ("a.webp.gz", gzip.compress(picture(9, 4, "WEBP", orientation=3))),
    ]
    expected = [("d", 30, 20), ("c", 20, 30), ("b", 5, 7), ("a", 9, 4)]
    assert [tuple(row.values()) for row in measured(tmp_path, members, size=True)] == expected
    sl.tools.index(tmp_path / "0.tar", workers=1)
    measure(tmp_path / "0.tar", tmp_path / "indexed", size=True)
    assert rows(tmp_path / "indexed/0.parquet") == rows(tmp_path / "all.parquet")


def test_a_field_must_be_named_where_extensions_do_not_tell(tmp_path, capsys):
    members = [("a.jpg", picture(8, 6)), ("a.seg.png", picture(4, 3, "PNG")), ("a.raw", picture(2, 1))]
    assert measured(tmp_path, members, size="SEG.png") == [{"key": "a", "width": 4, "height": 3}]
    assert measured(tmp_path, members, size="webp;raw") == [{"key": "a", "width": 2, "height": 1}]
    status, _, error = run(capsys, "measure", tmp_path / "0.tar", tmp_path / "out", "--size")
    assert status == 1 and "0.tar, key 'a': each of the fields jpg, seg.png is an image. Name one with --size" in error
    with pytest.raises(sl.DataError, match="key 'a': no field has the extension of a sound or a video"):
        measured(tmp_path, members, duration=True)
    with pytest.raises(sl.DataError, match="key 'a': it has no field 'gif'"):
        measured(tmp_path, members, size="gif")


def test_a_sound_has_the_length_that_it_decodes_to(tmp_path):
    members = [(f"{kind}.{kind}", sound(kind, 12_000, 16_000)) for kind in ("wav", "flac", "ogg", "mp3")]
    twice = sound("mp3", 12_000, 16_000) * 2  # Its header tells of the first half alone.
    streamed = bytearray(sound("wav", 4000, 8000))
    for at in (4, streamed.index(b"data") + 4):  # A writer to a pipe cannot go back to put the sizes in.
        streamed[at : at + 4] = b"\xff" * 4
    members += [("streamed.wav", bytes(streamed)), ("twice.mp3", twice)]
    found = measured(tmp_path, members, duration=True)
    assert [row["frames"] for row in found] == [sl.audio.waveform()(data).samples.shape[1] for _, data in members]
    assert [tuple(row.values())[1:] for row in found[:5]] == [(0.75, 12_000, 16_000)] * 4 + [(0.5, 4000, 8000)]
    assert found[5]["frames"] >= 24_000


def test_videos_and_a_video_file_with_sound_alone(tmp_path):
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        stream = container.add_stream("pcm_s16le", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2000), np.int16), "s16", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    with av.open(vp8 := io.BytesIO(), "w", "webm") as container:  # Its packets do not tell its frames.
        stream = container.add_stream("libvpx", 10, width=16, height=16)
        for _ in range(5):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        container.mux(stream.encode(None))
    members = [("a.mp4", movie("mp4", 12, 8)), ("b.avi", movie("avi", 1, 4)), ("c.webm", vp8.getvalue())]
    found = measured(tmp_path, [*members, ("d.mkv", file.getvalue())], duration=True)
    expected = [("a", 1.5, 12, None), ("b", 0.25, 1, None), ("c", 0.5, 5, None), ("d", 0.25, 2000, 8000)]
    assert [tuple(row.values()) for row in found] == expected
    with pytest.raises(sl.DataError, match="key 'a': the field 'mp4' has no duration: The video is cut short"):
        measured(tmp_path, [("a.mp4", members[0][1][:-20])], duration=True)


@pytest.mark.parametrize("special", [True, False])
def test_tokens_are_those_of_tokenize(tmp_path, capsys, tokenizer, special):
    texts = [b"one two three four five", b"", b"\xef\xbb\xbfmarked", "wide text".encode("utf-16")]
    shard = write_tar(tmp_path / "0.tar", [(f"{n}.caption", text) for n, text in enumerate(texts)])
    flags = ["--tokens", tokenizer, "--text-field", "caption", *([] if special else ["--no-special-tokens"])]
    assert run(capsys, "measure", shard, tmp_path / "out", *flags)[0] == 0
    found = {row["key"]: row["tokens"] for row in rows(tmp_path / "out/0.parquet")}
    assert list(found.values()) == [words + special for words in (5, 0, 1, 2)]
    stage = sl.shards(shard).tokenize(tokenizer, "caption", add_special_tokens=special)
    assert found == {sample["__key__"]: len(sample["input_ids"]) for sample in stage}


def test_texts_are_tokenized_in_batches_and_a_bad_one_fails_alone(tmp_path):
    calls = []

    def letters(texts):
        calls.append(len(texts))
        return [list(text.encode("ascii")) for text in texts]

    members = [(f"{n}.txt", b"x" * (n % 7)) for n in range(1030)]
    found = measured(tmp_path, members, tokens=letters, batched=True)
    assert calls == [1024, 6] and [row["tokens"] for row in found] == [n % 7 for n in range(1030)]
    members = [("a.txt", b"ab"), ("b.txt", "é".encode()), ("c.txt", b"abc")]
    found = measured(tmp_path, members, tokens=letters, batched=True, decodes=True)
    assert [(row["tokens"], row["decodes"]) for row in found] == [(2, True), (None, False), (3, True)]
    with pytest.raises(sl.DataError, match="key 'b': the text cannot be tokenized: UnicodeEncodeError"):
        measured(tmp_path, members, tokens=letters, batched=True)


def test_decodes_marks_what_is_otherwise_an_error(tmp_path, capsys):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    good = picture(64, 48)
    write_tar(tmp_path / "in/0.tar", [("a.jpg", good), ("a.pkl", pickle.dumps(Trap())), ("b.jpg", good[:-20])])
    write_tar(tmp_path / "in/1.tar", [("c.jpg", b"<html>"), ("d.jpg", good), ("d.json", b"{"), ("e.txt", b"")])
    write_tar(tmp_path / "in/2.tar", [])
    args = ["measure", tmp_path / "in", tmp_path / "out", "--size", "-j1"]
    status, _, error = run(capsys, *args)
    assert status == 1 and "1.tar, key 'c': the field 'jpg' has no size" in error and "--decodes" in error
    assert not list((tmp_path / "out").glob("*.parquet"))
    status, output, _ = run(capsys, *args, "--decodes")
    assert status == 0 and "Wrote 5 rows" in output and "Samples that failed: 4" in output
    first, *others = rows(tmp_path / "out")
    assert first == {"key": "a", "width": 64, "height": 48, "decodes": True, "error": None}
    assert [tuple(row.values())[:4] for row in others] == [(key, None, None, False) for key in "bcde"]
    causes = ["'jpg' does not decode", "'jpg' does not decode", "'json' does not decode", "no field has the extension"]
    assert all(cause in row["error"] for cause, row in zip(causes, others))
    expected = {"key": "string", "width": "int64", "height": "int64", "decodes": "bool", "error": "string"}
    assert [types(tmp_path / f"out/{n}.parquet") for n in range(3)] == [expected] * 3
    assert not (tmp_path / "unpickled").exists()


def test_damage_and_keys_that_parquet_cannot_hold_are_errors(tmp_path):
    shard = write_tar(tmp_path / "cut.tar", [("a.txt", b"a"), ("b.txt", b"b" * 2000)])
    shard.write_bytes(shard.read_bytes()[:2000])
    with pytest.raises(sl.DataError, match=r"cut\.tar.*shardline verify"):
        measure(shard, tmp_path / "out", decodes=True)
    assert snapshot(tmp_path / "out") == {}
    with pytest.raises(sl.DataError, match=r"key 'caf\\udce9': the key is not UTF-8.*--rekey"):
        measured(tmp_path, [("caf\udce9.txt", b"")])


def test_a_functions_columns_get_one_type_in_all_files(tmp_path):
    def columns(sample):
        n = int(sample["cls"])
        late = {"late": sample["__key__"], "pair": np.array([n, n])} if n == 3 else {}
        return {"half": np.int32(n) if n < 2 else n / 2, **late}

    source = write_dataset(tmp_path / "in", count=4, per_shard=2)
    assert measure(source, tmp_path / "out", function=columns).columns == ["key", "half", "late", "pair"]
    assert types(tmp_path / "out/in-00.parquet") == types(tmp_path / "out/in-01.parquet")
    expected = [(0.0, None, None), (1.0, None, None), (1.0, None, None), (1.5, "0003", [3, 3])]
    assert [tuple(row.values())[1:] for row in rows(tmp_path / "out")] == expected


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"function": lambda sample: 1}, sl.UsageError, "key '0000': the function gave a int"),
        ({"function": lambda sample: {"key": 1}}, sl.UsageError, "gave the column 'key'"),
        ({"function": lambda sample: {"a": object()}}, sl.UsageError, "The column 'a' of .*in-00.tar cannot be"),
        ({"function": lambda s: {"a": 1 if s["cls"] == b"0" else "x"}}, sl.UsageError, "The shards' columns differ"),
        ({"function": lambda sample: sample["jpg"]}, sl.DataError, "key '0000': the function failed: KeyError"),
        ({"function": "module:name"}, sl.UsageError, "function takes a sample"),
        ({"size": 224}, sl.UsageError, "size is True, False or the name of a field"),
        ({"tokens": "./absent.json", "decodes": True}, sl.UsageError, "Cannot load a tokenizer"),
    ],
)
def test_bad_options_and_functions(tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        measure(write_dataset(tmp_path / "in", count=2, per_shard=1), tmp_path / "out", **options)
    assert not list(tmp_path.rglob("*.parquet"))


def test_tables_are_named_by_stem_or_are_one_file(tmp_path):
    for name in ("a/0.tar", "a/1.v2.tar.gz", "a/2.tgz", "b/0.tar"):
        path = write_tar(tmp_path / name, [(f"{name[0]}{name[2]}.txt", b"")])
        path.write_bytes(gzip.compress(path.read_bytes()) if name.endswith("gz") else path.read_bytes())
    measure(tmp_path / "a", tmp_path / "out")
    assert sorted(snapshot(tmp_path / "out")) == ["0.parquet", "1.v2.parquet", "2.parquet"]
    both = [tmp_path / "b", tmp_path / "a"]
    with pytest.raises(sl.UsageError, match=r"b/0\.tar and .*a/0\.tar would both get the table 0\.parquet"):
        measure(both, tmp_path / "clash")
    assert measure(both, tmp_path / "one/all.parquet").urls == [str(tmp_path / "one/all.parquet")]
    assert list(snapshot(tmp_path / "one")) == ["all.parquet"]
    assert rows(tmp_path / "one/all.parquet") == [{"key": key} for key in ("b0", "a0", "a1", "a2")]
    with pytest.raises(sl.UsageError, match="named like a shard"):  # OUT was forgotten.
        measure(tmp_path / "a/0.tar", tmp_path / "b/0.tar")


def test_the_files_of_others_are_replaced_only_if_asked(tmp_path, capsys):
    source = write_files(write_dataset(tmp_path), {"in-02.parquet": "theirs", "other.parquet": "theirs"})
    before = snapshot(source)
    status, _, error = run(capsys, "measure", source, source)
    assert status == 2 and "in-02.parquet exists" in error and "--overwrite" in error and snapshot(source) == before
    assert run_json(capsys, "measure", source, source, "--overwrite", "-j1")["samples"] == 40
    assert rows(source / "in-02.parquet")[0] == {"key": "0020"} and (source / "other.parquet").read_text() == "theirs"


def test_a_run_that_ends_among_its_tables_knows_them_from_others(tmp_path):
    source, out = write_dataset(tmp_path / "in"), tmp_path / "out"
    with pytest.raises(FileExistsError, match=r"in-02\.parquet exists"):
        measure(source, out, function=label, progress=lambda _: write_files(out, {"in-02.parquet": "theirs"}))
    assert (out / "in-02.parquet").read_text() == "theirs" and (out / "in-01.parquet").exists()
    (out / "in-02.parquet").rename(out / ".in-02.parquet.0123456789ab.tmp")
    steps = []
    measure(source, out, function=label, progress=steps.append)
    measure(source, tmp_path / "whole", function=label)
    assert steps == [] and snapshot(out) == snapshot(tmp_path / "whole")


def test_only_the_needed_fields_are_fetched_and_no_secret_is_shown(tmp_path):
    with sl.ShardWriter(f"{tmp_path}/in/%d.tar") as writer:
        for n in range(4):
            writer.write({"__key__": str(n), "bin": bytes(1 << 20), "jpg": picture(8 + n, 8)})
    with serve(tmp_path / "in") as server:
        url = f"{server.url}/0.tar?token=SECRET"
        measure(url, tmp_path / "out", size=True)
        assert server.bytes_sent < 1 << 20
        with pytest.raises(sl.DataError, match="key '0'") as caught:
            measure(url, tmp_path / "failed", function=lambda sample: int(sample["__url__"]))
    assert [row["width"] for row in rows(tmp_path / "out/0.parquet")] == [8, 9, 10, 11]
    assert "SECRET" not in str(caught.value)


# It notes each key in the file "seen", and waits at one sample for as long as the file "hold" exists.
COLUMNS = """
import os, time

def label(sample):
    with open("seen", "a") as file:
        print(sample["__key__"], file=file)
    while sample["__key__"] == "0015" and os.path.exists("hold"):
        time.sleep(0.01)
    return {"label": int(sample["cls"])}
"""


@pytest.mark.parametrize("out", ["out", "out/all.parquet"])
def test_a_killed_run_measures_only_unfinished_and_changed_shards(tmp_path, monkeypatch, tokenizer, out):
    monkeypatch.chdir(write_files(tmp_path, {"columns.py": COLUMNS, "hold": ""}))
    write_dataset("in", index=False)
    args = ["measure", "in", out, "--function", "columns:label", "--tokens", str(tokenizer), "-j2"]
    with start(*args) as process:
        try:
            wait_for(lambda: process.poll() is not None or len(list(tmp_path.rglob("*.done"))) == 3)
            assert process.poll() is None, process.stderr.read()
        finally:
            process.kill()
            process.communicate()  # The pipes close once the workers have gone too.
    assert not list(tmp_path.rglob("*.parquet"))
    os.remove("hold")
    os.remove("seen")
    write_tar(tmp_path / "in/in-03.tar", [("new.cls", b"99"), ("new.txt", b"a b c")])
    subprocess.run([*COMMAND, *args], check=True, capture_output=True)
    assert sorted((tmp_path / "seen").read_text().split()) == [f"{n:04d}" for n in range(10, 20)] + ["new"]
    expected = [(f"{n:04d}", 3, n) for n in range(30)] + [("new", 4, 99)]
    assert [tuple(row.values()) for row in rows(out)] == expected
    assert all(name.endswith(".parquet") for name in snapshot("out"))


@pytest.mark.parametrize("change", ["tokens", "function", "decodes"])
def test_changed_options_start_again(tmp_path, monkeypatch, tokenizer, change):
    def stop(progress):
        if progress.done > 10:
            raise KeyboardInterrupt

    module = write_files(tmp_path, {"edited.py": "def one(sample):\n    return {'n': 1}\n"}) / "edited.py"
    monkeypatch.syspath_prepend(tmp_path)
    source, options = write_dataset(tmp_path / "in"), {"tokens": tokenizer, "function": __import__("edited").one}
    with pytest.raises(KeyboardInterrupt):
        measure(source, tmp_path / "out", **options, progress=stop)
    if change == "tokens":
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?")).save(str(tokenizer))
    elif change == "function":
        module.write_text("def one(sample):\n    return {'n': 200}\n")
        del sys.modules["edited"]
        options["function"] = __import__("edited").one
    else:
        options["decodes"] = True
    with pytest.warns(sl.ShardlineWarning, match=f"differs from this one in: {change}. All is measured again"):
        measure(source, tmp_path / "out", **options)
    measure(source, tmp_path / "whole", **options)
    del sys.modules["edited"]
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "whole")


def test_neither_help_nor_measuring_imports_torch(tmp_path, tokenizer):
    shard = write_tar(tmp_path / "0.tar", [("a.jpg", picture(4, 4)), ("a.txt", b"a"), ("a.wav", sound("wav", 8, 8000))])
    args = ["measure", shard, tmp_path, "--size", "--duration", "--decodes", "--tokens", tokenizer]
    script = f"""
import sys
from shardline.cli import main
try:
    main(["measure", "--help"])
except SystemExit:
    assert "numpy" not in sys.modules
assert main({list(map(str, args))}) == 0 and "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--no-special-tokens" in done.stdout and rows(tmp_path / "0.parquet")[0]["decodes"]
