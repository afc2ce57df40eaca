import gzip
import random
import re
import subprocess

import pytest
from tar_making import errors, pack

import shardline as sl
from shardline.sources.storage import Storage

MEMBERS = [(f"{n}.{field}", random.Random(n).randbytes(1500)) for n in range(20) for field in ("bin", "txt")]
DATA = pack(MEMBERS)  # 2,048 bytes a member


def split(folder, data, size, prefix, *flags):
    subprocess.run(["split", "-b", str(size), *flags, "-", prefix], input=data, cwd=folder, check=True)
    return sorted(folder.iterdir())


def contents(url, **options):
    return [(f"{s['__key__']}.{field}", s[field]) for s in sl.shards(url, **options) for field in ("bin", "txt")]


@pytest.mark.parametrize(
    "data, size, arguments",
    [
        (DATA, 30_000, ["data.tar."]),
        (DATA, 15 * 2048, ["data.tar.", "-d", "-a3"]),  # between the members of a sample
        (DATA, 16 * 2048, ["my data.tar_part_"]),  # between samples
        (DATA, 82_432, ["x"]),  # inside the end marker
        (gzip.compress(DATA), 12_000, ["data.tar.gz.part-", "-d"]),
    ],
    ids=range(5),
)
def test_parts_are_refused_with_remedies_that_work(tmp_path, data, size, arguments):
    parts = split(tmp_path, data, size, *arguments)
    for urls in (parts, *parts):
        with pytest.raises(sl.DataError, match="parts of one split tar") as caught:
            contents(urls, on_error="skip", end_marker=False)
    with pytest.raises(sl.DataError, match="parts of one split tar"):
        sl.build_index(parts)
    with pytest.raises(sl.DataError, match="part of a split tar"):
        contents(tmp_path)
    command, url = re.search(r'`(.*)`.*"(pipe:.*)"', str(caught.value)).groups()
    assert contents(url) == MEMBERS
    subprocess.run(command, shell=True, check=True)
    assert contents(tmp_path) == MEMBERS


def test_zeros_in_a_member_are_no_end_marker(tmp_path):
    data = pack([(name, bytes(1536)) for name, _ in MEMBERS])
    with pytest.raises(sl.DataError, match="parts of one split tar"):
        contents(split(tmp_path, data, 25 * 2048, "data.tar."), on_error="skip")


def test_numbers_without_leading_zeros_are_joined_in_order(tmp_path):
    for number, at in enumerate(range(0, len(DATA), 8000), 1):
        (tmp_path / f"data.tar.part{number}").write_bytes(DATA[at : at + 8000])
    with pytest.raises(sl.DataError) as caught:
        contents(f"{tmp_path}/data.tar.*")
    assert contents(re.search('"(pipe:.*)"', str(caught.value))[1]) == MEMBERS


@pytest.mark.parametrize("data", [DATA, gzip.compress(DATA)], ids=["plain", "gzip"])
def test_a_part_whose_fellows_cannot_be_seen_is_still_named(tmp_path, data):
    for part in split(tmp_path, data, 12_000, "data.tar.")[:2]:
        first = str(errors(Storage(), f"pipe:cat {part}")[0])
        assert "part of a split tar" in first and "again" not in first


@pytest.mark.parametrize("squeeze", [bytes, gzip.compress])
def test_whole_tars_may_be_named_like_parts(tmp_path, squeeze):
    for number in range(2):
        (tmp_path / f"data.tar.00{number}").write_bytes(squeeze(pack(MEMBERS[20 * number :][:20])))
    assert contents(f"{tmp_path}/data.tar.*") == MEMBERS


def test_a_folder_says_that_it_leaves_out_parts(tmp_path):
    split(tmp_path, DATA, 30_000, "big.tar.")
    (tmp_path / "small.tar").write_bytes(pack(MEMBERS[:2]))
    with pytest.warns(sl.ShardlineWarning, match=r"big\.tar\.aa seems to be a part"):
        assert contents(tmp_path) == MEMBERS[:2]


@pytest.mark.parametrize("shards", [(DATA, bytes(10240), DATA), (DATA[: 40 * 2048], DATA)], ids=["empty", "unmarked"])
def test_whole_shards_named_like_parts_are_read(tmp_path, shards):
    for number, data in enumerate(shards):
        (tmp_path / f"data-part-{number}").write_bytes(data)
    assert contents(sorted(tmp_path.iterdir()), end_marker=False) == MEMBERS * 2
