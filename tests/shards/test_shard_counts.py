import json

import numpy as np
import pytest
from shard_samples import everything, flip, make, opened, read, write, write_plain

from shardline.sources.errors import DataError, ShardlineWarning, StaleIndexError, UsageError

COUNTS = {"00000.tar": 3, "00001.tar": 5}
SAMPLES = make(3) + make(5, 3)
WIDS = [{"url": name, "nsamples": count} for name, count in COUNTS.items()]
FILES = {
    "sizes.json": {"00000.tar": "3", "00001.tar": 5.0, "other.tar": 9},
    "shardindex.json": {"wids_version": 1, "shardlist": WIDS[:1], "datasets": [{"shardlist": WIDS[1:]}]},
    "_info.json": {"splits": {"train": {"filenames": list(COUNTS), "shard_lengths": [3, 5]}}},
    "info.json": {"splits": {n: {"filenames": [n], "shard_lengths": [c]} for n, c in COUNTS.items()}},
    ".nv-meta/.info.json": {"energon_version": "7", "shard_counts": COUNTS | {"val/00000.tar": 77}},
}


@pytest.fixture
def folder(tmp_path):
    write_plain(tmp_path / "00000.tar", SAMPLES[:3])
    write_plain(tmp_path / "00001.tar", SAMPLES[3:])
    (tmp_path / ".nv-meta").mkdir()
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_a_file_of_counts_is_found(folder, name, encoding):
    (folder / name).write_text(json.dumps(FILES[name], indent=1), encoding, newline="\r\n")
    for catalog in (opened(folder), opened(folder, index=False, counts=folder / name)):
        assert (catalog.known, catalog.counts.tolist(), everything(catalog)) == ("counts", [3, 5], SAMPLES)
    assert opened(folder, index=False).known == "nothing"


@pytest.mark.parametrize("tool", ["dali", "img2dataset", "energon"])
def test_a_file_beside_each_shard(folder, tool):
    for name, count in COUNTS.items():
        file, data = {
            "dali": (name[:5] + ".idx", b"v1.2 %d\nbin 512 30 000000.bin\n" % count),
            "img2dataset": (name[:5] + "_stats.json", json.dumps({"count": 10, "successes": count}).encode()),
            "energon": (name + ".idx", bytes(8 * count + 8)),
        }[tool]
        (folder / file).write_bytes(data)
    assert opened(folder, counts=tool).counts.tolist() == [3, 5]
    assert opened(folder).known == ("nothing" if tool == "energon" else "counts")
    (folder / file).unlink()
    with pytest.raises(UsageError, match=f"{file}: it is missing"):
        opened(folder, counts=tool)


def test_counts_from_the_user(folder):
    (folder / ".info.yaml").write_text("shard_counts:\n  00000.tar: 3\n  00001.tar: 5\n")
    moved = {f"s3://old/place/{name}": count for name, count in COUNTS.items()}
    for counts in ([3, 5], np.array([3, 5]), COUNTS, moved, folder / ".info.yaml"):
        assert opened(folder, counts=counts).counts.tolist() == [3, 5]
    assert opened(folder, counts=3).counts.tolist() == [3, 3]
    assert everything(opened(f"pipe:cat {folder}/0000{{0,1}}.tar", counts=COUNTS)) == SAMPLES


