"""S3, with s3fs's client and credentials, but without its retries, listing cache and buffered files."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, BinaryIO

from fsspec.utils import tokenize

from shardline.sources.errors import UsageError
from shardline.sources.extras import require
from shardline.sources.storage.backends import loop
from shardline.sources.storage.backends.base import Backend, Body, BytesBody, Entry, Failure, Stat, replaced
from shardline.sources.storage.backends.clients import Clients
from shardline.sources.storage.backends.s3_credentials import Credentials, NoCredentials
from shardline.sources.storage.pending import exists_error
from shardline.sources.storage.settings import Transport
from shardline.sources.storage.urls import redact

_PIECE = 256 << 10  # what asyncio receives at a time; aiohttp would join several to give more
_PART = 16 << 20
_MOST_PARTS = 10_000
_MARK = "shardline-write"


def _close(filesystem: Any) -> None:
    if creator := getattr(filesystem, "_s3creator", None):
        loop.finish(creator.__aexit__(None, None, None))


@cache
def _loader() -> Any:
    """botocore's description of S3, which takes most of the time of making a client, is parsed once."""
    return require("botocore.loaders", "s3").create_loader(os.environ.get("AWS_DATA_PATH"))


def _version(answer: Mapping[str, Any]) -> str | None:
    return str(answer.get("ETag", "")).strip('"') or None


def _download(url: str, answer: Mapping[str, Any]) -> Body:
    length, ranged = answer["ContentLength"], "ContentRange" in answer
    size = int(answer["ContentRange"].rpartition("/")[2]) if ranged else length
    body = loop.Download(url, Stat(size, _version(answer)), length, _Pieces(answer["Body"]), answer["Body"].close)
    body.ranged = ranged
    return body


class _Pieces:
    """aiobotocore's body, which may verify a checksum, with the method of an aiohttp stream."""

    def __init__(self, body: Any) -> None:
        self._body = body

    async def readchunk(self) -> tuple[bytes, bool]:
        return await self._body.read(_PIECE), False


