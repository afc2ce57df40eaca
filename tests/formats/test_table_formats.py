import gzip
import random
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from catalog_checks import check, everything, scan, values
from faulty_http import serve

from shardline.sources.errors import DataError, NotFoundError, UsageError
from shardline.sources.formats import open_parquet, parquet_file, tables
from shardline.sources.storage import Storage

KINDS = ["parquet", "file", "stream"]


def write(path, table, kind, group, compression=None):
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=group, compression=compression, write_page_checksum=True)
    else:
        new = pa.ipc.new_file if kind == "file" else pa.ipc.new_stream
        with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
            writer.write_table(table, group)
    return path


def sample_table(count):
    numbers = range(count)
    return pa.table(
        {
            "id": pa.array(numbers, pa.int64()),
            "text": pa.array([f"é{n}" for n in numbers], pa.string()),
            "tokens": pa.array([[n] * (n % 3) for n in numbers], pa.list_(pa.int32())),
            "maybe": pa.array([None if n % 11 == 10 else 2**60 + n for n in numbers], pa.int64()),
            "a.b": pa.array([{"x": n} for n in numbers], pa.struct([("x", pa.int8())])),
            "label": pa.array(["ab"[n % 2] for n in numbers], pa.string()).dictionary_encode(),
        }
    )


def as_rows(batch):
    columns = [[v.tolist() if hasattr(v, "tolist") else v for v in column] for column in batch.values()]
    return [dict(zip(batch, row)) for row in zip(*columns, strict=True)]


@pytest.mark.parametrize("seed", range(45))
def test_every_row_once_and_any_rows_on_request(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    for name in ("_ROW_RUN_BYTES", "_BATCH_RUN_BYTES", "_KEPT_FOOTER_BYTES"):
        monkeypatch.setattr(tables, name, rng.choice([1, 1000, 1 << 20]))
    columns = rng.choice([None, ["tokens", "id"], ["a.b", "label", "maybe"], ["id"]])
    batch_rows, paths, expected = rng.choice([None, None, 1, 7, 1000]), [], []
    for number in range(rng.randint(1, 2)):
        table = sample_table(rng.choice([0, 1, 45, 100]))
        table = table.drop_columns("label") if seed % 2 and "label" not in (columns or ()) else table
        paths.append(write(tmp_path / str(number), table, KINDS[seed % 3], 30, rng.choice([None, "zstd"])))
        expected += table.select(columns or table.column_names).to_pylist()
    catalog = open_parquet(Storage(), paths, columns=columns, batch_rows=batch_rows)
    found = values(catalog)
    assert ([row for batch in found for row in as_rows(batch)] if batch_rows else found) == expected
    check(catalog, found, rng)
    for part, count in enumerate(catalog.counts):
        whole, rows = scan(catalog, part), np.array(sorted(rng.sample(range(count), rng.randint(1, count))))
        assert len(whole) == count
        assert not batch_rows or all(len(as_rows(batch)) == batch_rows for batch, _, _ in whole[:-1])
        with closing(catalog.read(part, rows)) as reading:
            given = [pair for run in reading for pair in zip(run.values, run.keys, strict=True)]
        assert repr(given) == repr([whole[row][:2] for row in rows])
        assert catalog.keys(part, rows) == [key for _, key in given]


@pytest.mark.parametrize("kind", KINDS)
def test_column_types(tmp_path, kind):
    grid = np.arange(80, dtype=np.float32)
    table = sample_table(20).append_column("vector", pa.FixedSizeListArray.from_arrays(grid, 4))
    table = table.append_column("flag", pa.array([True, False] * 10))
    first, second = values(open_parquet(Storage(), write(tmp_path / "a", table, kind, 20), batch_rows=10))
    assert np.array_equal(second["vector"], grid.reshape(20, 4)[10:])
    for array, dtype in [(first["maybe"], "i8"), (second["tokens"][0], "i4"), (second["vector"], "f4")]:
        assert array.dtype == dtype and array.flags.writeable
        array[...] = 0
    assert second["maybe"][:2] == [None, 2**60 + 11] and second["text"][0] == "é10"
    assert second["flag"].dtype == bool


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("held", [0, 1 << 20])
def test_over_a_faulty_server(tmp_path, monkeypatch, kind, held):
    monkeypatch.setattr(parquet_file, "_HELD_BYTES", held)
    local = open_parquet(Storage(), [write(tmp_path / name, sample_table(100), kind, 60) for name in "ab"])
    with serve(tmp_path, reset=0.1, early_close=0.1, max_faults=3) as server, closing(Storage()) as storage:
        remote = open_parquet(storage, server.url + "/{a,b}")
        assert everything(remote) == everything(local) and server.faults.total()
        assert scan(remote, 2, 31) == scan(local, 2)[31:]
    assert remote.describe() == local.describe()
    assert local.describe() != open_parquet(Storage(), tmp_path / "a").describe()


@pytest.mark.parametrize("kind", ["parquet", "file"])
def test_only_the_selected_columns_are_fetched(tmp_path, kind):
    rng = random.Random(0)
    table = pa.table({"id": range(400), "blob": [rng.randbytes(10_000) for _ in range(400)], "z": range(400)})
    write(tmp_path / "a", table, kind, 200)
    with serve(tmp_path) as server, closing(Storage()) as storage:
        catalog = open_parquet(storage, f"{server.url}/a", columns=["z", "id"])
        assert values(catalog) == [{"z": n, "id": n} for n in range(400)]
        assert server.bytes_sent < 200_000


def test_a_huge_row_group_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_file, "_HELD_BYTES", 1 << 20)
    write(tmp_path / "a", pa.table({"id": np.arange(5_000_000)}), "parquet", 5_000_000)
    before, most, count = pa.total_allocated_bytes(), 0, 0
    with closing(open_parquet(Storage(), tmp_path / "a", batch_rows=1000).scan(0, 0)) as reading:
        for run in reading:
            most = max(most, pa.total_allocated_bytes() - before)
            count += sum(len(batch["id"]) for batch in run.values)
    assert count == 5_000_000 and most < 20_000_000


@pytest.mark.parametrize("kind", KINDS)
def test_mistakes_are_named(tmp_path, kind):
    path = write(tmp_path / "table", sample_table(100), kind, 30)
    with pytest.raises(UsageError, match=r"table has no column 'Token'. Did you mean 'tokens'"):
        open_parquet(Storage(), path, columns=["Token"])
    data = path.read_bytes()
    for size in (0, 7, len(data) // 2, len(data) - 8, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(DataError, match=r"table (is empty|cannot be read.*cut short)"):
            open_parquet(Storage(), path)
    path.write_bytes(gzip.compress(data))
    with pytest.raises(UsageError, match="compressed"):
        open_parquet(Storage(), path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(DataError, match="git lfs pull"):
        open_parquet(Storage(), path)
    with pytest.raises(NotFoundError):
        open_parquet(Storage(), tmp_path / "absent")


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_group_is_named(tmp_path, kind):
    path = write(tmp_path / "a", pa.table({"text": ["one", "a" * 9999 + "two"]}), kind, 1)
    path.write_bytes(path.read_bytes().replace(b"two", b"t\xffo", 1))
    catalog = open_parquet(Storage(), path)
    assert scan(catalog, 0)[0][0] == {"text": "one"}
    with pytest.raises(DataError, match="a, row group 1"):
        scan(catalog, 1)
