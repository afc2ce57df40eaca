import gc
import io
import itertools
import os
import random
import shutil
import subprocess
import sys
import tarfile
import zlib
from contextlib import closing

import pytest
from faulty_http import serve
from tar_making import Streamed, assert_resumes, errors, flat, link, numbered, pack, plain, read, save, values

from shardline.sources import compression
from shardline.sources.errors import DataError, LimitError, NotFoundError, ShardlineWarning, UsageError
from shardline.sources.limits import Limits
from shardline.sources.storage import Storage
from shardline.sources.tar import TarOptions, layout, members, scan, split_name

KINDS = ["gzip", "zstd", "xz", "bzip2"]


@pytest.fixture(params=[None, 700, 1 << 20], ids=["file", "trickle", "stream"])
def storage(request):
    return Streamed(request.param) if request.param else Storage()


def squeeze(kind, data):
    packer = compression.compressor(kind, 1)
    return packer.compress(data) + packer.flush()


def by_webdataset(path):
    from webdataset.tariterators import group_by_keys, tar_file_expander

    with open(path, "rb") as file:
        return [plain(s) for s in group_by_keys(tar_file_expander([{"url": "", "stream": file}]))]


def mixed_sizes(seed, n):
    rng = random.Random(seed)
    sizes = [0, 1, 511, 512, 513, 16384, 16385, 40_000, 110_000]
    return [(f"d/{i}", {f: rng.randbytes(rng.choice(sizes)) for f in ("jpg", "cls", "a.b")}) for i in range(n)]


@pytest.mark.parametrize(
    "format, mtime", [(tarfile.USTAR_FORMAT, 0), (tarfile.GNU_FORMAT, 0), (tarfile.PAX_FORMAT, 0.5)]
)
def test_members_of_every_size_come_back(storage, tmp_path, format, mtime):
    samples = mixed_sizes(format, 80)
    path = save(tmp_path, pack(flat(samples), format, mtime))
    assert read(storage, path) == samples
    assert read(storage, path, fields=frozenset({"cls"})) == [(k, {"cls": f["cls"]}) for k, f in samples]
    assert read(storage, path, fields=frozenset({"other"})) == [(key, {}) for key, _ in samples]
    assert list(members(storage, str(path), TarOptions())) == flat(samples)
    runs = list(scan(storage, str(path), TarOptions()))
    assert len(runs) > 2 and all(run.nbytes < 4 << 20 for run in runs)
    assert runs[0].values[0]["__url__"] == str(path)


def test_the_key_rule_is_webdatasets():
    from webdataset.tariterators import base_plus_ext

    for parts in itertools.product(["", "a", "É", ".", "/", "B.c"], repeat=5):
        name = "".join(parts)
        key, field = base_plus_ext(name)
        assert split_name(name) == (None if key is None else (key, field.lower())), name


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_odd_names_group_as_in_webdataset(storage, tmp_path, format):
    names = ["./a.JPG", "./a.seg.PNG", "README", "__meta__/x.json", "__x.y__", "d/__m__/k.txt", "v1.0/b.txt"]
    names += ["日本/語.txt", "caf\udce9.txt", "l" * 300 + ".txt", "BZh91AY&SY.txt", "e.", "__a.txt"]
    path = save(tmp_path, pack([(name, b"%d" % i) for i, name in enumerate(names)], format))
    assert read(storage, path) == by_webdataset(path) != []


def test_a_first_name_that_begins_like_a_magic_number(storage, tmp_path):
    for key in ("BZh91AY&SY", "PK\x03\x04", "<html>", "\x1f\udc8b\x08"):
        path = save(tmp_path, pack([(f"{key}.txt", b"a"), ("b.txt", b"b")]))
        assert read(storage, path) == [(key, {"txt": b"a"}), ("b", {"txt": b"b"})]
        assert_resumes(storage, path)


