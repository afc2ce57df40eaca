"""What is asked of GCS and Azure where their emulators cannot tell: pages of a listing, versions and odd names."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from servers import GCS, only_loopback
from storage_kit import small

pytestmark = pytest.mark.s3

# A page's token, its names and the next token. Both services may send an empty page before the last.
PAGES = {None: (["a.tar"], "x+/="), "x+/=": ([], "y"), "y": (["b.tar"], "")}


@contextmanager
def answering(scheme, answer):
    """A storage whose every GET is answered with `answer(path, query)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = urlsplit(self.path)
            body = answer(unquote(parts.path), dict(parse_qsl(parts.query))).encode()
            self.send_response_only(200)
            self.send_header("Content-Type", "application/xml" if scheme == "az" else "application/json")
            for name, value in (("Content-Length", len(body)), ("ETag", '"1"'), ("X-Goog-Generation", 1)):
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    with only_loopback(), ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        azure = {"connection_string": f"BlobEndpoint={endpoint}/tester", "anon": True}
        try:
            with small(azure if scheme == "az" else GCS(endpoint).options) as storage:
                yield storage
        finally:
            server.shutdown()


def gcs_page(path, query):
    names, token = PAGES[query.get("pageToken")]
    return json.dumps({"items": [{"name": query["prefix"] + n, "size": "1"} for n in names], "nextPageToken": token})


def azure_page(path, query):
    names, token = PAGES[query.get("marker")]
    size = "<Properties><Content-Length>1</Content-Length><BlobType>BlockBlob</BlobType></Properties>"
    blobs = "".join(f"<Blob><Name>{query['prefix']}{name}</Name>{size}</Blob>" for name in names)
    told = f"<Prefix>{query['prefix']}</Prefix><Delimiter>/</Delimiter><Blobs>{blobs}</Blobs>"
    return f"<EnumerationResults>{told}<NextMarker>{token}</NextMarker></EnumerationResults>"


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_listing_has_every_page(scheme):
    with answering(scheme, azure_page if scheme == "az" else gcs_page) as storage:
        assert storage.listdir(f"{scheme}://data/d") == [f"{scheme}://data/d/{name}" for name in ("a.tar", "b.tar")]


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_hash_sign_is_part_of_a_name(scheme):
    with answering(scheme, lambda path, query: path) as storage:
        for name in ("take#2", "run#1/a.tar"):
            assert storage.read(f"{scheme}://data/{name}").endswith(f"/{name}".encode())


@pytest.mark.parametrize("mark", ["#", "?generation="])
def test_a_url_names_a_generation(mark):
    with answering("gs", lambda path, query: f"{path} {query.get('generation')}") as storage:
        assert storage.read(f"gs://data/a.tar{mark}1700000000000001").endswith(b"/o/a.tar 1700000000000001")
