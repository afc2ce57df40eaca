import gzip
import random
import struct
from contextlib import closing

import msgpack
import pytest
from catalog_checks import check, everything, scan, values
from faulty_http import serve

from shardline.sources.errors import DataError, LimitError, UsageError
from shardline.sources.formats import content, open_msgpack, open_records
from shardline.sources.limits import Limits
from shardline.sources.storage import Storage


def framed(records, prefix="<I"):
    return b"".join(struct.pack(prefix, len(record)) + record for record in records)


def packed(records):
    return b"".join(map(msgpack.packb, records))


both = pytest.mark.parametrize(("opener", "write"), [(open_records, framed), (open_msgpack, packed)])


@pytest.mark.parametrize("seed", range(40))
def test_every_record_once_and_resume_anywhere(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(content, "CHUNK_BYTES", rng.choice([1, 13, 5000]))
    prefix, expected = rng.choice("<>") + rng.choice("BHIQ"), []
    for number in range(rng.randint(1, 3)):
        records = [rng.randbytes(rng.choice([0, 1, 255])) for _ in range(rng.choice([0, 1, 70]))]
        records = [rng.choice([None, {1: [r], "a": 2.5}]) for r in records] if seed % 2 else records
        data = packed(records) if seed % 2 else framed(records, prefix)
        (tmp_path / f"{number}.part").write_bytes(rng.choice([bytes, gzip.compress])(data))
        expected += records
    urls = f"{tmp_path}/*.part"
    check(
        open_msgpack(Storage(), urls) if seed % 2 else open_records(Storage(), urls, prefix=prefix),
        expected,
        rng,
    )


@both
def test_over_a_faulty_server_and_resumed_by_offset(tmp_path, opener, write):
    rng = random.Random(0)
    records = [rng.randbytes(rng.randrange(2000)) for _ in range(600)]
    (tmp_path / "a").write_bytes(write(records))
    local = opener(Storage(), tmp_path / "a")
    expected = everything(local)
    with serve(tmp_path, reset=0.5, early_close=0.5, max_faults=2) as server, closing(Storage()) as storage:
        remote = opener(storage, f"{server.url}/a")
        assert everything(remote) == expected and values(remote) == records
        assert remote.describe() == local.describe() and server.faults.total() == 2
        before = server.bytes_sent
        assert scan(remote, 0, expected[-3][2]) == expected[-2:]
        assert scan(remote, 0, expected[-1][2]) == []
        assert server.bytes_sent - before < 5000


@both
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_cut_inside_a_record_is_an_error_after_the_others(tmp_path, opener, write, pack):
    data, start = write([b"one", b"second"]), len(write([b"one"]))
    for size in range(start + 1, len(data)):
        (tmp_path / "a").write_bytes(pack(data[:size]))
        with closing(opener(Storage(), tmp_path / "a").scan(0, 0)) as reading:
            assert next(iter(reading)).values == [b"one"]
            with pytest.raises(DataError, match=f"a, the record at byte {start}.*cut short"):
                list(reading)


@both
@pytest.mark.parametrize("size", [2000, 1_000_000])
def test_a_record_is_limited(tmp_path, opener, write, size):
    (tmp_path / "a").write_bytes(write([b"a", bytes(size), b"b"]))
    assert values(opener(Storage(), tmp_path / "a")) == [b"a", bytes(size), b"b"]
    with pytest.raises(LimitError, match="member_bytes"):
        values(opener(Storage(), tmp_path / "a", limits=Limits(member_bytes=1000)))


def test_a_length_that_looks_like_gzip(tmp_path):
    (tmp_path / "a").write_bytes(framed([b"\xff" * 0x088B1F]))
    assert values(open_records(Storage(), tmp_path / "a")) == [b"\xff" * 0x088B1F]


def test_mistakes_are_named(tmp_path):
    path = tmp_path / "a"
    for opener, data, cause in [
        (open_records, framed([b"abc"], ">I"), "prefix='<I'"),
        (open_msgpack, b"\x01\xc1", "byte 1 is not msgpack"),
        (open_msgpack, b"<html><body>Sign in", "HTML"),
        (open_records, b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
    ]:
        path.write_bytes(data)
        with pytest.raises(DataError, match=cause):
            values(opener(Storage(), path))
    for prefix in ("I", "<i", 4):
        with pytest.raises(UsageError, match="little-endian"):
            open_records(Storage(), path, prefix=prefix)
