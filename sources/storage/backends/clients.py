"""The connections and filesystems that backends share."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardline.sources.storage.backends.connections import Connections


class Clients:
    def __init__(self, connections: int) -> None:
        self.width = connections
        self._connections: Connections | None = None
        self._filesystems: dict[str, tuple[Any, Callable[[Any], None] | None]] = {}
        self._retired: list[tuple[Any, Callable[[Any], None] | None]] = []
        self._lock = threading.RLock()

    def connections(self) -> Connections:
        from shardline.sources.storage.backends.connections import Connections

        with self._lock:
            self._connections = self._connections or Connections(self.width)
            return self._connections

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
