"""Decoding, writing and opening give on the drop-in what they give on webdataset."""

import gzip
import io
import json
import os
import pickle
import sys
import tarfile

import msgpack
import numpy as np
import pytest
import torch
from dropin_kit import BOTH, NEW, OLD, agree, cases, real, write_shards
from faulty_http import serve
from PIL import Image

import shardline.webdataset as ours

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
ARRAYS = [np.arange(6, dtype=np.int32).reshape(2, 3), np.ones(70, np.float16), np.zeros((0, 2))]
both = pytest.mark.parametrize("version", BOTH)


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def picture(kind, mode="RGB", **options):
    return saved(lambda file: Image.fromarray(PIXELS).convert(mode).save(file, kind, **options))


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return picture("JPEG", exif=exif)


@both
@pytest.mark.parametrize("spec", real(NEW).autodecode.imagespecs)
def test_image_specs(version, spec):
    sample = {
        "__key__": "a",
        **{f"{mode.lower()}.png": picture("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")},
        **{f"{mode.lower()}.jpg": picture("JPEG", mode) for mode in ("RGB", "L", "CMYK")},
        **{name: picture(name) for name in ("webp", "tiff", "bmp", "gif", "ppm", "tga", "pcx", "sgi")},
        "jp2": picture("JPEG2000"),
        "turned.jpeg": turned(),
        "misnamed.jpg": picture("PNG"),
    }
    agree(version, lambda wds: wds.decode(spec)(iter([sample])))


FIELDS = {
    "__key__": "a",
    "__note__": b"bytes",
    **dict.fromkeys(("txt", "text", "transcript"), "\ufeffé\r\n".encode()),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id", "class", "count"), b" -12\n"),
    **dict.fromkeys(("json", "jsn"), json.dumps({"a": [1, 2.5, None, 10**30, float("inf")], "é": "\ud800"}).encode()),
    **dict.fromkeys(("mp", "msg", "msgpack"), msgpack.packb({"a": [1, b"b"]})),
    **dict.fromkeys(("ten", "tb"), bytes(real(NEW).tenbin.encode_buffer(ARRAYS))),
    "null.json": b"null",
    "empty.txt": b"",
    "npy": saved(lambda file: np.save(file, PIXELS)),
    "npz": saved(lambda file: np.savez(file, a=PIXELS)),
    "pth": saved(lambda file: torch.save({"a": torch.arange(3)}, file)),
    "json.gz": gzip.compress(b"[1]"),
    "bin.gz": gzip.compress(b"abc"),
    "seg.png": picture("PNG"),
    "png": picture("PNG"),
    "unknown": b"\xff",
}


def decoded(wds, *args, **options):
    return wds.FluidWrapper([dict(FIELDS)]).decode(*args, **options)


def chained(wds):
    def relabel(key, data):
        return wds.Continue(".txt", data[::-1]) if key == ".cls" else None

    return wds.Decoder([relabel, wds.imagehandler("l8", ["png"])], pre=[wds.gzfilter])(dict(FIELDS))


def failure(wds):
    with pytest.raises(wds.DecodingError) as raised:
        wds.Decoder([])({"__key__": "a", "__url__": "b.tar", "cls": b"cat"})
    return [raised.value.key, raised.value.url, raised.value.k, raised.value.sample]


def tenbin(wds):
    stream, labels = io.BytesIO(), ["a", "", "eight_ch"]
    wds.tenbin.write(stream, ARRAYS, labels)
    data = stream.getvalue()
    return [
        data,
        bytes(wds.tenbin.encode_buffer(ARRAYS)),
        wds.tenbin.decode_buffer(data, infos=True),
        wds.tenbin.read(io.BytesIO(data), n=2),
    ]


DECODING = {
    "default": decoded,
    "only": lambda wds: [decoded(wds, "pil", only="png cls"), decoded(wds, only=["json"])],
    "partial": lambda wds: decoded(wds, only="cls").decode("rgb", partial=True, only="cls png"),
    "no-defaults": lambda wds: decoded(wds, "pil", pre=[], post=[]),
    "handle_extension": lambda wds: decoded(wds, wds.handle_extension("SEG.png unknown .txt bin", len), "rgb8"),
    "chained": chained,
    "torch": lambda wds: wds.torch_loads(wds.torch_dumps([torch.eye(2), "a"])),
    "numpy": lambda wds: wds.numpy_dumps(PIXELS),
    "tenbin": tenbin,
    "other-fields": lambda wds: [wds.torch_audio(".txt", b"a"), wds.torch_video(".txt", b"a")],
}


