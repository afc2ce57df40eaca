"""Kept-alive HTTP connections that another thread can interrupt."""

from __future__ import annotations

import http.client
import io
import socket
import ssl
import struct
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from shardline.sources.storage.backends.base import Failure
from shardline.sources.storage.backends.heads import Response
from shardline.sources.storage.cancel import Interruptible

FAULTS = (OSError, http.client.HTTPException)


class Proxy(NamedTuple):
    host: str
    port: int
    authorization: str | None


class Route(NamedTuple):
    """What two requests must have in common to share a connection."""

    host: str
    port: int
    tls: ssl.SSLContext | None
    proxy: Proxy | None
    timeout: float


def describe(error: BaseException) -> str:
    """A network error in words of its own, since a library's message may quote the request."""
    if isinstance(error, TimeoutError | BlockingIOError):
        return "no answer within the timeout"
    return (error.strerror if isinstance(error, OSError) else None) or type(error).__name__


class _BulkSocket(socket.socket):
    """Fills a large buffer in one system call, so that a download seldom needs the interpreter's lock."""

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        # Only a read of the body is larger than the file object's own buffer.
        flags |= socket.MSG_WAITALL if len(buffer) > io.DEFAULT_BUFFER_SIZE else 0
        try:
            return super().recv_into(buffer, nbytes, flags)
        except BlockingIOError:
            raise TimeoutError from None


class Connection(http.client.HTTPConnection):
    response_class = Response

    def __init__(self, route: Route) -> None:
        peer = route.proxy or route
        super().__init__(peer.host, peer.port)
        self.route = route
        self._wire: socket.socket | None = None  # `sock` is cleared while a last answer is still being read
        if route.proxy and route.tls:
            secret = route.proxy.authorization
            self.set_tunnel(route.host, route.port, {"Proxy-Authorization": secret} if secret else {})

    def interrupt(self) -> None:
        if self._wire is not None:
            with suppress(OSError):
                socket.socket.shutdown(self._wire, socket.SHUT_RDWR)

    def connect(self) -> None:
        route = self.route
        self.sock = self._dial()
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if route.tls is None:
            # The kernel keeps the timeout: Python's own would make the socket non-blocking.
            limit = struct.pack("ll", int(route.timeout), max(1, int(route.timeout % 1 * 1e6)))
            self.sock.settimeout(None)
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
            return
        if route.proxy:
            try:
                self._tunnel()  # type: ignore[attr-defined]
            except FAULTS as error:
                reason = str(error) if str(error).startswith("Tunnel") else describe(error)
                raise Failure(f"the proxy gave no connection ({reason})", unreachable=True) from None
        secure = route.tls.wrap_socket(self.sock, server_hostname=route.host, do_handshake_on_connect=False)
        self.sock = self._wire = secure
        try:
            secure.do_handshake()
        except ssl.SSLCertVerificationError as error:
            remedy = "To trust a private authority, set SSL_CERT_FILE"
            raise Failure(f"the certificate is not trusted ({error.verify_message}). {remedy}") from None
        except OSError as error:
            raise Failure(f"TLS failed ({describe(error)})", unreachable=True) from None

    def _dial(self) -> socket.socket:
        reason = "no address"
        try:
            addresses = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except OSError as error:
            addresses, reason = [], describe(error)
        for family, kind, protocol, _, address in addresses:
            wire = None
            try:
                wire = self._wire = _BulkSocket(family, kind, protocol)
                wire.settimeout(self.route.timeout)
                wire.connect(address)
                return wire
            except OSError as error:
                reason = describe(error)
                if wire is not None:
                    wire.close()
        raise Failure(f"cannot connect{' to the proxy' if self.route.proxy else ''} ({reason})", unreachable=True)


class Connections:
    """Idle connections, at most `width` and a few more over all hosts."""

    def __init__(self, width: int) -> None:
        self._most = width + 8
        self._idle: list[Connection] = []
        self._lock = threading.RLock()
        self._tls: dict[bool, ssl.SSLContext] = {}

    def tls(self, verify: bool) -> ssl.SSLContext:
        with self._lock:
            if verify not in self._tls:
                context = self._tls[verify] = ssl.create_default_context()
                if not verify:
                    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            return self._tls[verify]

    def request(
        self, route: Route, method: str, target: str, headers: Mapping[str, str]
    ) -> tuple[Connection, http.client.HTTPResponse]:
        while True:
            idle = self._take(route)
            connection = idle or Connection(route)
            try:
                with Interruptible(connection.interrupt):
                    connection.request(method, target, headers=headers)
                    return connection, connection.getresponse()
            except BaseException as error:
                connection.close()
                if isinstance(error, UnicodeError | http.client.InvalidURL) or type(error) is ValueError:
                    raise Failure("the URL or a header holds a character that HTTP does not allow") from None
                if not isinstance(error, FAULTS):
                    raise
                if not idle or isinstance(error, TimeoutError):  # a server may close an idle one at any time
                    raise Failure(describe(error), transient=True) from None

    def _take(self, route: Route) -> Connection | None:
        with self._lock:
            for connection in reversed(self._idle):
                if connection.route == route:
                    self._idle.remove(connection)
                    return connection
        return None

    def release(self, connection: Connection, response: http.client.HTTPResponse, whole: bool) -> None:
        """Keep the connection if its answer was read to the end."""
        response.close()
        if not whole or response.will_close:
            connection.close()
            return
        with self._lock:
            self._idle.append(connection)
            if len(self._idle) > self._most:
                self._idle.pop(0).close()

    def close(self) -> None:
        self._most = 0
        with self._lock:
            while self._idle:
                self._idle.pop().close()

    def __del__(self) -> None:
        for connection in self._idle:
            connection.close()
