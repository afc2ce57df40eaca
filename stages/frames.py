"""Windows of frames, from the arrays of one sample or from the successive samples of an episode."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from shardline.sources.errors import DataError, UsageError
from shardline.sources.hashing import Numbers
from shardline.stages.core.context import Context, Layout
from shardline.stages.core.flow import Chunk, Chunks, Flow, Mark, Position, Stream
from shardline.stages.core.items import Items, as_list, describe
from shardline.stages.core.past import Past
from shardline.stages.core.stage import PipelineStage, Upstream, brief, check_count
from shardline.stages.epochs import Repeat, WithEpoch
from shardline.stages.inputs.indices import Indices
from shardline.stages.mixing.combination import Interleave
from shardline.stages.mixing.mix import Mix
from shardline.stages.planning.dealing import ENDLESS
from shardline.stages.planning.epoch import lane_range
from shardline.stages.planning.order import Runs
from shardline.stages.planning.spans import Spans, span
from shardline.stages.reading.read import Read
from shardline.stages.reading.source import ResampleShards, Source
from shardline.stages.samples import fields_of, get_field
from shardline.stages.shuffle import Shuffle
from shardline.stages.work.program import Work
from shardline.stages.work.sample_stage import SampleStage

Frames = int | Sequence[int]
"""A number of successive frames, or their offsets."""

_AT_ONCE = 32


@dataclass(frozen=True, eq=False, repr=False)
class _Windowing(PipelineStage):
    frames: Frames | Mapping[str, Frames]
    step: int = field(default=1, kw_only=True)
    pad: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        check_count("step", self.step)
        if isinstance(self.frames, Mapping) and self.frames:
            object.__setattr__(self, "frames", {name: _offsets(frames) for name, frames in self.frames.items()})
        else:
            object.__setattr__(self, "frames", _offsets(self.frames))

    def signature(self) -> str:
        return f"{type(self).__name__}({self.reach()}, {self.step}, {self.pad})"

    def reach(self) -> tuple[int, int]:
        """How many frames a window needs before its own, and after it."""
        frames: Any = self.frames
        offsets = [offset for some in (frames.values() if isinstance(frames, dict) else [frames]) for offset in some]
        return max(-min(offsets), 0), max(*offsets, 0)

    def anchors(self, length: int) -> range:
        """The frames of an episode that get a window."""
        before, after = (0, 0) if self.pad else self.reach()
        return range(before, length - after, self.step)

    def names(self, default: list[str]) -> list[str]:
        """The fields to take frames of."""
        return list(self.frames) if isinstance(self.frames, Mapping) else default

    def window(self, columns: Mapping[str, Any], anchor: int) -> dict[str, Any]:
        """Each column's frames about `anchor`, and its mask."""
        window = {}
        for name, column in columns.items():
            wanted = np.add(self.frames[name] if isinstance(self.frames, Mapping) else self.frames, anchor)
            rows = wanted.clip(0, len(column) - 1)
            window[name] = [column[row] for row in rows.tolist()] if isinstance(column, (list, tuple)) else column[rows]
            if self.pad:
                window[f"{name}_pad"] = rows != wanted
        return window


def _offsets(frames: Any) -> tuple[int, ...]:
    if np.ndim(frames) == 0:
        check_count("The number of frames", frames)
        return tuple(range(frames))
    offsets: Numbers = np.asarray(frames)
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not len(offsets):
        raise UsageError(f"Offsets are whole numbers of frames, such as [-2, -1, 0], not {brief(frames)}.")
    return tuple(offsets.tolist())


@dataclass(frozen=True, eq=False, repr=False)
class SampleWindows(_Windowing, SampleStage):
    """Windows along the first axis of each sample's arrays. See `Pipeline.windows`."""

    many = True

    def __post_init__(self) -> None:
        _Windowing.__post_init__(self)
        SampleStage.__post_init__(self)

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        return [self._windows(fields_of(sample)) for sample in values]

    def _windows(self, sample: Mapping[str, Any]) -> list[dict[str, Any]]:
        names = self.names([name for name, value in sample.items() if getattr(value, "ndim", 0)])
        columns = {name: get_field(sample, name) for name in names}
        if not columns or not all(getattr(c, "ndim", 0) or isinstance(c, (list, tuple)) for c in columns.values()):
            raise UsageError(
                f"windows needs fields that are arrays with time as their first axis, and {names or 'the sample'} "
                "is not that. Decode first; or, if each sample is one frame, name the episode= field."
            )
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise DataError(
                f"its fields have different numbers of frames, {lengths}. Name those that have a time axis, as in "
                f"windows({{{names[0]!r}: 4}})"
            )
        return [{**sample, **self.window(columns, at), "__frame__": at} for at in self.anchors(lengths[names[0]])]


