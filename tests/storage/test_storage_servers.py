import gzip
import multiprocessing
import random
import sys

import pytest
from faulty_http import serve
from servers import S3, nginx, seaweedfs
from storage_kit import MB, WAYS, fetch_threads, put, report, requests_for_ranges, small

from shardline.sources.errors import NotFoundError, ReadError
from shardline.sources.storage import Storage

DATA = random.Random(0).randbytes(MB + 1)


@pytest.fixture(scope="module")
def s3():
    with seaweedfs() as server:
        yield server


def upload(s3, key, data=DATA):
    s3.client().put_object(Bucket=s3.bucket, Key=key, Body=data)
    return f"{s3.url}/{key}"


@pytest.mark.s3
def test_nginx(tmp_path):
    data = put(tmp_path / "d/a b.tar", 3 * MB)
    (tmp_path / "d/empty.tar").touch()
    (tmp_path / "packed.tar.gz").write_bytes(gzip.compress(data, 1))
    with nginx(tmp_path, "gzip_static always;") as root, small() as storage:
        url, empty = storage.expand(f"{root}/d/*.tar", (".tar",))
        assert storage.read(url) == data and storage.read(url, MB, 9 * MB) == data[MB:]
        assert storage.read(empty) == b"" and storage.stat(empty).size == 0
        assert storage.read(f"{root}/packed.tar", 5) == data[5:]
        assert not storage.exists(f"{root}/none")
        stream = storage.open(url)
        stream.read(1)
        put(tmp_path / "d/a b.tar", 3 * MB + 1)
        with pytest.raises(ReadError, match="replaced"):
            stream.read()


@pytest.mark.s3
def test_s3_reads_lists_and_caches(s3, tmp_path):
    urls = [upload(s3, f"read/{name}.tar") for name in ("2", "10", "a b+c")]
    empty, before = upload(s3, "read/2.tar.idx", b""), fetch_threads()
    with small(s3.options) as storage:
        for pattern in ("read", "read/", "read/*", "rea?/*.tar"):
            assert storage.expand(f"{s3.url}/{pattern}", (".tar",)) == urls
        assert storage.read(urls[2]) == DATA and storage.read(empty) == b""
        assert storage.read(urls[0], MB - 5, 2 * MB) == DATA[-6:] and storage.read(urls[0], 2 * MB) == b""
        assert not storage.exists(f"{s3.url}/read/late.tar")
        assert storage.exists(upload(s3, "read/late.tar"))
        with pytest.raises(NotFoundError, match="404"):
            storage.read(f"{s3.url}/read/none.tar")
        storage.open(urls[1]).read(1)
    assert fetch_threads() <= before
    for downloaded in (len(DATA), 0):
        with small(s3.options, tmp_path) as storage:
            assert storage.read(urls[0]) == DATA and storage.counters["bytes"] == downloaded


@pytest.mark.s3
@pytest.mark.parametrize("how", WAYS)
def test_s3_n_ranges_cost_at_most_two_more_requests(s3, how):
    assert requests_for_ranges(s3, 16, how) <= 18


@pytest.mark.s3
def test_s3_replaced_mid_read(s3):
    with small(s3.options) as storage, storage.open(upload(s3, "replaced.tar")) as stream:
        stream.read(1)
        upload(s3, "replaced.tar", DATA[::-1])
        with pytest.raises(ReadError, match="replaced"):
            stream.read()


@pytest.mark.s3
def test_s3_with_a_wrong_key(s3):
    url = upload(s3, "private.tar")
    with small(s3.options | {"secret": "wrong"}) as storage:
        for action in (storage.read, storage.exists, storage.listdir):
            with pytest.raises(ReadError, match="403") as caught:
                action(url)
            assert caught.value.status == 403 and s3.key not in report(caught.value)


@pytest.mark.s3
def test_presigned_urls(s3):
    upload(s3, "signed/a=b c.tar")
    url = s3.client().generate_presigned_url("get_object", {"Bucket": s3.bucket, "Key": "signed/a=b c.tar"})
    spoiled = url.replace("Signature=", "Signature=0")
    with small() as storage:
        assert storage.stat(url).size == len(DATA) and storage.read(url) == DATA
        with pytest.raises(ReadError, match="403") as caught:
            storage.read(spoiled)
        assert url.rpartition("Signature=")[2] not in report(caught.value)
    with small(refresh=lambda _: url) as storage:
        assert storage.read(spoiled) == DATA


@pytest.mark.s3
@pytest.mark.parametrize("copies", [0, 1, 17])
def test_s3_writes(s3, copies):
    url = f"{s3.url}/write/{copies}.tar"
    with Storage(s3.options) as storage:
        with pytest.raises(KeyError), storage.create(url) as file:
            file.write(DATA * copies)
            raise KeyError
        storage.create(url).write(DATA)
        winner, loser = storage.create(url), storage.create(url)
        winner.write(DATA * copies)
        loser.write(DATA[::-1] * copies)
        assert not storage.exists(url)
        winner.commit()
        with pytest.raises(FileExistsError):
            loser.commit()
        assert storage.read(url) == DATA * copies
        assert not s3.client().list_multipart_uploads(Bucket=s3.bucket).get("Uploads")
        with storage.create(url, overwrite=True) as file:
            file.write(b"new")
        assert storage.read(url) == b"new"
        storage.remove(url)
        assert not storage.exists(url)


@pytest.mark.s3
@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256"])
def test_s3_multipart_upload_with_checksums_and_metadata(s3, algorithm):
    extra, key = {"ChecksumAlgorithm": algorithm, "Metadata": {"owner": "me"}}, f"extra/{algorithm}.tar"
    with Storage(s3.options | {"s3_additional_kwargs": extra}) as storage:
        with storage.create(f"{s3.url}/{key}") as file:
            file.write(DATA * 17)
        assert storage.read(f"{s3.url}/{key}") == DATA * 17
    metadata = s3.client().head_object(Bucket=s3.bucket, Key=key)["Metadata"]
    assert {name.lower(): value for name, value in metadata.items()}["owner"] == "me"


def read_and_compare(storage, url):
    sys.exit(storage.read(url) != DATA)


@pytest.mark.s3
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_s3_in_workers(s3, method):
    url = upload(s3, "workers.tar")
    with small(s3.options) as storage:
        assert storage.read(url) == DATA
        worker = multiprocessing.get_context(method).Process(target=read_and_compare, args=(storage, url), daemon=True)
        worker.start()
        worker.join(60)
        assert worker.exitcode == 0 and storage.read(url) == DATA


def test_s3_faults_are_retried_by_one_policy(tmp_path, monkeypatch):
    pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    data = put(tmp_path / "data/a.tar", 2 * MB)
    faults = {"reset": 0.15, "early_close": 0.15, "stall": 0.05, "unavailable": 0.15, "retry_after": 0}
    with (
        serve(tmp_path, **faults) as server,
        small(S3(server.url, "key", "secret").options, timeout=0.5) as storage,
    ):
        for _ in range(10):  # One read may happen to meet no stall.
            assert storage.read("s3://data/a.tar") == data
            if len(server.faults) == 4:
                break
        assert len(server.faults) == 4 and server.requests <= storage.counters["requests"]
