"""What runs in a contender's process when clips of long files are timed.

A contender's module has `clips(job)`, which returns batches of (clips, the names of their files). A video's clip is
uint8 of shape (FRAMES, SIDE, SIDE, 3), and a sound's is float32 of shape (SECONDS * RATE,).
"""

from __future__ import annotations

import atexit
import gc
import importlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.contenders import SIDE
from benchmarks.data.utterances import RATE
from benchmarks.harness.checks import WrongOutput

FRAMES, STRIDE, SECONDS = 16, 2, 10
# Two bilinear scalers differ by less. Neighbouring frames differ by more, since the camera moves.
LEVELS = 3


@dataclass(frozen=True)
class ClipJob:
    """Random clips from each of `names`, which are all links to `file`.

    Attributes:
        base: The URL that serves the file's folder, if it is not read from disk.
        each: How many clips of a video come from one opening. More than one get an axis of their own.
        start: Seconds, in place of a random start.
    """

    file: Path
    base: str = ""
    batch: int = 8
    each: int = 1
    start: float | None = None
    names: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def is_video(self) -> bool:
        return self.file.suffix == ".mp4"

    @property
    def root(self) -> str:
        return self.base or str(self.file.parent)

    @property
    def shape(self) -> tuple[int, ...]:
        one = (FRAMES, SIDE, SIDE, 3) if self.is_video else (SECONDS * RATE,)
        return (self.batch, *[self.each] * (self.each > 1), *one)


class _Current:
    """The loader of this process, which lives from one call to the next."""

    job: ClipJob
    batches: Iterator[Any] = iter(())
    seen: set[str]


@atexit.register
def _drop() -> None:
    _Current.batches = iter(())
    gc.collect()


def begin(module: str, job: ClipJob) -> None:
    """Build the loader."""
    _drop()
    _Current.job, _Current.seen = job, set()
    _Current.batches = iter(importlib.import_module(f"benchmarks.contenders.{module}").clips(job))


def checked(batch: Any, job: ClipJob, seen: set[str]) -> Any:
    """The clips of a batch, if they have the right form and are from files that have not come before."""
    clips, names = batch
    if tuple(clips.shape) != job.shape or not str(clips.dtype).endswith("uint8" if job.is_video else "float32"):
        raise WrongOutput(f"a batch is {clips.dtype} {tuple(clips.shape)}, where {job.shape} was asked for")
    if len(set(names) - seen) != job.batch:
        raise WrongOutput("a file came twice")
    seen.update(names)
    return clips


def first(module: str, job: ClipJob) -> Any:
    """One clip, to compare."""
    begin(module, job)
    clip = checked(next(_Current.batches), job, set())[0].numpy().copy()
    _drop()
    return clip


def rate(batches: int) -> float:
    """Clips a second over the next batches."""
    job, start = _Current.job, perf_counter()
    for _ in range(batches):
        checked(next(_Current.batches), job, _Current.seen)
    return batches * job.batch * job.each / (perf_counter() - start)


def compare(ours: Any, theirs: Any) -> None:
    """Raise unless two loaders gave the same clip: the same samples, or each frame alike but for the scaler."""
    import numpy as np

    if ours.shape != theirs.shape:
        raise WrongOutput(f"the same clip has the shapes {ours.shape} and {theirs.shape}")
    difference = np.abs(ours.astype(np.float32) - theirs)
    worst, allowed = (difference.max(), 0) if ours.ndim == 1 else (difference.mean((1, 2, 3)).max(), LEVELS)
    if worst > allowed:
        raise WrongOutput(f"the same clip differs by {worst:.3g} between the loaders")
