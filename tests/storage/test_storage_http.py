import gzip
import json
import select
import socket
import ssl
import subprocess
from dataclasses import replace

import pytest
from faulty_http import serve
from servers import free_ports
from storage_kit import KB, put, report, small

from shardline.sources.errors import NotFoundError, ReadError
from shardline.sources.storage import Stat, cancel

TOKEN = "SECRET-TOKEN"


@pytest.fixture
def data(tmp_path):
    return put(tmp_path / "a.tar", 300_001)


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between attempts, noted instead of made."""
    noted = []
    monkeypatch.setattr(cancel, "sleep", noted.append)
    return noted


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.mark.parametrize("faults", [{}, {"early_close": 0.2, "reset": 0.1, "unavailable": 0.1}])
@pytest.mark.parametrize("lacks", ["", "ranges", "head", "content_length", "ranges head content_length"])
def test_every_range_from_every_server(tmp_path, data, pauses, lacks, faults):
    (tmp_path / "empty").touch()
    end = len(data)
    with serve(tmp_path, **dict.fromkeys(lacks.split(), False), **faults) as server, small() as storage:
        url = f"{server.url}/a.tar"
        for start, stop in [
            (0, None),
            (7, 8),
            (9, 9),
            (70_000, None),
            (5, 200_000),
            (end - 1, end + 9),
            (end, None),
            (end + 5, end + 9),
        ]:
            assert storage.read(url, start, stop) == data[start:stop]
            with storage.open(url, start, stop) as stream:
                assert stream.read() == data[start:stop]
        with storage.open(url) as stream:
            stream.skip(3)
            assert stream.read(1) == data[3:4]
            stream.skip(290_000)
            assert stream.read() == data[290_004:]
            assert stream.size == end
        file = storage.file(url)
        assert file.seek(-4, 2) == end - 4 and file.read(9) == data[-4:]
        assert storage.read(f"{server.url}/empty") == b""
        assert not storage.exists(f"{server.url}/none")


def test_a_thousand_faults_give_the_right_bytes(tmp_path, pauses):
    data = put(tmp_path / "a.tar", 2_000_000)
    faults = {"reset": 0.2, "early_close": 0.2, "unavailable": 0.15, "stall": 0.005}
    with serve(tmp_path, seed=1, **faults) as server, small(timeout=0.1) as storage:
        while server.faults.total() < 1000:
            assert storage.read(f"{server.url}/a.tar") == data
        assert set(server.faults) == set(faults)


@pytest.mark.parametrize("fault", ["early_close", "stall"])
def test_a_broken_reply_resumes_at_its_byte(tmp_path, data, fault):
    with (
        serve(tmp_path, fault_at=100_000, max_faults=1, **{fault: 1}) as server,
        small(timeout=0.3) as storage,
    ):
        assert storage.read(f"{server.url}/a.tar", 0, len(data)) == data
        assert server.bytes_sent == len(data) and storage.counters["retries"] == 1


def test_a_server_that_stalls_for_ever_is_retried_and_then_an_error(tmp_path, data):
    with serve(tmp_path, stall=1, fault_at=0) as server, small(timeout=0.05, deadline=0.3) as storage:
        with pytest.raises(ReadError, match=r"a\.tar.*timeout.*deadline"):
            storage.read(f"{server.url}/a.tar")
        assert storage.counters["retries"] > 0


def test_pauses_grow_with_jitter_and_heed_retry_after(tmp_path, data, pauses):
    with serve(tmp_path, unavailable=1, max_faults=6, retry_after=7) as server, small() as storage:
        assert storage.read(f"{server.url}/a.tar", 0, 9) == data[:9]
    assert len(pauses) == 6 and pauses == sorted(pauses) and pauses[0] > 7
    assert len({round((pause - 7) / 2**i, 9) for i, pause in enumerate(pauses)}) > 1


@pytest.mark.parametrize(("status", "requests"), [(404, 1), (401, 2), (403, 2), (503, 1), (400, 1)])
def test_a_status_is_named_and_secrets_are_not(tmp_path, status, requests):
    with serve(tmp_path, intercept=lambda r: r.answer(status)) as server, small(deadline=0) as storage:
        url = server.url.replace("//", f"//me:{TOKEN}@") + f"/a.tar?token={TOKEN}"
        with pytest.raises(ReadError, match=rf"a\.tar.*{status}") as caught:
            storage.read(url)
        assert server.requests == requests and caught.value.status == status
        assert isinstance(caught.value, NotFoundError) == (status == 404)
        assert TOKEN not in report(caught.value)
        if status != 404:
            with pytest.raises(ReadError):
                storage.exists(url)


def test_a_closed_port_is_not_a_missing_file():
    with small(deadline=0.05) as storage, pytest.raises(ReadError, match="never answered"):
        storage.exists(f"http://127.0.0.1:{free_ports(1)[0]}/a.tar")


@pytest.mark.parametrize("by", ["url", "headers"])
def test_expired_credentials_are_refreshed_once_for_all_requests(tmp_path, data, by):
    valid, calls = ["v0"], []

    def intercept(request):
        return valid[0] not in request.path + request.headers.get("X-Key", "") and request.answer(403)

    def refresh(url):
        calls.append(url)
        return f"{url}?{valid[0]}" if by == "url" else {"x-key": valid[0]}

    with serve(tmp_path, intercept=intercept) as server, small(refresh=refresh) as storage:
        for turn in (1, 2):
            valid[0] = f"v{turn}"
            streams = [storage.open(f"{server.url}/a.tar", i, i + 1) for i in range(4)]
            assert b"".join(stream.read() for stream in streams) == data[:4]
            assert calls == [f"{server.url}/a.tar"] * turn


def test_a_signed_url_is_sent_as_written_on_kept_connections(tmp_path):
    data, seen = put(tmp_path / "a=b.tar", 2_000_000), []
    target = "/a%3Db.tar?sig=a%2fb+c%2B=&x=~%7E"
    with serve(tmp_path, intercept=lambda r: seen.append(r.path)) as server, small() as storage:
        assert storage.read(server.url + target) == data
        assert set(seen) == {target} and len(seen) > 25 and server.accepted <= 6


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({"headers": {"authorization": "Bearer x"}}, "Bearer x"),
        ({"http": {"auth": ("me", "pw")}}, "Basic bWU6cHc="),
        ({"client_kwargs": {"auth": ("me", "pw", "latin1")}}, "Basic bWU6cHc="),
    ],
)
def test_credentials_follow_a_redirect_only_on_their_host(tmp_path, data, options, sent):
    near, far = [], []

    def redirect(request):
        near.append(request.headers["Authorization"])
        return request.answer(302, {"Location": "/next" if request.path == "/a.tar" else f"{other.url}/a.tar"})

    with (
        serve(tmp_path, intercept=lambda r: far.append(r.headers["Authorization"])) as other,
        serve(tmp_path, intercept=redirect) as server,
        small(options) as storage,
    ):
        assert storage.read(f"{server.url}/a.tar") == data
    assert near == [sent, sent] and set(far) == {None}


@pytest.mark.parametrize("location", ["/loop", "file:///a.tar", "pipe:true"])
def test_a_bad_redirect_fails(tmp_path, location):
    with (
        serve(tmp_path, intercept=lambda r: r.answer(302, {"Location": location})) as server,
        small() as storage,
    ):
        with pytest.raises(ReadError, match="redirect"):
            storage.read(f"{server.url}/a.tar")
        assert server.requests <= 10


def test_a_header_with_a_newline_is_refused_unquoted(tmp_path):
    with (
        serve(tmp_path) as server,
        small(headers={"A": TOKEN + "\n"}) as storage,
        pytest.raises(ReadError) as caught,
    ):
        storage.read(f"{server.url}/a.tar")
    assert "header" in str(caught.value) and TOKEN not in report(caught.value)


def test_a_wrong_range_is_refused(tmp_path):
    with serve(tmp_path, intercept=lambda r: r.answer(206, {"Content-Range": "bytes 0-1/9"}, b"ab")) as server:
        with small() as storage, pytest.raises(ReadError, match="another range"):
            storage.read(f"{server.url}/a.tar", 4, 6)
        assert server.requests == 1


def test_content_encoding_is_undone_in_a_chunked_answer_that_is_cut_once(tmp_path, data):
    packed, cuts = gzip.compress(data, 1), [100_000]

    def intercept(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n")
        chunks = (packed[:1], packed[1:], b"")
        request.close_connection = bool(cuts)
        request.wfile.write(b"".join(b"%x\r\n%s\r\n" % (len(c), c) for c in chunks)[: cuts.pop() if cuts else None])
        return True

    with serve(tmp_path, intercept=intercept) as server, small() as storage:
        assert storage.read(f"{server.url}/a.tar") == data
        assert storage.read(f"{server.url}/a.tar", 5, 9) == data[5:9]
        assert storage.read(f"{server.url}/a.tar.gz") == packed
        assert storage.counters["retries"] == 1


@pytest.mark.parametrize("remote", [True, False])
def test_a_replaced_object_is_an_error_until_close(tmp_path, remote):
    put(tmp_path / "a.tar", 900 * KB)
    with serve(tmp_path) as server, small() as storage:
        url = f"{server.url if remote else tmp_path}/a.tar"
        stream = storage.open(url)
        stream.read(1)
        with open(tmp_path / "a.tar", "r+b") as file:
            file.write(b"changed")
        new = put(tmp_path / "a.tar", 900 * KB, seed=1)
        for read in (stream.read, lambda: storage.read(url, 5, 9), storage.open(url, 5, 9).read):
            with pytest.raises(ReadError, match="replaced"):
                read()
        storage.close()
        assert storage.read(url) == new


@pytest.fixture
def tls(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context


def test_https_is_verified_survives_faults_and_tunnels(tmp_path, data, tls, monkeypatch):
    tunnels = []

    def tunnel(request):
        tunnels.append(request.path)
        with socket.create_connection(("127.0.0.1", server.server_port)) as far:
            request.answer(200)
            near, request.close_connection = request.connection, True
            while chunk := (source := select.select([near, far], [], [])[0][0]).recv(65536):
                (far if source is near else near).sendall(chunk)
        return True

    with (
        serve(tmp_path, tls=tls, early_close=0.3, reset=0.2) as server,
        serve(tmp_path, intercept=tunnel) as proxy,
    ):
        url = f"{server.url}/a.tar"
        with small() as storage, pytest.raises(ReadError, match="SSL_CERT_FILE"):
            storage.read(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate.pem"))
        with small() as storage:
            assert storage.read(url) == data and not tunnels
        monkeypatch.setenv("https_proxy", proxy.url)
        with small() as storage:
            assert storage.read(url) == data and set(tunnels) == {f"127.0.0.1:{server.server_port}"}


def test_a_proxy_from_the_environment(tmp_path, data, monkeypatch):
    seen = set()
    with (
        serve(tmp_path, intercept=lambda r: seen.add((r.path, r.headers["Proxy-Authorization"]))) as proxy,
        serve(tmp_path) as server,
        small() as storage,
    ):
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:pw@"))
        assert storage.read(f"{server.url}/a.tar") == data
        assert seen == {(f"{server.url}/a.tar", "Basic bWU6cHc=")} and server.requests == 0
        storage.close()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert storage.read(f"{server.url}/a.tar") == data and server.requests > 0


def test_the_hub(tmp_path, data, pauses, monkeypatch):
    commit = "c0" * 20
    limited, resolved, tree = [True], [], f"/api/datasets/org/set/tree/{commit}/d"

    def intercept(request):
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return request.answer(401)
        if limited and limited.pop():
            return request.answer(429, {"RateLimit": '"api";r=0;t=42'})
        if request.path == "/api/datasets/org/set/revision/refs%2Fpr%2F1?expand=sha":
            return request.answer(200, {}, json.dumps({"sha": commit}).encode())
        if request.path.startswith(tree):
            first = request.path == tree
            link = {"Link": f'<{hub.url}{tree}?cursor=2>; rel="next"'} if first else {}
            page = [{"type": "file", "path": "d/10.tar" if first else "d/2.tar"}]
            return request.answer(200, link, json.dumps(page).encode())
        resolved.append(request.path)
        return request.answer(302, {"Location": f"{cdn.url}/a.tar?sig={len(resolved)}"})

    with serve(tmp_path) as cdn, serve(tmp_path, intercept=intercept) as hub, small() as storage:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        folder = "hf://datasets/org/set@refs/pr/1/d"
        urls = storage.expand(f"{folder}/*.tar", (".tar",))
        assert urls == [f"{folder}/2.tar", f"{folder}/10.tar"] and 42 < pauses[0] < 43
        assert storage.stat(urls[0]) == Stat(len(data), storage.stat(f"{cdn.url}/a.tar").version)
        assert storage.read(urls[0]) == data
        assert resolved == [f"/datasets/org/set/resolve/{commit}/d/2.tar"]
        cdn.options = replace(cdn.options, intercept=lambda r: r.path.endswith("=1") and r.answer(403))
        assert storage.read(urls[0]) == data and len(resolved) == 2
