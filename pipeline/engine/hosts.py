"""What a pipeline does about the training framework that is pulling it.

Frameworks split an iterable a second time, read ahead of the training step, stop at `len()` and resume
without a word to the dataset. None of them tells the dataset, so the call stack is the only witness.
Nothing here imports a framework, and nothing runs per item unless one that reads ahead was found.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from types import FrameType
from typing import Any, cast
from weakref import WeakKeyDictionary, ref

from torch.utils.data import get_worker_info

from shardline.engine.progress import Progress
from shardline.engine.state import State
from shardline.sources.errors import StateError, UsageError
from shardline.stages.planning.dealing import share

# (module, function), and the role of that function's `self`.
_CALLERS = {
    ("accelerate.data_loader", "__iter__"): "accelerate",
    ("ray.train.torch.train_loop_utils", "__iter__"): "ray",
    ("torch.utils.data.dataloader", "__len__"): "loader",
    ("torchdata.stateful_dataloader.stateful_dataloader", "__iter__"): "loader",
    ("torch.utils.data.dataloader", "__iter__"): "loader",
    ("transformers.trainer", "set_initial_training_values"): "stops at len",
    **{
        (f"{package}.loops.{module}", function): role
        for package in ("lightning.pytorch", "pytorch_lightning")
        for module, function, role in (
            ("fetchers", "__iter__", "fetcher"),
            ("fetchers", "reset", "stops at len"),
            ("fit_loop", "setup_data", "fit setup"),
            ("fit_loop", "on_advance_start", "epoch start"),
        )
    },
}
_USE_DIRECTLY = (
    "Leave out the DataLoader and iterate over the pipeline itself, with .batched(n), .parallel() and .to_device(). "
    "For transformers' Trainer, use sl.trainers.HFTrainer."
)

# While a host holds items that the training step has not had: the step's state, or why it is unknown.
_held: WeakKeyDictionary[Progress, State | str] = WeakKeyDictionary()


def iterate(progress: Progress) -> Iterator[Any]:
    """A new pass, made to suit the host that asks for it."""
    hosts = _hosts()
    if get_worker_info() is not None:
        # Only a `next()` may raise: a persistent worker that raises in iter() loses the message.
        return _refusing(progress) if _splits_again(progress, hosts) else progress.iterate()
    _check_accelerate(progress, hosts)
    _held.pop(progress, None)
    if _wrapped_by_accelerate(hosts) or "ray" in hosts:
        _held[progress] = "Ray Train's prepare_data_loader" if "ray" in hosts else "Accelerate's DataLoader"
    elif "fetcher" in hosts:
        return _fetched(progress, ref(hosts["fetcher"]), getattr(hosts.get("loader"), "batch_size", None))
    return progress.iterate()


def state(progress: Progress) -> State:
    """What the training step has received, which is less than a host that reads ahead has."""
    held = _held.get(progress) if get_worker_info() is None else None
    if isinstance(held, str):
        raise StateError(f"{held} reads ahead, so a resume from this state would skip samples. {_USE_DIRECTLY}")
    return held or progress.state()


def load(progress: Progress, saved: State) -> None:
    """Go on from `saved`."""
    _held.pop(progress, None)
    progress.load(saved)


def set_epoch(progress: Progress, epoch: int) -> None:
    """Set the epoch. Accelerate does so in the training process of every rank, so all raise, with any workers."""
    held, hosts = _held.get(progress), _hosts()
    if isinstance(held, State) and held.epoch != epoch:
        del _held[progress]
    _check_accelerate(progress, hosts, epoch)
    if "epoch start" in hosts:
        _start_lightning_epoch(progress, hosts["epoch start"], epoch)
    else:
        progress.set_epoch(epoch)


def before_length(progress: Progress) -> None:
    """Call in `len()`, which is all that Lightning asks of the training process when workers do the reading."""
    hosts = _hosts() if get_worker_info() is None else {}
    if "fit setup" not in hosts:
        return
    if progress.loaded is None:  # Lightning starts to read before it sets the epoch.
        progress.set_epoch(hosts["fit setup"].epoch_progress.current.processed)
    if (loader := hosts.get("loader")) is not None:
        # Lightning tells the epoch to samplers alone. For an iterable, a DataLoader's is an idle placeholder.
        stateful, direct = hasattr(loader, "state_dict"), not loader.num_workers
        loader.sampler.set_epoch = partial(_set_through_loader, progress, stateful, direct)


def checked_length(length: int, total: int | None = None, ranks: int = 1) -> int:
    """`length`, unless a DataLoader turns it into too few batches for a host that stops there, or unequal steps."""
    hosts = _hosts()
    size, workers = (getattr(hosts.get("loader"), name, None) or 1 for name in ("batch_size", "num_workers"))
    if "fit setup" in hosts and "loader" in hosts and total is not None:
        rounding = math.floor if hosts["loader"].drop_last else math.ceil
        most, least = (rounding(share(total, rank, ranks) / size) for rank in (0, ranks - 1))
        if most != least:
            raise UsageError(
                f"The DataLoader makes {most} batches on some ranks and {least} on others, which hangs DDP. Batch in "
                "the pipeline, with .batched(n), which gives equal steps, and pass batch_size=None."
            )
    if "stops at len" in hosts and size > 1 and not hosts["loader"].drop_last:
        batches, claimed = sum(-(-share(length, seat, workers) // size) for seat in range(workers)), -(-length // size)
        if batches > claimed:
            raise UsageError(
                f"The DataLoader's {workers} workers each make a last batch of their own, {batches} batches in all, "
                f"but its len() is {claimed} and the trainer stops there, so samples would be lost. Batch in the "
                f"pipeline, with .batched({size}), and pass batch_size=None. Or: {_USE_DIRECTLY}"
            )
    return length


def _hosts() -> dict[str, Any]:
    """The nearest caller in each role."""
    found: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        role = _CALLERS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name))
        if role and role not in found:
            found[role] = frame.f_locals.get("self")
        frame = frame.f_back
    return found


def _wrapped_by_accelerate(hosts: dict[str, Any]) -> bool:
    return type(hosts.get("accelerate")).__name__ in ("DataLoaderDispatcher", "DataLoaderShard", "IterableDatasetShard")


def accelerate_divides(hosts: dict[str, Any] | None = None) -> bool:
    """Whether the caller is being read by a DataLoader of Accelerate's that divides it among ranks."""
    hosts = _hosts() if hosts is None else hosts
    if not _wrapped_by_accelerate(hosts):
        return False
    host = hosts["accelerate"]
    # The dispatcher has the number in its state, the shard wrapper itself, and the shard loader in that wrapper.
    processes = max(
        getattr(holder, "num_processes", 1) for holder in (host, getattr(host, "state", None), host.dataset)
    )
    return bool(processes > 1)


