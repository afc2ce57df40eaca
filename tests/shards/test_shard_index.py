import os
import pickle
import random
import shutil
import tarfile
import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
from shard_samples import drain, everything, flip, make, opened, read, write, write_plain

from shardline.sources.errors import DataError, ShardlineWarning, StaleIndexError, StateError, UsageError
from shardline.sources.shards import build_index, manifest, open_shards, pages, sidecar
from shardline.sources.storage import Storage
from shardline.sources.tar import TarOptions

GOLDEN = Path(__file__).parent / "golden"
GOLDEN_DESCRIPTION = {
    "shards": 2,
    "names": "1fa79d3f3d7f9696",
    "samples": 40,
    "counts": "87d601df1936a4c1",
    "sizes": "8b461855954746bf",
    "keys": "075db9f631df6a15",
}


def golden_samples():
    return [{"__key__": f"k/{n:03d}", "txt": b"x" * (n * 17), "cls": b"%d" % (n % 5)} for n in range(40)]


def test_a_stored_index_opens_in_every_release(tmp_path):
    write(tmp_path / "golden-%d.tar", golden_samples(), max_count=35, index=False)
    shutil.copytree(GOLDEN, tmp_path, dirs_exist_ok=True)
    for _ in ("with the manifest", "with the sidecars alone"):
        catalog = opened(tmp_path)
        assert catalog.describe() == GOLDEN_DESCRIPTION
        assert (catalog.counts.tolist(), catalog.block) == ([35, 5], 2)
        assert catalog.keys(0, np.array([0, 34])) == ["k/000", "k/034"]
        assert everything(catalog) == golden_samples()
        (tmp_path / manifest.NAME).unlink(missing_ok=True)
    flip(tmp_path / "golden-1.tar", 512)
    assert "checksum" in str(read(opened(tmp_path), 1, [0])[0])


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_any_rows_give_exactly_their_samples(tmp_path, suffix):
    samples, rng = make(1500, size=2000), random.Random(0)
    catalog = pickle.loads(pickle.dumps(opened(write(tmp_path / f"0.{suffix}", samples, checksums=True))))
    choices = [[], [0], [1499], [31, 32], [0, 1499], range(1500), [7, 3, 7, 900]]
    choices += [sorted(rng.sample(range(1500), n)) for n in (2, 20, 200, 1400)]
    for rows in choices:
        assert read(catalog, 0, rows) == [samples[row] for row in rows]
        assert catalog.keys(0, np.array(rows, np.int64)) == [samples[row]["__key__"] for row in rows]
    with pytest.raises(UsageError):
        read(catalog, 0, [1500])


def test_block_follows_the_manifest_alone(tmp_path):
    def block(samples, size, **options):
        entries = [sidecar.Entry(f"{n}.tar", samples, size, 0, 0, n) for n in range(10)]
        (tmp_path / manifest.NAME).write_bytes(manifest.encode(entries))
        return opened(f"{tmp_path}/{{0..9}}.tar", **options).block

    assert block(10_000, 1_100_000_000) == block(10_000, 1_100_000_000, fields=["cls"]) == 18
    assert block(10_000, 1_100_000_000, block_bytes=500_000) == 4
    assert block(1024, 2 << 20) == 256
    assert block(1, 10_000) == block(1000, 10**10) == 1


def test_the_page_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "_CACHE_BYTES", 2000)
    catalog = opened(write(tmp_path / "0.tar", make(1000)))
    assert everything(catalog) == make(1000)
    assert 0 < len(catalog._own()[1]._pages) <= 3


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
@pytest.mark.parametrize("change", ["longer", "shorter", "keys", "order"])
def test_a_rewritten_shard_is_stale(tmp_path, suffix, change):
    samples = make(50)
    write(tmp_path / f"0.{suffix}", samples)
    other = {"longer": make(51), "shorter": make(20), "keys": make(50, 100), "order": samples[::-1]}[change]
    [url] = write(tmp_path / "new" / f"0.{suffix}", other)
    os.replace(url, tmp_path / f"0.{suffix}")
    for rows in ([0], [49], range(50), [10, 11]):
        with pytest.raises(StaleIndexError, match=r"no longer fits.*shardline index"):
            read(opened(tmp_path), 0, rows)
    build_index(tmp_path)
    assert everything(opened(tmp_path)) == other


