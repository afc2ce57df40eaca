"""Credentials and uploads, through the real s3fs and botocore, against mocks on loopback."""

import base64
import hashlib
import json
import os
import re
import sys
import zlib

import pytest
from faulty_http import serve
from storage_kit import put, report, small

from shardline.sources.errors import ReadError
from shardline.sources.storage import cancel
from shardline.sources.storage.backends import s3, s3_credentials

pytest.importorskip("s3fs")
KEYS = {"AccessKeyId": "key", "SecretAccessKey": "SECRET", "Token": "token", "Expiration": "2999-01-01T00:00:00Z"}


@pytest.fixture(autouse=True)
def no_credentials(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(cancel, "sleep", lambda seconds: None)


def options(server, **more):
    return {"endpoint_url": server.url, "client_kwargs": {"region_name": "us-east-1"}} | more


def flaky(failures):
    """A metadata service, of an instance or a container, that is busy for its first answers."""
    left = [failures]

    def intercept(request):
        if request.command == "PUT":
            return request.answer(200, {}, b"session")
        if request.path.endswith("/"):
            return request.answer(200, {}, b"role")
        left[0] -= 1
        return (
            request.answer(503, {}, b"SECRET") if left[0] >= 0 else request.answer(200, {}, json.dumps(KEYS).encode())
        )

    return intercept


@pytest.mark.parametrize("source", ["instance", pytest.param("container", marks=pytest.mark.slow), "process"])
def test_a_passing_failure_to_fetch_credentials_is_retried(tmp_path, monkeypatch, source):
    data = put(tmp_path / "data/a.tar", 1000)
    with serve(tmp_path, intercept=flaky(3)) as metadata, serve(tmp_path) as server:
        if source == "instance":
            monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.url)
            monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
            monkeypatch.setattr(s3_credentials, "_WITHOUT_SOURCE", 60)
        elif source == "container":
            monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{metadata.url}/keys")
            monkeypatch.setattr(sys.modules["aiobotocore.utils"].ContainerMetadataFetcher, "SLEEP_TIME", 0)
        else:
            ran, keys = tmp_path / "ran", json.dumps({"Version": 1} | KEYS)
            (tmp_path / "keys.sh").write_text(f"test -e {ran} || {{ touch {ran}; exit 1; }}; echo '{keys}'")
            (tmp_path / "AWS_CONFIG_FILE").write_text(f"[default]\ncredential_process = sh {tmp_path}/keys.sh")
        with small(options(server)) as storage:
            assert storage.read("s3://data/a.tar") == data and storage.counters["retries"] > 0


@pytest.mark.slow
def test_a_throttled_role_is_retried(tmp_path, monkeypatch):
    data, asked = put(tmp_path / "data/a.tar", 1000), []
    keys = "".join(f"<{name}>{value}</{name}>" for name, value in (KEYS | {"SessionToken": "token"}).items())
    result = (
        f"<R><AssumeRoleWithWebIdentityResult><Credentials>{keys}</Credentials></AssumeRoleWithWebIdentityResult></R>"
    )

    def sts(request):
        asked.append(request.rfile.read(int(request.headers["Content-Length"])))
        if len(asked) <= 2:
            return request.answer(400, {}, b"<R><Error><Code>Throttling</Code></Error></R>")
        return request.answer(200, {}, result.encode())

    (tmp_path / "identity").write_text("identity")
    with serve(tmp_path, intercept=sts) as roles, serve(tmp_path) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", roles.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/reader")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "identity"))
        with small(options(server)) as storage:
            assert storage.read("s3://data/a.tar") == data and len(asked) == 3


def test_no_credentials_and_a_broken_source_fail_soon(tmp_path, monkeypatch):
    with serve(tmp_path) as server:
        with small(options(server)) as storage, pytest.raises(ReadError, match=r"no AWS credentials.*anon") as caught:
            storage.read("s3://data/a.tar")
        assert caught.value.status == 403 and storage.counters["requests"] == 2
        monkeypatch.setattr(s3_credentials, "_WITH_SOURCE", 0.05)
        (tmp_path / "AWS_CONFIG_FILE").write_text("[default]\ncredential_process = sh -c 'echo SECRET >&2; exit 1'")
        with small(options(server)) as storage, pytest.raises(ReadError, match="from custom-process") as caught:
            storage.read("s3://data/a.tar")
        assert "SECRET" not in report(caught.value) and not server.requests


HASHES = {
    "CRC32": lambda data: zlib.crc32(data).to_bytes(4, "big"),
    "SHA256": lambda data: hashlib.sha256(data).digest(),
}


@pytest.mark.parametrize(("algorithm", "size"), [("CRC32", 2500), (None, 2500), ("SHA256", 10)])
def test_an_upload_keeps_its_arguments(tmp_path, monkeypatch, algorithm, size):
    monkeypatch.setattr(s3, "_PART", 1000)
    data, begun, parts, completed = put(tmp_path / "source", size), {}, [], []
    used = algorithm or "CRC32"  # botocore's own choice

    def checksum(part):
        return base64.b64encode(HASHES[used](part)).decode()

    def intercept(request):
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        if "partNumber" in request.path:
            parts.append(body)
            return request.answer(200, {"ETag": '"e"', f"x-amz-checksum-{used.lower()}": checksum(body)})
        if "uploadId" in request.path:
            completed.extend(re.findall(r"<Checksum(\w+)>(.*?)<", body.decode()))
            return request.answer(200, {}, b"<R><ETag>e</ETag></R>")
        begun.update({name.lower(): value for name, value in request.headers.items()})
        parts.append(body)
        return request.answer(200, {}, b"<R><UploadId>1</UploadId></R>" * (request.command == "POST"))

    extra = {"Metadata": {"owner": "me"}, "StorageClass": "STANDARD_IA", "Tagging": "a=b", "ContentType": "x/y"}
    extra |= {"ACL": "private", "ServerSideEncryption": "aws:kms"} | (
        {"ChecksumAlgorithm": algorithm} if algorithm else {}
    )
    with (
        serve(tmp_path, intercept=intercept) as server,
        small(options(server, key="key", secret="secret", s3_additional_kwargs=extra)) as storage,
        storage.create("s3://data/a.tar", overwrite=True) as file,
    ):
        file.write(data)
    sent = {"x-amz-meta-owner": "me", "x-amz-storage-class": "STANDARD_IA", "x-amz-tagging": "a=b"}
    sent |= {"content-type": "x/y", "x-amz-acl": "private", "x-amz-server-side-encryption": "aws:kms"}
    assert b"".join(parts) == data and sent.items() <= begun.items() and "x-amz-meta-shardline-write" in begun
    assert completed == [(algorithm, checksum(part)) for part in parts[1:] if algorithm]