def test_equal_names_in_two_folders(tmp_path):
    paths = [write_plain(tmp_path / name / "0.tar", make(n)) for name, n in (("train", 2), ("val", 1))]
    assert opened(paths, counts={"val/0.tar": 1, "train/0.tar": 2}).counts.tolist() == [2, 1]
    with pytest.raises(UsageError, match="no count for"):
        opened(paths, counts={"train/0.tar": 2})


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ([3], "1 numbers for 2 shards"),
        ([3, -1], "not a possible"),
        ([3, 2.5], "not a possible"),
        ([3, 10**400], "not a possible"),
        (True, "not a whole number"),
        ({"00000.tar": 3}, "no count for 00001.tar"),
        ({"/a/00000.tar": 3, "/b/00000.tar": 4, "00001.tar": 5}, "several counts"),
        (b"8", "__len__"),
        (b"", "empty"),
        (b'{"00000.tar": 3,}', "line 1"),
        (b'{"00000.tar": 3, "00000.tar": 4}', "twice"),
        (b'{"00000.tar": "1,000"}', "not a whole number"),
        (b'{"00000.tar": NaN}', "not a possible"),
        (b'{"shardlist": [{"url": "a"}]}', "nsamples"),
        (b'{"splits": 3}', "layout"),
        (b'{"datasets": [{"source_url": "http://127.0.0.1/x.json"}]}', "not relative"),
    ],
)
def test_unusable_counts_name_the_cause(folder, counts, cause):
    if isinstance(counts, bytes):
        (folder / "sizes.json").write_bytes(counts)
        with pytest.warns(ShardlineWarning, match=cause):
            assert everything(opened(folder)) == SAMPLES
        counts = folder / "sizes.json"
    with pytest.raises(UsageError, match=cause):
        opened(folder, counts=counts)


def test_a_command_in_a_file_is_never_run(folder):
    shards = [{"url": f"pipe:touch {folder}/ran; cat {n}", "nsamples": c} for n, c in COUNTS.items()]
    (folder / "a.json").write_text(json.dumps({"shardlist": shards}))
    (folder / "b.json").write_text(json.dumps({"datasets": [{"source_url": "a.json"}]}))
    assert everything(opened(folder, counts=folder / "b.json")) == SAMPLES
    (folder / "b.json").write_text(json.dumps({"datasets": [{"source_url": f"pipe:touch {folder}/ran"}]}))
    with pytest.raises(DataError, match="never run"):
        opened(folder, counts=folder / "b.json")
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("counts", "rows", "found"),
    [((3, 4), [3], "more"), ((3, 1), [0], "more"), ((3, 6), [5], "only 5"), ((3, 9), [4, 6], "only 5")],
)
def test_a_wrong_count_is_an_error(folder, counts, rows, found):
    (folder / "sizes.json").write_text(json.dumps(dict(zip(COUNTS, counts))))
    given = []
    with pytest.raises(StaleIndexError, match=rf"sizes\.json gives .*00001\.tar.*holds {found}.*shardline index"):
        for run in opened(folder).read(1, np.array(rows)):
            given += run.values
    assert len(given) < len(rows)  # a consumer that stops at its last row has seen the error


@pytest.mark.parametrize("counts", [[0, 5], [3, 0], [0, 0]])
def test_a_shard_counted_as_empty_is_checked(folder, counts):
    with pytest.raises(StaleIndexError, match="0 samples, but it holds some"):
        everything(opened(folder, counts=counts))


def test_counts_that_contradict_the_index(tmp_path):
    write(tmp_path / "0.tar", make(3))
    assert opened(tmp_path, counts=3).known == "offsets"
    with pytest.raises(StaleIndexError, match="3 by its index"):
        opened(tmp_path, counts=4)


def test_a_count_stands_in_for_the_end_marker(tmp_path):
    path = write_plain(tmp_path / "0.tar", make(4))
    path.write_bytes(path.read_bytes()[: 4 * 2048])
    assert everything(opened(path, counts=4)) == make(4)
    assert [isinstance(value, DataError) for value in everything(opened(path, counts=5))] == [0, 0, 0, 1, 1]


def test_with_damage_every_reader_numbers_the_rows_alike(tmp_path):
    path = write_plain(tmp_path / "0.tar", make(30))
    for offset in range(10 * 2048, 15 * 2048, 1024):
        flip(path, offset)
    catalog = opened(path, counts=30)
    values = [value for rows in (range(12), range(12, 29), [29]) for value in read(catalog, 0, rows)]
    sound = [value for value in values if not isinstance(value, DataError)]
    assert (len(values), sound) == (30, make(30)[:9] + make(30)[16:])
