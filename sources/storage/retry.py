"""The one retry policy: what is tried again, after how long, and what the error says in the end."""

from __future__ import annotations

import random
import time
import warnings
from collections.abc import Callable

from shardline.sources.errors import NotFoundError, ReadError, ShardlineWarning
from shardline.sources.storage import cancel
from shardline.sources.storage.backends.base import Failure
from shardline.sources.storage.urls import redact

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 20.0
_WARN_AFTER = 60.0
_UNKNOWN_HOST_DEADLINE = 5.0  # a host that has never answered is more likely mistyped than down
_jitter = random.SystemRandom()  # the global generator belongs to the training loop


class Retries:
    """The failures of one operation since it last made progress."""

    def __init__(self, url: str, deadline: float, renew: Callable[[float], None]) -> None:
        self._url, self._deadline, self._renew = url, deadline, renew
        self._since = 0.0
        self.progressed()

    def progressed(self) -> None:
        self._attempts, self._renewed, self._warned = 0, False, False

    def failed(self, failure: Failure, began: float, *, known_host: bool, at: int = 0) -> None:
        """Return when the attempt that `began` then should be made again. Otherwise raise."""
        cancel.check()
        now = time.monotonic()
        if not self._attempts:
            self._since = now
        self._attempts += 1
        if failure.status in (401, 403) and not self._renewed:
            self._renewed = True
            self._renew(began)
            return
        deadline = self._deadline
        if failure.unreachable and not known_host:
            deadline = min(deadline, _UNKNOWN_HOST_DEADLINE)
        left = self._since + deadline - now
        if not failure.transient or left <= failure.wait:
            raise self._error(failure, at, known_host) from None
        if now - self._since + failure.wait > _WARN_AFTER and not self._warned:
            self._warned = True
            message = f"{redact(self._url)}: {failure}. Retrying for up to {left:.0f} s more."
            warnings.warn(message, ShardlineWarning, stacklevel=2)
        pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(self._attempts - 1, 20))
        cancel.sleep(min(left, failure.wait + pause * _jitter.uniform(0.5, 1.0)))

    def _error(self, failure: Failure, at: int, known_host: bool) -> ReadError:
        text = f"{redact(self._url)}{f' at byte {at:,}' if at else ''}: {failure}."
        if failure.status == 404:
            text += " Check the name."
        elif failure.status in (401, 403):
            text += " Check the credentials; if they expire, renew them with sl.Transport(refresh=...)."
        elif failure.unreachable and not known_host:
            text += " The host has never answered: check its name, its port and the proxy."
        elif failure.transient:
            asked = f" The server asks for a pause of {failure.wait:.0f} s." if failure.wait else ""
            text += (
                f"{asked} Gave up after {self._attempts} attempt{'s' * (self._attempts != 1)}. "
                f"To wait longer than {self._deadline:g} s, pass transport=sl.Transport(deadline=...)."
            )
        error = (NotFoundError if failure.status == 404 else ReadError)(text)
        error.status = failure.status
        return error
