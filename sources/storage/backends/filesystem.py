"""Any fsspec filesystem, with the checks that fsspec leaves out."""

from __future__ import annotations

import errno
import posixpath
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, BinaryIO

import fsspec
from fsspec.utils import tokenize

from shardline.sources.errors import ShardlineError, UsageError
from shardline.sources.storage.backends.base import Backend, Body, BytesBody, Entry, Failure, Stat, replaced
from shardline.sources.storage.backends.clients import Clients
from shardline.sources.storage.pending import exists_error
from shardline.sources.storage.urls import origin, redact, scheme, scrub

_LONGEST_READ = 8 << 20
_VERSIONS = ("generation", "etag", "ETag", "md5Hash", "sha", "CRC", "mtime", "LastModified", "last_modified")
_WEAKER_VERSIONS = ("updated", "modificationTime", "modify", "Last-Modified", "created")
_LASTING = {errno.EISDIR, errno.EINVAL, errno.ENOSPC, errno.EROFS, errno.ENAMETOOLONG}
_NETWORK = ("Connect", "Timeout", "Payload", "Disconnect", "Incomplete", "Stream", "HTTPClient", "ServiceRe")


def _status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        code = response.get("Error", {}).get("Code")
        special = {
            "ExpiredToken": 403,
            "InvalidToken": 403,
            "TokenRefreshRequired": 403,
            "RequestTimeout": 408,
        }
        status = special.get(code) or response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return 500 if status == 200 else status  # S3 can report an error in the body of a 200
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs, inside a chain
        return 403
    for holder, name in (
        (error, "status"),
        (error, "status_code"),
        (error, "code"),
        (response, "status_code"),
    ):
        if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
            return status
    return None


def _failure(error: Exception, url: str) -> Failure:
    """fsspec wraps any failure as "not found", so the causes decide."""
    chain: list[BaseException] = [error]
    while chain[-1].__cause__ is not None and len(chain) < 10:
        chain.append(chain[-1].__cause__)
    root = chain[-1]
    reason = scrub(f"{type(root).__name__}: {root}", url).rstrip(".: ")
    names = " ".join(kind.__name__ for link in chain for kind in type(link).__mro__)
    if "HttpProcessingError" in names:  # aiohttp gives a cut or garbled answer the code 400
        return Failure("the answer was cut short", transient=True)
    if status := next(filter(None, map(_status, chain)), None):
        response = getattr(root, "response", None)
        wait = ""
        if isinstance(response, dict):
            reason = str(response.get("Error", {}).get("Code", ""))  # the message may quote a key or a token
            wait = response.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("retry-after", "")
        elif "AzureError" in names:  # its message may quote a signature
            headers = getattr(response, "headers", {})
            reason, wait = headers.get("x-ms-error-code", ""), headers.get("Retry-After", "")
        reason = f"HTTP {status} {reason.removeprefix(str(status))}".strip()
        return Failure(reason, status=status, wait=float(wait) if wait.isdecimal() else 0.0)
    if any(word in names for word in ("Connector", "EndpointConnection", "ConnectionRefused", "gaierror")):
        return Failure(reason, unreachable=True)
    if any(word in names for word in _NETWORK):
        return Failure(reason, transient=True)
    if isinstance(error, FileNotFoundError | NotADirectoryError) and (
        isinstance(root, FileNotFoundError | NotADirectoryError | KeyError)
    ):
        return Failure("not found", status=404)
    if isinstance(root, PermissionError) or "NoCredentials" in names or "ClientAuthentication" in names:
        return Failure(reason, status=403)
    lasting = isinstance(root, IsADirectoryError | FileExistsError) or getattr(root, "errno", 0) in _LASTING
    return Failure(reason, transient=isinstance(root, OSError | EOFError) and not lasting)


