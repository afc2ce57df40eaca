"""The limit from a server: ranged downloads on several connections, with the sizes known beforehand."""

import http.client
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import fsspec

from benchmarks.contenders import Job, Passes

RANGE = 8 << 20


def _over_http() -> Callable[[str, int, int], int]:
    local = threading.local()

    def fetch(url: str, start: int, stop: int) -> int:
        parts = urlsplit(url)
        if not hasattr(local, "connection"):
            local.connection = http.client.HTTPConnection(parts.netloc)
            local.buffer = memoryview(bytearray(RANGE))
        local.connection.request("GET", parts.path, headers={"Range": f"bytes={start}-{stop - 1}"})
        return int(local.connection.getresponse().readinto(local.buffer[: stop - start]))

    return fetch


def _from_cloud(job: Job) -> Callable[[str, int, int], int]:
    client = fsspec.filesystem(urlsplit(job.base).scheme, **job.options["storage_options"])
    return lambda url, start, stop: len(client.cat_file(url, start=start, end=stop))


def raw(job: Job) -> Passes:
    """Yields the bytes that each request gave."""
    fetch = _over_http() if job.base.startswith("http") else _from_cloud(job)
    sizes = {url: path.stat().st_size for url, path in zip(job.urls, job.dataset.paths)}
    ranges = [(url, at, min(at + RANGE, size)) for url, size in sizes.items() for at in range(0, size, RANGE)]

    def one_pass() -> Iterator[int]:
        with ThreadPoolExecutor(job.options["connections"]) as pool:
            yield from pool.map(fetch, *zip(*ranges))

    return Passes(one_pass)
