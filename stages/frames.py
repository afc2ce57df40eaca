"""Windows of frames, from the arrays of one sample or from the successive samples of an episode."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardline.sources.catalog import Catalog
from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.sources.hashing import Numbers
from shardline.stages.base.arguments import brief, check_count
from shardline.stages.base.buffers import Work
from shardline.stages.base.items import Items, as_list, describe
from shardline.stages.base.source import Directive, ShuffleShards
from shardline.stages.base.stage import PipelineStage, SampleStage
from shardline.stages.samples import fields_of, get_field, own_name

Frames = int | Sequence[int]
"""A number of successive frames, or their offsets."""

AT_ONCE = 32
"""How many windows are made at a time."""

_MIX_BYTES = 256 << 20  # Orders rest on it.
_OF_ONE_FRAME = ("frame_index", "frame_idx", "step_index", "timestep")  # An episode may have a "timestamp".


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

    def window(self, sample: Mapping[str, Any], columns: Mapping[str, Any], anchor: int) -> dict[str, Any]:
        """The sample with each column's frames about `anchor`, and its mask."""
        window = dict(sample)
        for name, column in columns.items():
            wanted = np.add(self.frames[name] if isinstance(self.frames, Mapping) else self.frames, anchor)
            rows, name = np.minimum(np.maximum(wanted, 0), len(column) - 1), own_name(sample, name)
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
        windows = [self._windows(fields_of(sample)) for sample in values]
        if values:
            _warn_if_frame(values[0])
        return windows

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
        return [{**self.window(sample, columns, at), "__frame__": at} for at in self.anchors(lengths[names[0]])]


@dataclass(frozen=True, eq=False, repr=False)
class EpisodeWindows(_Windowing):
    """Windows over successive samples that agree in the field `episode`. See `Pipeline.windows`."""

    episode: str
    mix_bytes: int | None = field(default=None, kw_only=True)

    level = "lane"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("mix_bytes", 1 if self.mix_bytes is None else self.mix_bytes)

    @property
    def keeps_count(self) -> bool:
        """Whether every frame gets a window."""
        return bool(self.pad and self.step == 1)

    def episode_in(self, sample: Any, label: Any) -> Any:
        """A frame's value in the field `episode`."""
        return _field(sample, self.episode, label)

    def episode_of(self, sample: Any, label: Any) -> str:
        """The name of a frame's episode."""
        name = self.episode_in(sample, label)
        return repr(name.tolist() if hasattr(name, "tolist") else name)

    def windows(self, frames: Items, anchors: range) -> Iterator[Items]:
        """The windows at `anchors` of one episode, a few at a time."""
        samples, columns = as_list(frames.values), self._columns(frames)
        for first in range(0, len(anchors), AT_ONCE):
            some = anchors[first : first + AT_ONCE]
            yield frames.pick(np.array(some)).holding([self.window(samples[at], columns, at) for at in some])

    def _columns(self, frames: Items) -> dict[str, Any]:
        samples = as_list(frames.values)
        episode = own_name(samples[0], self.episode)
        names = self.names([name for name in samples[0] if name != episode and not str(name).startswith("__")])
        return {name: _stacked([_field(s, name, at) for s, at in zip(samples, frames.labels)]) for name in names}


@dataclass(frozen=True, eq=False, repr=False)
class MixedWindows(EpisodeWindows):
    """What `EpisodeWindows` becomes over a source that is shuffled."""

    @property
    def budget(self) -> int:
        """The memory for the frames whose windows are mixed."""
        return int(self.mix_bytes or _MIX_BYTES)

    def needs_episodes(self, catalog: Catalog) -> bool:
        """Whether the count or the order rests on the column of episodes, if there is one."""
        return not (self.keeps_count and catalog.block)

    def signature(self) -> str:
        return f"{super().signature()} of {self.episode!r} in {self.budget}"

    def held(self, frames: Items, anchors: Numbers) -> Items:
        """For each of `anchors` of one episode, the arguments of `window`. They hold no value twice."""
        samples, columns = as_list(frames.values), self._columns(frames)
        held = [
            ({**samples[at], **{own_name(samples[at], name): None for name in columns}}, columns, at)
            for at in anchors.tolist()
        ]
        return frames.pick(anchors).holding(held)


@dataclass(frozen=True, eq=False, repr=False)
class MixedBy(Directive):
    """Tells the source that a later `stage` may take its order from a joined column, so that a state records that."""

    stage: MixedWindows


@dataclass(frozen=True, eq=False, repr=False)
class StoredOrder(ShuffleShards):
    """Keeps a later shuffle from implying that of the episodes, where the user has not chosen."""

    enabled: bool = False

    def __repr__(self) -> str:
        return repr(ShuffleShards(False))


def comes_again(name: str, place: str) -> DataError:
    """The error for an episode whose frames do not lie together."""
    return DataError(
        f"Episode {name} comes again at {place}, after others. Keep an episode's frames together, and give each "
        "episode its own name."
    )


def _warn_if_frame(sample: Mapping[str, Any]) -> None:
    for name in _OF_ONE_FRAME:
        if isinstance(value := sample.get(name), (int, float)) or getattr(value, "ndim", None) == 0:
            message = (
                f"windows takes the first axis of each sample's arrays as time, but the samples have one {name!r} "
                "each, as single frames do. If they are frames, name the field that tells their episode with episode=."
            )
            warnings.warn(message, ShardlineWarning, stacklevel=2)
            return


def _field(sample: Any, name: str, label: Any) -> Any:
    if (name := own_name(fields_of(sample), name)) not in sample:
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
