"""The video decoders. `sl.video` checks their arguments and describes them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from shardline.sources.audio import Audio, Waveform
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.codecs.parameters import field_bound, field_seconds, unfilled
from shardline.sources.errors import DataError
from shardline.sources.hashing import derive
from shardline.sources.limits import Limits
from shardline.sources.media.choosing import Choice, Run, Span, evenly, nearest_to
from shardline.sources.media.display import Converter, Picture, Pixels
from shardline.sources.media.tracks import Video, advance, with_video
from shardline.sources.storage.lazy import Encoded

Bound = float | str | None
"""Seconds, the name of a field that holds them, or None for the video's own start or end."""


class Crop(Protocol):
    """An image decoder that can also crop pixels."""

    @property
    def is_random(self) -> bool: ...

    def of_pixels(self, pixels: Pixels, seed: int, limits: Limits) -> Pixels: ...


@dataclass(frozen=True)
class Frames(Decoder):
    stride: int
    size: tuple[int, int] | None

    def decode(self, data: bytes, seed: int, limits: Limits) -> Pixels:
        return with_video(data, limits, lambda video: self._stack(video, limits))

    def _stack(self, video: Video, limits: Limits) -> Pixels:
        images: list[Pixels] = []
        for image in _shown(itertools.islice(video.every_picture(), 0, None, self.stride), self.size, limits):
            images.append(image)
            limits.check("field_bytes", len(images) * image.nbytes, "The frames (sl.video.clip takes a few)")
        if not images:
            raise DataError("The video has no frames.")
        return np.stack(images, out=np.empty((len(images), *images[0].shape), np.uint8))


@dataclass(frozen=True, kw_only=True)
class _Chosen(Decoder):
    """Decodes the frames that a subclass chooses, and no more of the file than they need."""

    size: tuple[int, int] | None
    crop: Crop | None
    times: bool
    audio: Waveform | None

    @property
    def reads_ranges(self) -> bool:
        return True

    @property
    def is_random(self) -> bool:
        return self.crop is not None and self.crop.is_random

    @property
    def _has_axis_of_clips(self) -> bool:
        return False

    def _choose(self, video: Video, seed: int) -> list[Choice]:
        raise NotImplementedError

    def decode(self, data: Encoded, seed: int, limits: Limits) -> Any:
        def job(video: Video) -> tuple[list[Choice], Pixels, float]:
            choices = self._choose(video, seed)
            return choices, self._stack(video, choices, seed, limits), video.origin

        choices, frames, origin = with_video(data, limits, job)
        part = slice(None) if self._has_axis_of_clips else 0
        if not self.times and self.audio is None:
            return frames[part]
        value: dict[str, Any] = {"frames": frames[part]}
        if self.times:
            value["times"] = np.stack([choice.times for choice in choices])[part]
        if self.audio is not None:
            samples, rate = _sounds(self.audio, data, choices, origin + advance(data, limits), limits)
            value["audio"] = Audio(samples[part], rate)
        return value

    def _stack(self, video: Video, choices: list[Choice], seed: int, limits: Limits) -> Pixels:
        """(clips, frames, height, width, 3). A frame is decoded once, however often it was chosen."""
        places: dict[float, list[tuple[int, int]]] = {}
        for number, choice in enumerate(choices):
            for step, time in enumerate(choice.times.tolist()):
                places.setdefault(time, []).append((number, step))
        wanted, shape = sorted(places), (len(choices), len(choices[0].times))
        seeds = [derive(seed, "crop", number) for number in range(len(choices))]
        stack = None
        for time, whole in zip(wanted, _shown(video.pictures(wanted), self.size, limits), strict=True):
            for number, step in places[time]:
                image = whole if self.crop is None else self.crop.of_pixels(whole, seeds[number], limits)
                if stack is None:
                    limits.check("field_bytes", math.prod(shape) * image.nbytes, "The chosen frames")
                    stack = np.empty((*shape, *image.shape), np.uint8)
                stack[number, step] = image
        assert stack is not None
        return stack


