"""What to do about an error. A handler raises, returns True to go on, or returns False to stop."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from shardline.sources.errors import ShardlineWarning, UsageError

Handler = Callable[[Exception], bool]


def reraise_exception(exn: Exception) -> bool:
    """Raise the error."""
    raise exn


def ignore_and_continue(exn: Exception) -> bool:
    """Skip what failed."""
    return True


def ignore_and_stop(exn: Exception) -> bool:
    """End the stage."""
    return False


def warn_and_continue(exn: Exception) -> bool:
    """Warn, and skip what failed."""
    warnings.warn(repr(exn), ShardlineWarning, stacklevel=2)
    return True


def warn_and_stop(exn: Exception) -> bool:
    """Warn, and end the stage."""
    return not warn_and_continue(exn)


def goes_on(handler: Handler, error: Exception) -> bool:
    """Ask the handler, except about a mistake in the program: skipping that would skip every sample."""
    if isinstance(error, UsageError):
        raise error
    return handler(error)
