import io
import os
import pickle
import random
import struct
import time
import warnings
import zipfile
import zlib

import fsspec
import numpy as np
import pytest
from faulty_http import serve

import shardline as sl
from shardline.sources.storage import Storage
from shardline.tools.packing.classes import classes

PETS = {
    f"{kind}/{n}.{'JPEG' if n % 2 else 'png'}": f"{kind} {n}".encode() * n for kind in ("cat", "dög") for n in range(12)
}


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def listing(root, files=PETS):
    (root / "list.csv").write_text("path,label\n" + "".join(f"{name},{name.split('/')[0]}\n" for name in files))
    return root / "list.csv"


def zipped(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def plain(samples):
    return [{name: value for name, value in sample.items() if name != "__url__"} for sample in samples]


def catalog(url, storage=None, **options):
    return sl.formats.named("files")(**options).open(storage or Storage(), url, None)


def values(opened):
    return [value for run in opened.read(0, np.arange(opened.counts[0])) for value in run.values]


@pytest.fixture
def pets(tmp_path):
    return write(tmp_path / "pets", PETS)


@pytest.mark.parametrize("form", ["classes", "stems", "listing", "zip"])
def test_the_samples_are_those_that_pack_stores(pets, tmp_path, form):
    source, options = pets, {"classes": ["dög", "cat", "emu"]}
    if form == "stems":
        files = {f"{n}.x.{ending}": f"{n}{ending}".encode() for n in range(5) for ending in ("jpg", "seg.png", "txt")}
        source, options = write(tmp_path / "stems", files), {"compound": ["seg.png"]}
    elif form == "listing":
        rows = "".join(f"{name};{name[:3]};about {n};{n}\n" for n, name in enumerate(PETS))
        source = write(tmp_path, {"list.csv": f"image;kind;caption;score\n{rows}".encode()}) / "list.csv"
        options = {"root": pets, "label_column": "kind"}
    elif form == "zip":
        source = zipped(tmp_path / "pets.zip", PETS)
    done = sl.tools.pack(source, tmp_path / "out", shuffle=False, workers=1, **options)
    samples = list(sl.files(source, **options))
    assert plain(samples) == plain(sl.shards(done.urls)) and len(samples) == (5 if form == "stems" else 24)
    assert {sample["__url__"] for sample in samples} == {str(source)}
    assert classes(source, **options) == done.classes
    assert catalog(source, **options).keys(0, np.arange(len(samples))) == [sample["__key__"] for sample in samples]


def test_the_same_files_are_the_same_data_wherever_they_lie(pets, tmp_path):
    expected, facts = plain(sl.files(pets)), catalog(pets).describe()
    for name, data in PETS.items():
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{name}", data)
    storage = Storage()
    bucket = catalog(f"memory://{tmp_path.name}", storage)
    assert storage.counters["requests"] == 3  # one for each folder
    fsspec_copy = plain(values(bucket)), bucket.describe()
    fsspec.filesystem("memory").rm(f"/{tmp_path.name}", recursive=True)
    assert fsspec_copy == (expected, facts)
    os.utime(pets / "cat/1.JPEG", (1, 1))
    listing(pets, sorted(PETS))
    zipped(pets / "pets.zip", {f"pets/{name}": data for name, data in PETS.items()})
    with serve(pets, reset=0.1, seed=1) as server:
        for url in (pets / "list.csv", pets / "pets.zip", f"{server.url}/list.csv", f"{server.url}/pets.zip"):
            with Storage() as storage:
                opened = pickle.loads(pickle.dumps(catalog(url, storage)))
                assert (plain(values(opened)), opened.describe()) == (expected, facts)
    assert catalog(pets / "pets.zip", classes=["dög", "cat"]).describe() != facts
    (pets / "cat/0.png").write_bytes(b"another")
    assert catalog(pets / "list.csv").describe() != facts


def test_labels_choose_and_weigh_samples_without_reading_them(tmp_path):
    write(tmp_path, {f"{kind}/{n}.txt": b"x" for kind, count in (("a", 95), ("b", 5)) for n in range(count)})
    chosen = sl.files(tmp_path).where(lambda columns: columns["cls"] == 1)
    assert sorted(sample["__key__"] for sample in chosen) == [f"b/{n}" for n in range(5)]
    drawn = [int(sample["cls"]) for sample in sl.files(tmp_path, seed=0).weighted("cls", balance=True)]
    assert 0.3 < np.mean(drawn) < 0.7


def test_a_shuffle_mixes_the_classes_fully(tmp_path):
    write(tmp_path, {f"{kind}/{n}.txt": b"x" for kind in "abcd" for n in range(50)})
    labels = [sample["cls"] for sample in sl.files(tmp_path, seed=0).shuffle(2)]
    assert len(labels) == 200 and sum(map(bytes.__ne__, labels, labels[1:])) > 125


@pytest.mark.parametrize("remote", [False, True])
def test_a_file_that_has_vanished_or_changed_costs_only_its_sample(pets, remote):
    with serve(pets) as server, Storage() as storage:
        opened = catalog(f"{server.url}/{listing(pets).name}" if remote else listing(pets), storage)
        before = values(opened)
        (pets / "cat/2.png").unlink()
        (pets / "cat/4.png").write_bytes(b"longer" * 50)
        (pets / "cat/6.png").write_bytes(b"CAT 6" * 6)
        os.utime(pets / "cat/6.png", (5, 5))
        after = values(opened)
    lost = {row: str(value) for row, value in enumerate(after) if isinstance(value, sl.DataError)}
    assert list(lost) == [2, 4, 6] and all(f"cat/{row}.png" in message for row, message in lost.items())
    assert [value for row, value in enumerate(after) if row not in lost] == before[:2] + before[3:7:2] + before[7:]


def test_a_listing_may_name_missing_files_but_not_only_those(pets, tmp_path):
    source = listing(pets, [*PETS, "cat/gone.jpg"])
    with pytest.raises(sl.DataError, match=r"gone\.jpg"):
        list(sl.files(source))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sl.ShardlineWarning)
        assert len(list(sl.files(source, on_error="skip"))) == len(PETS)
    with pytest.raises(sl.DataError, match="root="):
        catalog(source, root=tmp_path)
    with pytest.raises(sl.UsageError, match="one folder"):
        catalog([pets, pets])


