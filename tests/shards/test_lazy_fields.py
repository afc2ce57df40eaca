"""Lazy fields of shards and of loose files: what they hold, what they fetch, and where they are refused."""

import io
import os
import pickle
import random
import tarfile
import zipfile

import pytest
from faulty_http import serve
from shardsets import stop_after, write_tar

import shardline as sl

SIZE = 70_000


def content(number, size=SIZE):
    return random.Random(number).randbytes(size + number)


def members(numbers, size=SIZE):
    for n in numbers:
        yield from [(f"{n:03}.cls", b"%d" % n), (f"{n:03}.mp4", content(n, size)), (f"{n:03}.txt", b"text %d" % n)]


@pytest.fixture
def data(tmp_path):
    for shard in range(2):
        write_tar(tmp_path / f"s-{shard}.tar", members(range(shard * 10, shard * 10 + 10)))
    sl.build_index(f"{tmp_path}/s-{{0..1}}.tar")
    (tmp_path / "loose").mkdir()
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name, value in members(range(20)):
            (tmp_path / "loose" / name).write_bytes(value)
            archive.writestr(name, value)
    (tmp_path / "list.csv").write_text("video,label\n" + "".join(f"loose/{n:03}.mp4,{n}\n" for n in range(20)))
    return tmp_path


def source(kind, base, **options):
    if kind == "shards":
        return sl.shards(f"{base}/s-{{0..1}}.tar", **options)
    return sl.files(f"{base}/{ {'folder': 'loose', 'zip': 'all.zip', 'listing': 'list.csv'}[kind] }", **options)


def loaded(samples):
    return [[(name, bytes(v) if name == "mp4" else v) for name, v in sample.items()] for sample in samples]


@pytest.mark.parametrize(
    ("kind", "remote"),
    [("folder", False), *((kind, remote) for kind in ("shards", "zip", "listing") for remote in (False, True))],
)
def test_samples_order_and_state_are_those_without_lazy(data, kind, remote):
    with serve(data) as server:
        base = server.url if remote else data
        lazy = source(kind, base, lazy=["mp4"], limits=sl.Limits(member_bytes=5000)).shuffle(7)
        samples = list(lazy)
        assert server.bytes_sent < 100_000
        assert {type(sample["mp4"]) for sample in samples} == {sl.LazyFile}
        eager = source(kind, base).shuffle(7)
        assert loaded(samples) == loaded(eager)
        again = source(kind, base, lazy=["mp4"]).shuffle(7)
        state = stop_after(source(kind, base).shuffle(7), 9)[1]
        assert stop_after(source(kind, base, lazy=["mp4"]).shuffle(7), 9)[1] == state
        again.load_state_dict(state)
        assert list(again) == samples[9:]


def test_a_shard_of_lazy_members_alone_with_fields_and_a_subset(tmp_path):
    files = [(f"{n}.x.{field}", content(n, size)) for n in range(40) for field, size in [("a", 0), ("b", 900)]]
    write_tar(tmp_path / "s.tar", [*files, ("40.big", content(40))])
    sl.build_index(tmp_path / "s.tar")
    with serve(tmp_path) as server:
        url, keep = f"{server.url}/s.tar", ["0", "3", "39", "40"]
        samples = list(sl.shards(url, lazy="a;b", fields=["x.a", "x.b"]).subset(keep=keep))
        assert [[bytes(v) for v in list(s.values())[2:]] for s in samples] == [
            *([content(n, 0), content(n, 900)] for n in (0, 3, 39)),
            [],
        ]
        assert server.bytes_sent < 10_000


def test_collate_explain_config_and_writing(data, capsys):
    pipeline = source("shards", data, lazy=["mp4"])
    batch = next(iter(pipeline.decode().batched(4)))
    assert batch["cls"].tolist() == [0, 1, 2, 3]
    assert [file.read(5, 9) for file in batch["mp4"]] == [content(n)[5:9] for n in range(4)]
    pipeline.explain()
    assert "lazy: mp4" in capsys.readouterr().out
    for name, url in [("shards", "s-0.tar"), ("files", "loose")]:
        assert next(iter(sl.from_config({name: f"{data}/{url}", "lazy": ["mp4"]})))["mp4"].read() == content(0)
    pipeline.write_shards(f"{data}/out/o-%d.tar")
    assert [sample["mp4"] for sample in sl.shards(data / "out")] == list(map(content, range(20)))


def test_joined_and_filtered(data):
    pytest.importorskip("pyarrow")
    (data / "t.csv").write_text("key,score\n" + "".join(f"{n:03},{n}\n" for n in range(20)))
    pipeline = source("shards", data, lazy=["mp4"]).join(data / "t.csv", on="key").where(lambda c: c["score"] > 16)
    assert [(s["score"], s["mp4"].read()) for s in pipeline] == [(n, content(n)) for n in (17, 18, 19)]


def test_credentials_stay_out_of_sight(data):
    with serve(data) as server:
        url = server.url.replace("://", "://me:hunter22@") + "/s-0.tar?token=hunter22"
        pipeline = sl.shards(url, lazy=["mp4"], index=f"{server.url}/")
        samples, state = stop_after(pipeline, 1)
        file = pickle.loads(pickle.dumps(samples[0]["mp4"]))
        assert file.read() == content(0)
        (data / "s-0.tar").unlink()
        with pytest.raises(sl.NotFoundError) as caught:
            file.read()
        assert "000.mp4" in repr(file)
        assert "hunter22" not in f"{file!r} {state} {caught.value}"


