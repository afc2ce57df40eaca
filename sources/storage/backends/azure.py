"""Azure Blob Storage, with adlfs's client and credentials, but without its retries and listing cache."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, BinaryIO

from shardline.sources.errors import UsageError
from shardline.sources.extras import require
from shardline.sources.storage.backends import loop
from shardline.sources.storage.backends.base import Entry, Failure
from shardline.sources.storage.backends.cloud import MARK, PART, Cloud, Described, is_gzipped
from shardline.sources.storage.urls import origin, redact

_MOST_BLOCKS = 50_000


def _is_folder(metadata: Mapping[str, str] | None) -> bool:
    """An account with a hierarchical namespace keeps each folder as an empty blob."""
    return any(
        name.lower() in ("hdi_isfolder", "is_directory") and value == "true" for name, value in (metadata or {}).items()
    )


class Azure(Cloud):
    def _key_of(self, url: str) -> str:
        return f"{self._key} {origin(url)} {'?versionid=' in url}"  # a URL may name the account

    def _make(self, url: str) -> Any:
        kind = require("adlfs", "azure").AzureBlobFileSystem
        return kind(**{**kind._get_kwargs_from_urls(url), **self._options, "skip_instance_cache": True})

    def _close(self, filesystem: Any) -> None:
        loop.finish(filesystem.service_client.close())

    @property
    def _once(self) -> dict[str, Any]:
        """The arguments that make a call of the client a single attempt."""
        return {"retry_total": 0, "connection_timeout": self._timeout, "read_timeout": self._timeout}

    def _locate(self, url: str) -> tuple[Any, str, str, str | None]:
        """The account's client, the container, the blob's name, and its version if the URL has one."""
        filesystem = self._filesystem(url)
        container, name, version_id = filesystem.split_path("abfs://" + url.partition("://")[2])
        if not container or "sig=" in url.partition("?")[2]:
            raise UsageError(f"{redact(url)} should read az://CONTAINER/NAME, with a sas_token in storage_options.")
        return filesystem.service_client, container, name, version_id

    def _blob(self, url: str) -> tuple[Any, str | None]:
        account, container, name, version_id = self._locate(url)
        if not name:
            raise Failure("it is a container, not a blob", status=404)
        return account.get_blob_client(container, name), version_id

    def _describe(self, url: str) -> Described:
        blob, version_id = self._blob(url)
        found = self._wait(url, blob.get_blob_properties(version_id=version_id, **self._once))
        if _is_folder(found.metadata):
            raise Failure("it is a folder, not a blob", status=404)
        mark = (found.metadata or {}).get(MARK)
        return Described(found.size, found.etag, found.content_settings.content_encoding, mark)

    def _download(self, url: str, span: str | None, version: str | None) -> tuple[Any, str | None]:
        # `download_blob` would gather the range in memory, retry by itself, and decode a part of a gzip stream.
        blob, version_id = self._blob(url)
        headers = {"x-ms-version": blob.api_version, "Accept-Encoding": "gzip"}
        headers |= ({"x-ms-range": span} if span else {}) | ({"If-Match": version} if version else {})
        query = {"versionid": version_id} if version_id else None
        request = require("azure.core.rest", "azure").HttpRequest("GET", blob.url, headers=headers, params=query)

        async def send() -> Any:
            answer = await blob._pipeline.run(request, stream=True, **self._once)
            response = answer.http_response._internal_response
            if response.status not in (200, 206):
                await response.read()
            return response

        response = self._wait(url, send())
        return response, response.headers.get("ETag")

    def entries(self, url: str) -> list[Entry]:
        account, container, name, _ = self._locate(url)
        prefix = name.rstrip("/") and name.rstrip("/") + "/"

        def entry(item: Any) -> Entry:
            name = item.name[len(prefix) :].removesuffix("/")
            if item.name.endswith("/") or _is_folder(item.metadata):
                return Entry(name, True)
            return Entry(name, False, None if is_gzipped(name, item.content_settings.content_encoding) else item.size)

        async def walk() -> list[Entry]:
            client = account.get_container_client(container)
            return [entry(item) async for item in client.walk_blobs(prefix or None, ["metadata"], **self._once)]

        entries = self._wait(url, walk())
        if prefix and not entries:
            raise Failure("no blob has this prefix", status=404)
        return entries

    def remove(self, url: str) -> None:
        blob, version_id = self._blob(url)
        self._wait(url, blob.delete_blob(version_id=version_id, **self._once))

    def upload(self, url: str, file: BinaryIO, overwrite: bool, retry: Callable[[Callable[[], Any]], Any]) -> None:
        size, mark = os.fstat(file.fileno()).st_size, secrets.token_hex(8)

        def call(method: str, *arguments: Any, **options: Any) -> None:
            self._wait(url, getattr(self._blob(url)[0], method)(*arguments, **options, **self._once))

        def publish(method: str, content: Any, **options: Any) -> None:
            try:
                call(method, content, metadata={MARK: mark}, **options)
            except Failure as failure:
                self._settle(url, mark, overwrite, failure)

        if size <= PART:
            retry(partial(publish, "upload_blob", os.pread(file.fileno(), size, 0), overwrite=overwrite))
            return
        # Staged blocks are no blob yet. Their names hold the mark, so that two writers never mix theirs.
        step, blocks = max(PART, -(-size // _MOST_BLOCKS)), []
        for start in range(0, size, step):
            blocks.append(f"{mark}{start:016x}")
            retry(partial(call, "stage_block", blocks[-1], os.pread(file.fileno(), step, start)))
        absent = {"match_condition": require("azure.core", "azure").MatchConditions.IfMissing}
        retry(partial(publish, "commit_block_list", blocks, **({} if overwrite else absent)))
