"""What a pipeline does about the training framework that is pulling it.

Frameworks split an iterable a second time, read ahead of the training step, stop at `len()` and resume
without a word to the dataset. None of them tells the dataset, so the call stack is the only witness.
Nothing here imports a framework, and nothing runs per item unless one that reads ahead was found.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from types import FrameType
from typing import Any, cast
from weakref import WeakKeyDictionary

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
            ("fit_loop", "setup_data", "fit loop"),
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
    _follow_lightning(progress, hosts)
    _held.pop(progress, None)
    prefetches = getattr(hosts.get("fetcher"), "prefetch_batches", 0)
    if _wrapped_by_accelerate(hosts) or "ray" in hosts:
        _held[progress] = "Ray Train's prepare_data_loader" if "ray" in hosts else "Accelerate's DataLoader"
    elif prefetches and not _has_length(hosts["fetcher"].combined_loader):
        if getattr(hosts.get("loader"), "batch_size", None) is None:
            return _one_behind(progress)
        _held[progress] = "Lightning, over a DataLoader without a length,"
    return progress.iterate()


def state(progress: Progress) -> State:
    """What the training step has received, which is less than a host that reads ahead has."""
    held = _held.get(progress) if get_worker_info() is None else None
    if isinstance(held, str):
        raise StateError(f"{held} reads ahead, so a resume from this state would skip samples. {_USE_DIRECTLY}")
    return held or progress.state()


def before_moving(progress: Progress, epoch: int | None = None) -> None:
    """Call before the epoch is set, or without `epoch` before a state is loaded.

    Accelerate sets the epoch in the training process of every rank, so all of them raise, with any workers.
    """
    if epoch is not None:
        _check_accelerate(progress, _hosts(), epoch)
    held = _held.get(progress)
    if epoch is None or (isinstance(held, State) and held.epoch != epoch):
        _held.pop(progress, None)


def before_length(progress: Progress) -> None:
    """Call in `len()`, which is all that Lightning asks of the training process when workers do the reading."""
    if get_worker_info() is None:
        _follow_lightning(progress, _hosts())


def checked_length(length: int) -> int:
    """`length`, unless a DataLoader turns it into too few batches for a host that stops there."""
    hosts = _hosts()
    size, workers = (getattr(hosts.get("loader"), name, None) or 1 for name in ("batch_size", "num_workers"))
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


def _splits_again(progress: Progress, hosts: dict[str, Any]) -> bool:
    if not _wrapped_by_accelerate(hosts):
        return False
    host = hosts["accelerate"]
    # The dispatcher has the number in its state, the shard wrapper itself, and the shard loader in that wrapper.
    processes = max(
        getattr(holder, "num_processes", 1) for holder in (host, getattr(host, "state", None), host.dataset)
    )
    return bool(processes > 1 and progress.assembly.ranks.find()[1].world_size > 1)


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


def _has_length(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except (TypeError, NotImplementedError):
        return False


def _one_behind(progress: Progress) -> Iterator[Any]:
    """A pass for a host that always holds one item more than it has trained on."""
    with closing(cast("Generator[Any, None, None]", progress.iterate())) as items:
        before = progress.state()
        for item in items:
            _held[progress] = before
            yield item
            before = progress.state()
    _held.pop(progress, None)


def _follow_lightning(progress: Progress, hosts: dict[str, Any]) -> None:
    """As Lightning sets up a resumed fit, go to its epoch, or raise if the position in it is lost."""
    loop = hosts.get("fit loop")
    if loop is None or not loop.restarting:
        return
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    done = batches.current.processed
    if epochs.started == epochs.processed or batches.is_last_batch or not done:
        epoch = epochs.processed + (epochs.started > epochs.processed and batches.is_last_batch)
        if progress.loaded is not None and progress.loaded.epoch < epoch:
            progress.loaded = None
        if progress.loaded is None and progress.mailbox.epoch < epoch:
            progress.mailbox.post_epoch(epoch)
    elif "loader" in hosts and not hasattr(hosts["loader"], "state_dict") and progress.loaded is None:
        raise StateError(
            f"Lightning is resuming after batch {done} of epoch {epochs.processed}, but a plain DataLoader saved no "
            "position, so some samples would repeat and others be lost. Resume from the end of an epoch, and from "
            "now on give Lightning the pipeline itself, with .parallel() in place of the workers."
        )
