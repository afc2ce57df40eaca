"""Which promises hold after a stage, and for each one that is lost, the stage that cost it and the remedy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardline import stages
from shardline.sources.catalog import Known
from shardline.stages.base.source import Listed
from shardline.stages.inputs.generated import Produced
from shardline.stages.inputs.indices import Indices
from shardline.stages.planned import Plannable, PlannedBy

ONCE = "Every sample that is kept comes exactly once"
LENGTH = "The length is known"
EQUAL_STEPS = "All ranks take the same steps"
POSITION = "A position can be computed, for skip() and one state for all ranks"
RESHARD = "The rest of an epoch can be dealt to another world size"
SAME_BATCHES = "The same global batches on any world size that divides the lanes"
RESUME = "A resume reads only what was open"
ALL = (ONCE, LENGTH, EQUAL_STEPS, POSITION, RESHARD, SAME_BATCHES, RESUME)

_AHEAD_OF_TIME = "Store its output with .write_shards(), and train from those shards"
_FROM_A_TABLE = "Pass {} to plan it from a joined table (shardline measure writes one), or use .write_shards()"
_SKIPS = "may skip samples", 'Find them with shardline verify. In a decode or a map, "replace" keeps the count'
_REPLACES = (
    "may put repeats in the places of bad samples",
    'Find them with shardline verify, and leave on_error at "raise"',
)
_ELASTIC = "Pass lanes= and elastic=True to the source"
_UNEVEN = "can give some ranks one item more", "Add .batched(n), with n above 1 or pad=True"
_BY_RANK = "counts each rank's items", "Leave it out, and count the steps in the loop"


class Loss(NamedTuple):
    """Why a promise does not hold."""

    stage: Any
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.stage!r} {self.reason}. {self.remedy}."


class Promises(NamedTuple):
    """The losses of each promise. An `endless` stream's length counts as known, and its steps as equal.

    With `holes`, the places of bad samples have yet to be filled.
    """

    lost: Mapping[str, tuple[Loss, ...]] = {}
    endless: bool = False
    batched: bool = False
    live_source: Any = None
    holes: bool = False

    def holds(self, promise: str) -> bool:
        """Whether nothing has cost this promise."""
        return promise not in self.lost

    def losing(self, stage: Any, reason: str, remedy: str, *promises: str) -> Promises:
        """Without these promises."""
        loss = Loss(stage, reason, remedy)
        return self._replace(lost={**self.lost, **{name: (*self.lost.get(name, ()), loss) for name in promises}})

    def why_not(self, promise: str) -> str:
        """The first few losses of a promise, in words."""
        return " ".join(list(dict.fromkeys(map(str, self.lost.get(promise, ()))))[:3])

    def regaining(self, *promises: str, **changes: Any) -> Promises:
        """With these promises again."""
        return self._replace(lost={name: loss for name, loss in self.lost.items() if name not in promises}, **changes)

    def uncounted(self, stage: Any, reason: str, remedy: str, stays_endless: bool = True) -> Promises:
        """After a stage that drops or adds an unknown number of items."""
        after = self.losing(stage, reason, remedy, POSITION).losing(stage, reason, _ELASTIC, SAME_BATCHES)
        if self.endless and stays_endless:
            return after
        after = after.losing(stage, reason, remedy, LENGTH)
        return after._replace(lost={**after.lost, EQUAL_STEPS: after.lost[LENGTH]}, endless=False)


def _after_errors(stage: Any, on_error: Any, promises: Promises) -> Promises:
    if on_error == "replace":
        promises = promises.losing(stage, *_REPLACES, ONCE).losing(stage, _REPLACES[0], _ELASTIC, SAME_BATCHES)
        return promises._replace(holes=True)
    return promises if on_error == "raise" else promises.uncounted(stage, *_SKIPS).losing(stage, *_SKIPS, ONCE)


def draws(stage: Any) -> bool:
    """Whether this is a source whose samples are drawn by weight."""
    weighs = isinstance(stage, Listed) and stage.find(stages.Weigh)
    return bool(weighs) or (isinstance(stage, Indices) and stage.weights is not None)


def of_source(source: Any, known: Known, resumable: bool, on_error: Any, nodes: int) -> Promises:
    """What holds for a source, of which so much is `known`."""
    promises = Promises()
    if not (resumable and source.resumable):
        reason = "cannot be read again, so it resumes only between epochs"
        promises = Promises(live_source=source).losing(source, reason, "Save its items first", RESUME, RESHARD)
    if isinstance(source, Produced):
        if source.count is None or source.live:
            why = ("is live", "Save its items first") if source.live else ("has no count", "Pass count=")
            promises = promises.uncounted(source, *why)
        lost = (POSITION, RESHARD, SAME_BATCHES, RESUME)
        promises = promises.losing(source, "must be replayed", "Use sl.dataset(...).flat_map(...)", *lost)
    elif source.find(stages.ResampleShards):
        why = "draws shards with replacement", "Use .repeat() in place of resampling"
        return promises._replace(endless=True).uncounted(source, *why).losing(source, *why, ONCE)
    elif known == "nothing":
        remedy = "Index the shards (shardline index URLS)" if isinstance(source, stages.ListShards) else _AHEAD_OF_TIME
        remedy = (
            "Index the files (shardline index URLS)" if hasattr(getattr(source, "format", None), "index") else remedy
        )
        promises = promises.uncounted(source, "has no counts", remedy)
    elif draws(source) or (isinstance(source, Indices) and (source.pad or source.drop_last)):
        promises = promises.losing(source, "drops or repeats samples", "Leave out drop_last, pad and weights", ONCE)
    if repeated := isinstance(source, Listed) and source.find(stages.RepeatSamples):
        promises = promises.losing(repeated, "gives copies of samples", "Do without that", ONCE)
    # Without counts a sample has no place to keep.
    promises = _after_errors(source, "skip" if on_error == "replace" and known == "nothing" else on_error, promises)
    if nodes > 1:
        promises = promises.losing(source, "keeps each node to its shards", "Leave out nodes=", SAME_BATCHES)
    if (planned := isinstance(source, Listed) and source.find(PlannedBy)) and planned.stage.drop_short:
        promises = promises.losing(planned.stage, "leaves samples out", "Do without that", ONCE)
    even = (planned and planned.stage.makes_batches) or (
        isinstance(source, Indices) and (source.pad or source.drop_last)
    )
    return promises if even else promises.losing(source, *_UNEVEN, EQUAL_STEPS)


def after_step(work: Any, on_error: Any, promises: Promises) -> Promises:
    """What holds after some per-sample work."""
    if work.many:
        remedy = (
            "Use .subset() on an index, or .where() on a table" if isinstance(work, stages.Select) else _AHEAD_OF_TIME
        )
        promises = promises.uncounted(work, "drops or adds an unknown number of items", remedy)
    return _after_errors(work, on_error, promises)


def after_node(kind: str, stage: Any, *inputs: Promises) -> Promises:
    """What holds after a node of any other kind."""
    lost = {name: losses for name in ALL if (losses := sum((each.lost.get(name, ()) for each in inputs), ()))}
    live = next((each.live_source for each in inputs if each.live_source), None)
    promises = Promises(lost, any(each.endless for each in inputs), any(each.batched for each in inputs), live)
    promises = promises._replace(holes=kind != "fill" and any(each.holes for each in inputs))
    if kind == "fill":
        return promises
    if promises.batched and kind not in ("device", "slice", "epoch", "together"):
        promises = promises.losing(stage, "works on a rank's batches", "Batch last", SAME_BATCHES)
    if kind in ("slice", "epoch") or (kind == "batch" and stage.drop_last) or getattr(stage, "drop_short", 0) is True:
        promises = promises.losing(stage, "leaves samples out", "Do without that", ONCE)
    match kind:
        case "batch" if promises.holds(LENGTH) and (stage.size > 1 or stage.pad or stage.drop_last):
            return promises.regaining(EQUAL_STEPS, batched=True)
        case "batch":
            return promises._replace(batched=True)
        case "slice":
            promises = promises.losing(stage, *_BY_RANK, SAME_BATCHES)
            return promises._replace(endless=promises.endless and stage.stop is None)
        case "epoch":
            return promises.losing(stage, *_BY_RANK, SAME_BATCHES).regaining(LENGTH, EQUAL_STEPS, endless=False)
        case "cycles" if stage.epochs != 1:
            promises = promises.losing(stage, "gives each sample once in every cycle", "Do without that", ONCE)
            return cycled(promises, stage.epochs)
        case "together":
            if stage.until == "first":
                promises = promises.losing(stage, "leaves the longer ranks' last items out", 'Pass "last"', ONCE)
            voted = promises.uncounted(stage, "ends the epoch by a vote", "Leave it out", False).regaining(EQUAL_STEPS)
            return voted.regaining(SAME_BATCHES) if promises.holds(SAME_BATCHES) else voted
        case "window" | "pack":
            if kind == "pack" and stage.last == "drop":
                promises = promises.losing(stage, "leaves the last tokens out", 'Pass last="pad"', ONCE)
            remedy = _FROM_A_TABLE.format(stage.planning_option) if isinstance(stage, Plannable) else _AHEAD_OF_TIME
            return promises.uncounted(stage, "makes an unknown number of items", remedy)
        case "episodes":
            why = "deals whole episodes", "Use counts, pad=True and step=1"
            return promises.uncounted(stage, *why, False).losing(stage, *why, RESHARD)
        case "generator":
            promises = promises.losing(
                stage, "must be replayed", "Write it as an sl.stages.WindowStage", RESUME, RESHARD
            )
            return promises.uncounted(stage, "makes an unknown number of items", _AHEAD_OF_TIME, False)
        case "mix" | "sizes":
            drawn = [each.endless for each, share in zip(inputs, stage.greatest_shares()) if share]
            endless = (all if stage.until == "first" else any)(drawn) and promises.holds(LENGTH)
            promises = _mixed(stage, promises._replace(endless=endless), len(drawn) == len(inputs))
            return promises.uncounted(stage, "draws by the items' sizes", "Leave out by=") if stage.by else promises
    return promises.regaining(LENGTH, EQUAL_STEPS) if promises.endless else promises


def cycled(promises: Promises, cycles: int | None) -> Promises:
    """What holds over so many cycles, or over endless ones."""
    if cycles is None:
        return promises.regaining(LENGTH, EQUAL_STEPS, endless=True)
    return promises._replace(endless=promises.endless and cycles > 0)


def _mixed(mix: stages.Mix, promises: Promises, draws_all: bool) -> Promises:
    if mix.until != "last" or set(mix.repeats or [1]) != {1} or not (draws_all and mix.ends_predictably()):
        promises = promises.losing(
            mix, "cuts or repeats its sources", 'Keep until="last", no repeats and no weight of 0', ONCE
        )
    if mix.exact:
        promises = promises.losing(mix, "fills each rank's batches", "Leave out exact=", SAME_BATCHES)
    if not mix.ends_predictably() and mix.until != "never":
        return promises.uncounted(mix, "stops drawing from a source", "Keep every weight above 0", False)
    if promises.endless:
        return promises.regaining(EQUAL_STEPS)
    return promises.losing(mix, *_UNEVEN, EQUAL_STEPS) if mix.until == "first" or mix.repeats else promises