def test_a_file_that_is_rewritten_during_a_scan(tmp_path):
    path = save(tmp_path, pack(flat(numbered(40, 100_000))))
    runs = iter(scan(Storage(), str(path), TarOptions()))
    next(runs)
    path.write_bytes(pack(flat(numbered(41, 100_000))))
    with pytest.raises(DataError, match="changed while"):
        list(runs)


@pytest.mark.parametrize("kind", [None, "gzip"])
def test_over_http(tmp_path, kind):
    samples = mixed_sizes(2, 30)
    data = pack([*flat(samples), *([] if kind else [link("z.jpg", "d/0.jpg")])], tarfile.PAX_FORMAT, 0.5)
    samples += [] if kind else [("z", {"jpg": samples[0][1]["jpg"]})]
    path, storage = save(tmp_path, squeeze(kind, data) if kind else data), Storage()
    with serve(tmp_path) as server, closing(storage):
        url = f"{server.url}/{path.name}?token=secret"
        assert read(storage, url) == samples
        assert "secret" not in values(storage, url)[0][0]["__url__"]
        offsets = layout(storage, url, TarOptions()).offsets.tolist()
        assert read(storage, url, offsets[-2]) == samples[-1:]
        assert read(storage, url, offsets[5], offsets[9]) == samples[5:9]
        assert read(storage, url, offsets[-3], offsets[-1]) == samples[-2:]


def test_scanning_leaks_no_objects(tmp_path):
    path, storage = save(tmp_path, pack(flat(mixed_sizes(3, 10) + numbered(200)))), Storage()
    blocks = []
    for _ in range(8):
        read(storage, path)
        read(storage, path, key=lambda name: split_name(name), fields=frozenset({"cls"}))
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[-1] - blocks[2] < 200


def test_a_pipe(tmp_path):
    samples = mixed_sizes(0, 10)
    for data in (pack(flat(samples)), squeeze("gzip", pack(flat(samples)))):
        url = f"pipe:cat {save(tmp_path, data)}"
        assert read(Storage(), url) == samples
        assert read(Storage(), url, values(Storage(), url)[4][1]) == samples[5:]


def test_macos_litter_is_ignored(storage, tmp_path):
    names = ["d/.DS_Store", "d/._a.jpg", "d/a.jpg", "d/._a.txt", "d/a.txt", "._d"]
    path = save(tmp_path, pack([(name, b"x") for name in names]))
    expected = [("d/a", {"jpg": b"x", "txt": b"x"})]
    assert read(storage, path) == read(storage, path, key=lambda n: tuple(n.rsplit(".", 1))) == expected


@pytest.mark.filterwarnings("ignore:.*gives no sample")
def test_outside_archives(storage, outside_tars):
    paths = sorted(outside_tars.glob("*/*.t[ag][rz]"))
    assert len(paths) >= 35
    for path in paths:
        if path.name == "sparse-large.tar":
            assert [type(error) for error in errors(storage, path)] == [LimitError]
        elif path.name == "gnu-incremental.tar":  # tarfile takes a time for a folder
            assert [key for key, _ in read(storage, path)] == ["test"]
        else:
            options = {"end_marker": path.name != "links-strip.tar"}
            assert read(storage, path, **options) == by_webdataset(path), path
            ours = dict(members(storage, str(path), TarOptions(**options)))
            with tarfile.open(path) as tar:
                files = {m.name: tar.extractfile(m).read() for m in tar if m.isreg()}
                assert files.items() <= ours.items(), path
                assert ours.keys() - files.keys() <= {m.name for m in tar if m.islnk() or m.issym()}


