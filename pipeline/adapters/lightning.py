"""Lightning tells the epoch to samplers alone, starts to read before it does, and may hold a batch back."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any, ClassVar, cast
from weakref import ref

from torch.utils.data import get_worker_info

from shardline.adapters.base import Adapter, Callers, check_batches_fit_length, forget_other_epoch, held
from shardline.engine.ordering.dealing import share
from shardline.engine.progress import Progress
from shardline.sources.errors import StateError, UsageError


class Lightning(Adapter):
    packages = ("lightning.pytorch", "pytorch_lightning")
    relies_on: ClassVar = {
        "loops.fetchers": ["_DataFetcher.__iter__", "_DataFetcher.reset", "_PrefetchDataFetcher"],
        "loops.fit_loop": [
            f"_FitLoop.{name}" for name in ("setup_data", "on_advance_start", "_load_combined_loader_states")
        ],
    }
    needs_loader = False

    def iterate(self, progress: Progress) -> Iterator[Any] | None:
        fetcher = self.caller("loops.fetchers", "__iter__")
        if fetcher is None or get_worker_info() is not None or progress in held:
            return None
        batch_size = getattr(self.callers.loader, "batch_size", None)
        del self.callers  # The pass outlives this call, and must not keep the callers' frames alive.
        return self._fetched(progress, ref(fetcher), batch_size)

    def _fetched(self, progress: Progress, fetcher: ref[Any], batch_size: int | None) -> Iterator[Any]:
        """A pass that decides at its first item, since Lightning looks for a length only after `iter()`."""
        with self.relying():
            prefetches = _prefetches(fetcher())
        if prefetches and batch_size is not None:
            held[progress] = "Lightning, over a DataLoader without a length,"
        if not prefetches or batch_size is not None:
            yield from progress.iterate()
            return
        with closing(cast("Generator[Any, None, None]", progress.iterate())) as items:
            before = progress.next_start(progress.driver)
            for item in items:
                held[progress] = before
                yield item
                before = progress.state()
        held.pop(progress, None)

    def before_length(self, progress: Progress) -> None:
        """When workers do the reading, `len()` is all that Lightning asks of the training process."""
        if (loop := self.caller("loops.fit_loop", "setup_data")) is None:
            return
        if progress.loaded is None:
            progress.set_epoch(loop.epoch_progress.current.processed)
        if (loader := self.callers.loader) is not None:
            # For an iterable, a DataLoader's sampler is an idle placeholder.
            stateful, direct = hasattr(loader, "state_dict"), not loader.num_workers
            loader.sampler.set_epoch = partial(_set_through_loader, self.package, progress, stateful, direct)

    def check_length(self, length: int, total: int | None, ranks: int) -> None:
        loader = self.callers.loader
        if self.caller("loops.fit_loop", "setup_data") is not None and loader is not None and total is not None:
            rounding = math.floor if loader.drop_last else math.ceil
            most, least = (rounding(share(total, rank, ranks) / (loader.batch_size or 1)) for rank in (0, ranks - 1))
            if most != least:
                raise UsageError(
                    f"The DataLoader makes {most} batches on some ranks and {least} on others, which hangs DDP. Batch "
                    "in the pipeline, with .batched(n), which gives equal steps, and pass batch_size=None."
                )
        if self.caller("loops.fetchers", "reset") is not None:
            check_batches_fit_length(loader, length)

    def set_epoch(self, progress: Progress, epoch: int) -> bool:
        """A resumed fit keeps the iterator that it made before it knew its epoch. Replace one that starts amiss."""
        if (loop := self.caller("loops.fit_loop", "on_advance_start")) is None:
            return False
        inside, amiss = _resumes_inside_epoch(loop), False
        if inside and loop._combined_loader_states_to_load:
            # `trainer.estimated_stepping_batches` sets the data up early, and Lightning then forgets its state.
            loop._load_combined_loader_states()
            amiss = True
        elif not inside and (loop.restarting or getattr(loop, "is_resuming", False)):
            # With max_steps, it keeps the finished epoch's count of batches too, and would end this one after a step.
            if not getattr(loop.epoch_loop, "restarted_on_train_batch_end", False):
                loop.epoch_loop.batch_progress.reset_on_run()
            amiss = True
        if progress.loaded and len(loop._combined_loader.flattened) > 1:
            # The shorter of several pipelines is cycled, and so runs ahead of Lightning's epoch until the next begins.
            if inside:
                epoch = max(epoch, progress.loaded.epoch)
            else:
                progress.loaded = None
        progress.set_epoch(epoch)
        if amiss:
            iter(loop._data_fetcher)
        return True


def _prefetches(fetcher: Any) -> bool:
    """Whether Lightning holds one batch more than it has trained on, as it does where it knows no length."""
    prefetching = any(kind.__name__ == "_PrefetchDataFetcher" for kind in type(fetcher).__mro__)
    return prefetching and bool(fetcher.prefetch_batches and fetcher.length is None)


def _resumes_inside_epoch(loop: Any) -> bool:
    epochs = loop.epoch_progress.current
    begun = epochs.started > epochs.processed and loop.epoch_loop.batch_progress.current.processed
    return bool(loop.restarting and begun)


def _set_through_loader(package: str, progress: Progress, stateful: bool, direct: bool, epoch: int) -> None:
    """`set_epoch` of the sampler of a DataLoader that Lightning was given."""
    adapter = Lightning(package, Callers())
    with adapter.relying():
        loop = adapter.caller("loops.fit_loop", "on_advance_start")
        if loop is not None and _resumes_inside_epoch(loop) and not loop.epoch_loop.batch_progress.is_last_batch:
            plain = not stateful and progress.loaded is None
            if plain or (not direct and _prefetches(loop._data_fetcher)):
                why = (
                    "a plain DataLoader saved no position" if plain else "without a length it had read one batch ahead"
                )
                raise StateError(
                    f"Lightning is resuming in the middle of epoch {epoch}, but {why}, so samples would be lost. "
                    "Resume from the end of an epoch, and from now on give Lightning the pipeline itself, with "
                    ".parallel() in place of the workers."
                )
        forget_other_epoch(progress, epoch)
        if not adapter.set_epoch(progress, epoch):
            progress.set_epoch(epoch)
