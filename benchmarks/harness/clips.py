"""What runs in a contender's process when clips of long files are timed.

A contender's module has `clips(job)`, which returns a `Loader`. A video's clip is uint8 of shape
(FRAMES, SIDE, SIDE, 3), and a sound's is float32 of shape (SECONDS * RATE,).
"""

from __future__ import annotations

import atexit
import gc
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.contenders import SIDE
from benchmarks.data import recordings
from benchmarks.data.utterances import RATE
from benchmarks.harness.checks import WrongOutput

FRAMES, STRIDE, SECONDS = 16, 2, 10
# Two bilinear scalers differ by less. Neighbouring frames differ by more, since the camera moves.
LEVELS = 3

Loader = Callable[[list[str]], Iterator[Any]]
"""Makes one shuffled pass over the named files, in batches of (clips, names)."""


@dataclass(frozen=True)
class ClipJob:
    """Random clips of `file`, under its many names.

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
    loader: Loader | None = None
    used = 0  # No name comes twice in a process, so no loader gains by remembering a header.


@atexit.register
def _drop() -> None:
    _Current.loader = None
    gc.collect()


def begin(module: str, job: ClipJob) -> None:
    """Build the loader."""
    _drop()
    _Current.job, _Current.loader = job, importlib.import_module(f"benchmarks.contenders.{module}").clips(job)


def _pass(batches: int) -> Callable[[], Iterator[Any]]:
    """Make the names for a pass, and return what starts it."""
    job, seen = _Current.job, set[str]()
    names = recordings.names(job.file, _Current.used, batches * job.batch)
    _Current.used += len(names)
    return lambda: (checked(batch, job, seen) for batch in _Current.loader(names))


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
    (clips,) = _pass(1)()
    return clips[0].numpy().copy()


def rate(batches: int, take: int | None = None) -> float:
    """Clips a second over a whole pass of so many batches, or over the first `take` of them."""
    job, one_pass = _Current.job, _pass(batches)
    start = perf_counter()
    came = sum(1 for _ in islice(one_pass(), take))
    elapsed = perf_counter() - start
    if came != (take or batches):
        raise WrongOutput(f"a pass gave {came} batches, not {take or batches}")
    return came * job.batch * job.each / elapsed


def compare(ours: Any, theirs: Any) -> None:
    """Raise unless two loaders gave the same clip: the same samples, or each frame alike but for the scaler."""
    import numpy as np

    if ours.shape != theirs.shape:
        raise WrongOutput(f"the same clip has the shapes {ours.shape} and {theirs.shape}")
    difference = np.abs(ours.astype(np.float32) - theirs)
    worst, allowed = (difference.max(), 0) if ours.ndim == 1 else (difference.mean((1, 2, 3)).max(), LEVELS)
    if worst > allowed:
        raise WrongOutput(f"the same clip differs by {worst:.3g} between the loaders")
