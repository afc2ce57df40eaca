"""What runs in a contender's process: building its loader, and checking or timing whole passes."""

from __future__ import annotations

import atexit
import gc
import importlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.contenders import AUGMENTED, Contender, Job
from benchmarks.data.dataset import Dataset
from benchmarks.harness import checks


class _Current:
    """The loader of this process, which lives from one call to the next."""

    contender: Contender
    job: Job
    loader: Any = None
    first_pass: Iterator[Any] = iter(())


def _module(contender: Contender) -> Any:
    return importlib.import_module(f"benchmarks.contenders.{contender.module}")


@atexit.register
def _drop() -> None:
    _Current.loader, _Current.first_pass = None, iter(())
    gc.collect()


def _build() -> None:
    _Current.loader = getattr(_module(_Current.contender), _Current.job.recipe)(_Current.job)


def _pass() -> Iterable[Any]:
    return islice(_Current.loader, _Current.job.take) if _Current.job.take else iter(_Current.loader)


def convert(contender: Contender, dataset: Dataset, folder: Path) -> None:
    _module(contender).convert(dataset, folder)


def load(contender: Contender, job: Job) -> None:
    """Import what the job needs."""
    _module(contender)
    if job.recipe in ("own_map", "floats", *AUGMENTED):
        importlib.import_module("benchmarks.contenders.transforms")
    if job.recipe == "deit":
        importlib.import_module("timm.data")


def begin(contender: Contender, job: Job) -> float:
    """Build the loader and take its first item. Returns the seconds for both, without the imports."""
    _drop()
    load(contender, job)
    _Current.contender, _Current.job = contender, job
    start = perf_counter()
    _build()
    items = iter(_pass())
    first = next(items)
    seconds = perf_counter() - start
    _Current.first_pass = chain(iter([first]), items)
    return seconds


def check() -> dict[int, Any]:
    """Finish and check the pass that `begin` began. Returns what is to be compared with Pillow's work."""
    if _Current.contender.role == "limit":
        _count(_Current.first_pass)
    elif _Current.job.recipe == "raw":
        checks.raw_samples(_Current.first_pass, _Current.job)
    else:
        return checks.batches(_Current.first_pass, _Current.job)
    return {}


def read_cards() -> Any:
    """Finish the pass that `begin` began, over calibration cards."""
    return checks.read_cards(_Current.first_pass)


def _count(items: Iterable[Any]) -> int:
    """Consume a pass, see that it was whole, and return its samples."""
    job = _Current.job
    samples = expected = job.take or job.dataset.count
    if _Current.contender.role == "limit":
        found, expected = sum(items), job.dataset.nbytes if job.recipe == "raw" else samples
    elif job.recipe == "raw":
        found = sum(1 for _ in items)
    else:
        found = sum(len(batch[-1]) for batch in items)
    if found != expected:
        raise checks.WrongOutput(f"a pass gave {found}, not {expected}")
    return samples


def rate(seconds: float, cold: bool = False) -> float:
    """Samples a second over whole passes, as many as last `seconds`. If `cold`, each builds a new loader."""
    samples, elapsed = 0, 0.0
    while not samples or elapsed < seconds:
        if cold:
            _drop()
        start = perf_counter()
        if cold:
            _build()
        samples += _count(_pass())
        elapsed += perf_counter() - start
    return samples / elapsed


def arrivals(passes: int) -> list[list[float]]:
    """When each item came, pass by pass, starting with the pass that `begin` began."""
    first = [perf_counter() for _ in _Current.first_pass]
    return [first] + [[perf_counter() for _ in _pass()] for _ in range(passes - 1)]
