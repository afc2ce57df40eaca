"""Which frames of a video make a clip. All times are seconds from the video's first frame."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import DataError
from shardline.sources.hashing import derive, spread, uniform
from shardline.sources.media.tracks import Video

Times = NDArray[np.float64]

_ROUNDING = 1e-3  # Tables and containers often round times to a millisecond.
_FLOAT32 = 2.0**-24  # A table may also have rounded a time by this share of it.
_LISTED_CLIPS = 4  # The frames of a span that is this many clips long are listed, even if that means reading them.
_DRAWS = 8


class Span(NamedTuple):
    """The part of a video that frames may come from. A frame at `end` is outside it."""

    start: float = 0.0
    end: float = math.inf

    def cut(self, times: Times) -> Times:
        """The frames in the span. If it falls between two frames, the one that is showing."""
        first, stop = np.searchsorted(times, [edge - _slack(times, edge) for edge in self]).tolist()
        if first < stop:
            return times[first:stop]
        return times[int(_showing(times, self.start + _slack(times, self.start))) :][:1]

    def check(self, video: Video) -> None:
        """Raise if the video is over before the span starts."""
        if self.start > 0 and self.start > video.last:
            _check_reached(video, self.start, "The span starts at")


class Choice(NamedTuple):
    """One clip: its frames' times, and the stretch of sound that goes with them."""

    times: Times
    start: float
    seconds: float
    end: float = math.inf  # The span's. From here on the sound is silent.


@dataclass(frozen=True)
class Run:
    """Frames that follow each other at a stride or at a rate. See `sl.video.clip`."""

    frames: int
    stride: int
    fps: float | None
    start: str | float
    pad: bool

    def choose(self, video: Video, span: Span, count: int, seed: int) -> list[Choice]:
        """`count` clips."""
        span.check(video)
        choices = [choice._replace(end=span.end) for choice in self._choose(video, span, count, seed)]
        return [_with_length(video, choice, self.frames * self.stride) for choice in choices]

    def _choose(self, video: Video, span: Span, count: int, seed: int) -> list[Choice]:
        seeds = [derive(seed, number) if number else derive(seed) for number in range(count)]
        shares = np.linspace(0, 1, count).tolist() if count > 1 else [0.5]
        if not video.is_listed:
            length, end = self._rough_length(video), min(span.end, video.last)
            if end - span.start > _LISTED_CLIPS * length:
                return [self._in_time(video, span, length, *each) for each in zip(seeds, shares)]
        times = span.cut(video.times() if video.is_listed else _around(video, span.start, end))
        return [self._from(times, self._first(times, span, *each)) for each in zip(seeds, shares)]

    def _fitting(self, times: Times) -> int:
        """At how many of the first frames a whole clip can start."""
        if self.fps is None:
            return len(times) - (self.frames - 1) * self.stride
        return int(np.searchsorted(times, _end(times) - (self.frames - 1) / self.fps))

    def _first(self, times: Times, span: Span, seed: int, share: float) -> int:
        if isinstance(self.start, str):
            starts = max(self._fitting(times), 1)
            return seed % starts if self.start == "random" else int((starts - 1) * share)
        if (instant := span.start + self.start) > _end(times) and self.start:
            raise DataError(f"The clip starts at {instant} s, but the last frame is at {times[-1]:.3f} s.")
        return int(_nearest(times, instant))

    def _rough_length(self, video: Video) -> float:
        """A clip's seconds, at the pace of the video's first frames."""
        if self.fps is not None:
            return self.frames / self.fps
        gaps = np.diff(video.times([(0, 0)]))
        return self.frames * self.stride * max(float(np.median(gaps)) if len(gaps) else 0, _ROUNDING)

    def _in_time(self, video: Video, span: Span, length: float, seed: int, share: float) -> Choice:
        """Where frames cannot be counted without reading them, a start is chosen in time, and only its part is read."""
        seconds = min(span.end, video.last) - span.start
        if self.start == "random":
            instants = span.start + seconds * uniform(spread(seed, np.arange(_DRAWS)))
        elif self.start == "center":
            instants = np.array([span.start + (seconds if share == 1 else share * (seconds - length))])
        else:
            instants = np.array([span.start + float(self.start)])
        for instant in instants.tolist():  # A start that is too late for the clip is drawn again.
            times = self._reach(video, span, instant, length)
            # A drawn instant takes the frame that is showing, so that the first is as likely as the others.
            first = int((_showing if self.start == "random" else _nearest)(times, instant))
            if first < self._fitting(times):
                break
        if not isinstance(self.start, str):
            return self._from(times, self._first(times, span, seed, share))
        return self._from(times, max(min(first, self._fitting(times) - 1), 0))

    def _reach(self, video: Video, span: Span, instant: float, length: float) -> Times:
        """Enough frames for a clip from `instant`, or else for the span's last clip."""
        end = min(span.end, video.last)
        early = late = min(instant, end)
        while True:
            late = min(late + length, end)
            times = span.cut(_around(video, early, late))
            fitting, first = self._fitting(times), int(_nearest(times, instant))
            # After a pause, a clip by rate would seem to fit into the one frame that is known so far.
            is_known = self.fps is None or times[first] + (self.frames - 1) / self.fps <= times[-1]
            if (fitting > 0 or early <= span.start) if late >= end else (first < fitting and is_known):
                return times
            early = max(early - length, span.start) if late >= end else early
            length *= 2

    def _from(self, times: Times, first: int) -> Choice:
        if first >= self._fitting(times) and not self.pad:
            raise DataError(
                f"The video, with its last frame at {times[-1]:.3f} s, ends before the clip does. "
                "Pass pad=True to repeat the last."
            )
        steps, start = np.arange(self.frames), float(times[first])
        if self.fps is not None:
            return Choice(times[_nearest(times, start + steps / self.fps)], start, self.frames / self.fps)
        covered = times[first : first + self.frames * self.stride + 1]
        pace = _pace(covered if len(covered) > 1 else times[-2:])
        chosen = times[np.minimum(first + steps * self.stride, len(times) - 1)]
        return Choice(chosen, start, self.frames * self.stride * pace)


