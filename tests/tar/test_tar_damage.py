import gzip
import random
import tarfile

import pytest
from tar_making import Streamed, assert_resumes, errors, flat, link, numbered, pack, read, save, values

from shardline.sources.errors import DataError, LimitError
from shardline.sources.limits import Limits
from shardline.sources.storage import Storage
from shardline.sources.tar import TarOptions, layout, members, scan

SAMPLES = numbered(8)
DATA = pack(flat(SAMPLES))  # 3,072 bytes a sample
MARKER = 8 * 3072


@pytest.fixture(params=[None, 700], ids=["file", "stream"])
def storage(request):
    return Streamed(request.param) if request.param else Storage()


def flipped(data, at, bits=1):
    return data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :]


def test_every_cut_is_an_error_after_the_whole_samples(storage, tmp_path):
    for cut in [*range(256, MARKER + 512, 256), MARKER + 1]:
        path = save(tmp_path, DATA[:cut])
        *kept, last = read(storage, path)
        assert last is None and kept == SAMPLES[: max((cut - 512) // 3072, 0)], cut
        assert f"{path}, offset " in str(errors(storage, path)[0]) and "truncated" in str(errors(storage, path))


def test_a_count_or_the_option_stands_in_for_the_end_marker(storage, tmp_path):
    path = save(tmp_path, DATA[:MARKER])
    assert "end_marker=False" in str(errors(storage, path)[0])
    for options in ({"count": 8}, {"end_marker": False}):
        assert read(storage, path, **options) == SAMPLES
        assert_resumes(storage, path, **options)
    assert read(storage, path, count=9) == [*SAMPLES[:7], None]
    assert_resumes(storage, path, count=9)
    with pytest.raises(DataError, match="end marker"):
        list(members(storage, str(path), TarOptions()))


@pytest.mark.parametrize("member, lost", [(0, [0]), (9, [2, 3]), (10, [3]), (11, [3, 4]), (23, [7])])
def test_a_bad_header_loses_the_samples_that_it_may_belong_to(storage, tmp_path, member, lost):
    for within in (0, 130, 150, 400):
        path = save(tmp_path, flipped(DATA, member * 1024 + within))
        assert read(storage, path) == [None if i in lost else s for i, s in enumerate(SAMPLES)]
        assert all(f"{path}, offset {member * 1024:,}" in str(error) for error in errors(storage, path))
    assert_resumes(storage, path)


def test_a_damaged_nested_tar_gives_none_of_its_members(storage, tmp_path):
    data = pack([*flat(SAMPLES[:2]), ("inner.tar", DATA), *flat(SAMPLES[6:])])
    assert read(storage, save(tmp_path, flipped(data, 2 * 3072 + 2))) == [SAMPLES[0], None, None, SAMPLES[7]]


@pytest.mark.parametrize("start, size", [(8192, 4096), (4096, 512), (4096, 12288), (5000, 3000)])
def test_zeroed_bytes_are_no_end_marker(storage, tmp_path, start, size):
    path = save(tmp_path, DATA[:start] + bytes(size) + DATA[start + size :])
    found = read(storage, path)
    assert None in found and found[0] == SAMPLES[0] and found[-1] == SAMPLES[-1]
    assert all(sample in SAMPLES for sample in found if sample)
    assert_resumes(storage, path)


def test_a_download_that_was_allocated_but_not_finished(storage, tmp_path):
    path = save(tmp_path, DATA[:7168] + bytes(2 << 20))
    assert read(storage, path) == [*SAMPLES[:2], None]
    assert read(storage, path, 3072, 9216) == [SAMPLES[1], None]


def test_a_range_beyond_the_end_is_an_error(storage, tmp_path):
    path = save(tmp_path, DATA[:7168])
    assert read(storage, path, 3072, 9216) == [SAMPLES[1], None]
    assert read(storage, path, 9216, 12288) == read(storage, path, 9216) == [None]


@pytest.mark.parametrize(
    "data, name",
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>" + b"Sign in. " * 200, "HTML page"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "XML"),
        (b'{"error": "no such file"}', "JSON"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(2000), "zip archive"),
        (gzip.compress(b"<html>"), "HTML page"),
        (gzip.compress(gzip.compress(DATA)), "compressed twice"),
        (b"Entry not found", "not a tar"),
        (random.Random(0).randbytes(5000), "not a tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_tar_is_named(storage, tmp_path, data, name):
    path = save(tmp_path, data)
    [(error, _)] = values(storage, path, end_marker=False)
    assert name in str(error) and str(path) in str(error)


def test_a_bad_gzip_trailer_is_an_error(storage, tmp_path):
    data = gzip.compress(DATA)
    for bad in (data[:-1], flipped(data, len(data) - 6)):
        path = save(tmp_path, bad)
        assert read(storage, path)[-1] is None and "gzip" in str(errors(storage, path)[0])
        assert_resumes(storage, path)


def random_shard(rng):
    """The samples, their tar, and the offsets of its header blocks."""
    stem = rng.choice(["", "d/é", "x" * 120])
    sizes = [0, 5, 512, 700, 20_000]
    samples = [
        (f"{stem}{i}", {f: rng.randbytes(rng.choice(sizes)) for f in "abc"[: rng.randint(1, 3)]})
        for i in range(rng.randint(1, 9))
    ]
    data = pack(flat(samples), rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]), rng.choice([0, 0.5]))
    return samples, data, [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]


def spoil(rng, data, headers):
    """Damage that tar can reveal. Contents have no checksum, and whole members can go without a trace."""
    at = rng.choice(headers) + rng.randrange(512)
    kind = rng.randrange(4)
    if kind == 0:
        return data[: rng.randrange(headers[-1] + 512)]
    if kind == 1:
        return data[:at] + rng.randbytes(rng.randint(1, 2000)) + data[at:]
    if kind == 2:
        return data[:at] + data[at + rng.randrange(1, 2000, 2) :]
    for header in rng.sample(headers, min(len(headers), rng.randint(1, 3))):
        data = flipped(data, header + rng.randrange(512), rng.randint(1, 255))
    return data


@pytest.mark.parametrize("seed", [0, 2, 104])
def test_fuzz_gives_what_was_packed_or_an_error(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(150):
        samples, data, headers = random_shard(rng)
        path = save(tmp_path, spoil(rng, data, headers))
        found = read(Storage(), path)
        kept = [sample for sample in found if sample]
        assert kept == [sample for sample in samples if sample in kept]
        assert None in found or kept == samples
        assert read(Streamed(rng.choice([333, 4096, 1 << 16])), path) == found
        assert_resumes(Storage(), path)


def with_checksum(block):
    block = block[:148] + b" " * 8 + block[156:]
    return block[:148] + b"%06o\0 " % sum(block) + block[156:]


@pytest.mark.filterwarnings("ignore::shardline.sources.errors.ShardlineWarning")
@pytest.mark.parametrize("seed", range(2))
def test_fuzz_with_valid_checksums_raises_only_our_errors(tmp_path, seed):
    rng, limits = random.Random(seed), Limits(member_bytes=1 << 20)
    holes = tarfile.TarInfo("s.bin")
    edits = [(156, bytes([kind])) for kind in b"0125xgLKSMV?"] + [
        (482, b"\1"),
        (345, b"p" * 155),
        (0, b"n" * 100),
    ]
    edits += [(124, size) for size in (b"\x80" + b"\xff" * 11, b"\x80\0\0\0\x01", b"7" * 12, b"00000000777")]
    edits += [(512, b"99999 a=b\n"), (512, b"11 size=-1\n\0"), (512, b"27 size=999999999999999999\n\0")]
    for _ in range(300):
        keys = rng.sample(["major", "map", "size", "offset", "numbytes", "realsize"], 3)
        holes.pax_headers = {f"GNU.sparse.{key}": rng.choice(["0", "1", "-1", "0,0", "9" * 30]) for key in keys}
        data = random_shard(rng)[1] + pack([holes, link("l.a", "0.a")], tarfile.PAX_FORMAT)
        headers = [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]
        data = bytearray(data)
        for at in rng.choices(headers, k=3):
            within, text = rng.choice([*edits, (rng.randrange(600), rng.randbytes(3))])
            data[at + within : at + within + len(text)] = text
            data[at : at + 512] = with_checksum(data[at : at + 512])
        path = save(tmp_path, data)
        found = read(Storage(), path, limits=limits)
        assert read(Streamed(rng.choice([333, 1 << 16])), path, limits=limits) == found
        if None in found:
            with pytest.raises(DataError):
                layout(Storage(), str(path), TarOptions(limits=limits), checksums=True)


def huge_header(kind):
    info = tarfile.TarInfo("huge")
    info.type, info.size = kind, 1 << 30
    return info.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize("kind", [b"x", b"g", b"L", b"K"])
def test_a_huge_header_is_refused_before_its_content_is_read(tmp_path, kind):
    storage = Streamed(4096)
    reading = scan(storage, str(save(tmp_path, huge_header(kind) + bytes(1 << 20))), TarOptions())
    [error] = next(iter(reading)).values
    assert isinstance(error, LimitError) and "header_bytes" in str(error)
    assert len(storage.latest._left) > 1_000_000


@pytest.mark.parametrize("member, lost", [(0, [0]), (9, [2, 3]), (10, [3])])
def test_reading_goes_on_after_a_huge_header(storage, tmp_path, member, lost):
    path = save(tmp_path, DATA[: member * 1024] + huge_header(b"x") + b"a" * 1024 + DATA[member * 1024 :])
    found, counted = read(storage, path), read(storage, path, count=8)
    kept = [sample for i, sample in enumerate(SAMPLES) if i not in lost]
    assert list(filter(None, found)) == list(filter(None, counted)) == kept
    assert found.count(None) == 2 and counted.count(None) == 1
    assert_resumes(storage, path)