def test_same_size_and_keys_but_other_offsets_is_stale(tmp_path):
    def samples(big):
        return [{"__key__": str(n), "a": b"a" * (2000 if n == big else 1), "b": b"b"} for n in range(30)]

    write(tmp_path / "0.tar", samples(0))
    os.replace(write(tmp_path / "new" / "0.tar", samples(29))[0], tmp_path / "0.tar")
    for row in range(30):
        with pytest.raises(StaleIndexError):
            read(opened(tmp_path), 0, [row])


def test_a_sidecar_that_is_missing_or_another_shards(tmp_path):
    write(tmp_path / "%d.tar", make(20), max_count=10)
    os.replace(tmp_path / f"1.tar{sidecar.SUFFIX}", tmp_path / f"0.tar{sidecar.SUFFIX}")
    for part, cause in enumerate(["not the index that the manifest describes", "is missing"]):
        with pytest.raises(StaleIndexError, match=cause):
            read(opened(tmp_path), part, [0])


def test_damage_loses_only_the_damaged_samples(tmp_path):
    samples = make(700)
    write(tmp_path / "0.tar", samples, checksums=True)
    for offset in (3, 2048 * 100 + 1024 + 130, 2048 * 101 + 5, 2048 * 400 + 512, 2048 * 699 + 1024):
        flip(tmp_path / "0.tar", offset)
    for rows in (range(700), range(0, 700, 2), [101], [99, 102]):
        for row, value in zip(rows, read(opened(tmp_path), 0, rows), strict=True):
            if row in (0, 100, 101, 400, 699):
                assert isinstance(value, DataError) and f"{row:06d}" in str(value) and "0.tar" in str(value)
            else:
                assert value == samples[row]


def test_damage_inside_a_compressed_shard_keeps_rows_in_place(tmp_path):
    samples = make(60)
    url = write(tmp_path / "plain" / "0.tar", samples)[0]
    path = tmp_path / "0.tar.gz"

    def store():
        packer = zlib.compressobj(0, wbits=31)
        path.write_bytes(packer.compress(Path(url).read_bytes()) + packer.flush())

    store()
    build_index(path)
    for row in range(20, 25):
        flip(Path(url), 2048 * row), flip(Path(url), 2048 * row + 1024)
    store()
    values = read(opened(path), 0, range(60))
    lost = {row for row in range(60) if values[row] != samples[row]}
    assert set(range(20, 25)) <= lost <= set(range(19, 26))
    assert all(isinstance(values[row], DataError) for row in lost)


def mutations(data, rng, count):
    for _ in range(count):
        changed, at = bytearray(data), rng.randrange(len(data))
        match rng.randrange(4):
            case 0:
                changed[at] ^= 1 << rng.randrange(8)
            case 1:
                del changed[at:]
            case 2:
                changed[at : at + rng.randrange(40)] = rng.randbytes(rng.randrange(40))
            case 3:
                changed[at : at + 8] = rng.choice([b"\xff", b"\0"]) * 8
        yield bytes(changed)


@pytest.mark.filterwarnings("ignore::shardline.sources.errors.ShardlineWarning")
@pytest.mark.parametrize("target", ["manifest", "sidecar", "sidecar alone"])
@pytest.mark.parametrize("checksums_pass", [False, True])
def test_fuzzed_indexes_give_the_samples_or_our_error(tmp_path, monkeypatch, target, checksums_pass):
    samples = make(70)
    write(tmp_path / "0.tar", samples, checksums=True)
    path = tmp_path / (manifest.NAME if target == "manifest" else f"0.tar{sidecar.SUFFIX}")
    if target == "sidecar alone":
        (tmp_path / manifest.NAME).unlink()
    if checksums_pass:  # so that the parsers behind the checksums see the damage too
        monkeypatch.setattr(sidecar, "_is_sealed", lambda *_: True)
    refused = 0
    for data in mutations(path.read_bytes(), random.Random(target), 150):
        if checksums_pass and target == "manifest":
            data = data[:-4] + zlib.crc32(data[:-4]).to_bytes(4, "little")
        path.write_bytes(data)
        try:
            catalog = opened(tmp_path)
            values = everything(catalog)
            keys = catalog.keys(0, np.arange(len(values)))
        except (StaleIndexError, DataError):
            refused += 1
            continue
        if checksums_pass:
            assert all(value == sample or isinstance(value, DataError) for value, sample in zip(values, samples))
        else:
            assert (values, keys) == (samples, [sample["__key__"] for sample in samples])
    assert refused > 50


