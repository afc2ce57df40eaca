"""The `except` clause that catches a failure on webdataset 1.0.2 catches it on the drop-in, and so does shardline's."""

import gzip
import io
import lzma
import pickle
import random
import tarfile
from functools import partial

import numpy as np
import pytest
import torch
from dropin_kit import NEW, real
from faulty_http import serve
from shardsets import jpeg, write_tar

import shardline as sl
import shardline.webdataset as ours

pytestmark = pytest.mark.filterwarnings("ignore:.*shardshuffle")


def whole(wds, url, **options):
    return list(wds.WebDataset([str(url)], **options))


def staged(wds, url, **options):
    streams = wds.tariterators.url_opener([{"url": str(url)}], **options)
    return list(wds.tariterators.group_by_keys(wds.tariterators.tar_file_expander(streams, **options), **options))


readers = pytest.mark.parametrize("read", [whole, staged])


def same_error(program, kind=sl.DataError):
    """Returns our error."""
    with pytest.raises(Exception) as theirs:
        program(real(NEW))
    with pytest.raises(theirs.type) as raised:
        program(ours)
    error, copy = raised.value, pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, kind) and type(copy) is type(error) and str(copy) == str(error)
    assert "text" in str(pickle.loads(pickle.dumps(type(error)))("text"))  # as a DataLoader rebuilds it
    return error


@pytest.fixture
def shard(tmp_path):
    write_tar(tmp_path / "s.tar", [(f"{key}.bin", random.Random(key).randbytes(20_000)) for key in "abc"])
    return tmp_path / "s.tar"


DAMAGE = {
    "cut": lambda data: data[:30_000],
    "cut in the first header": lambda data: data[:100],
    "empty": lambda data: b"",
    "a web page": lambda data: b"<html>" + b"sign in " * 200,
    "noise": lambda data: data[600:],
    "cut gzip": lambda data: gzip.compress(data)[:30_000],
    "bad gzip": lambda data: gzip.compress(data)[:10] + b"\xff" * 999,
    "cut xz": lambda data: lzma.compress(data, preset=0)[:30_000],
}


@readers
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard(read, damage, shard):
    shard.write_bytes(DAMAGE[damage](shard.read_bytes()))
    error = same_error(lambda wds: read(wds, shard))
    assert isinstance(error, tarfile.ReadError) and not isinstance(error, OSError) and "s.tar" in str(error)
    seen = []
    read(ours, shard, handler=seen.append)
    assert [type(each) for each in seen] == [type(error)]


@readers
def test_a_size_beyond_the_limits(read, shard):
    huge = tarfile.TarInfo("a.bin")
    huge.size = 7 << 30
    shard.write_bytes(huge.tobuf())
    assert isinstance(same_error(lambda wds: read(wds, shard)), tarfile.ReadError)


@readers
def test_a_field_twice(read, shard):
    write_tar(shard, [("a.txt", b"1"), ("a.txt", b"2")])
    assert not isinstance(same_error(lambda wds: read(wds, shard)), tarfile.ReadError)


@readers
@pytest.mark.parametrize("name", ["missing.tar", ".", "s.tar/inner.tar"])
def test_a_file_that_does_not_open(read, name, shard):
    error = same_error(lambda wds: read(wds, shard.parent / name), sl.ReadError if read is whole else OSError)
    assert not isinstance(error, tarfile.ReadError)