def _splits_again(progress: Progress, hosts: dict[str, Any]) -> bool:
    return accelerate_divides(hosts) and progress.assembly.ranks.find()[1].world_size > 1


def _split_twice(progress: Progress) -> UsageError:
    ranks = progress.assembly.ranks.find()[1].world_size
    return UsageError(
        f"The pipeline gives each of {ranks} ranks its share, and Accelerate's DataLoader divides a share again, "
        f"so only 1 sample in {ranks} would arrive. {_USE_DIRECTLY} Or let Accelerate do the dividing, as an "
        "eval_dataset must, with .split_by_rank(False)."
    )


def _refusing(progress: Progress) -> Iterator[Any]:
    raise _split_twice(progress)
    yield


def _check_accelerate(progress: Progress, hosts: dict[str, Any], epoch: int | None = None) -> None:
    if not _wrapped_by_accelerate(hosts):
        return
    if _splits_again(progress, hosts):
        raise _split_twice(progress)
    loaded = progress.loaded
    overruled = loaded is not None and (loaded.begun or epoch not in (None, loaded.epoch))
    if overruled or getattr(hosts["accelerate"], "use_stateful_dataloader", False):
        raise StateError(
            "Accelerate's DataLoader sets the epoch from its own count and reads ahead, so it cannot resume a "
            f"pipeline from a state. {_USE_DIRECTLY} Save it with accelerator.register_for_checkpointing(pipeline)."
        )


def _prefetches(fetcher: Any) -> bool:
    """Whether Lightning holds one batch more than it has trained on, as it does where it knows no length."""
    return bool(getattr(fetcher, "prefetch_batches", 0) and fetcher.length is None)


def _fetched(progress: Progress, fetcher: ref[Any], batch_size: int | None) -> Iterator[Any]:
    """A pass for Lightning, which looks for a length only after `iter()`."""
    if not _prefetches(fetcher()):
        yield from progress.iterate()
    elif batch_size is not None:
        _held[progress] = "Lightning, over a DataLoader without a length,"
        yield from progress.iterate()
    else:
        with closing(cast("Generator[Any, None, None]", progress.iterate())) as items:
            before = progress.next_start(progress.driver)
            for item in items:
                _held[progress] = before
                yield item
                before = progress.state()
        _held.pop(progress, None)


def _set_through_loader(progress: Progress, stateful: bool, direct: bool, epoch: int) -> None:
    """`set_epoch` of the sampler of a DataLoader that Lightning was given."""
    loop = _hosts().get("epoch start")
    if loop is not None and _resumes_inside_epoch(loop) and not loop.epoch_loop.batch_progress.is_last_batch:
        plain = not stateful and progress.loaded is None
        if plain or (not direct and _prefetches(loop._data_fetcher)):
            why = "a plain DataLoader saved no position" if plain else "without a length it had read one batch ahead"
            raise StateError(
                f"Lightning is resuming in the middle of epoch {epoch}, but {why}, so samples would be lost. Resume "
                "from the end of an epoch, and from now on give Lightning the pipeline itself, with .parallel() in "
                "place of the workers."
            )
    set_epoch(progress, epoch)


def _resumes_inside_epoch(loop: Any) -> bool:
    epochs = loop.epoch_progress.current
    begun = epochs.started > epochs.processed and loop.epoch_loop.batch_progress.current.processed
    return bool(loop.restarting and begun)


def _start_lightning_epoch(progress: Progress, loop: Any, epoch: int) -> None:
    """A resumed fit keeps the iterator that it made before it knew its epoch. Replace one that starts amiss."""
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
