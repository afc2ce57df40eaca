"""What `windows(episode=)` needs of the stages before it, and when it shuffles."""

from __future__ import annotations

from collections.abc import Sequence

from shardline import stages
from shardline.engine.planning.plan import Node
from shardline.engine.planning.promises import POSITION, draws
from shardline.sources.errors import UsageError
from shardline.stages.base.source import Listed, Source
from shardline.stages.base.stage import PipelineStage
from shardline.stages.frames import EpisodeWindows, MixedBy, MixedWindows, StoredOrder
from shardline.stages.planned import PlannedBy
from shardline.stages.tables import Join

_STORED_ORDER = (
    "windows(episode=) needs the frames in their stored order, and {!r} changes that. To shuffle the episodes, call "
    ".shuffle_shards() and then windows on the pipeline of one source. Put .shuffle(n) and mixtures after windows."
)


def with_mixed_windows(source: Source, rest: Sequence[PipelineStage]) -> tuple[PipelineStage, ...]:
    """A source and the stages after it. If it is shuffled, windows over its episodes take on the shuffling."""
    if not (isinstance(source, Listed) and source.shuffles()):
        return source, *rest
    rest = [
        MixedWindows(stage.frames, stage.episode, step=stage.step, pad=stage.pad, mix_bytes=stage.mix_bytes)
        if isinstance(stage, EpisodeWindows)
        else stage
        for stage in rest
    ]
    if source.find(Join):
        source = source.directed((*source.directives, *(MixedBy(s) for s in rest if isinstance(s, MixedWindows))))
    return source, *rest


def check_episodes(node: Node, everything: Sequence[PipelineStage], shuffled_later: bool = False) -> list[str]:
    """Raise `UsageError` for windows in a plan that cannot work. Otherwise, give what to warn of."""
    warnings = []
    if node.kind in ("frames", "episodes", "mixed"):
        _check_before(everything[: node.number])
        if node.kind == "mixed":
            _check_mixed(node)
        else:
            warnings = _check_in_order(node, shuffled_later or node.placement.shuffled)
    shuffled_later = shuffled_later or isinstance(node.stage, stages.Shuffle)
    return warnings + [each for inner in node.inputs for each in check_episodes(inner, everything, shuffled_later)]


def _check_before(earlier: Sequence[PipelineStage]) -> None:
    for stage in reversed(earlier):
        resampled = isinstance(stage, Listed) and stage.find(stages.ResampleShards)
        if resampled or isinstance(stage, stages.Shuffle) or draws(stage):
            raise UsageError(_STORED_ORDER.format(resampled or stage))
        if isinstance(stage, (stages.Repeat, stages.WithEpoch, stages.Mix, stages.Interleave)):
            raise UsageError(f"{stage!r} could join the frames of two episodes. Put it after windows(episode=).")
        if isinstance(stage, Source):
            return


def _check_mixed(node: Node) -> None:
    source, *later = node.inputs[0].walk()
    if reordering := source.stage.find(stages.RepeatSamples) or source.stage.find(PlannedBy):
        raise UsageError(_STORED_ORDER.format(getattr(reordering, "stage", reordering)))
    if not node.promises.holds(POSITION):
        raise UsageError(
            "To shuffle episodes, their frames must be counted before any is read, but "
            f"{node.promises.why_not(POSITION)} Or put stages that drop frames after windows(episode=)."
        )
    for other in (inner for inner in later if inner.kind != "samples"):
        raise UsageError(
            "To shuffle episodes, windows(episode=) asks the source for frames by their numbers, so only stages that "
            f"turn one sample into one can lie between the two, not {other.stage!r}. Put that after windows, or "
            "choose frames with .where() or .subset()."
        )


def _check_in_order(node: Node, shuffled_later: bool) -> list[str]:
    # Within sl.concat, or by a mixture around it. Where frames are not counted, a sample may be a whole episode.
    for inner in node.walk() if node.inputs[0].promises.holds(POSITION) else ():
        if inner.kind == "read" and inner.stage.shuffles(inner.placement.shuffled):
            raise UsageError(_STORED_ORDER.format(stages.ShuffleShards()))
    if node.stage.mix_bytes is not None:
        return [f"mix_bytes has no effect, since {node.stage!r} shuffles nothing. Add .shuffle_shards() before it."]
    first = next(node.walk()).stage
    if shuffled_later and isinstance(first, Listed) and isinstance(first.find(stages.ShuffleShards), StoredOrder):
        return [
            f"The episodes of {first!r} are not shuffled: a rank gets the same ones in the same order for every seed "
            "and epoch, and a later shuffle mixes only neighbours. Add .shuffle_shards() before windows(episode=), or "
            ".shuffle_shards(False) to keep this order without a warning."
        ]
    return []
