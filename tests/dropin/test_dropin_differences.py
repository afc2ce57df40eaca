"""What docs/migrating.md says is different, in its order."""

import gzip
import importlib
import io
import pickle
import sys
import tarfile
import threading
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
from dropin_kit import NEW, SIZES, keys, real, write_shards
from faulty_http import serve
from shardsets import write_tar

import shardline as sl
import shardline.webdataset as wds
from shardline.sources.codecs import encode

KEYS = list("abcdef")
pytestmark = pytest.mark.filterwarnings("ignore:.*shardshuffle")


def grouped(url, handler=wds.reraise_exception):
    """By the three stages that open_clip uses."""
    streams = wds.tariterators.url_opener(wds.SimpleShardList(url), handler)
    return wds.tariterators.group_by_keys(wds.tariterators.tar_file_expander(streams, handler))


readers = pytest.mark.parametrize("read", [wds.WebDataset, grouped])


@pytest.fixture
def shard(tmp_path):
    """Six samples of two members, of 1,024 bytes each."""
    write_tar(tmp_path / "s.tar", [(f"{key}.{field}", b"1") for key in KEYS for field in ("cls", "txt")])
    return tmp_path / "s.tar"


@readers
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:6144], lambda data: data[:6200], lambda data: data[:6150] + b"x" + data[6151:]],
    ids=["cut between members", "cut in a header", "a flipped byte"],
)
def test_damage_is_an_error(read, damage, shard):
    shard.write_bytes(damage(shard.read_bytes()))
    assert keys(real(NEW).WebDataset(str(shard))) == KEYS[:3]
    with pytest.raises(sl.DataError, match=r"s\.tar, offset"):
        list(read(str(shard)))
    errors = []
    samples = list(read([str(shard)] * 2, lambda error: errors.append(error) or True))
    assert len(errors) >= 2 and keys(samples).count("a") == 2
    assert all(sample.keys() >= {"cls", "txt"} for sample in samples)


@readers
def test_a_missing_end_marker_can_be_allowed(read, shard, monkeypatch):
    shard.write_bytes(shard.read_bytes()[: 12 * 1024])
    with pytest.raises(sl.DataError, match="set WDS_END_MARKER=0"):
        list(read(str(shard)))
    monkeypatch.setenv("WDS_END_MARKER", "0")
    assert keys(read(str(shard))) == KEYS


@readers
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_concatenated_archives_are_read_whole(read, pack, shard):
    shard.write_bytes(pack(shard.read_bytes()) * 2)
    assert keys(real(NEW).WebDataset(str(shard))) == KEYS
    assert keys(read(str(shard))) == KEYS * 2


@readers
def test_links_are_read_and_macos_files_ignored(read, tmp_path):
    write_tar(path := f"{tmp_path}/s.tar", [("d/a.cls", b"1"), ("d/._a.txt", b"x"), ("d/a.txt", b"2")])
    with tarfile.open(path, "a") as tar:
        link = tarfile.TarInfo("d/b.cls")
        link.type, link.linkname = tarfile.LNKTYPE, "d/a.cls"
        tar.addfile(link)
    assert [(s["__key__"], s["cls"], s.get("txt")) for s in read(path)] == [("d/a", b"1", b"2"), ("d/b", b"1", None)]


@pytest.mark.parametrize("names", ["a.jpg b.jpg a.txt b.txt", "a.jpg b.jpg a.jpg c.jpg"])
def test_a_key_that_returns_is_an_error(names, tmp_path):
    write_tar(path := f"{tmp_path}/s.tar", [(name, b"1") for name in names.split()])
    with pytest.raises(sl.DataError, match="'a"):
        list(wds.WebDataset(path))
    assert len(list(grouped(path))) == len(list(real(NEW).WebDataset(path))) == 4


@readers
def test_a_broken_download_is_taken_up_again(read, tmp_path):
    write_shards(tmp_path)
    with serve(tmp_path, early_close=1, max_faults=2) as server:
        assert len(set(keys(read(f"{server.url}/s-{{0..3}}.tar")))) == sum(SIZES)
        assert server.faults.total() == 2


@readers
def test_a_command_that_fails_is_an_error(read, shard):
    with pytest.raises(sl.DataError, match="status 3"):
        list(read(f"pipe:cat {shard}; exit 3"))


@readers
def test_errors_hide_a_token(read, tmp_path):
    with serve(tmp_path) as server, pytest.raises(FileNotFoundError, match="404") as raised:
        list(read(f"{server.url}/s.tar?token=hunter2"))
    assert "hunter2" not in repr(raised.value)


@readers
def test_leaving_early_leaves_no_thread(read, tmp_path):
    write_shards(tmp_path)
    before = set(threading.enumerate())
    with serve(tmp_path) as server:
        for _ in read(f"{server.url}/s-{{0..3}}.tar"):
            break
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()


