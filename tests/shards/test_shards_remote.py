import random
import threading
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from faulty_http import _Handler, serve
from shard_samples import drain, everything, flip, make, opened, read, write, write_plain

from shardline.sources.errors import DataError, NotFoundError, ReadError, ShardlineWarning, StaleIndexError
from shardline.sources.shards import build_index, manifest, sidecar
from shardline.sources.storage import Storage


@pytest.fixture
def storage():
    with closing(Storage()) as storage:
        yield storage


def test_a_large_dataset_costs_one_request_and_under_a_kilobyte_a_shard(tmp_path, storage):
    entries = [sidecar.Entry(f"{n:06d}.tar", 100_000, 11 * 10**9, 0, n, n) for n in range(10_000)]
    (tmp_path / manifest.NAME).write_bytes(manifest.encode(entries))
    with serve(tmp_path) as server:
        storage.exists(server.url + "/0.tar")  # imports the client
        tracemalloc.start()
        try:
            catalog = opened(server.url + "/{000000..009999}.tar", storage=storage)
            assert catalog.describe()["samples"] == 10**9
            assert tracemalloc.get_traced_memory()[1] < 1000 * len(entries)
        finally:
            tracemalloc.stop()
        assert server.requests == 2


@pytest.mark.parametrize("path", ["/d/", "/d", "/d/shardline.manifest", "/d/?token=abc", "/d/s {0..11}.tar"])
def test_a_folder_is_opened_from_its_manifest(tmp_path, storage, path):
    write(tmp_path / "d" / "s %d.tar", make(24), max_count=2)
    with serve(tmp_path) as server:
        catalog = opened(server.url + path, storage=storage)
        assert server.requests == 1
        assert catalog.describe() == opened(tmp_path / "d").describe()
        assert everything(catalog) == make(24)
        assert "abc" not in str(catalog.names)
        assert everything(opened(server.url + path, storage=storage, known="nothing")) == make(24)


def test_a_folder_without_a_whole_index(tmp_path, storage):
    paths = [write_plain(tmp_path / f"{n}.tar", make(2, n * 2)) for n in range(2)]
    with serve(tmp_path) as server:
        with pytest.raises(NotFoundError, match="pattern"):
            opened(server.url + "/", storage=storage)
        build_index(paths[0])
        with pytest.warns(ShardlineWarning, match=r"1\.tar"):
            assert everything(opened(server.url + "/", storage=storage)) == make(2) + make(2, 2)


def test_few_probes_and_none_where_they_cannot_work(tmp_path, storage):
    with serve(tmp_path) as server:
        signed = [f"{server.url}/0.tar?X-Amz-Signature=secret"]
        own_queries = [f"{server.url}/{n}.tar?token={n}" for n in range(3)]
        for urls, options in [(signed, {}), (own_queries, {}), (server.url + "/0.tar", {"index": False})]:
            assert opened(urls, storage=storage, **options).known == "nothing"
        assert server.requests == 0
        assert opened(server.url + "/{0..999}.tar", storage=storage).known == "nothing"
        assert server.requests == 9


def test_presigned_urls_use_an_index_elsewhere(tmp_path, storage):
    write_plain(tmp_path / "d" / "0.tar", make(5))
    with serve(tmp_path) as server:
        build_index(f"{server.url}/d/0.tar?X-Amz-Signature=first", out=tmp_path / "index")
        catalog = opened(f"{server.url}/d/0.tar?X-Amz-Signature=second", storage=storage, index=tmp_path / "index")
        assert (catalog.known, everything(catalog)) == ("offsets", make(5))


def test_only_not_found_means_no_index(tmp_path, storage, monkeypatch):
    monkeypatch.setattr(_Handler, "do_GET", lambda handler: handler._reply(403, {}))
    with serve(tmp_path) as server, pytest.raises(ReadError, match=r"403.*index=False") as caught:
        opened(server.url + "/0.tar?token=secret", storage=storage)
    assert "secret" not in str(caught.value)