def evenly(video: Video, span: Span, frames: int, seed: int | None) -> Choice:
    """A frame from each of `frames` equal parts: its middle one, or with a seed any."""
    span.check(video)
    # The parts run from the span's first frame until its last is over, so that every frame has its full share.
    edges = [min(edge, video.last) for edge in span]
    known = video.times([(edge - _rounding(edge), edge) for edge in edges])
    first, last = span.cut(known)[[0, -1]].tolist()
    over = float(known[known > last][0]) if last < known[-1] else last + _pace(known[-2:])
    end = min(over, span.end + max(first - span.start, 0))
    steps = np.arange(frames)
    shares = (steps + (0.5 if seed is None else uniform(spread(derive(seed), steps)))) / frames
    instants = first + shares * (end - first)
    times = span.cut(video.times([(instant, instant) for instant in instants.tolist()]))
    if seed is None:  # A middle that falls where two frames meet takes the later one, however times were rounded.
        instants += [_slack(times, instant) for instant in instants.tolist()]
    seconds = max((span.end if math.isfinite(span.end) else end) - span.start, 0)
    return _with_length(video, Choice(times[_showing(times, instants)], span.start, seconds, span.end), 1)


def nearest_to(video: Video, wanted: Sequence[float], tolerance: float | None) -> Choice:
    """The frame nearest to each instant."""
    instants = np.array(wanted, np.float64)
    times = video.times([(max(instant, 0), max(instant, 0)) for instant in sorted(set(wanted))])
    chosen = times[_nearest(times, instants)]
    if tolerance is not None:
        misses = np.abs(chosen - instants) - _FLOAT32 * instants * (instants.astype(np.float32) == instants)
        worst = int(misses.argmax())
        if misses[worst] > tolerance:
            raise DataError(
                f"No frame is within {tolerance} s of {instants[worst]:.4f} s: the nearest is at "
                f"{chosen[worst]:.4f} s. Check that the times belong to this video, or pass a larger tolerance."
            )
    elif instants.min() < -_ROUNDING:
        raise DataError(f"A frame is wanted at {instants.min():.3f} s, but times count from the first frame, at 0.")
    elif instants.max() > times[-1]:
        _check_reached(video, float(instants.max()), "A frame is wanted at")
    seconds = float(np.ptp(instants)) + _pace(np.unique(instants))
    return _with_length(video, Choice(chosen, float(chosen.min()), seconds), 1)


def _with_length(video: Video, choice: Choice, frames: int) -> Choice:
    """One frame alone tells no length. Then the sound lasts as long as `frames` of the frames near it."""
    if choice.seconds:
        return choice
    return choice._replace(seconds=frames * _pace(_around(video, choice.times[0], choice.times[0])))


def _check_reached(video: Video, instant: float, what: str) -> None:
    """The last frame is taken to show for as long as the one before it."""
    if instant > video.last + _pace(_around(video, video.last, video.last)[-2:]) + _ROUNDING:
        raise DataError(f"{what} {instant:.3f} s, but the last frame is at {video.last:.3f} s.")


def _around(video: Video, start: float, end: float) -> Times:
    """The frames between two instants and one more on each side. `Video.times` may give others, with gaps."""
    start -= _rounding(start)
    times = video.times([(start, end)])
    return times[max(int(np.searchsorted(times, start)) - 1, 0) : int(np.searchsorted(times, end, "right")) + 1]


def _rounding(instant: float) -> float:
    return _ROUNDING + _FLOAT32 * instant


def _slack(times: Times, instant: float) -> float:
    """How far from `instant` a frame may be and still be meant: as far as rounding goes, but well short of the next."""
    near = int(np.searchsorted(times, instant))
    return min(_rounding(instant), _pace(times[max(near - 2, 0) : near + 2]) / 4)


def _showing(times: Times, instants: Times | float) -> NDArray[np.intp]:
    return np.asarray(np.maximum(np.searchsorted(times, instants, "right") - 1, 0))


def _nearest(times: Times, instants: Times | float) -> NDArray[np.intp]:
    return np.asarray(np.searchsorted((times[1:] + times[:-1]) / 2, instants))


def _pace(times: Times) -> float:
    """The mean time from one frame to the next."""
    return float(times[-1] - times[0]) / max(len(times) - 1, 1)


def _end(times: Times) -> float:
    """Up to here, an instant is nearest to one of these frames."""
    return float(times[-1]) + _pace(times[-2:]) / 2 + 1e-6
