"""Inputs that look like others, and would give wrong samples in silence."""

import io
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shardsets import jpeg, stop_after

import shardline as sl


def test_two_splits_in_one_folder_are_pointed_out(tmp_path):
    for name in ("train.bin", "val.bin"):
        np.arange(1, 9, dtype="uint16").tofile(tmp_path / name)
    with pytest.warns(sl.ShardlineWarning, match="look like two splits"):
        assert len(sl.tokens(tmp_path, 4)) == 4
    assert len(sl.tokens(tmp_path / "train", 4)) == 2


def test_an_end_token_that_never_comes_and_a_lost_idx_are_noticed(tmp_path):
    (np.arange(2000, dtype="uint16") + 300).tofile(tmp_path / "a.bin")
    with pytest.warns(sl.ShardlineWarning, match="The id 7 is not among"):
        len(sl.tokens(tmp_path / "a.bin", 4, eos=7, boundaries=True))
    sl.mock([1, 2], 2).write_shards(tmp_path / "set/%d.bin", max_count=1, dtype="int32")
    os.remove(tmp_path / "set/1.idx")
    with pytest.raises(sl.UsageError, match=r"1\.bin has no \.idx"):
        len(sl.tokens(tmp_path / "set", 2))


def test_a_listed_name_is_no_pattern_and_a_linked_partition_is_refused(tmp_path):
    (tmp_path / "y=a").mkdir()
    for number, name in enumerate(["a*", "ab", "a{1,2}"]):
        pq.write_table(pa.table({"n": [number]}), tmp_path / f"y=a/{name}.parquet")
    assert sorted(row["n"] for row in sl.parquet(tmp_path)) == [0, 1, 2]
    (tmp_path / "latest").symlink_to("y=a")
    with pytest.raises(sl.UsageError, match="are one folder"):
        len(sl.parquet(tmp_path))


def test_the_numbers_of_tfrecord_shards_are_checked(tmp_path):
    record = bytes.fromhex("1200000000000000241f64250a100a0e0a056c6162656c12051a030a0107368c84b9")
    for name in ("a-00000-of-00003", "a-00002-of-00003"):
        (tmp_path / name).write_bytes(record)
    with pytest.warns(sl.ShardlineWarning, match="Only 2 of the 3 shards"):
        assert len(list(sl.tfrecords(tmp_path))) == 2
    (tmp_path / "a-00000-of-00001").write_bytes(record)
    with pytest.raises(sl.UsageError, match="several runs"):
        list(sl.tfrecords(tmp_path))


def test_mds_folders_of_the_same_shape_are_told_apart(tmp_path):
    shard = {"format": "mds", "version": 2, "samples": 2, "raw_data": {"basename": "s.mds", "bytes": 32}}
    shard |= {"column_names": ["n"], "column_encodings": ["int"], "column_sizes": [8]}
    for first, folder in enumerate(folders := [tmp_path / "a", tmp_path / "b"]):
        folder.mkdir()
        (folder / "s.mds").write_bytes(np.array([2, 16, 24, 32, first, 0, 9, 0], "<u4").tobytes())
        (folder / "index.json").write_text(json.dumps({"version": 2, "shards": [shard]}))
    with pytest.raises(sl.StateError):
        sl.mds(folders[::-1]).load_state_dict(stop_after(sl.mds(folders), 1)[1])


def test_a_separator_or_a_decimal_mark_in_doubt_is_not_guessed(tmp_path):
    def rows(text, **options):
        (tmp_path / "a.csv").write_text(text)
        return list(sl.csv(tmp_path / "a.csv", **options))

    assert rows("hello, world\tpos\n", header=["text", "label"]) == [{"text": "hello, world", "label": "pos"}]
    with pytest.raises(sl.UsageError, match="Pass separator="):
        rows("1,5;2\n", header=["x", "y"])
    with pytest.raises(sl.DataError, match="pass decimal="):
        rows("x\ty\n1.234\ta\n1,5\tb\n", types={"x": float})
    assert rows("1,Up,Comedy|Kids\n", header=["n", "title", "kinds"])[0]["kinds"] == "Comedy|Kids"
    assert rows('1,"a; b"\n', header=["n", "text"]) == [{"n": "1", "text": "a; b"}]
    with pytest.raises(sl.UsageError, match="is a title, or a header"):
        rows(",Scores\nname,kind\nAda,x\nBo,y\n")
    with pytest.warns(sl.ShardlineWarning, match="header again"):
        assert len(rows("a,b\nc,d\na,b\n")) == 1


@pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
def test_pack_keeps_the_pictures_beside_a_table(tmp_path):
    for path in ("cat/1.jpg", "dog/1.jpg"):
        (tmp_path / "in" / path).parent.mkdir(parents=True)
        (tmp_path / "in" / path).write_bytes(jpeg(0))
    pq.write_table(pa.table({"path": ["cat/1.jpg"], "md5": [b"\x01\xff"]}), tmp_path / "in/meta.parquet")
    done = sl.tools.pack(tmp_path / "in", tmp_path / "out", workers=1)
    assert [sample["jpg"] for sample in sl.shards(done.urls)] == [jpeg(0)] * 2
    with pytest.raises(sl.DataError, match="holds bytes"):
        sl.tools.pack(tmp_path / "in/meta.parquet", tmp_path / "other", workers=1)


def test_pack_follows_the_hubs_names_of_classes(tmp_path):
    def write(name, names):
        noted = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
        table = pa.table({"image": [{"bytes": jpeg(0), "path": None}], "label": [0]}).replace_schema_metadata(noted)
        pq.write_table(table, file := io.BytesIO())
        (tmp_path / name).write_bytes(file.getvalue())

    write("a.parquet", ["cat", "dog"])
    done = sl.tools.pack(tmp_path / "a.parquet", tmp_path / "out", classes=["dog", "cat"], workers=1)
    assert [sample["cls"] for sample in sl.shards(done.urls)] == [b"1"]
    (tmp_path / "hub").mkdir()
    write("hub/a.parquet", ["cat", "dog"])
    (tmp_path / "hub/banner.jpg").write_bytes(jpeg(1))
    assert sl.tools.pack(tmp_path / "hub", tmp_path / "whole", workers=1).classes == ["cat", "dog"]
    write("b.parquet", ["dog", "cat"])
    with pytest.raises(sl.DataError, match="number their classes differently"):
        sl.tools.pack(f"{tmp_path}/*.parquet", tmp_path / "other", workers=1)


def test_an_index_notices_a_row_in_the_place_of_its_last_blank_lines(tmp_path):
    rows = "".join(f'{{"n": {n}}}\n' for n in range(2000))
    (tmp_path / "a.jsonl").write_text(rows + "\n" * 9)
    sl.tools.index(tmp_path / "a.jsonl", workers=1)
    assert len(list(sl.jsonl(tmp_path / "a.jsonl"))) == 2000
    (tmp_path / "a.jsonl").write_text(rows + '{"n": 1}\n')
    with pytest.raises(sl.StaleIndexError):
        list(sl.jsonl(tmp_path / "a.jsonl"))
