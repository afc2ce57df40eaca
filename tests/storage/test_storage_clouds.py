"""GCS and Azure, against their emulators."""

import base64
import datetime
import gzip
import itertools
import multiprocessing
import random
import sys
from dataclasses import replace
from urllib.parse import parse_qs, quote

import pytest
from relay import relayed
from servers import azurite, gcs
from storage_kit import KB, MB, WAYS, report, requests_for_ranges, small

import shardline as sl
from shardline.sources.errors import NotFoundError, ReadError, UsageError
from shardline.sources.storage import Storage

pytestmark = pytest.mark.s3

DATA = random.Random(0).randbytes(300 * KB + 1)
SAMPLES = [{"__key__": f"{n:03d}", "bin": random.Random(n).randbytes(20 * KB), "txt": b"%d" % n} for n in range(12)]


@pytest.fixture(scope="module")
def google():
    with gcs() as server:
        yield server


@pytest.fixture(scope="module")
def azure():
    with azurite() as server:
        yield server


@pytest.fixture(params=["google", "azure"])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def relay(cloud):
    with relayed(cloud) as relay:
        yield relay


def write_shards(url, options):
    with sl.ShardWriter(f"{url}/%d.tar", max_count=4, storage_options=options) as writer:
        for sample in SAMPLES:
            writer.write(sample)


def contents(samples):
    return [{"__key__": each["__key__"], "bin": bytes(each["bin"]), "txt": each["txt"]} for each in samples]


def test_reads_listings_and_the_cache(cloud, tmp_path):
    urls = [cloud.put(f"read/{name}.tar", DATA) for name in ("2", "10", "a b+c%20é")]
    empty, deep = cloud.put("read/2.tar.idx", b""), cloud.put("read/deep/3.tar", b"3")
    with small(cloud.options) as storage:
        for pattern in ("read", "read/", "read/*.tar", "rea?/*.tar"):
            assert storage.expand(f"{cloud.url}/{pattern}", (".tar",)) == urls
        assert set(storage.expand(f"{cloud.url}/read/**/*.tar", (".tar",))) == {*urls, deep}
        assert storage.read(urls[2]) == DATA and storage.read(empty) == b""
        assert storage.read(urls[0], len(DATA) - 6, MB) == DATA[-6:] and storage.read(urls[1], MB) == b""
        assert not storage.exists(f"{cloud.url}/read/late.tar") and storage.exists(cloud.put("read/late.tar", b"1"))
        for action in (storage.read, storage.listdir, storage.remove):
            with pytest.raises(NotFoundError):
                action(f"{cloud.url}/read/none")
    for data, downloaded in ((DATA, len(DATA)), (DATA, 0), (DATA[::-1], len(DATA))):
        if downloaded:
            cloud.put("read/2.tar", data)
        with small(cloud.options, tmp_path) as storage:
            assert storage.read(urls[0]) == data and storage.counters["bytes"] == downloaded


def test_shards_are_written_and_read_whole_or_lazily(cloud):
    url = f"{cloud.url}/shards"
    write_shards(url, cloud.options)
    assert contents(sl.shards(url, storage_options=cloud.options)) == SAMPLES
    lazy = list(sl.shards(f"{url}/*.tar", storage_options=cloud.options, lazy=["bin"]))
    assert isinstance(lazy[5]["bin"], sl.LazyFile) and lazy[5]["bin"].read(7, 99) == SAMPLES[5]["bin"][7:99]
    assert contents(lazy) == SAMPLES


@pytest.mark.parametrize("how", WAYS)
def test_n_ranges_cost_at_most_two_more_requests(cloud, how):
    assert requests_for_ranges(cloud, 16, how) <= 18


@pytest.mark.parametrize("dropped", [(), ("x-goog-generation",)], ids=["direct", "without the generation"])
def test_a_replaced_object_raises(cloud, relay, dropped):
    url, relay.dropped = cloud.put("replaced.tar", DATA * 3), dropped
    with small(relay.options) as storage, storage.open(url) as stream:
        assert stream.read(1) == DATA[:1]
        version = storage.seen(url)
        cloud.put("replaced.tar", DATA[::-1] * 3)
        for action in (
            stream.read,
            lambda: storage.read(url, 1, 9),
            lambda: storage.read_ranges(url, [(1, 9)], version),
        ):
            with pytest.raises(ReadError, match="replaced"):
                action()