def test_fuzzed_shards_give_what_was_packed_or_an_error(tmp_path):
    samples = make(12, size=900)
    path = Path(write(tmp_path / "0.tar", samples, checksums=True)[0])
    errors = 0
    for data in mutations(path.read_bytes(), random.Random(1), 300):
        path.write_bytes(data)
        try:
            values = everything(opened(tmp_path))
        except StaleIndexError:
            assert len(data) != opened(tmp_path).nbytes
            continue
        assert all(v == s or isinstance(v, DataError) for v, s in zip(values, samples, strict=True))
        errors += values != samples
    assert errors > 50


@pytest.mark.parametrize("name", ["../x.tar", "http://127.0.0.1/x.tar", "..", ""])
def test_a_manifest_cannot_name_files_elsewhere(name):
    with pytest.raises(StaleIndexError):
        manifest.decode(manifest.encode([sidecar.Entry(name, 0, 0, 0, 0, 0)]), "here")


def test_a_later_format_is_named_and_left_alone(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "VERSION", 2)
        write(tmp_path / "0.tar", make(1))
    for action in (opened, build_index):
        with pytest.raises(StaleIndexError, match=r"version 2\. Upgrade"):
            action(tmp_path)


def test_build_index_skips_what_fits_and_never_touches_shards(tmp_path):
    paths = [write_plain(tmp_path / f"{n}.tar", make(n * 20, n * 100)) for n in range(3)]

    def stamps():
        files = [path for path in tmp_path.iterdir() if path.name != f"0.tar{sidecar.SUFFIX}"]  # empty: always redone
        return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}

    shards = stamps()
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        assert [entry.samples for entry in build_index(tmp_path, run=pool.map)] == [0, 20, 40]
    first = stamps()
    assert shards.items() < first.items()
    build_index(paths)
    assert stamps() == first
    flip(tmp_path / f"2.tar{sidecar.SUFFIX}", -9)
    build_index(paths)
    assert [name for name, stamp in stamps().items() if stamp != first[name]] == [f"2.tar{sidecar.SUFFIX}"]
    assert all(entry.flags == sidecar.CHECKSUMS for entry in build_index(paths, checksums=True))
    assert everything(opened(tmp_path)) == make(20, 100) + make(40, 200)


def test_build_index_reports_damage_after_the_rest(tmp_path):
    paths = [write_plain(tmp_path / f"{n}.tar", make(20)) for n in range(3)]
    os.truncate(paths[0], 5000)
    with pytest.raises(DataError, match=r"1 of 3 shards.*0\.tar"):
        build_index(tmp_path)
    assert opened(paths[1:]).known == "offsets"
    with pytest.raises(UsageError, match="cannot be indexed"):
        build_index(f"pipe:cat {paths[1]}")


def test_an_index_elsewhere_keeps_folders_apart(tmp_path):
    data = {"a/train": make(3), "a/val": make(4, 10), "b/train": make(5, 20)}
    paths = [write_plain(tmp_path / folder / "0.tar", samples) for folder, samples in data.items()]
    for path in paths:
        build_index(path, out=tmp_path / "index")
        assert os.listdir(path.parent) == ["0.tar"]
    assert opened(paths, index=tmp_path / "index").counts.tolist() == [3, 4, 5]
    shutil.move(tmp_path / "a", tmp_path / "moved")
    assert everything(opened(tmp_path / "moved/val", index=tmp_path / "index")) == data["a/val"]
    with pytest.raises(UsageError, match="holds no index"):
        opened(tmp_path / "moved/train", index=tmp_path / "index")