@cases(DECODING, new={"failure": failure})
def test_decoding(version, program):
    agree(version, program)


@both
def test_pickles_once_allowed(version, monkeypatch):
    monkeypatch.setenv("WDS_ALLOW_PICKLE", "1")
    sample = dict.fromkeys(("pyd", "pickle"), pickle.dumps(range(3)))
    agree(version, lambda wds: [wds.Decoder([])(sample), wds.xdecode()(iter([{"pyd": sample["pyd"]}]))])


VALUES = {
    "txt": "é",
    "html": "<p>",
    "cls": 7,
    "index": np.int64(3),
    "json": {"a": [1, None, 2.5], "é": True},
    "text.json": '"text"',
    "npy": PIXELS,
    "npz": {"a": PIXELS},
    "pth": torch.arange(4),
    "pyd": {1, 2},
    "mp": {"a": [1]},
    "ten": ARRAYS,
    "one.ten": ARRAYS[0],
    "jpg": PIXELS,
    "img": PIXELS,
    "png": Image.fromarray(PIXELS),
    "float.png": PIXELS / 255,
    "grey.png": PIXELS[..., 0],
    "ppm": PIXELS,
    "bin": b"\0\1",
    "json.gz": [1, 2],
    "bin.gz": gzip.compress(b"gzip already", mtime=0),
    "_note": "metadata",
}


def headers(path, *names):
    with tarfile.open(path) as tar:
        return [[getattr(member, name) for name in ("name", *names)] for member in tar]


@both
@pytest.mark.parametrize(
    ("name", "options"),
    [("a.tar", {}), ("a.tgz", {}), ("a.tar.gz", {}), ("a.tar", {"compress": True}), ("a.tar", {"keep_meta": True})],
)
def test_webdataset_reads_the_same_from_either_writer(version, name, options, tmp_path):
    def program(wds):
        with wds.TarWriter(str(path := tmp_path / name), **options) as writer:
            for key in ("a", "v1.0/é", "long" * 40):
                writer.write({"__key__": key, **VALUES})
        samples = (
            real(NEW).WebDataset(str(path), shardshuffle=False).decode("rgb8", real(NEW).handle_extension("img", bytes))
        )
        return [list(samples), headers(path), path.read_bytes()[:2] == b"\x1f\x8b"]

    agree(version, program)


@both
def test_a_writers_options(version, tmp_path):
    def program(wds):
        options = {"user": "u", "group": "g", "mode": 0o640, "mtime": 5, "format": "USTAR_FORMAT"}
        with open(path := tmp_path / "a.tar", "wb") as file:
            with wds.TarWriter(file, encoder={"rev": lambda value: bytes(value[::-1])}, **options) as writer:
                size = writer.write({"__key__": "a", "rev": [1, 2], "txt": "abc"})
            left_open = not file.closed
        return [size, left_open, headers(path, "uname", "gname", "mode", "mtime"), list(wds.WebDataset(str(path)))]

    agree(version, program)


@both
@pytest.mark.parametrize("options", [{"maxcount": 3}, {"maxsize": 25, "start_shard": 4}, {"encoder": False}])
def test_shard_writer(version, options, tmp_path):
    def program(wds):
        (folder := tmp_path / wds.__name__).mkdir()
        done = []
        with wds.ShardWriter(f"{folder}/%02d.tar", post=done.append, verbose=0, **options) as writer:
            for number in range(8):
                writer.write({"__key__": str(number), "bin": bytes(10)})
        return [writer.total, [(os.path.basename(path), headers(path, "size")) for path in done]]

    agree(version, program)


@both
def test_ten_files(version, tmp_path):
    def program(wds):
        wds.tenbin.save(path := f"{tmp_path}/a.ten", *ARRAYS)
        return [(tmp_path / "a.ten").read_bytes(), wds.tenbin.load(path)]

    agree(version, program)


