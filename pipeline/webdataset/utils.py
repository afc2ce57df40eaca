"""The base of stages, this process's place among ranks and workers, and small helpers. WebDataset fixes the name."""

from __future__ import annotations

import glob
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatch
from functools import partial, wraps
from itertools import count, islice
from typing import Any

import numpy as np
from braceexpand import braceexpand
from torch.utils.data import get_worker_info

from shardline.sources.errors import UsageError
from shardline.stages.ranks import SplitByRank

enforce_security = False
"""Setting it has the effect of `WDS_SECURE=1`."""


def secure() -> bool:
    """Whether `WDS_SECURE` forbids commands, rewriting and pickles."""
    return enforce_security or os.environ.get("WDS_SECURE", "0") not in ("", "0")


class PipelineStage:
    """A stage with state. Define `run(source)`, which returns an iterator."""

    def run(self, source: Any) -> Iterable[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define run(source).")

    def invoke(self, *args: Any, **kw: Any) -> Any:
        """Call `run`."""
        return self.run(*args, **kw)


def identity(x: Any) -> Any:
    """Return the argument."""
    return x


def cbor() -> Any:
    """The package that WebDataset uses for `.cbor` fields, or else its successor."""
    return importlib.import_module("cbor" if importlib.util.find_spec("cbor") else "cbor2")


def make_seed(*args: Any) -> int:
    """Fold the arguments into the 31-bit seed that WebDataset's orders depend on."""
    return sum(hash(part) * 31**power for power, part in enumerate(reversed(args))) % (1 << 31)


def pytorch_worker_info(group: Any = None) -> tuple[int, int, int, int]:
    """The rank, the world size, the DataLoader worker's number and the number of workers."""
    rank, layout = SplitByRank(group=group).find()
    if "WORKER" in os.environ and "NUM_WORKERS" in os.environ:
        return rank, layout.world_size, int(os.environ["WORKER"]), int(os.environ["NUM_WORKERS"])
    worker = get_worker_info()
    return rank, layout.world_size, worker.id if worker else 0, worker.num_workers if worker else 1


def pytorch_worker_seed(group: Any = None) -> int:
    """A number that tells the workers of all ranks apart."""
    rank, _, worker, _ = pytorch_worker_info(group)
    return 1000 * rank + worker


def passes(one_pass: Callable[[], Iterable[Any]], most: int | None = None) -> Iterator[Any]:
    """Pass after pass. An empty one is the last, so that a source with nothing to give cannot spin."""
    for _ in count() if most is None else range(most):
        items = iter(one_pass())
        try:
            yield next(items)
        except StopIteration:
            return
        yield from items


def guess_batchsize(batch: Any) -> int:
    """The length of a batch's first column."""
    return len(batch[0])


def repeatedly(
    source: Iterable[Any],
    nepochs: int | None = None,
    nbatches: int | None = None,
    nsamples: int | None = None,
    batchsize: Callable[[Any], int] = guess_batchsize,
) -> Iterator[Any]:
    """The source again and again, until `nepochs` passes, `nbatches` items or `nsamples` samples are reached."""
    samples = 0
    for batch in islice(passes(source.__iter__, nepochs), nbatches):
        yield batch
        if nsamples is not None and (samples := samples + batchsize(batch)) >= nsamples:
            return


def repeatedly0(loader: Iterable[Any], nepochs: int = sys.maxsize, nbatches: int = sys.maxsize) -> Iterator[Any]:
    """`nepochs` passes, each of up to `nbatches` items."""
    return passes(lambda: islice(loader, nbatches), nepochs)


def is_iterable(obj: Any) -> bool:
    """Whether it can be iterated over, and is neither text nor bytes."""
    return isinstance(obj, Iterable) and not isinstance(obj, str | bytes)


def glob_with_braces(pattern: str) -> list[str]:
    """The paths that match a glob with braces."""
    return [path for plain in braceexpand(pattern) for path in glob.glob(plain)]


def fnmatch_with_braces(filename: str, pattern: str) -> bool:
    """Whether a name matches a glob with braces."""
    return any(fnmatch(filename, plain) for plain in braceexpand(pattern))


def compute_sample_weights(n_w_pairs: Iterable[tuple[float, float]]) -> Any:
    """Each dataset's size times its weight, as a fraction of the greatest such product."""
    products = np.array([size * weight for size, weight in n_w_pairs])
    return products / products.max()


def lookup_sym(sym: str, modules: Iterable[str]) -> Any:
    """`sym` from the first module that has it, or None. A name such as ".filters" is one of this package's."""
    found = (getattr(importlib.import_module(name, __package__), sym, None) for name in modules)
    return next((value for value in found if value is not None), None)


def safe_eval(s: str, expr: str = "{}") -> Any:
    """Refuse to run text as code."""
    raise UsageError("Text is never run as code. Use ast.literal_eval for a value, or lookup_sym for a name.")


class ObsoleteException(Exception):
    """A function that is marked `obsolete` was called."""


def _marked(complain: Callable[[str], None], reason: str | None, func: Callable[..., Any]) -> Any:
    @wraps(func)
    def call(*args: Any, **kw: Any) -> Any:
        complain(f"{func.__name__} ({reason})" if reason else func.__name__)
        return func(*args, **kw)

    return call


def _warn(name: str) -> None:
    warnings.warn(f"{name} is deprecated.", DeprecationWarning, stacklevel=3)


def _refuse(name: str) -> None:
    if os.environ.get("ALLOW_OBSOLETE", "0") in ("", "0"):
        raise ObsoleteException(f"{name} is obsolete. Set ALLOW_OBSOLETE=1 to call it anyway.")


def deprecated(arg: Any = None) -> Any:
    """A decorator, bare or with a reason, that makes a function warn."""
    return _marked(_warn, None, arg) if callable(arg) else partial(_marked, _warn, arg)


def obsolete(func: Any = None, *, reason: str | None = None) -> Any:
    """A decorator, bare or with a reason, that makes a function raise unless `ALLOW_OBSOLETE=1`."""
    return partial(_marked, _refuse, reason) if func is None else _marked(_refuse, reason, func)