@pytest.mark.parametrize(
    "command",
    [
        "tar --format=gnu --sparse",
        "tar --format=oldgnu",
        "tar --format=posix --sparse --sparse-version=0.0",
        "tar --format=posix --sparse --sparse-version=0.1",
        "tar --format=posix --sparse --sparse-version=1.0",
        "tar --format=gnu --label=label.v1 --blocking-factor=128",
        "bsdtar",
        "bsdtar --format=pax",
        "bsdtar --format=gnutar",
    ],
)
def test_what_real_tools_pack(storage, tmp_path, command):
    tool = command.split()[0]
    if not shutil.which(tool) or (tool == "tar" and b"GNU" not in subprocess.check_output([tool, "--version"])):
        pytest.skip(f"needs {tool}")
    long = "d/" + "n" * 120
    (tmp_path / "d").mkdir()
    (tmp_path / "d/a.txt").write_bytes(b"shared")
    (tmp_path / f"{long}.txt").write_bytes(b"long")
    with open(tmp_path / "d/b.bin", "wb") as file:
        for i in range(30):
            file.seek(i * 16384 + 8192)
            file.write(b"part %d" % i)
        file.truncate(600_000)
    os.link(tmp_path / "d/a.txt", tmp_path / "d/b.txt")
    os.link(tmp_path / "d/b.bin", tmp_path / "d/c.bin")
    os.symlink("n" * 120 + ".txt", tmp_path / "d/c.txt")
    names = ["d/a.txt", "d/b.bin", "d/b.txt", "d/c.bin", "d/c.txt", f"{long}.txt"]
    subprocess.run([*command.split(), "-cf", "x.tar", "--no-recursion", "d", *names], cwd=tmp_path, check=True)
    path, contents = tmp_path / "x.tar", [(tmp_path / name).read_bytes() for name in names]
    assert flat(read(storage, path)) == list(zip(names, contents))
    assert_resumes(storage, path)
    found = layout(storage, str(path), TarOptions(), checksums=True)
    assert not found.plain
    assert found.members.crc32.tolist() == [zlib.crc32(content) for content in contents]
    assert found.members.size.tolist() == [len(content) for content in contents]
    assert read(storage, path, *found.offsets[2:4].tolist()) == read(storage, path)[2:3]


def test_a_link_that_cannot_be_followed_loses_only_its_sample(storage, tmp_path):
    soft = [link("c.txt", "/elsewhere", tarfile.SYMTYPE), link("d.txt", "d.txt", tarfile.SYMTYPE)]
    data = pack([("a.txt", b"a"), link("b.txt", "a.txt"), *soft, ("e.txt", b"e")])
    a, b, e = ("a", {"txt": b"a"}), ("b", {"txt": b"a"}), ("e", {"txt": b"e"})
    path = save(tmp_path, data)
    assert read(storage, path) == [a, b, None, None, e]
    assert "--dereference" in str(errors(storage, path)[0])
    path = save(tmp_path, squeeze("gzip", data))
    assert read(storage, path) == [a, None, None, None, e]
    assert "--hard-dereference" in str(errors(storage, path)[0])


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_concatenated_archives_cursors_and_ranges(storage, tmp_path, kind):
    samples = numbered(6)
    parts = [
        pack(flat(samples[:3]))[: 9 * 1024 + 1024],
        pack([]),
        pack(flat(samples[3:])),
        pack(flat(samples)),
    ]
    path = save(tmp_path, b"".join(squeeze(kind, part) if kind else part for part in parts))
    assert read(storage, path) == samples * 2
    assert_resumes(storage, path)
    found = layout(storage, str(path), TarOptions())
    assert (found.size, found.compressed) == (path.stat().st_size, bool(kind))
    offsets = found.offsets.tolist()
    for i, j in [(0, 1), (2, 3), (3, 4), (1, 8), (11, 12), (0, 12), (4, 4)]:
        assert read(storage, path, offsets[i], offsets[j]) == (samples * 2)[i:j]


def test_a_join_on_a_page_boundary_is_no_hole(storage, tmp_path):
    samples = numbered(3)
    parts = [pack([("a.txt", b"a")])[:2048], pack(flat(samples[:1])), pack(flat(samples[1:]))]
    path = save(tmp_path, b"".join(parts))
    assert read(storage, path)[1:] == samples
    assert_resumes(storage, path)


