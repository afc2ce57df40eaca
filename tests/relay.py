"""A proxy on loopback in front of one of the tests' servers, which counts requests and spoils some."""

import http.client
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def _answer(self, status, headers, body, length):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection", *self.server.dropped):
                self.send_header(name, value)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def _relay(self):
        relay, sent = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with relay.lock:
            relay.requests.append((self.command, self.path))
            fault = relay.fault(self)
        if isinstance(fault, int):
            return self._answer(fault, [], b"", 0)
        self.close_connection = fault is not None
        if fault == "stall":
            return relay.stopped.wait(30)
        server = http.client.HTTPConnection(relay.target, timeout=60)
        try:
            server.request(self.command, self.path, sent or None, dict(self.headers))
            answer = server.getresponse()
            body = answer.read()
        finally:
            server.close()
        if fault == "lose":
            return None
        length = answer.getheader("Content-Length", 0) if self.command == "HEAD" else len(body)
        headers = [(name, value.replace(relay.target, relay.address)) for name, value in answer.getheaders()]
        return self._answer(answer.status, headers, body[: len(body) // 2] if fault == "cut" else body, length)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay


class Relay(ThreadingHTTPServer):
    """Attributes:
    options: The `storage_options` that lead through it.
    requests: The method and the path of each so far.
    fault: Called with each request. It returns None, a status to answer with, "stall", "cut" to send half of the
        body, or "lose" to pass the request on and drop the answer.
    dropped: Headers, in lower case, that are taken out of the answers.
    """

    request_queue_size = 256

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.address = urlsplit(server.endpoint).netloc, f"127.0.0.1:{self.server_port}"
        self.options = replace(server, endpoint=f"http://{self.address}").options
        self.requests, self.fault, self.dropped = [], lambda request: None, ()
        self.lock, self.stopped = threading.Lock(), threading.Event()


@contextmanager
def relayed(server):
    """Yield a `Relay` to an `S3`, `GCS` or `Azure` of servers.py."""
    with Relay(server) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.stopped.set()
            relay.shutdown()
