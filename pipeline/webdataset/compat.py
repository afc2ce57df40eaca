"""`WebDataset`, `WebLoader` and their chained methods."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from shardline.webdataset import filters, shardlists
from shardline.webdataset.cache import cached_tarfile_to_samples, pipe_cleaner
from shardline.webdataset.filters import default_collation_fn
from shardline.webdataset.handlers import Handler, reraise_exception
from shardline.webdataset.pipeline import DataPipeline
from shardline.webdataset.tariterators import tarfile_to_samples

F = TypeVar("F", bound="FluidInterface")


class FluidInterface:
    """Methods that return a copy with the filter of the same name added. The class must have `compose`."""

    def _then(self: F, stage: Any) -> F:
        longer: F = self.compose(stage)  # type: ignore[attr-defined]
        return longer

    def batched(self: F, batchsize: int, collation_fn: Any = default_collation_fn, partial: bool = True) -> F:
        return self._then(filters.batched(batchsize, collation_fn, partial))

    def listed(self: F, batchsize: int, partial: bool = True) -> F:
        return self.batched(batchsize, None, partial)

    def shuffle(self: F, size: int, **kw: Any) -> F:
        return self._then(filters.shuffle(size, **kw)) if size >= 1 else self

    def mcached(self: F) -> F:
        return self._then(filters.Cached())

    def lmdb_cached(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.LMDBCached(*args, **kw))

    def decode(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.decode(*args, **kw))

    def extract_keys(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.extract_keys(*args, **kw))

    def log_keys(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.log_keys(*args, **kw))

    def map(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.map(*args, **kw))

    def map_dict(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.map_dict(*args, **kw))

    def map_tuple(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.map_tuple(*args, **kw))

    def rename(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.rename(*args, **kw))

    def rename_keys(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.rename_keys(*args, **kw))

    def rsample(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.rsample(*args, **kw))

    def select(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.select(*args, **kw))

    def slice(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.slice(*args, **kw))

    def to_tuple(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.to_tuple(*args, **kw))

    def unbatched(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.unbatched(*args, **kw))

    def unlisted(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.unlisted(*args, **kw))

    def xdecode(self: F, *args: Any, **kw: Any) -> F:
        return self._then(filters.xdecode(*args, **kw))


def check_empty(source: Iterable[Any]) -> Iterator[Any]:
    """Raise if nothing passes."""
    return shardlists.non_empty(source)


def _is_specification(urls: Any) -> bool:
    return isinstance(urls, dict) or (isinstance(urls, str) and urls.endswith((".yaml", ".yml")))


class WebDataset(DataPipeline, FluidInterface):
    """The samples of tar shards.

    Args:
        urls: A pattern, a list of URLs, a specification for `MultiShardSample`, or a dataset of `{"url": ...}`.
        handler: Decides on errors in reading.
        resampled: Draw shards with replacement, without end. Nothing is then split or shuffled.
        repeat: Has no effect. Call `.repeat()`.
        shardshuffle: The size of the buffer that shuffles a reader's shards; True for 100.
        cache_size: The most bytes in the cache.
        cache_dir: Where downloads are kept. `WDS_CACHE` and `WDS_CACHE_SIZE` override these two.
        url_to_name: Has no effect.
        detshuffle: Shuffle shards by `seed` and the number of the pass.
        nodesplitter: The stage that divides shards among ranks.
        select_files: Says from a member's name whether to read it.
        rename_files: Changes a member's name before all else.
        verbose: Has no effect.
        mode: "resampled" is the same as `resampled=True`.
        workersplitter: The stage that divides shards among DataLoader workers.
        empty_check: Raise if this reader gets no sample.
        seed: For the shard shuffle; by default `WDS_SEED`.
    """

    def __init__(
        self,
        urls: Any,
        handler: Handler = reraise_exception,
        resampled: bool = False,
        repeat: bool = False,
        shardshuffle: int | None = None,
        cache_size: float = -1,
        cache_dir: Any = None,
        url_to_name: Any = pipe_cleaner,
        detshuffle: bool = False,
        nodesplitter: Any = shardlists.single_node_only,
        select_files: Any = None,
        rename_files: Any = None,
        verbose: bool = False,
        *,
        mode: str | None = None,
        workersplitter: Any = shardlists.split_by_worker,
        empty_check: bool = False,
        seed: int | None = None,
    ) -> None:
        mode = "resampled" if resampled else mode
        args = SimpleNamespace(**locals())  # a subclass's versions of the two methods below may read any argument
        super().__init__()
        self.seed = int(os.environ["WDS_SEED"]) if seed is None and "WDS_SEED" in os.environ else seed
        self.update_cache_info(args)
        self.create_url_iterator(args)
        if not (isinstance(urls, IterableDataset) or _is_specification(urls) or args.mode == "resampled"):
            self.pipeline += DataPipeline(nodesplitter, workersplitter).pipeline  # which leaves None out
            if size := 100 if shardshuffle is True else shardshuffle:
                shuffle = filters.detshuffle if detshuffle else filters.shuffle
                self.append(shuffle(size) if self.seed is None else shuffle(size, seed=self.seed))
        options = {"handler": handler, "select_files": select_files, "rename_files": rename_files}
        if args.cache_dir is None or args.cache_size == 0:
            self.append(tarfile_to_samples(**options))
        else:
            self.append(cached_tarfile_to_samples(cache_dir=args.cache_dir, cache_size=args.cache_size, **options))
        if empty_check:
            self.append(check_empty)

    def update_cache_info(self, args: Any) -> None:
        """Let `WDS_CACHE` and `WDS_CACHE_SIZE` override the constructor's arguments, which are attributes of `args`."""
        args.cache_dir = os.environ.get("WDS_CACHE", args.cache_dir)
        args.cache_size = float(os.environ.get("WDS_CACHE_SIZE", args.cache_size))

    def create_url_iterator(self, args: Any) -> None:
        """Append the source of shards that `args.urls` and `args.mode` ask for."""
        if isinstance(args.urls, IterableDataset):
            self.append(args.urls)
        elif _is_specification(args.urls):
            self.append(shardlists.MultiShardSample(args.urls))
        elif args.mode == "resampled":
            self.append(shardlists.ResampledShards(args.urls))
        else:
            self.append(shardlists.SimpleShardList(args.urls))

    def __enter__(self) -> WebDataset:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class FluidWrapper(DataPipeline, FluidInterface):
    """Gives any iterable the chained methods."""

    def __init__(self, initial: Any) -> None:
        super().__init__([initial])


class WebLoader(DataPipeline, FluidInterface):
    """A `DataLoader`, with its arguments, that has the chained methods."""

    def __init__(self, *args: Any, **kw: Any) -> None:
        super().__init__(DataLoader(*args, **kw))
