import gc
import io
import os
import subprocess
import tarfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from shard_samples import bare, everything, make, opened, write, write_plain

from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.sources.shards import (
    ShardWriter,
    build_index,
    manifest,
    shard_url,
    update_manifest,
    write_shard,
)
from shardline.sources.shards.headers import header
from shardline.sources.storage import Storage

ODD_KEYS = [
    "a" * 96,
    "b" * 97,
    "d" * 150 + "/" + "e" * 90,
    "f" * 400,
    "größe/日本",
    "v1.2/x y",
    "\udcff" * 120,
]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def listed(folder):
    return {name: entry.samples for name, entry in manifest.load(Storage(), str(folder)).items()}


def test_tar_tarfile_webdataset_and_we_read_what_it_writes(tmp_path):
    import webdataset

    samples = [{"__key__": key, "bin": os.urandom(511 + n), "a.b": b""} for n, key in enumerate(ODD_KEYS)]
    [url] = write(tmp_path / "%d.tar", samples)
    wanted = {f"{s['__key__']}.{field}": s[field] for s in samples for field in ("bin", "a.b")}
    with tarfile.open(url) as archive:
        assert {member.name: archive.extractfile(member).read() for member in archive} == wanted
    assert subprocess.run(["tar", "-xOf", url], capture_output=True, check=True).stdout == b"".join(wanted.values())
    theirs = webdataset.WebDataset(url, shardshuffle=False)
    assert [{field: sample[field] for field in samples[0]} for sample in theirs] == samples
    assert everything(opened(url)) == samples


def test_pax_only_where_ustar_cannot_hold_the_member():
    assert [len(header(f"{key}.bin".encode(errors="surrogateescape"), 1)) // 512 for key in ODD_KEYS] == [
        *(1, 3, 1, 3, 1, 1, 3)
    ]
    for name, size in [("a.bin", 8**11 - 1), ("a.bin", 8**11), *(("x" * n, 1) for n in range(985, 995))]:
        member = tarfile.open(fileobj=io.BytesIO(header(name.encode(), size))).firstmember  # noqa: SIM115
        assert (member.name, member.size) == (name, size)


def test_a_one_byte_member_costs_two_blocks(tmp_path):
    [url] = write(tmp_path / "%d.tar", [{"__key__": str(n), "txt": "x"} for n in range(100)])
    assert os.path.getsize(url) == 100 * 1024 + 1024


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tgz", "tar.zst", "tar.xz", "tar.bz2"])
def test_same_bytes_by_every_route(tmp_path, suffix):
    samples, storage = make(70), Storage()
    write(tmp_path / "a" / f"%d.{suffix}", samples, max_count=40, checksums=True)
    urls = [shard_url(tmp_path / "b" / f"%d.{suffix}", n) for n in range(2)]
    entries = [write_shard(storage, url, samples[40 * n :][:40], checksums=True) for n, url in enumerate(urls)]
    update_manifest(storage, str(tmp_path / "b"), entries)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert build_index(urls, checksums=True, overwrite=True) == entries
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    catalog = opened(tmp_path / "a")
    assert catalog.known == ("offsets" if suffix == "tar" else "counts")
    assert everything(catalog) == samples


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("s-%03d.tar", ["s-000.tar", "s-001.tar"]),
        ("s-{:02d}.tar", ["s-00.tar", "s-01.tar"]),
        ("s-{}.tar", ["s-0.tar", "s-1.tar"]),
        ("s-{0007..}.tar", ["s-0007.tar", "s-0008.tar"]),
        ("s-{00..99}.tar", ["s-00.tar", "s-01.tar"]),
        ("one.tar", ["one.tar"]),
    ],
)
def test_patterns(tmp_path, pattern, names):
    assert write(tmp_path / pattern, make(4), max_count=2) == [str(tmp_path / name) for name in names]
    assert everything(opened(tmp_path)) == make(4)


@pytest.mark.parametrize("pattern", ["%d-%d.tar", "%6d.tar", "%s.tar", "{rank}-%d.tar", "%d/a.tar", "out/"])
def test_bad_patterns(tmp_path, pattern):
    with pytest.raises(UsageError, match="%06d"):
        ShardWriter(f"{tmp_path}/{pattern}")


def test_max_bytes_is_never_passed_except_by_one_sample(tmp_path):
    samples = make(20, size=3000) + make(1, 20, size=60_000) + make(5, 21)
    urls = write(tmp_path / "%d.tar", samples, max_bytes=16_384)
    catalog = opened(urls)
    assert [n for url, n in zip(urls, catalog.counts) if os.path.getsize(url) > 16_384] == [1]
    assert everything(catalog) == samples


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ({"__key__": "img.1", "txt": "x"}, "dot"),
        ({"__key__": "000001", "txt": "x"}, "twice in a row"),
        ({"__key__": "000000", "txt": "x"}, "already in"),
        ({"__key__": 7, "txt": "x"}, "needs a str"),
        ({"txt": "x"}, "needs a str"),
        *[({"__key__": key, "txt": "x"}, "relative path") for key in ("", "/a", "a/", "../a", "./a", "a//b")],
        ({"__key__": "a\0b", "txt": "x"}, "NUL"),
        ({"__key__": "\ud800", "txt": "x"}, "UTF-8"),
        ({"__key__": "__meta__/a", "txt": "x"}, "skip"),
        ({"__key__": "a", "__url__": "u"}, "no fields"),
        ({"__key__": "a", "JPG": b"x"}, "lower case"),
        ({"__key__": "a", "x/y": b"x"}, "cannot end"),
        ({"__key__": "a", "": b"x"}, "cannot end"),
        ({"__key__": "a", "txt": "x", "bin": object()}, "sample 'a'"),
        (["a"], "is a dict"),
    ],
)
def test_refuses_what_would_not_read_back_and_goes_on(tmp_path, sample, cause):
    with ShardWriter(tmp_path / "%d.tar") as writer:
        for n, good in enumerate(make(3)):
            if n == 2:
                with pytest.raises(UsageError, match=cause):
                    writer.write(sample)
            writer.write(good)
    assert everything(opened(tmp_path)) == make(3)


