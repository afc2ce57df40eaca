"""What one `Storage` knows in one process until it is closed: backends, versions and credentials."""

from __future__ import annotations

import copy
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.sources.storage.backends.base import Backend, Body, Failure, Stat
from shardline.sources.storage.backends.clients import Clients
from shardline.sources.storage.backends.local import Local
from shardline.sources.storage.commits import Commits
from shardline.sources.storage.recent import Recent
from shardline.sources.storage.retry import Retries
from shardline.sources.storage.settings import Transport
from shardline.sources.storage.urls import WEB, is_command, origin, redact, scheme
from shardline.sources.storage.versions import Versions

T = TypeVar("T")


class Session:
    def __init__(
        self,
        options: Mapping[str, Any],
        transport: Transport,
        counters: Counter[str],
        clients: Clients,
        commits: Commits,
        warned: set[str],
    ) -> None:
        self.transport, self.local = transport, Local()
        self.versions, self._commits, self._warned = Versions(), commits, warned
        self._options, self._counters, self._clients = options, counters, clients
        self._backends: dict[str, Backend] = {"file": self.local}
        self._fresh_urls: dict[str, str] = {}
        self._renewed: dict[str, float] = {}
        self._answered: set[str] = set()
        self._counting, self._renewing = threading.RLock(), threading.RLock()
        self._asking, self._needs_ranges = Recent(0), False

    def by_ranges(self, url: str, stat: Stat | None = None) -> Session:
        """This session, but it refuses a server without ranges, and holds `url` to `stat` if one is given."""
        view = copy.copy(self)
        view._needs_ranges = True
        if stat is not None and view.versions.get(url) != stat:
            view.versions = Versions()
            view.versions[url] = stat
        return view

    def seen(self, url: str, read: Callable[[], None] | None = None) -> Stat:
        """What was first seen of `url`. If nothing was, the threads that ask share one request: `read`, if given."""
        versions = self.versions

        def ask() -> None:
            if read and url not in versions:
                read()
            if url not in versions or versions[url].size is None:
                versions.pin(url, self.stat(url))

        self._asking.get((url, versions.era), ask)
        return versions.get(url) or versions.pin(url, self.stat(url))

    def count(self, name: str, amount: int = 1) -> None:
        with self._counting:
            self._counters[name] += amount

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, ShardlineWarning, stacklevel=2)

    def backend(self, url: str) -> Backend:
        kind = scheme(url)
        if kind not in self._backends:
            self._backends.setdefault(kind, self._new_backend(kind))
        return self._backends[kind]

    def _new_backend(self, kind: str) -> Backend:
        """Backends are imported on first use, since most runs need one of them."""
        options = self._options
        if kind != "chain" and isinstance(options.get(kind), Mapping):
            options = options[kind]  # fsspec's way of giving each protocol its own
        if kind in WEB:
            from shardline.sources.storage.backends.web import Web

            return Web(options, self.transport, self._clients.connections())
        if kind == "hf":
            from shardline.sources.storage.backends.hub import Hub

            return Hub(options, self.transport, self._clients.connections(), self._commits)
        if kind == "pipe":
            from shardline.sources.storage.backends.command import Command

            return Command(self.transport)
        if kind in ("s3", "s3a"):
            from shardline.sources.storage.backends.s3 import S3

            return S3(options, self.transport, self._clients)
        if kind in ("gs", "gcs"):
            from shardline.sources.storage.backends.gcs import GCS

            return GCS(options, self.transport, self._clients)
        if kind in ("az", "abfs", "abfss"):
            from shardline.sources.storage.backends.azure import Azure

            return Azure(options, self.transport, self._clients)
        from shardline.sources.storage.backends.filesystem import Filesystem

        return Filesystem(options, self._clients)

    def attempt(self, url: str, action: Callable[[Backend, str], T]) -> T:
        """Call `action` once, with the backend and the URL as last refreshed."""
        self.count("requests")
        fresh = self._fresh_urls.get(url, url)
        result = action(self.backend(fresh), fresh)
        self._answered.add(origin(url))
        return result

    def retries(self, url: str) -> Retries:
        return Retries(url, self.transport.deadline, partial(self._renew, url))

    def recover(self, url: str, retries: Retries, failure: Failure, began: float, at: int = 0) -> None:
        """Wait until the next attempt is due, or raise."""
        if failure.status is not None:
            self._answered.add(origin(url))
        retries.failed(failure, began, known_host=origin(url) in self._answered, at=at)
        self.count("retries")

    def call(self, url: str, action: Callable[[Backend, str], T]) -> T:
        """`attempt`, until it succeeds or the policy gives up."""
        retries = self.retries(url)
        while True:
            began = time.monotonic()
            try:
                return self.attempt(url, action)
            except Failure as failure:
                self.recover(url, retries, failure, began)

    def stat(self, url: str) -> Stat:
        return self.call(url, lambda backend, fresh: backend.stat(fresh))

    def get(self, url: str, start: int, stop: int | None) -> Body:
        """One attempt at `[start, stop)` of the version that was seen first."""

        def request(again: bool, backend: Backend, fresh: str) -> Body:
            if again:  # a remembered redirect would lead to the same replica
                backend.renew(fresh, {})
            known = self.versions.get(url)
            return backend.get(fresh, start, stop, known and known.version)

        body = self.versions.matching(url, lambda again: self.attempt(url, partial(request, again)))
        if self._needs_ranges and start and not body.ranged:
            body.close()
            raise UsageError(
                f"{redact(url)} cannot be read lazily: it is served without ranges, so each read would download all "
                "that lies before it. Use a server with ranges, or leave lazy= out."
            )
        return body

    def _renew(self, url: str, began: float) -> None:
        with self._renewing:
            if max(self._renewed.get(url, 0.0), self._renewed.get(origin(url), 0.0)) > began:
                return  # a request that failed at the same time has done it
            refresh = self.transport.refresh
            fresh = refresh(url) if refresh else None
            if isinstance(fresh, str) and not is_command(fresh):
                self._fresh_urls[url] = fresh
                self._renewed[url] = time.monotonic()
            elif fresh is None or isinstance(fresh, Mapping):
                current = self._fresh_urls.get(url, url)
                self.backend(current).renew(current, fresh or {})
                self._renewed[url if refresh and fresh is None else origin(url)] = time.monotonic()
            else:
                raise UsageError("Transport(refresh=...) must return a URL, a dict of headers, or None.")
