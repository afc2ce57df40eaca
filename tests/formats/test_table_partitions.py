"""Nested columns and partition folders, with pyarrow.dataset as the oracle."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from catalog_checks import values
from faulty_http import serve
from test_table_formats import KINDS, write

import shardline as sl
from shardline.sources.errors import NotFoundError, ShardlineWarning, UsageError
from shardline.sources.formats import open_parquet
from shardline.sources.storage import Storage


def nested(count, blob=0):
    def meta(n):
        return {"blob": random.Random(n).randbytes(blob), "size": {"w": n} if n % 3 else None, "tags": [n], "x": -n}

    return pa.Table.from_pylist([{"id": n, "meta": meta(n) if n % 5 else None, "meta.x": n} for n in range(count)])


@pytest.mark.parametrize("kind", KINDS)
def test_fields_of_structs(tmp_path, kind):
    path = write(tmp_path / "a", nested(40), kind, 16)
    fields = {"meta.size.w": ("meta", "size", "w"), "meta.x": ("meta.x",), "meta.tags": ("meta", "tags"), "id": ("id",)}
    for fields in (fields, {**fields, "meta": ("meta",)}):  # noqa: B020
        expected = ds.dataset(nested(40)).to_table({name: ds.field(*path) for name, path in fields.items()})
        found = list(sl.parquet(path, columns=list(fields)))
        assert found == expected.to_pylist() and list(found[0]) == list(fields)
    batches = list(sl.parquet(path, columns=["meta.size.w"], batch_rows=1))
    assert batches[0]["meta.size.w"] == [None] and batches[1]["meta.size.w"].dtype == np.int64
    kept = sl.parquet(path, columns=["id"]).where(lambda columns: columns["meta.size.w"] > 30)
    assert [row["id"] for row in kept] == [31, 32, 34, 37, 38]
    with pytest.raises(UsageError, match=r"Did you mean 'meta\.size\.w'"):
        list(sl.parquet(path, columns=["meta.size.ww"]))


def test_only_the_named_leaves_are_fetched(tmp_path):
    write(tmp_path / "a", nested(400, 10_000), "parquet", 200)
    with serve(tmp_path) as server:
        assert (
            len(
                list(
                    sl.parquet(f"{server.url}/a", columns=["meta.size.w", "meta.x"]).where(
                        lambda c: c["meta.size.w"] > 0
                    )
                )
            )
            == 213
        )
        assert server.bytes_sent < 300_000


@pytest.fixture
def root(tmp_path):
    langs = ["en", "a/b é%", None, "7"]
    table = pa.table({"id": range(24), "year": [2023, 2024, -1] * 8, "lang": langs * 6})
    ds.write_dataset(
        table, root := tmp_path / "lr=3", format="parquet", partitioning=["year", "lang"], partitioning_flavor="hive"
    )
    for name in ("_SUCCESS", "_temporary/0/part.parquet", ".trash/part.parquet", "year=2023/_part.parquet"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"junk")
    return root


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


def test_partition_folders(root):
    expected = by_id(ds.dataset(root, partitioning="hive").to_table().to_pylist())
    assert by_id(sl.parquet(root)) == expected and list(next(iter(sl.parquet(root)))) == ["id", "year", "lang"]
    assert by_id(sl.parquet(root, partitions=False)) == [{"id": n} for n in range(24)]
    assert by_id(sl.parquet(root, columns=["lang", "id"])) == [{"lang": r["lang"], "id": r["id"]} for r in expected]
    assert sorted(row["year"] for row in sl.parquet(root, columns=["year"])) == sorted(r["year"] for r in expected)
    kept = sl.parquet(root, columns=["id"]).where(lambda c: (c["year"] == 2024) & (c["lang"] == "en"))
    assert list(kept) == [{"id": 4}, {"id": 16}]
    for batch in sl.parquet(root, batch_rows=2):
        assert batch["year"].dtype == np.int32 and batch["year"].flags.writeable
        assert batch["lang"] == [expected[n]["lang"] for n in batch["id"]]


def test_what_is_named_decides_which_folders_count(root):
    folder = root / "year=2024" / "lang=en"
    assert next(iter(sl.parquet(folder))) == next(iter(sl.parquet(folder / "part-0.parquet"))) == {"id": 4}
    whole = {"id": 4, "lr": 3, "year": 2024, "lang": "en"}
    assert next(iter(sl.parquet(folder / "*.parquet"))) == {"id": whole["id"]}
    assert (
        next(iter(sl.parquet(folder / "*.parquet", partitions=True)))
        == next(iter(sl.parquet(folder, partitions=True)))
        == whole
    )
    assert {"id": 4, "lang": "en"} in list(sl.parquet(folder.parent))
    with serve(root) as server:
        found = sl.parquet(server.url + "/year={2024,2023}/lang=en/part-0.parquet", partitions=True)
        assert [(row["year"], row["id"]) for row in found] == [(2024, 4), (2024, 16), (2023, 0), (2023, 12)]


def test_a_catalogs_urls_open_as_it_did_and_a_move_is_noticed(root):
    catalog = open_parquet(Storage(), root)
    again = open_parquet(Storage(), tuple(catalog.urls))
    assert values(again) == values(catalog) and again.describe() == catalog.describe()
    (root / "year=2024").rename(root / "year=2025")
    assert open_parquet(Storage(), root).describe() != catalog.describe()


def test_a_files_own_column_wins(tmp_path):
    (tmp_path / "year=1").mkdir()
    pq.write_table(pa.table({"year": ["own"], "id": [0]}), tmp_path / "year=1" / "a.parquet")
    assert list(sl.parquet(tmp_path, columns=["year"])) == [{"year": "own"}]
    assert list(sl.parquet(tmp_path)) == [{"year": "own", "id": 0}]


def test_folders_that_would_mislead(root, tmp_path):
    (tmp_path / "empty" / "below").mkdir(parents=True)
    with pytest.raises(NotFoundError, match="no file"):
        list(sl.parquet(tmp_path / "empty"))
    pq.write_table(pa.table({"id": [99]}), root / "top.parquet")
    with pytest.warns(ShardlineWarning, match="year=-1 is not read"):
        assert list(sl.parquet(root)) == [{"id": 99}]
    (root / "top.parquet").unlink()
    (root / "_delta_log").mkdir()
    with pytest.raises(UsageError, match="Delta Lake"):
        list(sl.parquet(root))


@pytest.mark.slow
def test_the_contract(root):
    expected = ds.dataset(root, partitioning="hive").to_table().to_pylist()
    sl.testing.check(lambda **options: sl.parquet(root, **options).shuffle(8), expected=expected)