def test_a_range_costs_one_request(tmp_path):
    path, storage = save(tmp_path, pack(flat(numbered(9)))), Streamed(4096)
    storage.read = None
    reading = scan(storage, str(path), TarOptions(), 3072, 9216)
    assert storage.opened == [(3072, 9216)]
    assert [key for run in reading for key in run.keys] == ["000001", "000002"]
    assert len(storage.opened) == 1


def test_layout_gives_each_members_place(storage, tmp_path):
    samples = mixed_sizes(1, 40)
    data = pack(flat(samples), tarfile.PAX_FORMAT, 0.5)
    path = save(tmp_path, data)
    for checksums in (False, True):
        found = layout(storage, str(path), TarOptions(fields=frozenset({"cls"})), checksums=checksums)
        table = zip(*found.members[:4])
        assert [(f"{found.keys[i]}.{f}", data[at : at + n]) for i, f, at, n in table] == flat(samples)
        assert found.plain and found.offsets.tolist() == [0] + [c for _, c in values(storage, path)]
    assert found.members.crc32.tolist() == [zlib.crc32(content) for _, content in flat(samples)]
    with pytest.raises(DataError, match="truncated"):
        layout(storage, str(save(tmp_path, data[:100_000])), TarOptions())


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_over_8_gib(tmp_path, format):
    info, path = tarfile.TarInfo("a.bin"), tmp_path / "big.tar"
    info.size = (9 << 30) + 512
    with open(path, "wb") as file:
        file.write(info.tobuf(format))
        file.seek(info.size, io.SEEK_CUR)
        file.write(pack([("a.txt", b"a"), ("b.txt", b"b")]))
    assert read(Storage(), path, fields=frozenset({"txt"})) == [("a", {"txt": b"a"}), ("b", {"txt": b"b"})]
    assert layout(Storage(), str(path), TarOptions()).members.size.tolist() == [info.size, 1, 1]
    assert read(Storage(), path, limits=Limits(member_bytes=1 << 30)) == [None, ("b", {"txt": b"b"})]


@pytest.mark.parametrize(
    "limit, culprit",
    [
        ("member_bytes", [("k.bin", bytes(2000))]),
        ("header_bytes", [("k" * 2000 + ".bin", b"")]),
        ("members_per_sample", [(f"k.f{i}", b"") for i in range(1001)]),
        ("members_per_sample", [(f"k.f{i}", b"") for i in range(5000)]),
    ],
)
def test_limits_refuse_and_name_themselves(storage, tmp_path, limit, culprit):
    samples = numbered(6)
    path = save(tmp_path, pack(flat(samples[:3]) + culprit + flat(samples[3:]), tarfile.PAX_FORMAT))
    found = errors(storage, path, limits=Limits(**{limit: 1000}))
    assert found and all(isinstance(e, LimitError) and f"Limits({limit}=" in str(e) for e in found)
    kept = [sample for sample in read(storage, path, limits=Limits(**{limit: 1000})) if sample]
    assert kept[:2] == samples[:2] and kept[-2:] == samples[-2:] and all(s in samples for s in kept)
    assert not errors(storage, path)


@pytest.mark.parametrize("n", [2, 6000])
@pytest.mark.parametrize("order", ["by type", "random"])
def test_unsorted_packing_is_named_before_any_half_sample(tmp_path, n, order):
    files = [(f"{i}.{field}", b"") for field in ("jpg", "txt") for i in range(n)]
    if order == "random" and n > 2:
        random.Random(0).shuffle(files)
    path = save(tmp_path, pack(files))
    for storage in (Storage(), Streamed(1 << 16)):
        [(error, _)] = values(storage, path)
        assert all(s in str(error) for s in (str(path), "unsorted", "reshard --regroup", "tar --sort=name"))
    with pytest.raises(DataError, match="unsorted"):
        layout(Storage(), str(path), TarOptions())
    assert list(members(Storage(), str(path), TarOptions())) == files