@dataclass(frozen=True, kw_only=True)
class _InSpan(_Chosen):
    """Chooses among the frames of a span, whose bounds may come from the sample."""

    within: tuple[Bound, Bound]

    @property
    def reads_fields(self) -> bool:
        return any(isinstance(bound, str) for bound in self.within)

    def given(self, sample: Mapping[str, Any]) -> Decoder:
        return replace(self, within=_filled(self.within, sample))


@dataclass(frozen=True)
class Clip(_InSpan):
    frames: int
    stride: int
    fps: float | None
    start: str | float
    pad: bool
    clips: int | None

    @property
    def is_random(self) -> bool:
        return self.start == "random" or super().is_random

    @property
    def _has_axis_of_clips(self) -> bool:
        return self.clips is not None

    def _choose(self, video: Video, seed: int) -> list[Choice]:
        run = Run(self.frames, self.stride, self.fps, self.start, self.pad)
        return run.choose(video, _span(self.within), self.clips or 1, seed)


@dataclass(frozen=True)
class Spread(_InSpan):
    frames: int
    random: bool

    @property
    def is_random(self) -> bool:
        return self.random or super().is_random

    def _choose(self, video: Video, seed: int) -> list[Choice]:
        return [evenly(video, _span(self.within), self.frames, seed if self.random else None)]


@dataclass(frozen=True)
class At(_Chosen):
    seconds: tuple[float, ...] | str
    tolerance: float | None

    @property
    def reads_fields(self) -> bool:
        return isinstance(self.seconds, str)

    def given(self, sample: Mapping[str, Any]) -> Decoder:
        if not isinstance(self.seconds, str):
            return self
        return replace(self, seconds=tuple(np.atleast_1d(field_seconds(sample, self.seconds, 1)).tolist()))

    def _choose(self, video: Video, seed: int) -> list[Choice]:
        if isinstance(self.seconds, str):
            raise unfilled(self.seconds)
        return [nearest_to(video, self.seconds, self.tolerance)]


def _sounds(audio: Waveform, data: Encoded, choices: list[Choice], origin: float, limits: Limits) -> Audio:
    """The sound of each choice, along a new first axis."""
    seconds = max(choice.seconds for choice in choices)  # One length, so that they stack.
    if not seconds and audio.seconds is None:
        raise DataError("A video of one frame does not tell how long its sound lasts. Give the waveform seconds=.")
    sounds = [audio.between(data, origin + choice.start, seconds, limits) for choice in choices]
    stack, rate = np.stack([sound.samples for sound in sounds]), sounds[0].sample_rate
    for samples, choice in zip(stack, choices):
        samples[..., round(min((choice.end - choice.start) * rate, samples.shape[-1])) :] = 0
    return Audio(stack, rate)


def _filled(within: tuple[Bound, Bound], sample: Mapping[str, Any]) -> tuple[Bound, Bound]:
    start, end = (field_bound(sample, bound) if isinstance(bound, str) else bound for bound in within)
    if (start or 0) < 0 or (end is not None and end <= (start or 0)):
        raise DataError(f"within={within!r} is from {start} to {end} s here. It must start from 0 up, and end later.")
    return start, end


def _span(within: tuple[Bound, Bound]) -> Span:
    start, end = within
    if isinstance(start, str) or isinstance(end, str):
        raise unfilled(start if isinstance(start, str) else str(end))
    return Span(start or 0.0, math.inf if end is None else end)


def _shown(pictures: Iterable[Picture], size: tuple[int, int] | None, limits: Limits) -> Iterator[Pixels]:
    converter, shape = Converter(), None
    for picture in pictures:
        limits.check("image_pixels", picture.frame.width * picture.frame.height, "A frame's pixels")
        image = converter.show(picture, size, limits)
        if image.shape != (shape := shape or image.shape):
            raise DataError("The video changes its size midway. Pass size= to scale all frames alike.")
        yield image