@contextmanager
def translated(url: str) -> Iterator[None]:
    try:
        yield
    except (Failure, ShardlineError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise _failure(error, url) from None


def _stat_of(info: Mapping[str, Any]) -> Stat:
    version = next((info[key] for key in (*_VERSIONS, *_WEAKER_VERSIONS) if info.get(key) is not None), None)
    return Stat(info.get("size"), None if version is None else str(version))


class Filesystem(Backend):
    writable = True

    def __init__(self, options: Mapping[str, Any], clients: Clients) -> None:
        self._options, self._clients, self._token = dict(options), clients, tokenize(dict(options))

    def _key(self, url: str) -> str:
        return f"{self._token} {origin(url)}"

    def _make(self, url: str) -> tuple[Any, str, AbstractContextManager[Any]]:
        if scheme(url) != "chain" and scheme(url) not in {*fsspec.available_protocols(), *fsspec.registry}:
            raise UsageError(f"{redact(url)}: fsspec knows no protocol {scheme(url)!r}. Check the spelling.")
        filesystem, path = fsspec.core.url_to_fs(url, **{"skip_instance_cache": True, **self._options})
        # A blocking filesystem often has one connection or one file position.
        return filesystem, path, nullcontext() if filesystem.async_impl else threading.Lock()

    @contextmanager
    def _using(self, url: str) -> Iterator[tuple[Any, str]]:
        with translated(url):
            if scheme(url) == "chain":  # each has its own filesystem, so none is kept
                filesystem, path, lock = self._make(url)
            else:
                filesystem, _, lock = self._clients.filesystem(self._key(url), lambda: self._make(url))
                path = filesystem._strip_protocol(url)
            with lock:
                filesystem.invalidate_cache()
                yield filesystem, path

    def stat(self, url: str) -> Stat:
        with self._using(url) as (filesystem, path):
            return _stat_of(filesystem.info(path))

    def get(self, url: str, start: int, stop: int | None, version: str | None) -> Body:
        with self._using(url) as (filesystem, path):
            before = _stat_of(filesystem.info(path))
            stop = min(end for end in (stop, before.size, start + _LONGEST_READ) if end is not None)
            if stop <= start:
                return BytesBody(before)
            data = filesystem.cat_file(path, start=start, end=stop)
            filesystem.invalidate_cache()
            if _stat_of(filesystem.info(path)) != before:
                raise replaced(url)
        if len(data) > stop - start:
            if len(data) != before.size:
                raise Failure("the filesystem returned another range than was asked for")
            data = data[start:stop]
        return BytesBody(before, data)

    def entries(self, url: str) -> list[Entry]:
        with self._using(url) as (filesystem, path):
            listed = filesystem.ls(path, detail=True)
        below = [info for info in listed if info["name"].strip("/") != path.strip("/")]
        if not below and any(info["type"] != "directory" for info in listed):
            raise Failure("it is a file, not a folder", status=404)
        sizes = [info.get("size") if info["type"] == "file" else None for info in below]  # a link's is its own
        return [
            Entry(posixpath.basename(info["name"].rstrip("/")), info["type"] == "directory", size)
            for info, size in zip(below, sizes)
        ]

    def remove(self, url: str) -> None:
        with self._using(url) as (filesystem, path):
            filesystem.info(path)
            filesystem.rm_file(path)

    def upload(self, url: str, file: BinaryIO, overwrite: bool, retry: Callable[[Callable[[], Any]], Any]) -> None:
        # fsspec commits a half-written file when it is closed, so only a hidden name is ever written to.
        hidden = f".{secrets.token_hex(6)}.tmp"

        def send() -> None:
            with self._using(url) as (filesystem, path):
                folder = posixpath.dirname(path)
                with suppress(FileExistsError, PermissionError):  # the write tells whether it mattered
                    filesystem.makedirs(folder, exist_ok=True)
                file.seek(0)
                with filesystem.open(posixpath.join(folder, hidden), "wb") as target:
                    shutil.copyfileobj(file, target, _LONGEST_READ)

        def rename() -> None:
            with self._using(url) as (filesystem, path):
                if not overwrite:
                    try:
                        filesystem.info(path)
                    except FileNotFoundError as error:
                        if _failure(error, url).status != 404:
                            raise
                    else:
                        raise exists_error(url)
                filesystem.mv(posixpath.join(posixpath.dirname(path), hidden), path)

        try:
            retry(send)
            retry(rename)
        except BaseException:
            with suppress(Failure), self._using(url) as (filesystem, path):
                filesystem.rm_file(posixpath.join(posixpath.dirname(path), hidden))
            raise

    def renew(self, url: str, headers: Mapping[str, str]) -> None:
        self._clients.retire(self._key(url))