class S3(Backend):
    writable = True

    def __init__(self, options: Mapping[str, Any], transport: Transport, clients: Clients) -> None:
        config = {
            "max_pool_connections": 2 * clients.width + 16,
            "connect_timeout": transport.timeout,
            "read_timeout": transport.timeout,
            **(options.get("config_kwargs") or {}),
            "retries": {"total_max_attempts": 1},
        }
        self._options = {**options, "config_kwargs": config, "use_listings_cache": False}
        self._clients, self._key = clients, f"s3 {tokenize(self._options)}"
        self._credentials = Credentials(self._key)

    def _make(self) -> Any:
        filesystem = require("s3fs", "s3").S3FileSystem(**{**self._options, "skip_instance_cache": True})
        filesystem.retries = 1
        if filesystem.session is None:
            filesystem.session = require("aiobotocore.session", "s3").AioSession(**filesystem.kwargs)
            filesystem.session.register_component("data_loader", _loader())
        return filesystem

    def _call(self, url: str, method: str, *, keyed: bool = True, **arguments: Any) -> Any:
        filesystem = self._clients.filesystem(self._key, self._make, _close)
        bucket, _, key = url.partition("://")[2].partition("/")
        key, _, version = key.partition("?versionId=")
        if "@" in bucket or not bucket:
            raise UsageError(f"{redact(url)} should read s3://BUCKET/KEY, with keys in storage_options.")
        if keyed:
            if not key:
                raise Failure("it is a bucket, not an object", status=404)
            arguments |= {"Key": key} | ({"VersionId": version} if version else {})
        if method != "abort_multipart_upload":
            arguments |= filesystem.req_kw
        try:
            return loop.wait(url, self._signed(partial(filesystem._call_s3, method, Bucket=bucket, **arguments)))
        except NoCredentials:
            self._clients.retire(self._key)  # a client that found none never looks again
            raise

    async def _signed(self, request: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        try:
            answer = await request()
        except Exception as error:
            if failure := self._credentials.failure(error):
                raise failure from None
            raise
        self._credentials.worked()
        return answer

    def stat(self, url: str) -> Stat:
        try:
            answer = self._call(url, "head_object")
        except Failure as failure:
            if failure.status == 400:  # an answer to HEAD has no body to say that the token has expired
                raise Failure(str(failure), status=403) from None
            raise
        return Stat(answer["ContentLength"], _version(answer))

    def get(self, url: str, start: int, stop: int | None, version: str | None) -> Body:
        pinned: dict[str, Any] = {"IfMatch": f'"{version}"'} if version else {}
        span = f"bytes={start}-{'' if stop is None else stop - 1}"
        try:
            return _download(url, self._call(url, "get_object", Range=span, **pinned))
        except Failure as failure:
            if failure.status == 412:
                raise replaced(url) from None
            if failure.status == 416:
                return BytesBody(self.stat(url))
            raise

    def entries(self, url: str) -> list[Entry]:
        prefix = url.partition("://")[2].partition("/")[2].rstrip("/")
        query: dict[str, Any] = {"Prefix": prefix and prefix + "/", "Delimiter": "/"}
        skip, entries = len(query["Prefix"]), []
        while True:
            page = self._call(url, "list_objects_v2", keyed=False, **query)
            entries += [Entry(item["Key"][skip:], False, item.get("Size")) for item in page.get("Contents", [])]
            entries += [Entry(item["Prefix"][skip:-1], True) for item in page.get("CommonPrefixes", [])]
            if not page.get("IsTruncated"):
                break
            query["ContinuationToken"] = page["NextContinuationToken"]
        if prefix and not entries:
            raise Failure("no object has this prefix", status=404)
        return entries

    def remove(self, url: str) -> None:
        self.stat(url)
        self._call(url, "delete_object")

    def upload(self, url: str, file: BinaryIO, overwrite: bool, retry: Callable[[Callable[[], Any]], Any]) -> None:
        size, mark = os.fstat(file.fileno()).st_size, secrets.token_hex(8)
        publish = partial(self._publish, url, mark, overwrite)
        # s3fs adds these to each request that takes them, unless the request has an argument of that name.
        extra = self._options.get("s3_additional_kwargs") or {}
        metadata = {**(extra.get("Metadata") or {}), _MARK: mark}
        # An upload that was begun with an algorithm is completed only with each part's checksum.
        receipt = ("ETag", f"Checksum{str(extra.get('ChecksumAlgorithm', '')).upper()}")
        if size <= _PART:
            body = os.pread(file.fileno(), size, 0)
            retry(partial(publish, "put_object", Body=body, Metadata=metadata))
            return
        call = partial(self._call, url)
        upload = retry(partial(call, "create_multipart_upload", Metadata=metadata))["UploadId"]
        step, parts = max(_PART, -(-size // _MOST_PARTS)), []
        try:
            for number, start in enumerate(range(0, size, step), 1):
                body = os.pread(file.fileno(), step, start)
                sent = retry(partial(call, "upload_part", UploadId=upload, PartNumber=number, Body=body))
                parts.append({"PartNumber": number} | {name: sent[name] for name in receipt if name in sent})
            retry(partial(publish, "complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts}))
        except BaseException:
            with suppress(Exception):
                call("abort_multipart_upload", UploadId=upload)
            raise

    def _publish(self, url: str, mark: str, overwrite: bool, method: str, **arguments: Any) -> None:
        condition: dict[str, Any] = {} if overwrite else {"IfNoneMatch": "*"}
        try:
            self._call(url, method, **arguments, **condition)
            return
        except Failure as failure:
            if failure.status == 409:  # another write to the key is in flight
                raise Failure(str(failure), transient=True) from None
            unconditional = failure.status == 501 or "IfNoneMatch" in str(failure)  # an old server or client
            if not unconditional and failure.status not in (404, 412):
                raise
            try:
                there = self._call(url, "head_object")
            except Failure as missing:
                if missing.status != 404 or not unconditional:
                    raise (failure if missing.status == 404 else missing) from None
                self._call(url, method, **arguments)
                return
            # The mark is ours if an earlier attempt arrived and only its answer was lost.
            if {name.lower(): value for name, value in there.get("Metadata", {}).items()}.get(_MARK) != mark:
                raise (failure if overwrite else exists_error(url)) from None

    def renew(self, url: str, headers: Mapping[str, str]) -> None:
        self._clients.retire(self._key)
