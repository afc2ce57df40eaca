"""The base of stages, and where this process stands among ranks and workers. WebDataset fixes the file's name."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Any

from torch.utils.data import get_worker_info

from shardline.stages.ranks import SplitByRank

enforce_security = False
"""Setting it has the effect of `WDS_SECURE=1`."""


class PipelineStage:
    """A stage with state. Define `run(source)`, which returns an iterator."""

    def run(self, source: Any) -> Iterable[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define run(source).")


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