@pytest.mark.slow
def test_remote_files_come_many_at_once_and_then_from_the_cache(tmp_path):
    files = {f"a/{n}.bin": bytes([n]) * (700_000 if n == 1 else n + 1) for n in range(100)}
    source = listing(write(tmp_path / "in", files | {"a/e\u0301.bin": b"accent"}), [*files, "a/é.bin"])
    with serve(tmp_path / "in", latency=0.05) as server:
        pipeline, start = sl.files(source, root=server.url), time.monotonic()
        assert [sample["bin"] for sample in pipeline] == [*files.values(), b"accent"]
        assert time.monotonic() - start < 101 * 0.05 / 2 and server.requests < 125
    with serve(tmp_path / "in") as server:
        first = plain(sl.files(source, root=server.url, cache=tmp_path / "cache"))
        sent = server.bytes_sent
        assert plain(sl.files(source, root=server.url, cache=tmp_path / "cache")) == first
        assert server.bytes_sent == sent


@pytest.mark.parametrize("form", ["folder", "zip", "listing"])
def test_a_file_over_the_limit_is_refused(pets, tmp_path, form):
    with serve(pets) as server, Storage(limits=sl.Limits(member_bytes=65)) as storage:
        source = {"folder": pets, "zip": zipped(tmp_path / "a.zip", PETS), "listing": f"{server.url}/list.csv"}[form]
        if form == "listing":
            listing(pets)
        errors = [value for value in values(catalog(source, storage)) if isinstance(value, sl.DataError)]
    assert len(errors) == sum(len(data) > 65 for data in PETS.values()) and "member_bytes" in str(errors[0])


class Spelled(zipfile.ZipInfo):
    """A name in given bytes, without the flag for UTF-8."""

    def _encodeFilenameFlags(self):
        return self.filename.encode("latin-1"), self.flag_bits


class Unseekable(io.BytesIO):
    def seek(self, *_):
        raise OSError


def test_zips_of_macos_and_windows(tmp_path):
    def make(name, entries):
        file = Unseekable()  # Sizes then follow the data, as Finder has them.
        with zipfile.ZipFile(file, "w") as archive:
            for spelled, extra in entries:
                info = Spelled(spelled.decode("latin-1"))
                info.compress_type, info.extra = zipfile.ZIP_DEFLATED, extra
                with archive.open(info, "w", force_zip64=name == "mac.zip") as member:
                    member.write(b"" if spelled.endswith(b"/") else b"data")
        return write(tmp_path, {name: file.getvalue()}) / name

    names = ["x/", "x/e\u0301/", "x/e\u0301/1.jpg", "x/я/1.jpg", "x/.DS_Store", "__MACOSX/x/я/._1.jpg"]
    mac = make("mac.zip", [(name.encode(), b"") for name in names])
    legacy = "я\\1.jpg".encode("cp866")
    path = struct.pack("<BI", 1, zlib.crc32(legacy)) + "я/1.jpg".encode()
    entries = [("é\\1.jpg".encode("cp437"), b""), (legacy, struct.pack("<HH", 0x7075, len(path)) + path)]
    windows = make("WIN.ZIP", [*entries, ("é\\Thumbs.db".encode("cp437"), b"")])
    for source in (mac, windows):
        assert classes(source) == ["é", "я"]
        assert [(sample["jpg"], sample["cls"]) for sample in sl.files(source)] == [(b"data", b"0"), (b"data", b"1")]
    assert [sample["__key__"] for sample in sl.files(mac, root="x/é")] == ["1"]
    with pytest.raises(sl.UsageError, match="no folder 'y'"):
        catalog(mac, root="y")


