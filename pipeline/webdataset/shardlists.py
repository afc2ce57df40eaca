"""Sources of `{"url": ...}`, and the stages that divide them among ranks and workers."""

from __future__ import annotations

import os
import random
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from shardline.adapters.hooks import accelerate_divides
from shardline.sources.errors import UsageError
from shardline.sources.extras import require
from shardline.sources.storage import Storage
from shardline.webdataset.currying import pipelinefilter
from shardline.webdataset.directory import DirectoryShardList as DirectoryShardList
from shardline.webdataset.directory import check_pid_is_running as check_pid_is_running
from shardline.webdataset.directory import get_pid_from_filename as get_pid_from_filename
from shardline.webdataset.directory import without_last_extension as without_last_extension
from shardline.webdataset.errors import also
from shardline.webdataset.utils import make_seed, pytorch_worker_info, pytorch_worker_seed

Shard = dict[str, Any]
_MOST_NESTING = 10  # of variables whose values name variables

default_rng = random.Random()
"""Seeds each new `MultiShardSample`."""


def envlookup(m: re.Match[str]) -> str:
    """The variable `WDS_NAME`, for a match whose first group is `NAME`."""
    if (name := f"WDS_{m[1]}") not in os.environ:
        raise also(UsageError(f"A URL holds {m[0]}, but the environment variable {name} is not set."), AssertionError)
    return os.environ[name]


def envsubst(s: str) -> str:
    """Replace each `${NAME}` by the variable `WDS_NAME`."""
    return re.sub(r"\$\{(\w+)\}", envlookup, s)


def expand_urls(urls: Any) -> list[str]:
    """Expand braces, "::" and `${NAME}` (the variable `WDS_NAME`) in a string. A list is taken as it is."""
    if not isinstance(urls, str | os.PathLike):
        return [os.fspath(url) for url in urls]
    text = os.fspath(urls)
    for _ in range(_MOST_NESTING):
        text = envsubst(text)
    with Storage() as storage:
        # Every name ends in "", so none is asked whether it is a folder.
        return storage.expand(text, ("",))


def expand_source(source: Any, max_urls: int = 1_000_000_000) -> list[str]:
    """`expand_urls`, but of an iterable that is no list, and so may be endless, only the first `max_urls`."""
    return expand_urls(source if isinstance(source, str | os.PathLike | list) else islice(source, max_urls))


def split_by_node(src: Iterable[Any], group: Any = None) -> Iterator[Any]:
    """Keep every n-th item, where n is the world size."""
    rank, world_size, _, _ = pytorch_worker_info(group)
    if world_size > 1 and accelerate_divides():
        raise UsageError(
            f"split_by_node gives each of {world_size} ranks its share, and Accelerate's DataLoader divides a share "
            f"again, so only 1 sample in {world_size} would arrive. Do not prepare the DataLoader, or use "
            "wds.WebLoader, which Accelerate leaves alone. Or let Accelerate do the dividing, with nodesplitter=None."
        )
    yield from islice(src, rank, None, world_size)


def split_by_worker(src: Iterable[Any]) -> Iterator[Any]:
    """Keep every n-th item, where n is the number of DataLoader workers."""
    _, _, worker, workers = pytorch_worker_info()
    yield from islice(src, worker, None, workers)


def single_node_only(src: Iterable[Any], group: Any = None) -> Iterator[Any]:
    """Refuse to run on several ranks, each of which would read everything."""
    if pytorch_worker_info(group)[1] > 1:
        raise UsageError("There are several ranks. Pass nodesplitter=wds.split_by_node, or resampled=True.")
    yield from src


def non_empty(src: Iterable[Any]) -> Iterator[Any]:
    """Raise if nothing passes."""
    items = iter(src)
    try:
        yield next(items)
    except StopIteration:
        raise UsageError("This reader got nothing. Are there fewer shards than ranks times workers?") from None
    yield from items


def resampled_(src: Iterable[Any], n: int = sys.maxsize) -> Iterator[Any]:
    """Draw `n` of the source's items, with replacement."""
    items, rng = list(non_empty(src)), random.Random()
    for _ in range(n):
        yield rng.choice(items)


resampled = pipelinefilter(resampled_)


class SimpleShardList(IterableDataset[Shard]):
    """Each URL once: in order, or in the one order that `seed` fixes."""

    def __init__(self, urls: Any, seed: int | bool | None = None) -> None:
        self.urls = expand_urls(urls)
        if not self.urls:
            raise also(UsageError("The list of shards is empty. Did a glob match nothing?"), IndexError)
        self.seed = random.Random().getrandbits(32) if seed is True else seed

    def __len__(self) -> int:
        return len(self.urls)

    def __iter__(self) -> Iterator[Shard]:
        urls = list(self.urls)
        if self.seed is not None:
            random.Random(self.seed).shuffle(urls)
        return ({"url": url} for url in urls)


