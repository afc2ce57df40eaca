"""HTTP and HTTPS."""

from __future__ import annotations

import base64
import html
import re
import ssl
import urllib.request
from collections.abc import Mapping
from contextlib import closing
from functools import lru_cache
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlencode, urljoin, urlsplit

from shardline.sources.errors import UsageError
from shardline.sources.storage.backends.answers import Answer, Gunzipped
from shardline.sources.storage.backends.base import Backend, Body, BytesBody, Entry, Failure, Stat
from shardline.sources.storage.backends.connections import Connections, Proxy, Route
from shardline.sources.storage.settings import Transport
from shardline.sources.storage.urls import WEB, basename, join, origin, scrub

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_REMEMBERED = 1024
_LONGEST_EXPLANATION = 500
_LONGEST_LISTING = 256 << 20
_AS_WRITTEN = "".join(map(chr, range(33, 127)))  # a signature covers the URL's exact bytes
_LINK = re.compile(r"""<a\s[^>]*?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))""", re.IGNORECASE)


def _basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def _userinfo(parts: SplitResult) -> str | None:
    return None if parts.username is None else _basic(unquote(parts.username), unquote(parts.password or ""))


def _user_headers(options: Mapping[str, Any], transport: Transport) -> dict[str, str]:
    given = {**(options.get("headers") or {}), **(transport.headers or {})}
    headers = {name.title(): value for name, value in given.items()}
    if auth := options.get("auth"):
        if not isinstance(auth, tuple | list) or len(auth) < 2:  # aiohttp.BasicAuth is a tuple too
            raise UsageError("The storage option 'auth' is (user, password) or an aiohttp.BasicAuth.")
        headers["Authorization"] = _basic(auth[0], auth[1])
    if cookies := options.get("cookies"):
        headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in dict(cookies).items())
    return headers


@lru_cache(maxsize=512)
def _place(url: str) -> tuple[SplitResult, str, int]:
    try:
        parts = urlsplit(url)
        if parts.scheme in WEB and parts.hostname:
            return parts, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        pass
    raise Failure("it is not, or redirects to what is not, an HTTP URL with a sound host and port")


def _same_host(first: str, second: str) -> bool:
    (a, a_host, a_port), (b, b_host, b_port) = _place(first), _place(second)
    upgraded = (a.scheme, a_port, b.scheme, b_port) == ("http", 80, "https", 443)
    return a_host == b_host and (upgraded or (a.scheme, a_port) == (b.scheme, b_port))


