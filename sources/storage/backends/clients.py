"""Choose a URL's backend, and hold the connections and filesystems that backends share."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from shardline.sources.storage.backends.base import Backend
from shardline.sources.storage.settings import Transport
from shardline.sources.storage.urls import WEB

if TYPE_CHECKING:
    from shardline.sources.storage.backends.connections import Connections


class Clients:
    """Backends are imported on first use, since most runs need one of them."""

    def __init__(self, connections: int) -> None:
        self.width = connections
        self._connections: Connections | None = None
        self._filesystems: dict[str, tuple[Any, Callable[[Any], None] | None]] = {}
        self._retired: list[tuple[Any, Callable[[Any], None] | None]] = []
        self._lock = threading.RLock()

    def backend(self, kind: str, options: Mapping[str, Any], transport: Transport) -> Backend:
        if kind != "chain" and isinstance(options.get(kind), Mapping):
            options = options[kind]  # fsspec's way of giving each protocol its own
        if kind in (*WEB, "hf"):
            from shardline.sources.storage.backends import connections, hub, web

            with self._lock:
                self._connections = self._connections or connections.Connections(self.width)
            return (hub.Hub if kind == "hf" else web.Web)(options, transport, self._connections)
        if kind == "pipe":
            from shardline.sources.storage.backends.command import Command

            return Command(transport)
        if kind in ("s3", "s3a"):
            from shardline.sources.storage.backends.s3 import S3

            return S3(options, transport, self)
        from shardline.sources.storage.backends.filesystem import Filesystem

        return Filesystem(options, self)

    def filesystem(self, key: str, make: Callable[[], Any], close: Callable[[Any], None] | None = None) -> Any:
        with self._lock:
            if key not in self._filesystems:
                self._filesystems[key] = make(), close
            return self._filesystems[key][0]

    def retire(self, key: str) -> None:
        """Make a new filesystem next time. The old one stays open a while for its requests in flight."""
        with self._lock:
            if key in self._filesystems:
                self._retired.append(self._filesystems.pop(key))
            del self._retired[:-4]

    def close(self) -> None:
        with self._lock:
            if self._connections is not None:
                self._connections.close()
            for filesystem, close in (*self._filesystems.values(), *self._retired):
                if close is not None:
                    close(filesystem)
            self._connections, self._filesystems, self._retired = None, {}, []