@both
@pytest.mark.parametrize(
    ("write", "read"), [("{}", "{}"), ("file://{}", "file:{}"), ("pipe:gzip > {}", "pipe:gzip -d < {}")]
)
def test_gopen(version, write, read, tmp_path):
    def program(wds):
        path = tmp_path / wds.__name__
        with wds.gopen(write.format(path), "wb") as file:
            file.write(b"some bytes")
        with wds.gopen(read.format(path)) as file:
            return [file.read(4), file.read()]

    agree(version, program)


@both
def test_schemes_that_belong_to_programs(version, tmp_path, monkeypatch):
    for name in ("gsutil", "ais"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    agree(version, lambda wds: [wds.gopen(url).read() for url in ("gs://bucket/a.tar", "ais://bucket/a.tar")])


@both
def test_own_schemes_rewriting_and_stdin(version, tmp_path, monkeypatch):
    write_shards(tmp_path)

    def program(wds):
        def by_command(url, mode, bufsize):
            pipe = sys.modules[wds.gopen.__module__].Pipe
            return pipe(f"cat {tmp_path}/{url[4:]}", mode=mode, shell=True, bufsize=bufsize)

        monkeypatch.setitem(wds.gopen_schemes, "mem", lambda url, *_: io.BytesIO((tmp_path / url[4:]).read_bytes()))
        monkeypatch.setitem(wds.gopen_schemes, "cmd", by_command)
        urls = ["mem:s-0.tar", "cmd:s-1.tar", "old:s-3.tar"]
        with open(tmp_path / "s-2.tar") as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            return [list(wds.WebDataset(urls)), wds.gopen("-").read()]

    monkeypatch.setenv("GOPEN_REWRITE", f"other:=x;old:={tmp_path}/")
    agree(version, program)


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "served").mkdir()
    write_shards(tmp_path / "served")
    with serve(tmp_path / "served") as server:
        yield f"{server.url}/s-{{0..3}}.tar", server


@both
def test_http(version, served):
    urls, server = served
    agree(version, lambda wds: [wds.WebDataset(urls), wds.gopen(f"{server.url}/s-1.tar").read()])


CACHED = {"argument": lambda wds, urls, folder: wds.WebDataset(urls, cache_dir=folder)}
CACHED_NEW = {
    "FileCache": lambda wds, urls, folder: wds.DataPipeline(
        wds.SimpleShardList(urls),
        wds.cache.FileCache(folder),
        wds.tariterators.tar_file_expander,
        wds.tariterators.group_by_keys,
    )
}
CACHED_OLD = {
    "stage": lambda wds, urls, folder: wds.DataPipeline(
        wds.SimpleShardList(urls), wds.cached_tarfile_to_samples(cache_dir=folder)
    )
}


@cases(CACHED, CACHED_NEW, CACHED_OLD)
def test_the_second_pass_comes_from_the_cache(version, program, served, tmp_path, monkeypatch):
    urls, server = served

    def two_passes(wds):
        (folder := tmp_path / wds.__name__).mkdir()
        dataset = program(wds, urls, str(folder))
        first, sent = list(dataset), server.bytes_sent
        return [first, list(dataset), server.bytes_sent - sent]

    if version == OLD:  # it asks the `file` program, which a machine may lack
        monkeypatch.setattr(real(OLD).cache, "get_filetype", lambda _: "tar archive")
    agree(version, two_passes)


@both
def test_pipe_cleaner(version, monkeypatch):
    monkeypatch.setenv("ALLOW_OBSOLETE", "1")
    agree(version, lambda wds: [wds.pipe_cleaner(url) for url in ("a.tar", "pipe:cat a", "pipe:get s3://b/a.tar -")])


@cases(
    {},
    new={"class": lambda wds, folder: wds.LRUCleanup(folder, 25, os.path.getmtime).cleanup()},
    old={"function": lambda wds, folder: wds.lru_cleanup(folder, 25, os.path.getmtime)},
)
def test_cleaning_a_folder_on_request(version, program, tmp_path):
    def left(wds):
        for name, age in zip("abcd", (3, 1, 4, 2)):
            (tmp_path / name).write_bytes(bytes(10))
            os.utime(tmp_path / name, (age, age))
        program(wds, str(tmp_path))
        return sorted(os.listdir(tmp_path))

    agree(version, left)
    assert left(ours) == ["a", "c"]
