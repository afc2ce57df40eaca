"""Real servers on loopback, for tests and benchmarks.

with nginx(folder) as url:
    read(f"{url}/shard.tar")
with seaweedfs() as s3:
    read(f"{s3.url}/shard.tar", storage_options=s3.options)

`gcs()` and `azurite()` are used like `seaweedfs()`.
"""

from __future__ import annotations

import base64
import getpass
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]

NGINX = """
daemon off; worker_processes 1; pid nginx.pid; error_log stderr; {user}
events {{ worker_connections 1024; }}
http {{
    access_log off; sendfile on; keepalive_requests 1000000;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    server {{ listen 127.0.0.1:{port}; root "{root}"; autoindex on; {directives} }}
}}
"""


def _program(name: str, folder: Path) -> str:
    found = shutil.which(name) or shutil.which(name, path=folder)
    if not found:
        raise FileNotFoundError(f"{name} is neither on PATH nor in {folder}. `make test-s3` installs it.")
    return found


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def _running(command: list[str], home: str, env: dict[str, str], ready: Callable[[], object]) -> Iterator[int]:
    log = Path(home, "log")
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=home,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 90
        while True:
            try:
                ready()
                break
            except Exception as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-3000:]}") from error
                time.sleep(0.1)
        yield process.pid
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def nginx(root: str | os.PathLike[str], directives: str = "") -> Iterator[str]:
    """Serve `root`, with listings and any further `directives`, and yield its URL."""
    (port,) = free_ports(1)
    # Started by root, nginx would become a user who cannot read a private temporary folder.
    user = f"user {getpass.getuser()};" if os.geteuid() == 0 else ""
    with tempfile.TemporaryDirectory() as home:
        text = NGINX.format(user=user, port=port, root=Path(root).resolve(), directives=directives)
        Path(home, "nginx.conf").write_text(text)
        command = [_program("nginx", Path("/usr/sbin")), "-p", home, "-c", "nginx.conf", "-e", "stderr"]
        with _running(command, home, {}, lambda: socket.create_connection(("127.0.0.1", port)).close()):
            yield f"http://127.0.0.1:{port}"


@dataclass(frozen=True)
class S3:
    endpoint: str
    key: str
    secret: str
    bucket: str = "data"

    @property
    def url(self) -> str:
        return f"s3://{self.bucket}"

    @property
    def options(self) -> dict[str, Any]:
        """`storage_options`, which are also the arguments of `s3fs.S3FileSystem`."""
        region = {"region_name": "us-east-1"}
        return {
            "endpoint_url": self.endpoint,
            "key": self.key,
            "secret": self.secret,
            "client_kwargs": region,
        }

    def put(self, name: str, data: bytes, encoding: str | None = None) -> str:
        """Store an object without shardline, and return its URL."""
        with closing(self.client()) as client:
            encoded = {"ContentEncoding": encoding} if encoding else {}
            client.put_object(Bucket=self.bucket, Key=name, Body=data, **encoded)
        return f"{self.url}/{name}"

    def client(self) -> Any:
        """A botocore client."""
        import botocore.config
        import botocore.session

        config = botocore.config.Config(signature_version="s3v4", proxies={}, retries={"max_attempts": 0})
        return botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.key,
            aws_secret_access_key=self.secret,
            config=config,
        )


@contextmanager
def seaweedfs() -> Iterator[S3]:
    """Run SeaweedFS as S3, with one empty bucket. Meanwhile botocore looks for no instance metadata."""
    ports = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    numbers = free_ports(len(ports))
    s3 = S3(f"http://127.0.0.1:{numbers[0]}", secrets.token_hex(8), secrets.token_hex(16))
    no_metadata = {"AWS_EC2_METADATA_DISABLED": "true"}
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, no_metadata):
        command = [
            *(_program("weed", ROOT / ".tools/seaweedfs/bin"), "server", f"-dir={home}", "-s3"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
            *("-master.volumeSizeLimitMB=1024", "-volume.max=16"),
            *(f"-filer.localSocket={home}/filer.sock", f"-s3.localSocket={home}/s3.sock"),
            *(f"-{port}={number}" for port, number in zip(ports, numbers)),
        ]
        env = {"HOME": home, "AWS_ACCESS_KEY_ID": s3.key, "AWS_SECRET_ACCESS_KEY": s3.secret} | no_metadata
        client = s3.client()

        def ready() -> None:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=s3.bucket)
            for _ in range(3):  # one of a new server's first writes can take many seconds
                client.put_object(Bucket=s3.bucket, Key="ready", Body=bytes(1 << 20))
                client.get_object(Bucket=s3.bucket, Key="ready")["Body"].read()
                client.delete_object(Bucket=s3.bucket, Key="ready")

        try:
            with _running(command, home, env, ready):
                client.close()
                yield s3
        finally:
            for port, number in zip(ports, numbers):  # it puts these outside its folder
                Path(f"/tmp/seaweedfs-{port.split('.')[0]}-grpc-{number}.sock").unlink(missing_ok=True)