def test_unsorted_packing_is_named_late_where_the_end_cannot_be_seen(tmp_path):
    files = [(f"{i}.{field}", b"") for field in ("jpg", "txt") for i in range(14_000)]
    assert "unsorted" in str(values(Storage(), save(tmp_path, squeeze("gzip", pack(files))))[-1][0])


def test_lone_members_of_several_kinds_are_not_unsorted(tmp_path):
    files = [(f"{i}.{'jpg' if i < 2500 else 'txt'}", b"") for i in range(3000)]
    assert flat(read(Storage(), save(tmp_path, pack(files)))) == files


def test_archives_of_different_fields_joined_are_unsorted(storage, tmp_path):
    path = save(tmp_path, pack([("a.jpg", b""), ("b.jpg", b"")]) + pack([("a.txt", b""), ("b.txt", b"")]))
    assert "unsorted" in str(errors(storage, path)[0])


@pytest.mark.parametrize("names", ["a.txt a.txt c.txt", "a.txt a.TXT c.txt", "a.txt b.txt a.txt c.txt"])
@pytest.mark.parametrize("fields", [None, frozenset({"jpg"})])
def test_a_name_twice(storage, tmp_path, names, fields):
    path = save(tmp_path, pack([(name, b"") for name in names.split()]))
    [error] = errors(storage, path, fields=fields)
    assert str(path) in str(error) and "'a' has the field 'txt' twice" in str(error)
    assert read(storage, path, fields=fields)[-1][0] == "c"


@pytest.mark.parametrize(
    "names",
    [
        ["img.1.jpg", "img.1.txt", "img.2.jpg", "img.2.txt"],
        ["img.1.jpg", "img.2.jpg"],
        [f"{pet}.{i}.jpg" for pet in ("cat", "dog") for i in range(200)],
    ],
)
def test_dots_that_merge_samples_are_named(tmp_path, names):
    path = save(tmp_path, pack([(name, b"") for name in names]))
    with pytest.warns(ShardlineWarning, match="dots in names merge samples.*key="):
        read(Storage(), path)
    by_last_dot = read(Storage(), path, key=lambda name: tuple(name.rsplit(".", 1)))
    assert [key for key, _ in by_last_dot] == list(dict.fromkeys(name[:-4] for name in names))


@pytest.mark.filterwarnings("error")
def test_dotted_fields_alone_raise_no_warning(tmp_path):
    names = [f"{key}.{field}" for key in "ab" for field in ("left.jpg", "right.jpg")]
    assert len(read(Storage(), save(tmp_path, pack([(name, b"") for name in names])))) == 2
    assert len(read(Storage(), save(tmp_path, pack([("a.1.x", b""), ("a.2.x", b"")])), key=split_name)) == 1


def test_a_faulty_key_rule_is_no_damage(tmp_path):
    path = save(tmp_path, pack([("a.txt", b"")]))
    with pytest.raises(UsageError, match="two strings"):
        read(Storage(), path, key=lambda name: name)
    with pytest.raises(UsageError, match="PermissionError"):
        read(Storage(), path, key=lambda name: (_ for _ in ()).throw(PermissionError()))


def test_a_missing_shard_raises_when_read(tmp_path):
    reading = scan(Storage(), str(tmp_path / "absent.tar"), TarOptions())
    with pytest.raises(NotFoundError):
        list(reading)


def test_a_shard_whose_names_are_all_ignored_warns(storage, tmp_path, recwarn):
    bare = pack([("0001", b"x"), ("0002", b"y")])
    assert len(read(storage, save(tmp_path, bare + pack([("a.txt", b"z")])))) == 1
    assert read(storage, save(tmp_path, pack([]))) == [] and not recwarn
    with pytest.warns(ShardlineWarning, match="gives no sample.*extensions"):
        assert read(storage, save(tmp_path, bare)) == []
