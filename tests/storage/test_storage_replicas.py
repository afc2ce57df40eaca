import base64
import hashlib
import itertools
import random

import pytest
from faulty_http import serve
from storage_kit import KB, put, small

from shardline.sources.errors import ReadError, UsageError
from shardline.sources.storage import Transport, versions

DATE = "Wed, 01 Jan 2025 00:00:00 GMT"


def test_replicas_are_asked_until_the_first_answers(tmp_path):
    """They are in the middle of a replacement, so an answer of another replica would show in the bytes."""
    files, draws = [put(tmp_path / f"{n}/a.tar", 300 * KB, seed=n) for n in range(3)], random.Random(0)

    def balance(request):
        request.path = f"/{draws.randrange(3)}{request.path}"

    with serve(tmp_path, intercept=balance) as server:
        for cache in (None, tmp_path / "cache"):
            with small(cache=cache) as storage:
                assert storage.read(f"{server.url}/a.tar") in files


@pytest.mark.parametrize("way", ["Repr-Digest", "X-Goog-Hash", "date", "size"])
def test_replicas_that_never_repeat_an_etag(tmp_path, monkeypatch, way):
    monkeypatch.setattr(versions, "_MOST_TRIES", 8)
    path, tags, said = tmp_path / "a.tar", itertools.count(), {}

    def write(seed, size=200 * KB):
        data = put(path, size, seed)
        sha, md5 = (base64.b64encode(hashlib.new(name, data).digest()).decode() for name in ("sha256", "md5"))
        said["Last-Modified"] = DATE.replace("01", f"1{seed}")
        said.update({way: {"Repr-Digest": f"sha-256=:{sha}:"}.get(way, f"crc32c=AAAAAA==, md5={md5}")})
        return data

    data = write(0)
    with serve(tmp_path, headers=lambda _: said | {"ETag": f'"{next(tags)}"'}) as server:
        url, settings = f"{server.url}/a.tar", {"version_by": way} if way.islower() else {}
        with small(**settings) as storage:
            assert storage.read(url) == data
            write(1, 200 * KB + (way == "size"))
            with pytest.raises(ReadError, match="replaced"):
                storage.read(url, 5, 9)


def test_the_error_names_the_way_out(tmp_path):
    put(tmp_path / "a.tar", 200 * KB)
    with (
        serve(tmp_path, headers=lambda _: {"ETag": str(server.requests == 1)}) as server,
        small() as storage,
        pytest.raises(ReadError, match=r'different ETags.*Transport\(version_by="date"\)'),
    ):
        storage.read(f"{server.url}/a.tar")
    with pytest.raises(UsageError, match="version_by"):
        Transport(version_by="mtime")