@pytest.mark.filterwarnings("ignore:.*is not cached")
def test_content_encoding_gzip(cloud, relay, tmp_path):
    text = DATA.hex().encode()
    url, named = (cloud.put(f"gzip/{name}", gzip.compress(text, mtime=0), "gzip") for name in ("a.txt", "b.txt.gz"))
    tiny = cloud.put("gzip/c.txt", gzip.compress(b"tiny"), "gzip")
    for cache in (None, tmp_path):
        with small(relay.options, cache) as storage:
            assert storage.read(url, len(text) - 9, MB) == text[-9:] and storage.read(url, 5, 9) == text[5:9]
            assert storage.read(url) == text and storage.read(tiny) == b"tiny"
            assert storage.read(named) == gzip.compress(text, mtime=0)
            assert [entry.size for entry in storage.entries(f"{cloud.url}/gzip")][::2] == [None, None]
    faults = iter([None, "cut"])
    relay.fault = lambda _: next(faults, None)
    with small(relay.options) as storage:
        assert storage.read(url) == text and storage.counters["retries"] == 1


def test_a_shard_stored_as_gzip(cloud, tmp_path):
    write_shards(tmp_path, None)
    url = cloud.put("encoded/0.tar", gzip.compress((tmp_path / "0.tar").read_bytes()), "gzip")
    assert contents(sl.shards(url, storage_options=cloud.options)) == SAMPLES[:4]


def test_faults_are_retried_by_one_policy(cloud, relay):
    url = cloud.put("faults/a.tar", DATA)
    faults = itertools.cycle([503, "cut", None, "lose", 429, None, 500, None])
    stall = iter(["stall"])
    relay.fault = lambda _: next(stall, None) or next(faults)
    with small(relay.options, timeout=1) as storage:
        assert storage.read(url) == DATA
        for _ in range(3):
            assert storage.listdir(f"{cloud.url}/faults") == [url] and storage.stat(url).size == len(DATA)
    relay.fault = lambda _: 503
    with small(relay.options, deadline=0) as storage:
        for action in (storage.read, storage.exists, storage.listdir):
            relay.requests.clear()
            with pytest.raises(ReadError, match="503"):
                action(url)
            assert len(relay.requests) == 1


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("action", ["read", "exists", "listdir"])
def test_a_refusal_calls_refresh_and_is_not_retried(cloud, relay, status, action):
    url, asked = cloud.put("refused/a.tar", b"a"), []
    url = url.removesuffix("/a.tar") if action == "listdir" else url
    relay.fault = lambda _: status
    with small(relay.options, refresh=asked.append) as storage, pytest.raises(ReadError, match=str(status)) as caught:
        getattr(storage, action)(url)
    assert asked == [url] and len(relay.requests) == 2 and caught.value.status == status
    relay.fault = lambda _: status if len(asked) < 2 else None
    with small(relay.options, refresh=asked.append) as storage:
        assert getattr(storage, action)(url)


def test_gcs_takes_a_token_from_refresh_and_knows_a_403_inside_a_chain(google):
    url, asked = google.put("token.tar", DATA), []
    with relayed(google) as relay:
        relay.fault = lambda request: None if request.headers["Authorization"] == "Bearer fresh" else 403
        with small(relay.options, refresh=lambda _: {"Authorization": "Bearer fresh"}) as storage:
            assert storage.read(url) == DATA
        with small({"gs": relay.options}, refresh=asked.append, deadline=5) as storage:
            with pytest.raises(ReadError) as caught:
                storage.read(f"tar://a.txt::{url}")
            assert caught.value.status == 403 and len(asked) == 1


@pytest.mark.parametrize("copies", [0, 1, 56])
def test_writes(cloud, copies):
    url = f"{cloud.url}/write{copies}/a.tar"
    with Storage(cloud.options) as storage:
        with pytest.raises(KeyError), storage.create(url) as file:
            file.write(DATA)
            raise KeyError
        winner, loser = storage.create(url), storage.create(url)
        winner.write(DATA * copies)
        loser.write(DATA[::-1] * copies)
        assert not storage.exists(url)
        winner.commit()
        with pytest.raises(FileExistsError):
            loser.commit()
        with storage.create(url + ".other") as file:
            file.write(b"old")
        with storage.create(url + ".other", overwrite=True) as file:
            file.write(b"new")
        assert storage.read(url) == DATA * copies and storage.read(url + ".other") == b"new"
        storage.remove(url + ".other")
        assert storage.listdir(f"{cloud.url}/write{copies}") == [url]