class ResampledShards(IterableDataset[Shard]):
    """`nshards` URLs, drawn with replacement. If `deterministic`, the worker, the pass and `seed` fix them."""

    def __init__(
        self,
        urls: Any,
        nshards: int = sys.maxsize,
        worker_seed: Callable[[], int] | None = None,
        deterministic: bool = False,
        *,
        seed: int | None = None,
        max_urls: int = 1_000_000,
        empty_check: bool = True,
    ) -> None:
        self.urls = expand_urls(urls)
        if empty_check and not self.urls:
            raise UsageError("There are no shards to draw from.")
        self.nshards, self.worker_seed = nshards, worker_seed or pytorch_worker_seed
        self.deterministic, self.seed, self.epoch = deterministic, seed, -1

    def __iter__(self) -> Iterator[Shard]:
        self.epoch += 1
        parts = (self.worker_seed(), self.epoch, *(() if self.seed is None else (self.seed,)))
        rng = random.Random(make_seed(*parts) if self.deterministic else None)
        for _ in range(self.nshards if self.urls else 0):
            yield {"url": rng.choice(self.urls)}


ResampledShardList = ResampledShards


def expand(s: str) -> str:
    """Expand environment variables and "~"."""
    return os.path.expanduser(os.path.expandvars(s))


@dataclass
class MSSource:
    """A dataset of a `MultiShardSample`, which draws `resample` of its URLs, or chooses `perepoch`, or takes all."""

    name: str = ""
    perepoch: int = -1
    resample: int = False
    urls: list[str] = field(default_factory=list)


class MultiShardSample(IterableDataset[Shard]):
    """Shuffled shards from the `datasets` of a YAML file or a dict.

    Each has `shards`, and may have one of `buckets`, and `choose` (without replacement) or `resample` (with).
    """

    def __init__(self, fname: Any) -> None:
        self.parse_spec(fname)

    def parse_spec(self, fname: Any) -> None:
        """Take the datasets from a specification, in place of any earlier ones."""
        spec = fname if isinstance(fname, dict) else require("yaml", "config").safe_load(Path(fname).read_bytes())
        if not isinstance(spec, dict) or "datasets" not in spec or spec.keys() - {"prefix", "datasets", "buckets"}:
            raise UsageError("A shard specification has `datasets`, and may have `prefix` and `buckets`.")
        self.sources = [self._source(spec, dataset) for dataset in spec["datasets"]]
        self.rng = random.Random(default_rng.getrandbits(64))

    @staticmethod
    def _source(spec: dict[str, Any], dataset: dict[str, Any]) -> MSSource:
        if "shards" not in dataset or dataset.keys() - {"name", "shards", "buckets", "choose", "resample"}:
            raise UsageError(f"A dataset has shards, and may have name, buckets, choose, resample: not {[*dataset]}.")
        buckets, shards = dataset.get("buckets", spec.get("buckets")) or "", dataset["shards"]
        if not isinstance(buckets, str) and len(buckets) > 1:
            raise UsageError("A dataset takes one bucket. List it once for each.")
        folder = expand(buckets if isinstance(buckets, str) else buckets[0])
        urls = [
            expand(spec.get("prefix", "")) + os.path.join(folder, url)
            for pattern in ([shards] if isinstance(shards, str) else shards)
            for url in expand_urls(expand(pattern))
        ]
        choose, resample = dataset.get("choose", -1), dataset.get("resample", -1)
        if choose > len(urls) or (choose > 0 and resample > 0):
            raise UsageError(f"Give choose (at most {len(urls)}, the number of shards) or resample, but not both.")
        return MSSource(dataset.get("name", "@" + folder), choose, resample, urls)

    def set_epoch(self, seed: int) -> None:
        """Seed the choice. All ranks need the same seed to divide one list."""
        self.rng = random.Random(seed)

    def get_shards_for_epoch(self) -> list[str]:
        """Make the next choice."""
        chosen: list[str] = []
        for source in self.sources:
            urls = list(source.urls)
            if source.resample > 0:
                urls = self.rng.choices(urls, k=source.resample)
            elif source.perepoch > 0:
                self.rng.shuffle(urls)
                del urls[source.perepoch :]
            chosen += urls
        self.rng.shuffle(chosen)
        return chosen

    def __iter__(self) -> Iterator[Shard]:
        return ({"url": url} for url in self.get_shards_for_epoch())


def shardspec(spec: str) -> IterableDataset[Shard]:
    """The shards of a YAML specification or of a pattern."""
    return MultiShardSample(spec) if spec.endswith((".yaml", ".yml")) else SimpleShardList(spec)