def test_refuses_appends_or_overwrites(tmp_path):
    pattern = tmp_path / "%02d.tar"
    write(pattern, make(10), max_count=4)
    with pytest.raises(FileExistsError, match="append=True"):
        ShardWriter(pattern)
    write(pattern, make(5, 10), max_count=4, append=True)
    assert list(listed(tmp_path).values()) == [4, 4, 2, 4, 1]
    assert everything(opened(tmp_path)) == make(10) + make(5, 10)
    write(tmp_path / "other-%d.tar", make(1, 99))
    write(pattern, make(6, 50), max_count=4, overwrite=True)
    assert listed(tmp_path) == {"00.tar": 4, "01.tar": 2, "other-0.tar": 1}
    assert everything(opened(tmp_path)) == make(6, 50) + make(1, 99)
    write(pattern, make(3, 70), overwrite=True, index=False)
    with pytest.warns(ShardlineWarning, match="Only part"):
        assert everything(opened(tmp_path)) == make(3, 70) + make(1, 99)


def test_two_writers_on_one_pattern_never_overwrite(tmp_path):
    first, second = ShardWriter(tmp_path / "%d.tar"), ShardWriter(tmp_path / "%d.tar")
    first.write(make(1)[0])
    second.write(make(1, 5)[0])
    first.close()
    with pytest.raises(FileExistsError):
        second.close()
    assert everything(opened(tmp_path)) == make(1)


def test_a_failure_leaves_only_whole_shards(tmp_path):
    with pytest.raises(KeyError), ShardWriter(tmp_path / "%d.tar", max_count=3) as writer:
        for sample in make(5, size=1 << 20):
            writer.write(sample)
        assert not (tmp_path / "1.tar").exists()
        raise KeyError
    assert sorted(os.listdir(tmp_path)) == ["0.tar", "0.tar.shardline.index", "shardline.manifest"]
    with pytest.raises(UsageError, match="closed"):
        writer.write(make(1)[0])


def test_a_forgotten_close_warns(tmp_path):
    writer = ShardWriter(tmp_path / "%d.tar")
    writer.write(make(1)[0])
    with pytest.warns(ShardlineWarning, match="not closed"):
        del writer
        gc.collect()


def test_many_processes_share_a_folder(tmp_path):
    with ProcessPoolExecutor(6, get_context("fork")) as pool:
        jobs = [pool.submit(write, tmp_path / f"w{n}-%d.tar", make(9, 9 * n), max_count=3) for n in range(12)]
        assert all(len(job.result()) == 3 for job in jobs)
    assert list(listed(tmp_path).values()) == [3] * 36
    assert [bare(sample)["__key__"] for sample in everything(opened(tmp_path))] == [f"{n:06d}" for n in range(108)]


def test_a_writer_repairs_the_manifest_that_it_overwrote(tmp_path):
    class Overtaken(Storage):
        def create(self, url, overwrite=False):
            if not (tmp_path / "b.tar").exists():
                write(tmp_path / "b.tar", make(2, 1))
            return super().create(url, overwrite)

    entry = write_shard(Storage(), str(tmp_path / "a.tar"), make(1))
    update_manifest(Overtaken(), str(tmp_path), [entry])
    assert listed(tmp_path) == {"a.tar": 1, "b.tar": 2}


def test_the_manifest_names_shards_without_an_index(tmp_path):
    write_plain(tmp_path / "old.tar", make(2))
    write(tmp_path / "new.tar", make(3))
    assert listed(tmp_path) == {"new.tar": 3, "old.tar": 0}


def test_any_fsspec_url(tmp_path):
    urls = write(f"memory://{tmp_path.name}/s-%d.tar", make(5), max_count=2)
    catalog = opened(f"memory://{tmp_path.name}/")
    assert (len(urls), catalog.known, everything(catalog)) == (3, "offsets", make(5))


@pytest.mark.parametrize("remote", [False, True])
def test_one_storage_updates_a_manifest_that_others_have_replaced(tmp_path, remote):
    folder = f"memory://{tmp_path.name}" if remote else str(tmp_path)
    with Storage() as storage:
        for n in range(3):
            update_manifest(storage, folder, [write_shard(storage, f"{folder}/a{n}.tar", make(1, n))])
            write(f"{folder}/b{n}.tar", make(2, 10 + 2 * n))
    assert list(listed(folder).values()) == [1, 1, 1, 2, 2, 2]


def test_overwrite_spares_a_pattern_that_looks_alike(tmp_path):
    write(tmp_path / "w11%03d.tar", make(1))
    write(tmp_path / "w1%03d.tar", make(1, 1), overwrite=True)
    assert list(listed(tmp_path)) == ["w1000.tar", "w11000.tar"]
