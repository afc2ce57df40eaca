import json
import pickle

import pytest
from tool_kit import run, shard_paths, snapshot, write_dataset, write_files, write_tar

import shardline as sl

SAMPLE = 2048  # bytes of tar for each sample of `write_dataset`


@pytest.fixture
def found(tmp_path):
    def verify(**options):
        done = sl.tools.verify(tmp_path / "in", work=tmp_path / "work", workers=1, **options)
        return [(f.kind, f.shard.rpartition("/")[2], f.key) for f in done.findings]

    return verify


def change(folder, shard, edit):
    path = shard_paths(folder)[shard]
    path.write_bytes(edit(path.read_bytes()))


@pytest.mark.parametrize("options", [{}, {"index": False}, {"checksums": True, "suffix": ".tar.gz"}])
def test_a_sound_dataset_has_no_findings_and_stays_as_it_is(tmp_path, found, options):
    before = snapshot(write_dataset(tmp_path / "in", **options))
    assert found(decode=True) == []
    assert snapshot(tmp_path / "in") == before and snapshot(tmp_path / "work") == {}


def test_every_fault_is_found_in_one_run(tmp_path, found, capsys):
    folder = write_dataset(tmp_path / "in", 50, checksums=True)
    change(folder, 0, lambda data: data[: 8 * SAMPLE + 1200])
    change(folder, 1, lambda data: data.replace(b"text 12", b"text 21").replace(b"text 17", b"text 71"))
    change(folder, 2, lambda data: data.replace(b"0024.cls", b"0024.clz"))
    shard_paths(folder)[4].unlink()
    assert found() == [
        ("missing", "in-04.tar", None),
        ("truncated", "in-00.tar", "0008"),
        ("missing", "in-00.tar", "0009"),
        ("checksum", "in-01.tar", "0012"),
        ("checksum", "in-01.tar", "0017"),
        ("damaged", "in-02.tar", "0024"),
        ("damaged", "in-02.tar", "0025"),
    ]
    status, out, _ = run(capsys, "verify", folder, "--work", tmp_path, "-j1")
    assert status == 1 and f"checksum: {folder}/in-01.tar, key '0012'" in out and "7 findings" in out


def test_duplicates_and_splits_within_and_across_shards(tmp_path, found):
    layout = [["a.jpg", "b.jpg", "c.jpg", "a.txt", "b.txt"], ["it's.jpg", "it's.jpg", "d.jpg"], ["c.txt", "d.jpg"]]
    for n, names in enumerate(layout):
        write_tar(tmp_path / f"in/{n}.tar", [(name, b"") for name in names])
    assert found() == [
        ("split", "0.tar", "a"),
        ("split", "0.tar", "b"),
        ("duplicate", "1.tar", "it's"),
        ("split", "2.tar", "c"),
        ("duplicate", "2.tar", "d"),
    ]


def test_stale_indexes(tmp_path, found):
    folder = write_dataset(tmp_path / "in")
    write_tar(folder / "in-00.tar", [("other.txt", b"")])
    change(folder, 1, lambda data: data + bytes(512))
    (folder / "in-02.tar.shardline.index").unlink()
    sidecar = folder / "in-03.tar.shardline.index"
    sidecar.write_bytes(sidecar.read_bytes()[:-1])
    assert found() == [("stale index", f"in-0{n}.tar", None if n else "other") for n in range(4)]
    sl.tools.index(folder, workers=1)
    assert found() == []
    (folder / "shardline.manifest").write_bytes(b"?")
    assert found() == [("stale index", "in-00.tar", None)]


def test_a_wrong_count_and_a_page_in_place_of_a_shard(tmp_path, found):
    folder = write_dataset(tmp_path / "in", 20, index=False)
    write_files(folder, {"sizes.json": json.dumps({"in-00.tar": 11, "in-01.tar": 10}), "in-01.tar": "<html>"})
    assert found() == [("stale index", "in-00.tar", None), ("damaged", "in-01.tar", None)]


def test_decoding_names_each_field_and_loads_no_pickle(tmp_path, found):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    members = [("a.jpg", b"\xff\xd8\xff"), ("a.json", b"{"), ("b.cls", b"7"), ("b.pkl", pickle.dumps(Trap()))]
    write_tar(tmp_path / "in/0.tar", members)
    assert found() == []
    assert found(decode=True) == [("undecodable", "0.tar", "a")] * 2
    assert not (tmp_path / "ran").exists()
