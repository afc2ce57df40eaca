"""The functions and classes that only the submodules offer give what they give on webdataset 1.0.2."""

import gzip
import importlib
import io
import json
import multiprocessing
import os
import pickle
import random
import re
import subprocess
from itertools import count, islice
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
from dropin_kit import NEW, SIZES, agree, keys, real, write_shards
from faulty_http import serve
from shardsets import write_tar

import shardline as sl
import shardline.webdataset as ours

ARRAYS = [np.arange(6, dtype="f4").reshape(2, 3), np.arange(70, dtype="u1")]
URLS = ["a.tar", "/d/e/a.tar", "file:///d/a.tar", "s3://b/d/a.tar", "https://u:pw@h/d/a.tar?sig=1", "pipe:cat d/a.tar"]
URLS += ["hf://datasets/o/n@v1/a.tar", "other://" + "d/" * 99 + "a.tar"]


def gopen_of(wds):
    """The function `gopen` hides the module."""
    return importlib.import_module(wds.__name__ + ".gopen")


def chunks(ten):
    for content in (b"abc", ARRAYS[0]):
        ten.write_chunk(file := io.BytesIO(), content)
        yield file.getvalue()
        file.seek(0)
        yield [ten.read_chunk(file), ten.read_chunk(file)]
    data = bytes(ten.encode_chunks(map_list(memoryview, [b"abc", bytes(64)])))
    yield [data, ten.decode_chunks(data)]


def map_list(function, items):
    return [function(item) for item in items]


def sized(wds):
    (dataset := wds.DataPipeline([[1]])).size = 7
    return len(wds.pipeline.add_length_method(dataset))


def subclassed(wds):
    class Mine(wds.WebDataset):
        def update_cache_info(self, args):
            super().update_cache_info(args)
            self.seen = [args.cache_dir, int(args.cache_size), args.mode, args.shardshuffle]

        def create_url_iterator(self, args):
            args.urls = args.urls.upper()
            super().create_url_iterator(args)

    dataset = Mine("s-{0..1}.tar", shardshuffle=False)
    return [dataset.seen, list(dataset.stage(0))]


def specified(wds):
    shards = wds.MultiShardSample({"datasets": [{"shards": "x.tar"}]})
    shards.parse_spec({"datasets": [{"shards": "{a,b}.tar", "choose": 1}, {"name": "n", "shards": "c", "resample": 2}]})
    return [vars(source) for source in [*shards.sources, wds.shardlists.MSSource()]]


def piped(wds):
    gopen = gopen_of(wds)
    with gopen.Pipe(["echo", "a b"], mode="rb") as pipe:
        first = pipe.read(1)
        pipe.check_status()
        pipe.wait_for_child()
        found = [first, pipe.read(), gopen.set_options(pipe, timeout=9), gopen.set_options(io.BytesIO())]
    with wds.gopen("pipe:true") as pipe:
        return [*found, isinstance(pipe, gopen.Pipe)]