@dataclass(frozen=True, eq=False, repr=False)
class EpisodeWindows(_Windowing):
    """Windows over successive samples that agree in the field `episode`. See `Pipeline.windows`.

    The planner would cut episodes between readers. So every reader binds the earlier stages as if it were
    alone, and this stage divides the windows.
    """

    episode: str

    level = "lane"

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        self._check_earlier_stages(context)
        place = {"lane": 0, "lanes": 1, "turn": 0, "in_lane": True, "layout": Layout()}
        whole = upstream(context.alone().but(**place, past=Past(), generation=0, following=None))
        if whole.countable and whole.length is not None and self.pad and self.step == 1:
            return _Stretches(whole, self, context)
        return _Dealt(whole, self, context)

    def _check_earlier_stages(self, context: Context) -> None:
        for stage in reversed(context.runtime.stages[: context.runtime.number(self)]):
            source = stage.source if isinstance(stage, Read) else stage
            shuffled = isinstance(stage, Read) and (stage.shuffles() or stage.find(ResampleShards))
            if shuffled or isinstance(stage, Shuffle) or (isinstance(source, Indices) and source.weights is not None):
                raise UsageError(
                    "windows(episode=) needs the frames in their stored order. Shuffle only after it, with "
                    ".shuffle(n), and keep .shuffle_shards(False)."
                )
            if isinstance(stage, (Repeat, WithEpoch, Mix, Interleave)):
                raise UsageError(f"{stage!r} could join the frames of two episodes. Put it after windows(episode=).")
            if isinstance(source, Source) and not source.resumable and context.readers > 1:
                raise UsageError("Readers cannot divide a live source's episodes. Yield each episode as one sample.")
            if isinstance(source, Source):
                return

    def episodes(self, stream: Stream, most: int = ENDLESS) -> Iterator[tuple[Mark, Items]]:
        """The frames of each episode among the next `most` samples, and the position before it."""
        start, pieces, current, seen = stream.mark, list[Items](), None, set[Any]()
        while most > 0 and (chunk := stream.pull(most)):
            most, first = most - len(chunk.items), 0
            for number, (sample, label) in enumerate(zip(as_list(chunk.items.values), chunk.items.labels)):
                if (name := self._name(sample, label)) != current:
                    if name in seen:
                        raise DataError(
                            f"Episode {name} comes again at {describe(label)}, after others. Keep an episode's frames "
                            "together, and give each episode its own name."
                        )
                    if seen:
                        yield start, Items.join([*pieces, chunk.items[first:number]])
                    start, pieces, first, current = partial(chunk.after, number), [], number, name
                    seen.add(name)
            pieces.append(chunk.items[first:])
        if pieces:
            yield start, Items.join(pieces)

    def _name(self, sample: Any, label: Any) -> str:
        name = _field(sample, self.episode, label)
        return repr(name.tolist() if hasattr(name, "tolist") else name)

    def windows(self, frames: Items, anchors: range) -> Iterator[Items]:
        """The windows at `anchors` of one episode, a few at a time."""
        samples = as_list(frames.values)
        names = self.names([name for name in samples[0] if name != self.episode and not str(name).startswith("__")])
        columns = {name: _stacked([_field(s, name, at) for s, at in zip(samples, frames.labels)]) for name in names}
        for first in range(0, len(anchors), _AT_ONCE):
            some = anchors[first : first + _AT_ONCE]
            yield frames.pick(np.array(some)).holding([{**samples[at], **self.window(columns, at)} for at in some])


def _field(sample: Any, name: str, label: Any) -> Any:
    if name not in fields_of(sample):
        raise DataError(f"windows needs the field {name!r}, which {describe(label)} lacks. It has {list(sample)}.")
    return sample[name]


def _stacked(values: list[Any]) -> Any:
    """One array or tensor, if the values are numbers of one shape."""
    import torch

    if all(isinstance(value, torch.Tensor) for value in values):
        return torch.stack(values) if len({value.shape for value in values}) == 1 else values
    if not isinstance(values[0], (int, float, list, tuple, np.ndarray, np.generic)):
        return values
    try:
        array = np.array(values)
    except ValueError:
        return values
    return array if array.dtype.kind in "biufc" else values


class _Stretches(Flow):
    """One window for each frame. A reader takes a stretch of the frames, and reads a little beyond its ends."""

    countable = True

    def __init__(self, whole: Flow, stage: EpisodeWindows, context: Context) -> None:
        self._whole, self._stage, self._context = whole, stage, context
        self._order = context.past.remaining(context.name, context.generation, lambda: Runs(span(0, whole.count or 0)))
        start, stop = lane_range(self._order.size, context)
        self._positions = Runs(span(start, stop)).select(span(*context.piece(stop - start)))
        self.count, self.total = self._positions.size, self._order.size

    def retire(self, taken: Spans) -> None:
        context = self._context
        context.past.add(context.name, context.generation, (self._order, self._positions.image(taken)))

    def chunks(self, at: Position) -> Chunks:
        mine: Any = self._order.select(self._positions.select(span(at or 0, self._positions.size)).rows)
        before, after = (0, 0) if self._context.dry else self._stage.reach()
        for start, stop in mine.rows.tolist():
            first = max(start - before, 0)
            with self._whole.open(first) as stream:
                if self._context.dry:
                    while start < stop and (chunk := stream.pull(stop - start)):
                        start += len(chunk.items)
                        yield chunk
                    continue
                for _, frames in self._stage.episodes(stream, stop + after - first):
                    anchors = range(max(start - first, 0), min(stop - first, len(frames)))
                    yield from (Chunk(items, int) for items in self._stage.windows(frames, anchors))
                    first += len(frames)


class _Dealt(Flow):
    """Whole episodes, dealt in turn. A position is [upstream's before the episode, its number, windows given]."""

    def __init__(self, whole: Flow, stage: EpisodeWindows, context: Context) -> None:
        self._whole, self._stage, self._context = whole, stage, context

    def chunks(self, at: Position) -> Chunks:
        context, (position, first, given) = self._context, at or (None, 0, 0)
        if context.readers > 1:
            context.runtime.say_once(
                f"Each of {context.readers} readers reads every frame, to find its episodes. No window is lost. To "
                "avoid it, use a countable source with pad=True and step=1, or store each episode as one sample."
            )
        with self._whole.open(position) as stream:
            for number, (start, frames) in enumerate(self._stage.episodes(stream), first):
                if (number + context.turn) % context.readers == context.reader:
                    for items in self._stage.windows(frames, self._stage.anchors(len(frames))[given:]):
                        yield Chunk(items, partial(_after, start, number, given))
                        given += len(items)
                given = 0


def _after(start: Mark, number: int, given: int, taken: int) -> Position:
    return [start(), number, given + taken]