class Marks:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("field", ["pyd", "pkl", "pickle", "pth", "pyd.gz"])
def test_data_is_run_only_on_request(field, tmp_path, monkeypatch):
    mark = tmp_path / "mark"
    data = wds.torch_dumps(Marks(mark)) if field == "pth" else pickle.dumps(Marks(mark))
    sample = {"__key__": "a", field: gzip.compress(data) if field.endswith("gz") else data}
    dataset = wds.FluidWrapper([sample]).decode(handler=wds.ignore_and_continue)
    with pytest.raises(sl.UsageError, match="WDS_ALLOW_PICKLE=1"):
        list(dataset)
    monkeypatch.setenv("WDS_ALLOW_PICKLE", "1")
    with monkeypatch.context() as secure, pytest.raises(sl.UsageError):
        secure.setenv("WDS_SECURE", "1")
        list(dataset)
    assert not mark.exists()
    list(dataset)
    assert mark.exists()


def test_eps_is_never_drawn():
    program = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n%%EndComments\n"
    decode = wds.Decoder([wds.imagehandler("pil")])
    assert decode({"eps": program, "h5": b"x"}) == {"eps": program, "h5": b"x"}
    with pytest.raises(wds.DecodingError, match="not a readable image"):
        decode({"jpg": program})


def test_the_cache_tells_shards_apart_and_spares_other_files(tmp_path):
    for name in ("train", "val", "cache"):
        (tmp_path / name).mkdir()
        write_tar(tmp_path / name / "0.tar", [(f"{name}.cls", b"1")])
    with serve(tmp_path) as server:
        for name in ("train", "val") * 2:
            dataset = wds.WebDataset(f"{server.url}/{name}/0.tar", cache_dir=tmp_path / "cache", cache_size=15_000)
            assert keys(dataset) == [name]
    assert (tmp_path / "cache/0.tar").exists()
    wds.lru_cleanup(tmp_path / "cache", 0)
    assert not (tmp_path / "cache/0.tar").exists() and any((tmp_path / "cache").glob("*/ledger"))


def test_writers_refuse_what_would_not_read_back(tmp_path):
    with wds.ShardWriter(f"{tmp_path}/%d.tar", verbose=0) as writer:
        writer.write({"__key__": "a", "cls": 1})
        for sample, why in [({"__key__": "b.1", "cls": 1}, "dot"), ({"__key__": "a", "txt": ""}, "twice")]:
            with pytest.raises(sl.UsageError, match=why):
                writer.write(sample)
        with pytest.raises(sl.UsageError, match="no fields"):
            writer.write({"__key__": "c"})
    first = (tmp_path / "0.tar").read_bytes()
    with pytest.raises(sl.ShardlineError, match="overwrite"):
        wds.ShardWriter(f"{tmp_path}/%d.tar")
    with wds.ShardWriter(f"{tmp_path}/%d.tar", overwrite=True) as writer:
        writer.write({"__key__": "a", "cls": 1})
    assert (tmp_path / "0.tar").read_bytes() == first


def test_a_failed_upload_is_an_error():
    with pytest.raises(sl.ShardlineError, match="status 3"), wds.TarWriter("pipe:cat >/dev/null; exit 3") as writer:
        writer.write({"__key__": "a", "cls": 1})


def test_uneven_columns_and_empty_sources():
    with pytest.raises(ValueError, match="longer"):
        list(wds.unbatched()(iter([([1], [1, 2])])))
    assert list(wds.repeatedly([])) == []
    with pytest.raises(sl.UsageError, match="empty"):
        wds.WebDataset([])


def test_a_worker_without_a_shard(shard, monkeypatch):
    monkeypatch.setenv("WORKER", "1")
    monkeypatch.setenv("NUM_WORKERS", "2")
    assert list(wds.WebDataset(str(shard))) == []
    with pytest.raises(ValueError, match="fewer shards"):
        list(wds.WebDataset(str(shard), empty_check=True))


def test_each_pass_has_a_new_shard_order(tmp_path):
    dataset = wds.WebDataset(write_shards(tmp_path), shardshuffle=True)
    assert len({tuple(keys(dataset)) for _ in range(12)}) > 1


def test_a_folder_is_an_error_and_a_glob_is_read(shard):
    with pytest.raises(sl.ShardlineError, match=r"folder|directory"):
        list(wds.WebDataset(f"{shard.parent}/"))
    assert keys(wds.WebDataset(f"{shard.parent}/*.tar")) == KEYS


def test_a_decoding_error_names_its_place_through_a_worker(shard):
    loader = wds.WebLoader(wds.WebDataset(str(shard)).map_dict(cls=lambda _: b"cat").decode(), num_workers=1)
    with pytest.raises(wds.DecodingError, match=r"s\.tar, key 'a': the field 'cls'"):
        list(loader)


