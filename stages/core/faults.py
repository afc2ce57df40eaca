"""What happens when a sample fails: `on_error`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from shardline.sources.errors import DataError, ShardlineError, ShardlineWarning, StageError, UsageError
from shardline.stages.core.items import describe

if TYPE_CHECKING:
    from shardline.stages.core.meter import Meter

OnError = Literal["raise", "warn", "skip"] | Callable[[DataError], object]

LONGEST_RUN = 1000
"""This many skips in a row are taken for a fault in the pipeline, not in the data."""

_NEVER_SKIPPED = (ImportError, MemoryError, NameError, SyntaxError, RecursionError)


def check_on_error(on_error: object) -> None:
    """Raise `UsageError` unless this is None or a valid `on_error`."""
    if on_error not in (None, "raise", "warn", "skip") and not callable(on_error):
        raise UsageError(f'on_error must be "raise", "warn", "skip" or a function, not {on_error!r}.')


def is_fatal(error: BaseException) -> bool:
    """Whether this is a fault of the program or the machine, which skipping would only hide."""
    return isinstance(error, _NEVER_SKIPPED) or (isinstance(error, ShardlineError) and not isinstance(error, DataError))


class Fault(NamedTuple):
    """An exception on the sample that was `number`-th among those that a stage was given."""

    number: int
    label: Any
    error: BaseException

    def explain(self, stage: object, skippable: bool = True) -> BaseException:
        """The exception for the user: it names the stage and the sample, and keeps the original."""
        where = f"{stage!r} failed" + ("" if self.label is None else f" on {describe(self.label)}")
        if is_fatal(self.error):
            self.error.__notes__ = [*getattr(self.error, "__notes__", []), where]  # type: ignore[attr-defined,unused-ignore]
            return self.error
        cause = str(self.error) if isinstance(self.error, DataError) else f"{type(self.error).__name__}: {self.error}"
        remedy = ' To go on without such samples, pass on_error="warn" or "skip".' if skippable else ""
        explained = StageError(f"{where}: {cause.rstrip('. :')}.{remedy}")
        explained.__cause__ = self.error
        return explained


def handle(error: BaseException, on_error: OnError, meter: Meter, lost: int = 1) -> None:
    """Raise `error`, or count `lost` samples as skipped. The caller resets `meter.streak` on a success."""
    if on_error == "raise" or not isinstance(error, DataError):
        raise error
    if callable(on_error) and on_error(error) is False:
        raise error
    if on_error == "warn":
        warnings.warn(f"Skipped: {error}", ShardlineWarning, stacklevel=2)
    meter.skips += lost
    meter.streak += 1
    meter.last_skip = str(error)
    if meter.streak >= LONGEST_RUN:
        meter.streak = 0
        raise ShardlineError(
            f"{LONGEST_RUN} samples in a row were skipped, so the fault is hardly in the data. The last: {error}"
        ) from error
