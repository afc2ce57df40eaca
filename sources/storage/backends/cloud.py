"""What GCS and Azure share: a range is one HTTP request, made with the connections and credentials of their client."""

from __future__ import annotations

import http.client
import re
from abc import abstractmethod
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from fsspec.utils import tokenize

from shardline.sources.errors import UsageError
from shardline.sources.storage.backends import loop
from shardline.sources.storage.backends.answers import Gunzipped
from shardline.sources.storage.backends.base import Backend, Body, BytesBody, Failure, Stat, replaced
from shardline.sources.storage.backends.clients import Clients
from shardline.sources.storage.backends.filesystem import translated
from shardline.sources.storage.pending import exists_error
from shardline.sources.storage.settings import Transport
from shardline.sources.storage.urls import basename, redact

T = TypeVar("T")
PART = 16 << 20  # of an upload
MARK = "shardline_write"  # the name of the metadata by which a writer knows its own object
_SECRET = re.compile("token|key|secret|credential|connection_string", re.IGNORECASE)


class Described(NamedTuple):
    """What a cloud says of an object as it is stored."""

    size: int
    version: str | None
    encoding: str | None
    mark: str | None


def is_gzipped(url: str, encoding: str | None) -> bool:
    """Whether the stored bytes must be decoded. As over HTTP, a name that says gzip is passed on as stored."""
    return (encoding or "").lower() in ("gzip", "x-gzip") and not basename(url).lower().endswith((".gz", ".tgz"))


def refusal(response: Any) -> Failure:
    """An aiohttp answer's status as a failure. Its text is left out, since it may quote a signature."""
    phrase = response.headers.get("x-ms-error-code") or http.client.responses.get(response.status, "")
    after = response.headers.get("Retry-After", "")
    reason = f"HTTP {response.status} {phrase}".strip()
    return Failure(reason, status=response.status, wait=float(after) if after.isdecimal() else 0.0)


def _secrets(options: Mapping[str, Any], inside: bool = False) -> Iterator[str]:
    for name, value in options.items():
        secret = inside or bool(_SECRET.search(name))
        if isinstance(value, Mapping):
            yield from _secrets(value, secret)
        elif secret and isinstance(value, str):
            yield value
            yield from re.findall(r"(?:Key|sig)=([^;&]+)", value, re.IGNORECASE)


class Cloud(Backend):
    writable = True

    def __init__(self, options: Mapping[str, Any], transport: Transport, clients: Clients) -> None:
        self._options, self._timeout, self._clients = dict(options), transport.timeout, clients
        self._key = f"{type(self).__name__} {tokenize(self._options)}"

    @abstractmethod
    def _make(self, url: str) -> Any:
        """The fsspec filesystem."""

    @abstractmethod
    def _close(self, filesystem: Any) -> None: ...

    @abstractmethod
    def _describe(self, url: str) -> Described: ...

    @abstractmethod
    def _download(self, url: str, span: str | None, version: str | None) -> tuple[Any, str | None]:
        """aiohttp's answer to a GET of the stored bytes, whatever its status, and the version that it names."""

    def _key_of(self, url: str) -> str:
        return self._key

    def _filesystem(self, url: str) -> Any:
        def make() -> Any:
            try:
                return self._make(url)
            except (ValueError, TypeError, KeyError, FileNotFoundError) as error:  # its message may quote a key
                raise UsageError(
                    f"{redact(url)}: the client refused its settings ({type(error).__name__}). Check the account "
                    f"and the credentials in the environment and in storage_options, which has {list(self._options)}."
                ) from None

        with self._discreet(url):
            return self._clients.filesystem(self._key_of(url), make, self._close)

    @contextmanager
    def _discreet(self, url: str) -> Iterator[None]:
        """Turn the client's errors into failures that quote no secret of the options."""
        try:
            with translated(url):
                yield
        except Failure as failure:
            for secret in _secrets(self._options):
                if len(secret) >= 8:
                    failure.args = (str(failure).replace(secret, "***"),)
            raise

    def _wait(self, url: str, work: Coroutine[Any, Any, T]) -> T:
        with self._discreet(url):
            return loop.wait(url, work)

    def stat(self, url: str) -> Stat:
        stored = self._describe(url)
        return Stat(None if is_gzipped(url, stored.encoding) else stored.size, stored.version)

    def get(self, url: str, start: int, stop: int | None, version: str | None) -> Body:
        body = self._body(url, f"bytes={start}-{'' if stop is None else stop - 1}", version)
        if body is None:
            body = self._body(url, None, version)
        if body is None:
            raise Failure("the server sent a part of an object that was asked for whole")
        if body.stat.version is None:  # a proxy has dropped the header, so only the metadata can tell
            try:
                now = self.stat(url).version
            except BaseException:
                body.close()
                raise
            if version is None and now is not None:  # the bytes may be older than this version
                body.close()
                return self.get(url, start, stop, now)
            body.stat = body.stat._replace(version=now)
        return body

    def _body(self, url: str, span: str | None, version: str | None) -> Body | None:
        """None if the object is stored as gzip, which can only be decoded from its start."""
        response, seen = self._download(url, span, version)
        if response.status == 412:
            raise replaced(url)
        if response.status == 416:
            stat = self.stat(url)
            return None if stat.size is None else BytesBody(stat)
        if response.status not in (200, 206):
            raise refusal(response)
        length, headers = response.content_length, response.headers
        body = loop.Download(url, Stat(length, seen), length, response.content, response.close)
        body.ranged = response.status == 206
        body.certain = "chunked" in headers.get("Transfer-Encoding", "")
        if body.ranged:
            told = re.fullmatch(r"bytes (\d+)--?\d+/(\d+)", headers.get("Content-Range", ""))
            if not (told and span and span.startswith(f"bytes={told[1]}-")):
                body.close()
                raise Failure("the server sent another range than was asked for")
            body.stat = Stat(int(told[2]), seen)
        if length == 0 or not is_gzipped(url, headers.get("Content-Encoding")):
            return body
        if body.stat.size == length and (not body.ranged or span is None or span.startswith("bytes=0-")):
            return Gunzipped(body, seen)
        body.close()
        return None

    def _settle(self, url: str, mark: str, overwrite: bool, failure: Failure) -> None:
        """The last step of an upload has failed. Return if an earlier attempt arrived and only its answer was lost."""
        if failure.status not in (400, 404, 409, 410, 412):
            raise failure
        try:
            there = self._describe(url)
        except Failure as missing:
            raise (failure if missing.status == 404 else missing) from None
        if there.mark != mark:
            raise (failure if overwrite else exists_error(url)) from None

    def renew(self, url: str, headers: Mapping[str, str]) -> None:
        self._clients.retire(self._key_of(url))