@pytest.mark.parametrize("remote", [False, True])
def test_a_rewritten_shard_of_the_same_size_is_noticed(tmp_path, remote):
    files = [("0.a", content(1, 2000)), ("0.mp4", content(2, 4000)), ("1.mp4", content(3, 4000))]
    write_tar(tmp_path / "s.tar", files)
    sl.build_index(tmp_path / "s.tar")
    with serve(tmp_path) as server:
        for changed in ([files[1], files[0], files[2]], [("0.a", files[1][1]), ("0.mp4", files[0][1]), files[2]]):
            write_tar(tmp_path / "s.tar", changed)
            with pytest.raises((sl.StaleIndexError, sl.DataError), match=r"s\.tar"):
                next(iter(sl.shards(f"{server.url if remote else tmp_path}/s.tar", lazy=["mp4"])))


def test_a_damaged_header_loses_only_its_sample(data):
    with tarfile.open(data / "s-0.tar") as tar, open(data / "s-0.tar", "r+b") as file:
        file.seek(tar.getmember("004.mp4").offset + 130)
        file.write(b"zz")
    with serve(data) as server:
        samples = list(source("shards", server.url, lazy=["mp4"], on_error="skip"))
        assert [s["mp4"].read() for s in samples] == [content(n) for n in range(20) if n != 4]


def test_a_whole_read_is_held_to_the_checksum(data):
    sl.build_index(data / "s-0.tar", checksums=True)
    with tarfile.open(data / "s-0.tar") as tar, open(data / "s-0.tar", "r+b") as file:
        file.seek(tar.getmember("000.mp4").offset_data + 9)
        file.write(b"damage")
    first, second, *_ = sl.shards(data / "s-0.tar", lazy=["mp4"])
    assert second["mp4"].read() == content(1)
    with pytest.raises(sl.DataError, match="checksum"):
        first["mp4"].read()


def test_links_are_followed_and_sparse_members_refused(tmp_path):
    with tarfile.open(tmp_path / "s.tar", "w") as tar:
        for name, target in [("0.bin", None), ("1.mp4", None), ("2.mp4", "1.mp4"), ("3.mp4", "0.bin")]:
            info, value = tarfile.TarInfo(name), content(int(name[0]))
            info.type, info.linkname, info.size = (tarfile.LNKTYPE, target, 0) if target else (b"0", "", len(value))
            tar.addfile(info, io.BytesIO(value))
    with tarfile.open(tmp_path / "sparse.tar", "w", format=tarfile.PAX_FORMAT) as tar:
        info, value = tarfile.TarInfo("GNUSparseFile.0/0.mp4"), b"1\n9000\n4\n".ljust(512, b"\0") + b"data"
        sparse = {"major": "1", "minor": "0", "name": "0.mp4", "realsize": "9004"}
        info.size, info.pax_headers = len(value), {f"GNU.sparse.{name}": each for name, each in sparse.items()}
        tar.addfile(info, io.BytesIO(value))
    sl.build_index([tmp_path / "s.tar", tmp_path / "sparse.tar"])
    with serve(tmp_path) as server:
        for base in (tmp_path, server.url):
            values = [bytes(list(sample.values())[2]) for sample in sl.shards(f"{base}/s.tar", lazy=["mp4"])]
            assert values == [content(n) for n in (0, 1, 1, 0)]
            with pytest.raises(sl.UsageError, match="it is sparse"):
                list(sl.shards(f"{base}/sparse.tar", lazy=["mp4"]))


def test_refusals_give_the_reason(data):
    (data / "z").mkdir()
    write_tar(data / "z" / "s.tar.gz", members(range(2), 10), "w:gz")
    sl.build_index(data / "z" / "s.tar.gz")
    with zipfile.ZipFile(data / "deflated.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("0.mp4", bytes(100))
    lazy = {"lazy": ["mp4"]}
    with serve(data, ranges=False) as server:
        for reason, build in {
            "it is compressed": lambda: sl.shards(data / "z" / "s.tar.gz", **lazy),
            "no index": lambda: source("shards", data, index=False, **lazy),
            "a pipe": lambda: sl.shards(f"pipe:cat {data}/s-0.tar", **lazy),
            "Resampling": lambda: source("shards", data, resample=True, **lazy),
            "it is deflated": lambda: sl.files(data / "deflated.zip", **lazy),
            "fields= leaves out": lambda: source("shards", data, fields=["cls"], **lazy),
            "names of fields": lambda: source("folder", data, lazy=True),
            "served without ranges": lambda: source("shards", server.url, **lazy),
            "without ranges": lambda: source("listing", server.url, **lazy).decode(mp4=lambda file: file.read(9, 12)),
        }.items():
            with pytest.raises(sl.UsageError, match=reason):
                list(build())


@pytest.mark.parametrize("kind", ["shards", "folder"])
def test_a_name_that_matches_no_field_warns(data, kind):
    with pytest.warns(sl.ShardlineWarning, match=r"names \['mkv'\].*'mp4'"):
        assert next(iter(source(kind, data, lazy=["mkv"])))["mp4"] == content(0)


@pytest.mark.parametrize("kind", ["shards", "folder", "zip"])
def test_a_file_that_is_replaced_raises(data, kind):
    file = next(iter(source(kind, data, lazy=["mp4"])))["mp4"]
    for path in ("s-0.tar", "loose/000.mp4", "all.zip"):
        os.utime(data / path, ns=(5, 5))
    with pytest.raises(sl.ReadError, match="replaced"):
        file.read(0, 10)