class Web(Backend):
    def __init__(self, options: Mapping[str, Any], transport: Transport, connections: Connections) -> None:
        self._options = {**(options.get("client_kwargs") or {}), **options}
        self._headers = _user_headers(self._options, transport)
        self._timeout, self._connections = transport.timeout, connections
        self._version_by = transport.version_by
        self._fresh_headers: dict[str, dict[str, str]] = {}
        self._routes: dict[tuple[str, str, int], Route] = {}
        self._locations: dict[str, str] = {}  # where redirects led, so that a range costs one request
        self._headless: set[str] = set()

    def stat(self, url: str) -> Stat:
        if origin(url) not in self._headless:
            with closing(self._request("HEAD", url, {})) as answer:
                length = answer.headers.get("Content-Length", "")
                if answer.status == 200 and length.isdecimal() and int(length) and not answer.encoding:
                    return Stat(int(length), answer.version)
                if answer.status in (404, 429):
                    raise self._failure(answer, url)
                if answer.status in (403, 405, 501):  # a URL that is signed for GET gives 403
                    self._headless.add(origin(url))
        with closing(self.get(url, 0, 1, None)) as body:
            if isinstance(body, Answer):
                body.dismiss()
            return body.stat

    def get(self, url: str, start: int, stop: int | None, version: str | None) -> Body:
        # Versions are compared on arrival. If-Match would add nothing, and breaks on weak tags and redirects.
        answer = self._request("GET", url, {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"})
        if answer.status == 416:
            answer.dismiss()
            total = re.fullmatch(r"bytes \*/(\d+)", answer.headers.get("Content-Range", "").strip())
            if total and int(total[1]) > start:
                raise Failure("HTTP 416 for a range that the object holds", status=416)
            return BytesBody(Stat(int(total[1]) if total else None, None))
        if answer.status not in (200, 206):
            raise self._failure(answer, url)
        # Servers label a stored .gz file as encoded. Its bytes are wanted as they are.
        stored = "gzip" in answer.encoding and basename(url).lower().endswith((".gz", ".tgz"))
        if answer.encoding and not stored:
            if answer.status == 206:
                answer.close()
                answer = self._request("GET", url, {})
            return self._whole(answer, url)
        if answer.status == 200:
            answer.stat, answer.ranged = Stat(answer.length, answer.version), False
            return answer
        return self._part(answer, start)

    def _failure(self, answer: Answer, url: str) -> Failure:
        """The failure of a request for `url`, with the server's words but no secret that they repeat."""
        said = scrub(scrub(self._explanation(answer), url), answer.url)
        for value in self._credentials(url).values() if said else ():
            for secret in re.findall(r"[^\s;=]{8,}", str(value)):
                said = said.replace(secret, "***")
        said = "".join(filter(str.isprintable, " ".join(said.split())))
        return answer.failure(said[:_LONGEST_EXPLANATION].rstrip("."))

    def _explanation(self, answer: Answer) -> str:
        return answer.headers.get("X-Error-Message", "")  # the Hub's, which is also reached by https://

    def _part(self, answer: Answer, start: int) -> Answer:
        span = re.fullmatch(r"bytes[ =](\d+)-(\d+)/(\d+|\*)", answer.headers.get("Content-Range", "").strip())
        length = int(span[2]) + 1 - start if span and int(span[1]) == start else 0
        if not span or length <= 0 or answer.length not in (None, length):
            answer.close()
            raise Failure("the server answered with another range than was asked for")
        answer.stat, answer.length = Stat(None if span[3] == "*" else int(span[3]), answer.version), length
        return answer

    def _whole(self, answer: Answer, url: str) -> Body:
        if answer.status != 200:
            raise self._failure(answer, url)
        if answer.encoding in ("gzip", "x-gzip"):
            return Gunzipped(answer, answer.version)
        if answer.encoding:
            answer.close()
            raise Failure(f"the server insists on Content-Encoding: {answer.encoding}. Serve it plain or as gzip")
        answer.stat, answer.ranged = Stat(answer.length, answer.version), False
        return answer

    def _text(self, url: str) -> tuple[Answer, str]:
        answer = self._request("GET", url, {})
        text, buffer = bytearray(), memoryview(bytearray(64 << 10))
        with closing(self._whole(answer, url)) as body:
            while count := body.readinto(buffer):
                text += buffer[:count]
                if len(text) > _LONGEST_LISTING:
                    raise Failure("it is too large to be the listing of a folder")
        return answer, text.decode(errors="surrogateescape")

    def entries(self, url: str) -> list[Entry]:
        """The links on the folder's page that lead one level down."""
        answer, page = self._text(join(url, ""))
        folder = unquote(urlsplit(answer.url).path).rpartition("/")[0] + "/"
        entries = []
        for match in _LINK.finditer(page):
            try:
                link = urljoin(answer.url, html.unescape(match[1] or match[2] or match[3] or ""))
                path = unquote(urlsplit(link).path, errors="surrogateescape")
                if _same_host(answer.url, link) and path.startswith(folder):
                    entries.append(Entry(path[len(folder) :].rstrip("/"), path.endswith("/")))
            except (Failure, ValueError):
                continue  # a link to something else than a file
        return entries

    def renew(self, url: str, headers: Mapping[str, str]) -> None:
        self._locations.pop(url, None)
        fresh = {name.title(): value for name, value in headers.items()}
        self._fresh_headers[origin(url)] = self._fresh_headers.get(origin(url), {}) | fresh

    def _credentials(self, url: str) -> dict[str, str]:
        login = _userinfo(_place(url)[0])
        headers = self._headers | ({"Authorization": login} if login else {})
        return headers | self._fresh_headers.get(origin(url), {})

    def _request(self, method: str, url: str, headers: dict[str, str]) -> Answer:
        if known := self._locations.get(url):
            try:
                answer = self._follow(method, url, known, headers)
            except Failure:
                self._locations.pop(url, None)
                raise
            if answer.status in (200, 206, 416):
                return answer
            self._locations.pop(url, None)
            if answer.status == 429 or answer.status >= 500:
                return answer
            answer.dismiss()  # its signature may have expired
        first = url
        if params := self._options.get("params"):
            first += ("&" if "?" in url else "?") + urlencode(params)
        answer = self._follow(method, url, first, headers)
        if answer.url != first and answer.status in (200, 206) and method == "GET":
            if len(self._locations) >= _REMEMBERED:
                self._locations.clear()
            self._locations[url] = answer.url
        return answer

    def _follow(self, method: str, url: str, location: str, headers: dict[str, str]) -> Answer:
        for _ in range(_MOST_REDIRECTS):
            # Any header of the user's may be a secret, so none goes to another host.
            private = self._credentials(url) if url == location or _same_host(url, location) else {}
            answer = self._send(method, location, private | headers)
            if answer.status not in _REDIRECTS or "Location" not in answer.headers:
                return answer
            answer.dismiss()
            target = quote(answer.headers["Location"], safe=_AS_WRITTEN, encoding="latin-1")
            location = target if re.match(r"[\w+.-]+:", target) else urljoin(location, target)
        raise Failure(f"more than {_MOST_REDIRECTS} redirects")

    def _send(self, method: str, url: str, headers: dict[str, str]) -> Answer:
        parts, host, port = _place(url)
        key = (parts.scheme, host, port)
        route = self._routes.get(key) or self._routes.setdefault(key, self._route(*key))
        target = (parts.path or "/") + ("?" + parts.query if parts.query else "")
        target = quote(target, safe=_AS_WRITTEN, errors="surrogateescape")
        authority = parts.netloc.rpartition("@")[2]
        headers = {"Host": authority, "User-Agent": "shardline"} | headers | {"Accept-Encoding": "identity"}
        if route.proxy and not route.tls:
            target = f"http://{authority}{target}"
            if route.proxy.authorization:
                headers["Proxy-Authorization"] = route.proxy.authorization
        return Answer(
            self._connections, *self._connections.request(route, method, target, headers), url, self._version_by
        )

    def _route(self, scheme: str, host: str, port: int) -> Route:
        tls = None
        if scheme == "https":
            given = self._options.get("ssl", self._options.get("verify_ssl"))
            tls = given if isinstance(given, ssl.SSLContext) else self._connections.tls(given is not False)
        address = self._options.get("proxy")
        if not address and self._options.get("trust_env", True):
            proxies = urllib.request.getproxies_environment()
            if not urllib.request.proxy_bypass_environment(f"{host}:{port}", proxies):  # type: ignore[attr-defined]
                address = proxies.get(scheme) or proxies.get("all")
        if not address:
            return Route(host, port, tls, None, self._timeout)
        address = str(address) if "://" in str(address) else f"http://{address}"
        if not address.startswith("http://"):
            raise UsageError(f"Only an http:// proxy can be used. Change it, or add {host} to no_proxy.")
        parts, proxy_host, proxy_port = _place(address)
        return Route(host, port, tls, Proxy(proxy_host, proxy_port, _userinfo(parts)), self._timeout)
