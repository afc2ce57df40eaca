"""Google Cloud Storage's JSON API, with gcsfs's session and credentials, but without its retries and listing cache."""

from __future__ import annotations

import json
import os
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import MappingProxyType
from typing import Any, BinaryIO
from urllib.parse import quote

from shardline.sources.errors import UsageError
from shardline.sources.extras import require
from shardline.sources.storage.backends import loop
from shardline.sources.storage.backends.base import Entry, Failure
from shardline.sources.storage.backends.cloud import MARK, PART, Cloud, Described, is_gzipped, refusal
from shardline.sources.storage.urls import redact

_UNFINISHED = 308
_GENERATION = re.compile(r"\?generation=\d|#\d{13,}$")  # it is a time, so a short number after "#" is part of a name


class GCS(Cloud):
    _headers: Mapping[str, str] = MappingProxyType({})  # from `refresh`

    def _make(self, url: str) -> Any:
        return require("gcsfs.core", "gcs").GCSFileSystem(**{**self._options, "skip_instance_cache": True})

    def _close(self, filesystem: Any) -> None:
        if filesystem._session is not None:
            loop.finish(filesystem._session.close())

    def _locate(self, url: str, api: str = "") -> tuple[str, str, str | None]:
        """The address of the bucket's objects, the object's name, and the generation if the URL has one."""
        filesystem = self._filesystem(url)
        versioned = filesystem.version_aware or bool(_GENERATION.search(url))
        bucket, key, generation = filesystem._split_path(url.partition("://")[2], version_aware=versioned)
        if "@" in bucket or not bucket:
            raise UsageError(f"{redact(url)} should read gs://BUCKET/NAME, with credentials in storage_options.")
        return f"{filesystem._location}{api}/storage/v1/b/{quote(bucket)}/o", key, generation

    def _object(self, url: str, api: str = "") -> tuple[str, dict[str, Any]]:
        objects, key, generation = self._locate(url, api)
        if not key:
            raise Failure("it is a bucket, not an object", status=404)
        return f"{objects}/{quote(key, safe='')}", {"generation": generation}

    def _send(
        self,
        url: str,
        method: str,
        address: str,
        query: dict[str, Any],
        headers: Mapping[str, str] | None = None,
        data: bytes | None = None,
        *,
        stream: bool = False,
    ) -> tuple[Any, bytes]:
        """One request. With `stream`, the body of a success is left unread and undecoded."""
        filesystem = self._filesystem(url)
        with self._discreet(url):  # this may block to fetch a token, so it stays off the event loop
            ours = filesystem._get_headers(dict(headers or {}))
        signed = {name.lower(): value for name, value in (*ours.items(), *self._headers.items())}
        # The clock for an answer runs only once the request is sent, so a stalled upload needs a limit of its own.
        timeout = require("aiohttp", "gcs").ClientTimeout(
            total=20 * self._timeout if data else None, sock_connect=self._timeout, sock_read=self._timeout
        )

        async def request() -> tuple[Any, bytes]:
            session = await filesystem._set_session()
            response = await session.request(
                method,
                address,
                params=filesystem._get_params(query),
                headers=signed,
                data=data,
                timeout=timeout,
                allow_redirects=method == "GET",
                auto_decompress=not stream,
            )
            return response, b"" if stream and response.status in (200, 206) else await response.read()

        return self._wait(url, request())

    def _ask(self, url: str, method: str, address: str, query: dict[str, Any]) -> Any:
        response, text = self._send(url, method, address, query)
        if response.status >= 300:
            raise refusal(response)
        try:
            return json.loads(text) if method == "GET" else None
        except ValueError:
            raise Failure("the answer is not JSON", transient=True) from None

    def _describe(self, url: str) -> Described:
        item = self._ask(url, "GET", *self._object(url))
        mark = (item.get("metadata") or {}).get(MARK)
        return Described(int(item["size"]), item.get("generation"), item.get("contentEncoding"), mark)

    def _download(self, url: str, span: str | None, version: str | None) -> tuple[Any, str | None]:
        address, query = self._object(url, "/download")
        query |= {"alt": "media", "ifGenerationMatch": version}
        # Unless gzip is accepted, GCS decodes such an object itself, and nothing would show a cut in the answer.
        headers = {"Accept-Encoding": "gzip"} | ({"Range": span} if span else {})
        response, _ = self._send(url, "GET", address, query, headers, stream=True)
        return response, response.headers.get("X-Goog-Generation")

    def entries(self, url: str) -> list[Entry]:
        objects, key, _ = self._locate(url)
        prefix = key.rstrip("/") and key.rstrip("/") + "/"
        query, entries = {"prefix": prefix or None, "delimiter": "/"}, []
        while True:
            page = self._ask(url, "GET", objects, query)
            for item in page.get("items") or []:
                size = None if is_gzipped(item["name"], item.get("contentEncoding")) else int(item["size"])
                entries.append(Entry(item["name"][len(prefix) :], False, size))
            entries += [Entry(name[len(prefix) : -1], True) for name in page.get("prefixes") or []]
            if not page.get("nextPageToken"):
                break
            query["pageToken"] = page["nextPageToken"]
        if prefix and not entries:
            raise Failure("no object has this prefix", status=404)
        return entries

    def remove(self, url: str) -> None:
        self._ask(url, "DELETE", *self._object(url))

    def upload(self, url: str, file: BinaryIO, overwrite: bool, retry: Callable[[Callable[[], Any]], Any]) -> None:
        size, mark = os.fstat(file.fileno()).st_size, secrets.token_hex(8)

        def begin() -> str:
            objects, key, _ = self._locate(url, "/upload")
            query = {"uploadType": "resumable", "ifGenerationMatch": None if overwrite else "0"}
            described = json.dumps({"name": key, "metadata": {MARK: mark}}).encode()
            response, _ = self._send(url, "POST", objects, query, {"Content-Type": "application/json"}, described)
            if response.status >= 300:
                self._settle(url, mark, overwrite, refusal(response))
            return str(response.headers["Location"])

        def put(start: int, part: bytes) -> int | None:
            """Send a part, which may be empty. Return the bytes that the server has, or None once it has all."""
            span = f"{start}-{start + len(part) - 1}" if part else "*"
            response, _ = self._send(url, "PUT", session, {}, {"Content-Range": f"bytes {span}/{size}"}, part)
            if response.status == _UNFINISHED:
                return int(response.headers.get("Range", "-").rpartition("-")[2] or -1) + 1
            if response.status >= 300:
                self._settle(url, mark, overwrite, refusal(response))
            return None

        def advance(start: int) -> int | None:
            kept = put(0, b"") if start in tried else start  # a failed attempt may have left some bytes, or all
            tried.add(start)
            if kept == start:
                kept = put(start, os.pread(file.fileno(), PART, start))
            if kept is not None and kept <= start:
                raise Failure("the server kept nothing of a part", transient=True)
            return kept

        session, tried = retry(begin), set[int]()
        start: int | None = 0
        try:
            while start is not None:
                start = retry(partial(advance, start))
        except BaseException:
            with suppress(Exception):
                self._send(url, "DELETE", session, {})
            raise

    def renew(self, url: str, headers: Mapping[str, str]) -> None:
        self._headers = {**self._headers, **headers}
        super().renew(url, headers)