def test_zip64_and_offsets_that_wrap_round(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        large = zipped(tmp_path / "large.zip", PETS, zipfile.ZIP_STORED)
    small = zipped(tmp_path / "small.zip", PETS)
    assert b"PK\x06\x06" in large.read_bytes() and plain(sl.files(large)) == plain(sl.files(small))
    data = small.read_bytes()
    with zipfile.ZipFile(small) as archive:
        cut = archive.infolist()[5].header_offset
    data = bytearray(data)
    struct.pack_into("<I", data, data.rindex(b"cat/4.png") - 26, (1 << 32) - 1 - 100)  # as if that member were huge
    with open(tmp_path / "wrapped.zip", "wb") as file:
        file.write(data[:cut])
        file.seek(1 << 32, os.SEEK_CUR)
        file.write(data[cut:])
    opened = catalog(tmp_path / "wrapped.zip")
    rows = np.array([row for row, key in enumerate(opened.keys(0, np.arange(24))) if key != "cat/4"])
    found = plain(value for run in opened.read(0, rows) for value in run.values)
    assert found == [sample for sample in plain(sl.files(small)) if sample["__key__"] != "cat/4"]


def test_a_zip_that_cannot_be_read_says_why(tmp_path):
    data = zipped(tmp_path / "a.zip", PETS, zipfile.ZIP_STORED).read_bytes()
    flags = data.index(b"PK\x01\x02") + 8
    cases = {
        "cut short": data[:-30],
        "encrypted": data[:flags] + b"\1" + data[flags + 1 :],
        "Deflate64": data[: flags + 2] + b"\x09" + data[flags + 3 :],
        "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    }
    for cause, bad in cases.items():
        with pytest.raises(sl.DataError, match=f"bad.zip.*{cause}"):
            catalog(write(tmp_path, {"bad.zip": bad}) / "bad.zip")
    flipped = values(catalog(write(tmp_path, {"bad.zip": data.replace(b"cat 3", b"cat 4", 1)}) / "bad.zip"))
    (error,) = [value for value in flipped if isinstance(value, sl.DataError)]
    assert "bad.zip, cat/3.JPEG, at byte" in str(error) and "CRC" in str(error)


@pytest.mark.filterwarnings("error::shardline.ShardlineWarning")
def test_a_damaged_zip_never_gives_wrong_or_fewer_samples_in_silence(tmp_path):
    files = {f"{kind}/{n}.txt": f"{kind} {n}".encode() * 9 for kind in "ab" for n in range(3)}
    data, rng, noticed = zipped(tmp_path / "a.zip", files).read_bytes(), random.Random(0), 0
    for _ in range(400):
        bad = bytearray(data)
        bad[rng.randrange(len(bad))] ^= rng.choice([1, 2, 8, 16, 128, 255])
        try:
            found = values(catalog(write(tmp_path, {"bad.zip": bad}) / "bad.zip"))
        except (sl.DataError, sl.ShardlineWarning):
            noticed += 1
            continue
        sound = [value for value in found if not isinstance(value, sl.DataError)]
        assert len(found) == len(files) and all(value["txt"] == files[value["__key__"] + ".txt"] for value in sound)
        noticed += len(sound) < len(found)
    assert noticed > 150


@pytest.mark.slow
@pytest.mark.parametrize("form", ["folder", "list.csv"])
def test_the_contract(pets, form):
    if form != "folder":
        listing(pets)
    with serve(pets) as server:
        url = pets if form == "folder" else f"{server.url}/{form}"
        sl.testing.check(lambda **options: sl.files(url, **options).shuffle(4).to_tuple("__key__", "cls"))


def test_a_state_resumes_on_a_copy_but_not_on_other_files(pets, tmp_path):
    def make(url):
        return sl.files(url, seed=3).shuffle(4).to_tuple("__key__")

    whole, pipeline = list(make(pets)), make(pets)
    samples = iter(pipeline)
    first, state = [next(samples) for _ in range(5)], pipeline.state_dict()
    pipeline.close()
    resumed = make(zipped(tmp_path / "copy.zip", PETS))
    resumed.load_state_dict(state)
    assert first + list(resumed) == whole
    with pytest.raises(sl.StateError):
        other = make(write(pets, {"cat/new.png": b"x"}))
        other.load_state_dict(state)
        list(other)
