"""The quick way to read an answer's head agrees with `http.client`."""

import http.client
import io
from types import SimpleNamespace

import pytest

from shardline.sources.storage.backends.heads import Response

HEADS = {
    "ordinary": 'HTTP/1.1 206 Partial Content|content-length: 4|ETag:"a:b" |Digest: x|digest: y|Empty:',
    "closing": "HTTP/1.1 200 OK|Content-Length: 4|Connection: Close",
    "old": "HTTP/1.0 200 OK|Content-Length: 4",
    "chunked": "HTTP/1.1 200 OK|Content-Length: 4|Transfer-Encoding: chunked",
    "no length": "HTTP/1.1 200 OK|ETag: a",
    "bad length": "HTTP/1.1 200 OK|Content-Length: -4",
    "folded": "HTTP/1.1 200 OK|Content-Length: 4|ETag: a| b",
    "not ascii": "HTTP/1.1 200 OK|Content-Length: 4|ETag: é",
    "continued": "HTTP/1.1 100 Continue||HTTP/1.1 200 OK|Content-Length: 4",
    "long": "HTTP/1.1 200 OK|Content-Length: 4|ETag: " + "a" * 20_000,
}


@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize("name", HEADS)
def test_heads(name, method):
    def read(kind):
        wire = io.BufferedReader(io.BytesIO(f"{HEADS[name]}||body".replace("|", "\r\n").encode()))
        (found := kind(SimpleNamespace(makefile=lambda _: wire), method=method)).begin()
        headers = found.headers
        values = [(headers.get(key, 0), headers.get_all(key)) for key in ("etag", "Digest", "Empty", "Absent")]
        return found.status, found.length, found.chunked, found.will_close, headers.items(), values, wire.read()

    assert read(Response) == read(http.client.HTTPResponse)