PROGRAMS = {
    "cache names": lambda wds: [wds.cache.url_to_cache_name(url, ndir) for url in URLS for ndir in (0, 1, 9)],
    "islocal": lambda wds: map_list(wds.cache.islocal, URLS),
    "cache defaults": lambda wds: [wds.cache.default_cache_dir, wds.cache.default_cache_size, wds.cache.verbose_cache],
    "extensions": lambda wds: [
        wds.autodecode.call_extension_handler(key, b"1", int, ["seg.png", "jpg"])
        for key in ("a.JPG", "jpg", "a.xjpg", ".seg.png", "png")
    ],
    "loads": lambda wds: [
        wds.autodecode.unpickle_loads(pickle.dumps({1})),
        wds.autodecode.tenbin_loads(data=bytes(wds.writer.tenbin_dumps(ARRAYS[0]))),
        wds.filters.decode_pickle(io.BytesIO(pickle.dumps({1}))),
        wds.filters.decode_text(io.BytesIO("é".encode())),
        wds.filters.decode_bin(io.BytesIO(b"1")),
    ],
    "currying": lambda wds: [
        wds.filters.RestCurried(islice)(2)("abc"),
        isinstance(wds.map, wds.filters.RestCurried),
        wds.filters.compose2(abs, str)(-1),
        wds.FluidWrapper([-1]).map(f=abs),
    ],
    "specs": lambda wds: map_list(wds.filters.parse_field_spec, ["jpg;png cls", ["a;b", "c"]]),
    "columns": lambda wds: [
        wds.filters.combine_values(column, *flags)
        for column in ([1, 2], ["a"], [np.ones(2)] * 2, [torch.ones(2)] * 2)
        for flags in ((), (False, True), (True, False))
    ],
    "rows": lambda wds: [wds.filters.tuple2dict("ab"), wds.filters.tuple2dict({1: 2}), wds.filters.dict2tuple({0: 5})],
    "decoders": lambda wds: [
        wds.filters.find_decoder([], "__key__")(1),
        *(
            wds.filters.find_decoder([("*.txt", 1), ("a.*", 2), ("c?", 3)], name)
            for name in ("txt", "d/A.txt", "b.txt", "cx", "png")
        ),
    ],
    "check_empty": lambda wds: wds.compat.check_empty(source=iter("ab")),
    "add_length_method": sized,
    "a subclass of WebDataset": subclassed,
    "a specification": specified,
    "Pipe": piped,
    "TorchTensor": lambda wds: [wds.pytorch.TorchTensor is torch.Tensor],
    "variables": lambda wds: [
        wds.shardlists.envsubst("${D}/${D}"),
        wds.shardlists.envlookup(re.match("(D)", "D")),
        wds.shardlists.expand("~/$WDS_D"),
    ],
    "sources": lambda wds: [
        wds.shardlists.expand_source(s, max_urls=2) for s in ("{1..3}", [*"abc"], map(str, count()))
    ],
    "claims": lambda wds: [
        map_list(wds.shardlists.without_last_extension, ["a.tar._1_", "a"]),
        map_list(wds.shardlists.get_pid_from_filename, ["a.tar._12_", "a.tar._done_", "a.tar"]),
        wds.shardlists.check_pid_is_running(os.getpid()),
    ],
    "shardlist": lambda wds: [
        wds.tariterators.shardlist("{1..3}"),
        wds.tariterators.shardlist([*"abcd"], shuffle=True),
    ],
    "ten: words": lambda wds: [
        [wds.tenbin.magic, wds.tenbin.magic_str, wds.tenbin.magic_bytes],
        [wds.tenbin.long_to_short["float16"], sorted(wds.tenbin.short_to_long)],
        [wds.tenbin.str64("ab"), wds.tenbin.unstr64(25185), wds.tenbin.roundup(65), wds.tenbin.roundup(6, 3)],
        [[wds.tenbin.bytelen(each), bytes(wds.tenbin.bytedata(each))] for each in (b"abc", *ARRAYS)],
        [wds.tenbin.check_infos(1, ["a"], wanted) for wanted in (None, False, True)],
        wds.tenbin.check_acceptable_input_type(ARRAYS, True),
    ],
    "ten: lists": lambda wds: [
        bytes(header := wds.tenbin.encode_header(ARRAYS[0], "label")),
        [np.array(wds.tenbin.decode_header(header)[0]), *map(str, wds.tenbin.decode_header(header)[1:])],
        map_list(bytes, parts := wds.tenbin.encode_list(ARRAYS, ["a", "b"])),
        wds.tenbin.decode_list(parts, infos=True),
    ],
    "ten: chunks": lambda wds: chunks(wds.tenbin),
    "utils": lambda wds: [
        sorted(wds.utils.glob_with_braces(f"{Path(__file__).parent}/{{their,dropin}}_*.py")),
        [wds.utils.fnmatch_with_braces(name, "*.{tar,tgz}") for name in ("a.tgz", "a.zip")],
        map_list(wds.utils.is_iterable, ["a", b"a", 1, [], {}, iter("")]),
        wds.utils.repeatedly0([1, 2, 3], 2, 2),
        wds.utils.compute_sample_weights([(10, 0.5), (40, 1)]),
        [wds.utils.lookup_sym("pick", ["os", ".filters"]) is wds.filters.pick, wds.utils.lookup_sym("pick", ["os"])],
    ],
    "dumps": lambda wds: [
        map_list(wds.writer.bytestr, [b"a", "b", 1.5]),
        msgpack.unpackb(wds.writer.mp_dumps({"a": [1]})),
        dict(np.load(io.BytesIO(wds.writer.numpy_npz_dumps({"a": ARRAYS[0]})))),
        bytes(wds.writer.tenbin_dumps(ARRAYS)),
    ],
    "encoders": lambda wds: [
        [sorted(handlers := wds.writer.make_handlers()), sorted(wds.writer.default_handlers)],
        [handlers["html"]("é"), handlers["cls"](1), json.loads(handlers["jsn"]([1])), pickle.loads(handlers["pyd"](1))],
        gzip.decompress(wds.writer.encode_based_on_extension1(1, "a.cls.gz", handlers)),
        wds.writer.encode_based_on_extension1("a", "__key__", handlers),
    ],
    "tarmode": lambda wds: [
        *map(wds.TarWriter.tarmode, ["a.tar", "a.tgz", "a.tar.bz2", "a.tar.xz", io.BytesIO()]),
        *(wds.TarWriter.tarmode("a.tar", compress) for compress in (False, True, "gz", "bz2", "xz")),
    ],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_same_result(name, monkeypatch):
    for variable in ("WDS_ALLOW_PICKLE", "ALLOW_OBSOLETE", "WDS_D"):
        monkeypatch.setenv(variable, "1")
    agree(NEW, PROGRAMS[name])


@pytest.fixture(params=["theirs", "ours"])
def wds(request):
    return ours if request.param == "ours" else real(NEW)


def test_marks(wds, monkeypatch):
    for mark in (wds.utils.deprecated, wds.utils.deprecated("why")):
        with pytest.warns(DeprecationWarning, match="abs"):
            assert mark(abs)(-1) == 1
    old = wds.utils.obsolete(reason="why")(abs)
    with pytest.raises(wds.utils.ObsoleteException, match="why"):
        old(-1)
    monkeypatch.setenv("ALLOW_OBSOLETE", "1")
    assert old(-1) == wds.utils.obsolete(abs)(-1) == 1


def test_what_raises(wds):
    with pytest.raises(NotImplementedError):
        wds.PipelineStage().invoke([])
    with pytest.raises(ValueError, match="x:a"):
        gopen_of(wds).gopen_error("x:a")
    for mode in ("rb", "wb"):
        with pytest.raises(OSError, match="3"), gopen_of(wds).Pipe("exit 3", mode=mode, shell=True) as pipe:
            pipe.wait_for_child()


def test_settings_in_modules(wds, tmp_path, monkeypatch, capsys):
    write_tar(path := f"{tmp_path}/a.tar", [("x.a.y", b""), ("k.txt", b"")])
    for name, value in {"trace": True, "meta_prefix": "x", "meta_suffix": "y"}.items():
        monkeypatch.setattr(wds.tariterators, name, value)
    monkeypatch.setitem(gopen_of(wds).info, "job", 7)
    monkeypatch.setenv("GOPEN_VERBOSE", "1")
    members = wds.tariterators.tar_file_expander(wds.tariterators.url_opener([{"url": path}]))
    assert keys(wds.tariterators.group_by_keys(members)) == ["k"]
    printed = capsys.readouterr()
    assert printed.out.startswith("k txt") and "{'job': 7}" in printed.err
    monkeypatch.setattr(wds.cache, "default_cache_dir", "elsewhere")
    assert wds.cache.FileCache().cache_dir == "elsewhere"


def test_file_types(tmp_path):
    write_tar(tmp_path / "tar", [("a.txt", b"")])
    (tmp_path / "gzip").write_bytes(gzip.compress(b"a"))
    (tmp_path / "empty").touch()
    paths = map_list(str, tmp_path.iterdir())
    agree(NEW, lambda wds: [map_list(f, paths) for f in (wds.cache.magic_filetype, wds.cache.check_tar_format)])
    assert "tar archive" in ours.cache.get_filetype(f"{tmp_path}/tar")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("train", "val"):
        (tmp_path / name).mkdir()
        write_tar(tmp_path / name / "0.tar", [(f"{name}.txt", b"")])
    with serve(tmp_path) as server:
        yield server


def test_whole_files(wds, server, tmp_path):
    url, data = f"{server.url}/val/0.tar", (tmp_path / "val/0.tar").read_bytes()
    wds.cache.download(url, f"{tmp_path}/copy")
    cache = wds.cache.FileCache(f"{tmp_path}/cache")
    path, sent = Path(cache.get_file(url)), server.bytes_sent
    assert path.name == "0.tar" and path.read_bytes() == (tmp_path / "copy").read_bytes() == data
    assert cache.get_file(url) == str(path) and server.bytes_sent - sent <= 1
    assert cache.get_file(f"{tmp_path}/copy") == f"{tmp_path}/copy"


def test_a_whole_file_is_never_another_or_an_old_one(server, tmp_path):
    def read(name):
        return keys(ours.WebDataset(cache.get_file(f"{server.url}/{name}/0.tar?token=hunter2")))

    (folder := tmp_path / "cache").mkdir()
    (folder / "mine").write_bytes(b"1")
    cache = ours.cache.FileCache(folder, cache_size=1, cache_cleanup_interval=0, url_to_name=lambda url: url)
    assert [read("train"), read("val")] == [["train"], ["val"]]
    write_tar(tmp_path / "val/0.tar", [("new.txt", bytes(20_000))])
    assert read("val") == ["new"]
    assert len([path for path in folder.rglob("*") if path.is_file()]) == 2 and (folder / "mine").exists()
    assert not list(folder.rglob("*hunter2*"))


def test_a_failed_download_leaves_no_file(tmp_path):
    with pytest.raises(OSError, match="status 3"):
        ours.cache.download("pipe:echo half; exit 3", f"{tmp_path}/a.tar")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "form", ["pipe:get -H 'Key: {}' a.tar", "pipe:get https://h/a.tar?k={}", "other://u:{}@h/a.tar", "other://h/a?k={}"]
)
def test_a_cache_name_has_no_credential_and_still_tells_urls_apart(form):
    first, second = (ours.cache.url_to_cache_name(form.format(secret), 9) for secret in ("hunter2", "hunter3"))
    assert "hunter" not in first and "/" not in first and first != second


