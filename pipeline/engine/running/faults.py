"""What happens when a sample fails: how the error is worded, and the one path by which it is skipped."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from shardline.engine.running.counters import Meter
from shardline.sources.errors import DataError, ShardlineError, ShardlineWarning, StageError, cause_of, is_fatal
from shardline.sources.storage.lazy import is_storage_fault, reworded
from shardline.stages.base.arguments import OnError
from shardline.stages.base.items import describe
from shardline.stages.base.randomness import current_scope

LONGEST_STREAK = 1000
"""This many skips in a row are taken for a fault in the pipeline, not in the data."""


class Fault(NamedTuple):
    """An exception on the sample that was `number`-th among those that a stage was given."""

    number: int
    label: Any
    error: BaseException

    def explain(self, stage: object, skippable: bool = True, within: str = "") -> BaseException:
        """The exception for the user: it names the stage and the sample, and keeps the original."""
        where = f"{stage!r} failed" + ("" if self.label is None else f" on {within}{describe(self.label)}")
        if is_fatal(self.error):
            with suppress(AttributeError):
                self.error.__notes__ = [*getattr(self.error, "__notes__", []), where]  # type: ignore[attr-defined,unused-ignore]
            return self.error
        if is_storage_fault(self.error):
            return reworded(self.error, f"{where}: {self.error}")
        remedy = ' To go on without such samples, pass on_error="warn" or "skip".' if skippable else ""
        explained = StageError(f"{where}: {cause_of(self.error).rstrip('. :')}.{remedy}")
        explained.__cause__ = self.error
        return explained


@contextmanager
def raising_for(stage: object, within: str = "") -> Iterator[None]:
    """Name the stage, and the sample in hand, in an error of user code that cannot be skipped."""
    try:
        yield
    except ShardlineError:
        raise
    except Exception as error:
        raise Fault(0, current_scope().label, error).explain(stage, False, within)  # noqa: B904


def settle(
    errors: Iterable[tuple[int, BaseException]],
    count: int,
    on_error: OnError,
    meter: Meter,
    part: int = 0,
    lost: int = 1,
) -> None:
    """Raise the errors, numbered among `count` successive samples, or count each as `lost` skipped samples.

    Each `part` of a stage has its own streak, since one's successes say nothing of another's failures.
    """
    sound_from = 0
    for number, error in errors:
        if on_error == "raise" or not isinstance(error, DataError) or (callable(on_error) and on_error(error) is False):
            raise error
        meter.skips, meter.last_skip = meter.skips + lost, cause_of(error)
        if on_error == "warn":
            warnings.warn(f"Skipped: {meter.last_skip}", ShardlineWarning, stacklevel=2)
        streak, sound_from = meter.streaks.pop(part, 0) * (number == sound_from) + 1, number + 1
        if streak >= LONGEST_STREAK:
            raise ShardlineError(
                f"{streak} samples in a row were skipped, so the fault is hardly in the data. "
                f"The last: {meter.last_skip}"
            ) from error
        meter.streaks[part] = streak
    if count > sound_from:
        meter.streaks.pop(part, None)