@dataclass(frozen=True)
class GCS:
    endpoint: str
    bucket: str = "data"

    @property
    def url(self) -> str:
        return f"gs://{self.bucket}"

    @property
    def options(self) -> dict[str, Any]:
        """`storage_options`, which are also the arguments of `gcsfs.GCSFileSystem`."""
        return {"endpoint_url": self.endpoint, "token": "anon", "project": "test"}

    def _send(self, method: str, address: str, data: bytes, kind: str = "application/json") -> Any:
        request = urllib.request.Request(address, data, {"Content-Type": kind}, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            return answer.headers

    def put(self, name: str, data: bytes, encoding: str | None = None) -> str:
        """Store an object without shardline, and return its URL."""
        described = json.dumps({"name": name} | ({"contentEncoding": encoding} if encoding else {})).encode()
        address = f"{self.endpoint}/upload/storage/v1/b/{self.bucket}/o?uploadType=resumable"
        self._send("PUT", self._send("POST", address, described)["Location"], data, "application/octet-stream")
        return f"{self.url}/{name}"


@contextmanager
def only_loopback() -> Iterator[None]:
    """Keep gcsfs and adlfs, also in new processes, from asking a proxy, the instance's metadata or Google."""
    plain = {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "GCSFS_NO_TELEMETRY": "true", "NO_GCE_CHECK": "true"}
    plain |= {"FETCH_RAW_TOKEN_EXPIRY": "false", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    with mock.patch.dict(os.environ, plain):
        import fsspec
        from gcsfs.core import GCSFileSystem

        # If gcsfs was imported earlier, its default class is the one that asks for a bucket's layout by gRPC.
        for protocol in ("gs", "gcs"):
            fsspec.register_implementation(protocol, GCSFileSystem, clobber=True)
        yield


@contextmanager
def gcs() -> Iterator[GCS]:
    """Run gcp-storage-emulator, with one empty bucket."""
    if not (folder := ROOT / ".tools/gcs-emulator").is_dir():
        raise FileNotFoundError(f"The emulator of GCS is not in {folder}. `make test-s3` installs it.")
    (port,) = free_ports(1)
    server = GCS(f"http://127.0.0.1:{port}")
    with tempfile.TemporaryDirectory() as home, only_loopback():
        command = [sys.executable, str(ROOT / "tests/gcs_emulator.py"), str(port), server.bucket]
        env = {"HOME": home, "PYTHONPATH": str(folder)}
        with _running(command, home, env, lambda: socket.create_connection(("127.0.0.1", port)).close()):
            yield server


@dataclass(frozen=True)
class Azure:
    endpoint: str
    key: str
    account: str = "tester"
    bucket: str = "data"

    @property
    def url(self) -> str:
        return f"az://{self.bucket}"

    @property
    def options(self) -> dict[str, Any]:
        """`storage_options`, which are also the arguments of `adlfs.AzureBlobFileSystem`."""
        address = f"DefaultEndpointsProtocol=http;BlobEndpoint={self.endpoint}/{self.account}"
        return {"connection_string": f"{address};AccountName={self.account};AccountKey={self.key}"}

    def client(self) -> Any:
        """The container's blocking client."""
        from azure.storage.blob import ContainerClient

        text = self.options["connection_string"]
        return ContainerClient.from_connection_string(text, self.bucket, retry_total=0, use_env_settings=False)

    def put(self, name: str, data: bytes, encoding: str | None = None) -> str:
        """Store a blob without shardline, and return its URL."""
        from azure.storage.blob import ContentSettings

        with self.client() as client:
            client.upload_blob(name, data, overwrite=True, content_settings=ContentSettings(content_encoding=encoding))
        return f"{self.url}/{name}"


@contextmanager
def azurite() -> Iterator[Azure]:
    """Run Azurite's blob service, with one empty container."""
    if not (script := ROOT / ".tools/azurite/node_modules/azurite/dist/src/blob/main.js").exists():
        raise FileNotFoundError(f"Azurite is not at {script}. `make test-s3` installs it.")
    (port,) = free_ports(1)
    server = Azure(f"http://127.0.0.1:{port}", base64.b64encode(secrets.token_bytes(32)).decode())
    node = shutil.which("node", path=ROOT / ".tools/node/bin") or _program("node", ROOT / ".tools/node/bin")
    with tempfile.TemporaryDirectory() as home, only_loopback():
        command = [
            *(node, str(script), "--blobHost", "127.0.0.1", "--blobPort", str(port), "--location", home),
            *("--disableTelemetry", "--skipApiVersionCheck", "--silent"),
        ]

        def ready() -> None:
            with server.client() as client:
                if not client.exists():
                    client.create_container()

        with _running(command, home, {"HOME": home, "AZURITE_ACCOUNTS": f"{server.account}:{server.key}"}, ready):
            yield server