def test_all_ranks_together_read_little_more_than_the_dataset(tmp_path):
    samples = [{"__key__": f"{n:08d}", "txt": b"%d" % n} for n in range(20_000)]
    write(tmp_path / "%d.tar", samples, max_count=5000)
    with serve(tmp_path) as server:
        block, seen = opened(tmp_path).block, []
        blocks = [(p, np.arange(r, min(5000, r + block))) for p in range(4) for r in range(0, 5000, block)]
        random.Random(0).shuffle(blocks)
        for rank in range(32):
            with closing(Storage()) as storage:
                catalog = opened(server.url + "/", storage=storage)
                for request in blocks[rank::32]:
                    catalog.expect(*request)
                seen += [value for request in blocks[rank::32] for value in drain(catalog.read(*request))]
        assert sorted(seen, key=lambda sample: sample["__key__"]) == samples
        assert server.bytes_sent <= 1.05 * catalog.nbytes
        assert server.requests <= 2 * len(blocks) + 32


def test_pages_are_fetched_concurrently_and_once(tmp_path):
    write(tmp_path / "%d.tar", make(16 * 32), max_count=64)
    together, fetched = threading.Barrier(17, timeout=20), []

    class Meeting(Storage):
        def read(self, url, start=0, stop=None):
            if url.endswith(sidecar.SUFFIX):
                fetched.append((url, start))
                together.wait()
            return super().read(url, start, stop)

    with serve(tmp_path) as server, closing(Meeting()) as storage:
        catalog = opened(server.url + "/", storage=storage)
        requests = [(part, np.arange(row, row + 32)) for part in range(8) for row in (0, 32)]
        for request in requests:
            catalog.expect(*request)
        readings = [catalog.read(*request) for request in requests]
        together.wait()  # passes only if neither call waited, and all 16 pages are on their way
        assert [value for reading in readings for value in drain(reading)] == make(16 * 32)
    assert len(fetched) == 16


def test_far_rows_are_skipped_and_near_ones_share_a_request(tmp_path, storage):
    samples = make(600)
    write(tmp_path / "0.tar", samples)
    with serve(tmp_path) as server:
        catalog = opened(server.url + "/", storage=storage)
        rows = [0, 2, 5, 300, 303]
        assert read(catalog, 0, rows) == [samples[row] for row in rows]
        assert (server.requests, server.bytes_sent < 30_000) == (4, True)


@pytest.mark.parametrize("checksums", [False, True])
def test_fields_leave_large_members_on_the_server(tmp_path, storage, checksums):
    samples = make(40, size=300_000)
    del samples[7]["cls"], samples[8]["bin"]
    samples[9] = {"__key__": "z", "cls": b"1", "bin": bytes(99_999), "txt": b"t"}
    write(tmp_path / "0.tar", samples, checksums=checksums)
    wanted = [{field: value for field, value in sample.items() if field != "bin"} for sample in samples]
    with serve(tmp_path) as server:
        catalog = opened(server.url + "/", ["cls", "txt"], storage)
        assert everything(catalog) == wanted
        assert server.bytes_sent < catalog.nbytes / 100
        assert read(catalog, 0, [7]) + read(catalog, 0, [1, 2, 30]) == [wanted[row] for row in (7, 1, 2, 30)]
        flip(tmp_path / "0.tar", (tmp_path / "0.tar").read_bytes().index(b"000020.cls"))
        storage.close()
        with closing(Storage()) as fresh:
            values = everything(opened(server.url + "/", ["cls", "txt"], fresh))
    assert isinstance(values.pop(20), DataError) and values == wanted[:20] + wanted[21:]


@pytest.mark.parametrize("count", [3, 60])
def test_a_remote_shard_of_another_size_is_stale(tmp_path, storage, count):
    write(tmp_path / "0.tar", make(50))
    write_plain(tmp_path / "0.tar", make(count))
    with serve(tmp_path) as server:
        for row in (0, 49):
            with pytest.raises(StaleIndexError, match="bytes, not"):
                read(opened(server.url + "/", storage=storage), 0, [row])


@pytest.mark.parametrize("faults", [{"reset": 0.15, "early_close": 0.15}, {"ranges": False}, {"head": False}])
def test_through_faults(tmp_path, storage, faults):
    write(tmp_path / "%d.tar", make(200), max_count=100, checksums=True)
    with serve(tmp_path, seed=3, **faults) as server:
        catalog = opened(server.url + "/", storage=storage)
        assert [v for p in (0, 1) for r in (0, 50) for v in read(catalog, p, range(r, r + 50))] == make(200)
