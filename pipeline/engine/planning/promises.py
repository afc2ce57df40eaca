"""Which promises hold after a stage, and for each one that is lost, the stage that cost it and the remedy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardline import stages
from shardline.stages.inputs.indices import Indices

ONCE = "Every sample exactly once"
LENGTH = "The length is known"
EQUAL_STEPS = "All ranks take the same steps"
POSITION = "A position can be computed, for skip() and one state for all ranks"
RESHARD = "The rest of an epoch can be dealt to another world size"
SAME_BATCHES = "The same global batches on any world size that divides the lanes"
RESUME = "A resume reads only what was open"
_LIVE = "live"
ALL = (ONCE, LENGTH, EQUAL_STEPS, POSITION, RESHARD, SAME_BATCHES, RESUME)


class Loss(NamedTuple):
    """Why a promise does not hold."""

    stage: Any
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.stage!r} {self.reason}. {self.remedy}."


class Promises(NamedTuple):
    """The first loss of each promise. An `endless` stream's length counts as known, and its steps as equal."""

    lost: Mapping[str, Loss] = {}
    endless: bool = False

    def holds(self, promise: str) -> bool:
        """Whether nothing has cost this promise."""
        return promise not in self.lost

    def losing(self, loss: Loss, *promises: str) -> Promises:
        """Without these promises."""
        return self._replace(lost={**dict.fromkeys(promises, loss), **self.lost})

    def live(self, source: Any) -> Promises:
        """For a source that cannot be read again."""
        loss = Loss(source, "cannot be read again, so it resumes only between epochs", "Save its items first")
        return self._replace(lost={**self.lost, RESUME: loss, _LIVE: loss})

    @property
    def live_source(self) -> Any:
        """A source that cannot be read again, or None."""
        return self.lost[_LIVE].stage if _LIVE in self.lost else None

    def regaining(self, *promises: str, endless: bool) -> Promises:
        """With these promises again."""
        return Promises({name: loss for name, loss in self.lost.items() if name not in promises}, endless)

    def uncounted(self, loss: Loss, stays_endless: bool = True) -> Promises:
        """After a stage that drops or adds an unknown number of items."""
        after = self.losing(loss, POSITION, RESHARD, SAME_BATCHES)
        if self.endless and stays_endless:
            return after
        cause = self.lost.get(LENGTH, loss)
        uneven = cause._replace(remedy=f"{cause.remedy}. Or add .end_together() or .with_epoch(n)")
        return after.regaining(EQUAL_STEPS, endless=False).losing(loss, LENGTH).losing(uneven, EQUAL_STEPS)


def together(inputs: Sequence[Promises]) -> Promises:
    """What holds for all of several pipelines, read to their ends."""
    joined = Promises({name: loss for each in reversed(inputs) for name, loss in each.lost.items()})
    return joined.regaining(LENGTH, EQUAL_STEPS, endless=True) if any(each.endless for each in inputs) else joined


def waiver(stage: Any) -> Loss | None:
    """The loss of `ONCE`, if it is the stage's job to drop or repeat samples."""
    match stage:
        case stages.Slice() | stages.WithEpoch():
            reason, remedy = "cuts the data at a fixed number of items", "Leave it out"
        case stages.Repeat() if stage.epochs != 1:
            reason, remedy = "gives each sample once in every cycle", "Leave it out"
        case stages.Batch(drop_last=True) | Indices(drop_last=True) | stages.Pack(last="drop"):
            reason, remedy = "leaves the last samples out", "Keep or pad the last batch or block"
        case stages.Bucket(drop_short=True) | stages.BatchBy(drop_short=True):
            reason, remedy = "leaves short batches out", "Leave out drop_short"
        case Indices() if stage.pad or stage.weights is not None:
            reason, remedy = "repeats samples", "Leave out its pad= or weights="
        case stages.Mix() if stage.until != "last" or set(stage.repeats or [1]) != {1}:
            reason, remedy = "cuts or repeats its sources", 'Pass until="last", and no repeats'
        case stages.Mix() if not (stage.ends_predictably() and all(stage.greatest_shares())):
            reason, remedy = "stops drawing from a source", "Keep every weight above 0"
        case stages.EndTogether(until="first"):
            reason, remedy = "leaves the longer ranks' last items out", 'Pass "last"'
        case _:
            return None
    return Loss(stage, reason, remedy)