@pytest.mark.parametrize("mode", ["resample", "keep", "unlink"])
def test_a_watched_folder(mode, tmp_path):
    def program(wds):
        (folder := tmp_path / wds.__name__).mkdir()
        write_shards(folder)
        shards = wds.shardlists.DirectoryShardList(f"{folder}/", "*.tar", poll=None, mode=mode)
        return [keys(islice(wds.DataPipeline(shards, wds.tarfile_samples), 30)), sorted(os.listdir(folder))]

    agree(NEW, program)


def test_a_dead_readers_shard_is_read_again(tmp_path):
    (ended := subprocess.Popen(["true"])).wait()
    write_tar(tmp_path / f"a.tar._{ended.pid}_", [("a.txt", b"")])
    shards = ours.shardlists.DirectoryShardList(f"{tmp_path}/", poll=None, mode="unlink", select="oldest")
    assert keys(ours.WebDataset(shards)) == ["a"] and not os.listdir(tmp_path)


def test_multi_loader(tmp_path):
    """Webdataset's needs ZeroMQ, so this compares with one process."""
    before, dataset = set(multiprocessing.active_children()), ours.WebDataset(write_shards(tmp_path))
    loader = ours.multi.MultiLoader(dataset, workers=2)
    items = iter(loader)
    samples = sorted(islice(items, sum(SIZES)), key=lambda sample: int(sample["cls"]))
    assert samples == list(dataset) and len(set(multiprocessing.active_children()) - before) == 2
    loader.kill()
    assert set(multiprocessing.active_children()) <= before and not list(items)