def test_the_epoch_and_length_classes_are_datasets():
    cut, sized = wds.with_epoch([1, 2, 3], 4), wds.with_length([1, 2], 7)
    assert list(cut) == list(cut) == [1, 2, 3, 1]
    assert (len(sized), list(sized)) == (7, [1, 2])


def test_sound_and_video_are_tuples_of_tensors():
    av = pytest.importorskip("av")
    tone = np.sin(np.arange(8000, dtype=np.float32) / 9)[None] / 2
    sound, rate = wds.torch_audio(".flac", encode("flac", (tone, 8000)))
    assert rate == 8000 and torch.allclose(sound, torch.from_numpy(tone), atol=1e-3)
    with av.open(file := io.BytesIO(), "w", format="mov") as movie:
        pictures, track = movie.add_stream("mjpeg", 5), movie.add_stream("pcm_s16le", 8000, layout="mono")
        pictures.width, pictures.height, pictures.pix_fmt = 32, 16, "yuvj420p"
        for _ in range(5):
            movie.mux(pictures.encode(av.VideoFrame.from_ndarray(np.full((16, 32, 3), 99, np.uint8))))
        frame = av.AudioFrame.from_ndarray(tone, format="flt", layout="mono")
        frame.sample_rate = 8000
        movie.mux([*track.encode(frame), *track.encode(), *pictures.encode()])
    frames, sound, rates = wds.torch_video(".mov", file.getvalue())
    assert frames.shape == (5, 16, 32, 3) and frames.dtype == torch.uint8 and abs(frames.float().mean() - 99) < 3
    assert rates == {"video_fps": 5, "audio_fps": 8000} and torch.allclose(sound, torch.from_numpy(tone), atol=1e-3)


@pytest.mark.parametrize("how", ["variable", "attribute"])
def test_secure_mode(how, shard, monkeypatch):
    if how == "variable":
        monkeypatch.setenv("WDS_SECURE", "1")
    else:
        monkeypatch.setattr(wds.utils, "enforce_security", True)
    with pytest.raises(sl.UsageError, match="not run"):
        list(wds.WebDataset(f"pipe:cat {shard}", handler=wds.ignore_and_continue))
    assert keys(wds.WebDataset(str(shard))) == KEYS
    monkeypatch.setenv("GOPEN_REWRITE", "a=b")
    with pytest.raises(sl.UsageError, match="GOPEN_REWRITE"):
        wds.gopen(str(shard))


def test_any_iterable_can_be_wrapped():
    assert list(wds.FluidWrapper(np.arange(3)).map(int)) == [0, 1, 2]


def test_a_pipeline_with_a_length_pickles(shard):
    dataset = wds.WebDataset(str(shard), shardshuffle=9).shuffle(3).decode("pil").to_tuple("cls").with_length(6)
    copy = pickle.loads(pickle.dumps(dataset))
    assert len(copy) == 6 and list(copy) == [(1,)] * 6


def test_reading_ahead_does_not_run_the_users_stages_early(tmp_path):
    write_shards(tmp_path)
    seen = []
    with serve(tmp_path) as server:
        shards = wds.SimpleShardList(f"{server.url}/s-{{0..3}}.tar")
        for _ in wds.DataPipeline(shards, wds.map(lambda shard: seen.append(shard) or shard), wds.tarfile_samples):
            break
    assert len(seen) == 1


def test_install_reaches_submodules_and_spawned_workers(monkeypatch):
    def answering():
        return [name for name in sys.modules if name.partition(".")[0] == "webdataset"]

    real(NEW)
    with pytest.raises(sl.UsageError, match="imported already"):
        wds.install()
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in answering():
        monkeypatch.delitem(sys.modules, name)
    try:
        wds.install()
        wds.install()
        import webdataset
        from webdataset.cache import url_to_cache_name
        from webdataset.gopen import gopen_schemes
        from webdataset.multi import MultiLoader

        assert url_to_cache_name is wds.cache.url_to_cache_name and MultiLoader is wds.multi.MultiLoader
        assert webdataset is wds and gopen_schemes is wds.gopen_schemes and callable(webdataset.gopen)
        names = wds.FluidWrapper(["webdataset.filters"]).map(importlib.import_module).map(attrgetter("__name__"))
        loader = wds.WebLoader(names, batch_size=None, num_workers=1, multiprocessing_context="spawn")
        assert list(loader) == ["shardline.webdataset.filters"]
    finally:
        for name in answering():
            del sys.modules[name]


def test_a_command_is_not_cached_and_says_so(tmp_path):
    write_tar(tmp_path / "0.tar", [("a.txt", b"")])
    with pytest.warns(sl.ShardlineWarning, match="does not keep what a command"):
        assert keys(wds.WebDataset(f"pipe:cat {tmp_path}/0.tar", cache_dir=tmp_path / "cache")) == ["a"]