@pytest.mark.parametrize("copies", [1, 56])
def test_a_write_survives_lost_answers(cloud, relay, copies):
    url = f"{cloud.url}/lost/{copies}.tar"
    faults = itertools.cycle(["lose", 503, None, 503, None])
    relay.fault = lambda request: next(faults) if request.command == "PUT" else None
    with Storage(relay.options) as storage:
        with storage.create(url) as file:
            file.write(DATA * copies)
        assert storage.counters["retries"] and storage.read(url) == DATA * copies


def test_failed_and_aborted_writes_leave_nothing(cloud, relay):
    folder, faults = f"{cloud.url}/aborted", iter([None])
    relay.fault = lambda request: next(faults, 503) if request.command == "PUT" else None
    with Storage(relay.options, transport=sl.Transport(deadline=0)) as storage:
        with pytest.raises(ReadError, match="503"), storage.create(f"{folder}/a.tar") as file:
            file.write(DATA * 56)
        with pytest.raises(KeyError), sl.ShardWriter(f"{folder}/%d.tar", storage_options=cloud.options) as writer:
            writer.write(SAMPLES[0])
            raise KeyError
        with pytest.raises(NotFoundError):
            storage.listdir(folder)


def signed(azure, hours):
    """The options of a SAS token, and its signature."""
    from azure.storage.blob import generate_container_sas

    expiry = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(hours=hours)
    token = generate_container_sas(azure.account, azure.bucket, azure.key, permission="rl", expiry=expiry)
    text = f"BlobEndpoint={azure.endpoint}/{azure.account};SharedAccessSignature={token}"
    return {"connection_string": text}, parse_qs(token)["sig"][0]


def test_no_token_of_gcs_reaches_a_message(google):
    with relayed(google) as relay:
        relay.fault = lambda _: 403
        with small(relay.options, refresh=lambda _: {"Authorization": "Bearer a-secret"}) as storage:
            for action in (storage.read, storage.exists, storage.listdir):
                with pytest.raises(ReadError, match="403") as caught:
                    action(f"{google.url}/a.tar")
                assert "a-secret" not in report(caught.value)


def test_no_secret_of_azure_reaches_a_message(azure):
    url, wrong = azure.put("secret/a.tar", b"a"), base64.b64encode(b"a wrong key of the account").decode()
    with relayed(azure) as broken:
        broken.fault = lambda _: "lose"
        cases = [
            (url, replace(azure, key=wrong).options, wrong, "403"),
            (url, *signed(azure, -1), "403"),
            (url, *signed(replace(azure, endpoint=f"http://{broken.address}"), 1), "Gave up"),
            (url, {"connection_string": f"nonsense;AccountKey={wrong}"}, wrong, "refused its settings"),
            (f"{url}?sv=1&sig={wrong}", azure.options, wrong, "with a sas_token"),
        ]
        for address, options, secret, message in cases:
            with small(options, deadline=0) as storage:
                for action in (storage.read, storage.exists, storage.listdir):
                    with pytest.raises((ReadError, UsageError), match=message) as caught:
                        action(address)
                    assert not any(form in report(caught.value) for form in (secret, quote(secret), quote(secret, "")))


def test_other_credentials_share_the_cache_and_the_state(azure, tmp_path):
    url, seen = f"{azure.url}/private", []
    write_shards(url, azure.options)
    for options, secret in ((azure.options, azure.key), signed(azure, 1), signed(azure, 2)):
        pipeline = sl.shards(url, storage_options=options, cache=tmp_path)
        samples = list(pipeline)
        names = sorted(str(path) for path in tmp_path.glob("*/*/*"))
        seen.append((pipeline.state_dict(), names))
        assert contents(samples) == SAMPLES and names
        assert secret[:8] not in f"{pipeline!r} {samples[0]['__url__']} {seen}"
    assert seen[0] == seen[1] == seen[2]


def read_and_compare(storage, url):
    sys.exit(storage.read(url) != DATA)


def test_in_a_forked_worker(cloud):
    url = cloud.put("workers.tar", DATA)
    with small(cloud.options) as storage:
        assert storage.read(url) == DATA
        worker = multiprocessing.get_context("fork").Process(target=read_and_compare, args=(storage, url), daemon=True)
        worker.start()
        worker.join(60)
        assert worker.exitcode == 0 and storage.read(url) == DATA