def test_lmdb_by_hand(wds, tmp_path):
    pytest.importorskip("lmdb")
    stage = wds.LMDBCached(f"{tmp_path}/db", map_size=1e7)
    stage.add_samples([("b", 2), ("a", 1)])
    assert not stage.is_complete() and not list(stage.run([]))
    assert stage.is_complete() and list(stage.run([])) == [1, 2]


def test_cbor():
    pytest.importorskip("cbor")
    agree(NEW, lambda wds: [data := wds.writer.cbor_dumps({"a": [1]}), wds.autodecode.cbor_loads(data)])


def test_seeding_the_default_generator_fixes_a_specifications_choice(wds, monkeypatch):
    def choice(seed):
        monkeypatch.setattr(wds.shardlists, "default_rng", random.Random(seed))
        return list(wds.MultiShardSample({"datasets": [{"shards": "{1..20}.tar"}]}))

    monkeypatch.setenv("ALLOW_OBSOLETE", "1")
    assert choice(1) == choice(1) != choice(2)


def test_what_would_run_data_or_hide_a_failure_is_refused():
    with pytest.raises(sl.UsageError, match="literal_eval"):
        ours.utils.safe_eval("1")
    for load in (ours.autodecode.unpickle_loads, lambda data: ours.filters.decode_pickle(io.BytesIO(data))):
        with pytest.raises(sl.UsageError, match="WDS_ALLOW_PICKLE"):
            load(pickle.dumps(1))
    with ours.gopen("pipe:echo a; echo b") as pipe:
        with pytest.raises(sl.UsageError, match="handler"):
            gopen_of(ours).set_options(pipe, ignore_errors=True)
        assert [pipe.readLine(), *pipe] == [b"a\n", b"b\n"]


def test_the_checks_of_ten_files_accept_what_is_right():
    assert ours.tenbin.check_infos(1, ["a"], ["a"]) == 1
    ours.tenbin.check_acceptable_input_type(ARRAYS, allow64=False)
    with pytest.raises(ValueError, match="labels"):
        ours.tenbin.check_infos(1, ["a"], ["b"])
    with pytest.raises(ValueError, match="allow64"):
        ours.tenbin.check_acceptable_input_type([np.ones(1)], allow64=False)