def test_shards_that_the_manifest_lacks_are_never_lost(tmp_path):
    write(tmp_path / "a-%d.tar", make(4), max_count=2)
    before = (tmp_path / manifest.NAME).read_bytes()
    write(tmp_path / "b-%d.tar", make(4, 4), max_count=2)
    (tmp_path / manifest.NAME).write_bytes(before)
    for urls in (tmp_path, f"{tmp_path}/*", f"{tmp_path}/*.tar*"):
        assert (opened(urls).known, everything(opened(urls))) == ("offsets", make(4) + make(4, 4))
    write_plain(tmp_path / "c.tar", make(2, 8))
    with pytest.warns(ShardlineWarning, match=r"c\.tar.*shardline index"):
        catalog = opened(tmp_path)
    assert (catalog.known, everything(catalog)) == ("nothing", make(4) + make(4, 4) + make(2, 8))


def test_describe_survives_a_move_and_a_new_index(tmp_path):
    for n in range(5):
        write_plain(tmp_path / "a" / f"{n}.tar", make(6, 6 * n))
    nothing, counted = opened(tmp_path / "a").describe(), opened(tmp_path / "a", counts=6).describe()
    with pytest.raises(StateError, match="counts were known"):
        opened(tmp_path / "a", known="counts")
    build_index(tmp_path / "a")
    indexed = opened(tmp_path / "a").describe()
    shutil.move(tmp_path / "a", tmp_path / "b")
    build_index(tmp_path / "b", checksums=True)
    for known, facts in [("nothing", nothing), ("counts", counted), ("offsets", indexed)]:
        catalog = opened(tmp_path / "b", known=known)
        assert (catalog.known, catalog.describe()) == (known, facts)
    with pytest.raises(StateError):
        opened(tmp_path / "b", index=False, counts=6, known="offsets")
    write_plain(tmp_path / "b" / "1.tar", make(6, 500))
    build_index(tmp_path / "b")
    assert opened(tmp_path / "b").describe() != indexed
    write_plain(tmp_path / "b" / "4.tar", make(60))
    assert opened(tmp_path / "b", index=False).describe() != nothing


def test_stdin_cannot_resume(tmp_path):
    assert not opened("-").resumable
    assert opened(f"pipe:cat {tmp_path}/0.tar").resumable


def test_a_key_rule_of_ones_own(tmp_path):
    def rule(name):
        return tuple(name.rsplit(".", 1))

    samples = [{"__key__": f"img.{n}", "txt": b"x"} for n in range(4)]
    build_index(write_plain(tmp_path / "0.tar", samples), key=rule)
    assert everything(open_shards(Storage(), tmp_path, TarOptions(key=rule))) == samples
    with pytest.raises(StaleIndexError):
        read(opened(tmp_path), 0, [1])


def test_links_and_concatenated_archives(tmp_path):
    path = write_plain(tmp_path / "0.tar", make(3))
    with tarfile.open(path, "a") as archive:
        link = tarfile.TarInfo("linked.bin")
        link.type, link.linkname = tarfile.LNKTYPE, "000000.bin"
        archive.addfile(link)
    path.write_bytes(path.read_bytes() + write_plain(tmp_path / "more" / "1.tar", make(3, 3)).read_bytes())
    build_index(path, checksums=True)
    samples = [*make(3), {"__key__": "linked", "bin": make(1)[0]["bin"]}, *make(3, 3)]
    assert everything(opened(path)) == samples
    assert [read(opened(path), 0, [row])[0] for row in range(7)] == samples


@pytest.mark.filterwarnings("ignore::shardline.sources.errors.ShardlineWarning")
def test_outside_archives_read_the_same_by_index(outside_tars, tmp_path):
    compared = 0
    for path in sorted(p for p in outside_tars.rglob("*") if p.is_file() and "large" not in p.name):
        try:
            build_index(path, out=tmp_path, checksums=True)
        except DataError:
            continue
        catalog = opened(path, index=tmp_path)
        samples = drain(catalog.scan(0, 0))
        assert everything(catalog) == samples, path.name
        assert [read(catalog, 0, [row])[0] for row in range(min(50, len(samples)))] == samples[:50], path.name
        compared += bool(samples)
    assert compared > 5