@readers
def test_a_failed_command_or_download(read, shard, monkeypatch):
    """Which of the two webdataset raises depends on when it sees the exit status."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve(shard.parent) as server:
        for url in ("pipe:exit 3", f"pipe:head -c 30000 {shard}; exit 3", f"{server.url}/missing.tar"):
            error = same_error(partial(read, url=url), sl.ReadError)
            assert isinstance(error, OSError) and isinstance(error, tarfile.ReadError)
    assert isinstance(error, sl.NotFoundError) and error.status == 404


def test_a_cached_download_that_is_no_tar(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(real(NEW).cache, "get_filetype", str)  # it asks the `file` program, which may be missing
    (tmp_path / "page.tar").write_bytes(b"<html>")
    (folder := tmp_path / "cache").mkdir()
    with serve(tmp_path) as server:
        same_error(lambda wds: whole(wds, f"{server.url}/page.tar", cache_dir=str(folder)))
        same_error(lambda wds: wds.cache.FileCache(str(folder)).get_file(f"{server.url}/page.tar"))
    assert not list(folder.rglob("page.tar"))


def test_a_cut_shard_in_a_worker(shard):
    shard.write_bytes(shard.read_bytes()[:30_000])
    items = iter(torch.utils.data.DataLoader(ours.WebDataset(str(shard)), num_workers=1))
    with pytest.raises(tarfile.ReadError, match=r"s\.tar, offset") as raised:
        list(items)
    assert isinstance(raised.value, sl.DataError)
    assert not list(items)  # which ends the worker: left to the garbage collector, that takes 5 s


FIELDS = {
    "cls": b"cat",
    "json": b'{"a": ',
    "txt": b"\xff",
    "npy": b"no array here",
    "mp": b"\x92\x01",
    "ten": b"no array here, or anywhere",
    "jpg": b"no image",
    "cut.jpg": jpeg(0, 64, 64)[:-200],
    "txt.gz": b"plain",
    "cut.gz": gzip.compress(b"text")[:-9],
    "bad.gz": gzip.compress(b"text")[:10] + b"\xff" * 20,
}


@pytest.mark.parametrize("field", FIELDS)
def test_a_field_that_does_not_decode(field):
    def causes(wds):
        with pytest.raises(wds.DecodingError) as raised:
            list(wds.FluidWrapper([{"__key__": "a", field: FIELDS[field]}]).decode("pil"))
        return raised.value.__cause__

    assert isinstance(causes(ours), type(causes(real(NEW))))


def upload(wds):
    with wds.gopen("pipe:cat >/dev/null; exit 3", "wb") as file:
        file.write(b"1")


MISTAKES = {
    "a missing field": (lambda wds: list(wds.to_tuple("jpg")([{"png": 1}])), sl.DataError),
    "a missing field to map": (lambda wds: list(wds.map_dict(jpg=str)([{"png": 1}])), KeyError),
    "other fields in a batch": (lambda wds: list(wds.batched(2)([{"a": 1}, {"b": 1}])), sl.DataError),
    "other lengths in a batch": (lambda wds: list(wds.batched(2)([(1,), (1, 2)])), sl.DataError),
    "other arrays in a batch": (lambda wds: list(wds.batched(2)([(np.ones(1),), (np.ones(2),)])), ValueError),
    "other tensors in a batch": (lambda wds: list(wds.batched(2)([(torch.ones(1),), (torch.ones(2),)])), RuntimeError),
    "uneven columns": (lambda wds: list(wds.unbatched()([{"a": [1], "b": [1, 2]}])), ValueError),
    "no shards": (lambda wds: wds.WebDataset([]), sl.UsageError),
    "an unset variable": (lambda wds: wds.WebDataset("${UNSET}.tar"), sl.UsageError),
    "an unknown scheme": (lambda wds: wds.gopen("unknown://a.tar").read(), sl.UsageError),
    "a failed upload": (upload, sl.ShardlineError),
    "no key": (lambda wds: wds.TarWriter(io.BytesIO()).write({"cls": 1}), sl.UsageError),
    "no encoder": (lambda wds: wds.TarWriter(io.BytesIO()).write({"__key__": "a", "xyz": [1]}), sl.UsageError),
    "no JSON": (lambda wds: wds.TarWriter(io.BytesIO()).write({"__key__": "a", "json": object()}), sl.UsageError),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_other_failures(name):
    same_error(*MISTAKES[name])
