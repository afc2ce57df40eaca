"""Windows of frames, from the arrays of one sample or from the successive samples of an episode."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardline.sources.errors import DataError, UsageError
from shardline.sources.hashing import Numbers
from shardline.stages.base.arguments import brief, check_count
from shardline.stages.base.buffers import Work
from shardline.stages.base.items import Items, as_list, describe
from shardline.stages.base.stage import PipelineStage, SampleStage
from shardline.stages.samples import fields_of, get_field, own_name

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

    def window(self, sample: Mapping[str, Any], columns: Mapping[str, Any], anchor: int) -> dict[str, Any]:
        """The sample with each column's frames about `anchor`, and its mask."""
        window = dict(sample)
        for name, column in columns.items():
            wanted = np.add(self.frames[name] if isinstance(self.frames, Mapping) else self.frames, anchor)
            rows, name = wanted.clip(0, len(column) - 1), own_name(sample, name)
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
        return [{**self.window(sample, columns, at), "__frame__": at} for at in self.anchors(lengths[names[0]])]


@dataclass(frozen=True, eq=False, repr=False)
class EpisodeWindows(_Windowing):
    """Windows over successive samples that agree in the field `episode`. See `Pipeline.windows`."""

    episode: str

    level = "lane"

    def episode_of(self, sample: Any, label: Any) -> str:
        """The name of a frame's episode."""
        name = _field(sample, self.episode, label)
        return repr(name.tolist() if hasattr(name, "tolist") else name)

    def windows(self, frames: Items, anchors: range) -> Iterator[Items]:
        """The windows at `anchors` of one episode, a few at a time."""
        samples = as_list(frames.values)
        episode = own_name(samples[0], self.episode)
        names = self.names([name for name in samples[0] if name != episode and not str(name).startswith("__")])
        columns = {name: _stacked([_field(s, name, at) for s, at in zip(samples, frames.labels)]) for name in names}
        for first in range(0, len(anchors), _AT_ONCE):
            some = anchors[first : first + _AT_ONCE]
            yield frames.pick(np.array(some)).holding([self.window(samples[at], columns, at) for at in some])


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
