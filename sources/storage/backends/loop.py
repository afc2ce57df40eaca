"""Use a cloud's asynchronous client, which runs on fsspec's event loop, from any thread."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from fsspec.asyn import get_loop

from shardline.sources.storage.backends.base import Body, Stat
from shardline.sources.storage.backends.filesystem import translated
from shardline.sources.storage.cancel import Interruptible

T = TypeVar("T")


def wait(url: str, work: Coroutine[Any, Any, T]) -> T:
    """The result of `work`. What goes wrong in it becomes a `Failure`."""
    future = asyncio.run_coroutine_threadsafe(work, get_loop())
    try:
        with translated(url), Interruptible(future.cancel):
            return future.result()
    finally:
        future.cancel()


def finish(closing: Coroutine[Any, Any, Any]) -> None:
    """Let a client close, but neither fail nor hang over it."""
    with suppress(Exception):
        asyncio.run_coroutine_threadsafe(closing, get_loop()).result(2)


class Download(Body):
    """The body of an answer, from an aiohttp stream. `abort` drops its connection."""

    def __init__(self, url: str, stat: Stat, length: int | None, stream: Any, abort: Callable[[], object]) -> None:
        self.stat, self.length = stat, length
        self._url, self._stream, self._abort, self._left = url, stream, abort, length
        self._rest = memoryview(b"")
        self._error: Exception | None = None

    def readinto(self, buffer: memoryview) -> int:
        return 0 if self._left == 0 else wait(self._url, self._fill(buffer[: self._left]))

    async def _fill(self, buffer: memoryview) -> int:
        filled = 0
        try:
            while not self._error and filled < len(buffer):
                if not self._rest:
                    # `read` would join the pieces that have arrived, which is one more copy of every byte.
                    data, between_chunks = await self._stream.readchunk()
                    if not data and not between_chunks:
                        break
                    self._rest = memoryview(data)
                count = min(len(self._rest), len(buffer) - filled)
                buffer[filled : filled + count], self._rest = self._rest[:count], self._rest[count:]
                filled += count
        except Exception as error:  # raised by the next read, so that what arrived is kept
            self._error = error
        if self._error and not filled:
            raise self._error
        if self._left is not None:
            self._left -= filled
        return filled

    def close(self) -> None:
        if self._left != 0:
            get_loop().call_soon_threadsafe(self._abort)
