"""Read the head of an ordinary HTTP answer quickly.

`http.client` parses headers as those of an email, which takes longer than all else in a small request.
"""

from __future__ import annotations

import http.client
import re
from typing import Any

_ORDINARY = re.compile(rb"HTTP/1\.1 (20[06]) ([ -~]*)\r\n((?:[\w-]+:[ -~]*\r\n){1,90})\r\n")


class _Headers(http.client.HTTPMessage):
    """Finds a header without going through the others."""

    def __init__(self, lines: list[str]) -> None:
        super().__init__()
        self._by_name: dict[str, list[str]] = {}
        for line in lines:
            name, _, value = line.partition(":")
            self.set_raw(name, value := value.lstrip())
            self._by_name.setdefault(name.lower(), []).append(value)

    def get(self, name: str, failobj: Any = None) -> Any:
        return self._by_name.get(name.lower(), (failobj,))[0]

    def get_all(self, name: str, failobj: Any = None) -> Any:
        return self._by_name.get(name.lower(), failobj)


class Response(http.client.HTTPResponse):
    """Leaves to its base any answer but a success of a stated length, on a connection that stays open."""

    def begin(self) -> None:
        is_get = self.headers is None and self._method == "GET"
        if is_get and (head := _ORDINARY.match(self.fp.peek(1))):
            headers = _Headers(head[3].decode().splitlines())
            length, stays = headers.get("Content-Length", ""), "close" not in headers.get("Connection", "").lower()
            if stays and length.isdecimal() and len(length) < 20 and headers.get("Transfer-Encoding") is None:
                self.fp.read(head.end())
                self.code = self.status = int(head[1])
                self.version, self.reason, self.length = 11, head[2].decode().strip(), int(length)
                self.headers = self.msg = headers
                self.chunked = self.will_close = False
                return
        super().begin()
