"""The errors that shardline raises. A message says what happened, where, and what to do."""

from __future__ import annotations


class ShardlineError(Exception):
    """The base of every error that shardline raises."""


class UsageError(ShardlineError, ValueError):
    """An argument, a config or an arrangement of stages that cannot work. Never skipped."""


class StateError(ShardlineError, ValueError):
    """A position cannot be saved, or a saved one does not fit this pipeline. Never skipped."""


class DataError(ShardlineError):
    """A shard, a file or a sample is not what it should be. `on_error` may skip it."""


class LimitError(DataError):
    """The data passes one of the `Limits`."""


class StaleIndexError(ShardlineError):
    """An index or a count does not fit its shard. Never skipped: the plan rests on it."""


class ReadError(DataError, OSError):
    """Bytes could not be read, even after retries. `status` is the HTTP status, if there was one."""

    status: int | None = None


class NotFoundError(ReadError, FileNotFoundError):
    """The storage says that nothing is at this URL. No other failure is reported so."""


class StageError(DataError):
    """A stage failed on a sample. `__cause__` is the original exception, with its traceback."""


class WorkerError(ShardlineError, RuntimeError):
    """A worker process died or could not start. Never skipped."""


class ShardlineWarning(UserWarning):
    """Something works, but probably not as intended. The message names the remedy."""


def is_fatal(error: BaseException) -> bool:
    """Whether this is a fault of the program or the machine, which skipping would only hide."""
    never_skipped = (ImportError, MemoryError, NameError, SyntaxError, RecursionError)
    return isinstance(error, never_skipped) or (isinstance(error, ShardlineError) and not isinstance(error, DataError))


def cause_of(error: BaseException) -> str:
    """An exception in words, with its class unless it is a `DataError`. It works even if `str(error)` raises."""
    try:
        return str(error) if isinstance(error, DataError) else f"{type(error).__name__}: {error}"
    except Exception:
        return f"{type(error).__name__}, whose message cannot be shown"
