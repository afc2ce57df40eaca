"""Ranks count votes on a gloo group of their own, so that no vote touches a GPU or the trainer's collectives."""

from __future__ import annotations

import atexit
import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

from shardline.engine.consensus import store_of
from shardline.sources.errors import ShardlineError, UsageError
from shardline.stages.launchers import distributed

# For each of the user's process groups, the gloo group of the same ranks.
_own_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_latest_vote: list[Any] = []


@atexit.register
def _let_the_vote_end() -> None:
    """A loop that stops early leaves a vote under way. If gloo's thread frees it as Python ends, the process aborts."""
    deadline = time.monotonic() + 2
    while _latest_vote and not _latest_vote[0].is_completed() and time.monotonic() < deadline:
        time.sleep(0.005)


def cast_vote(mine: bool, ranks: int, group: Any, timeout: float) -> Callable[[], int]:
    """Vote, as all of the group's `ranks` must. The result waits for the others, and says how many said yes."""
    import torch

    dist = distributed()
    if torch.utils.data.get_worker_info():
        raise UsageError("end_together cannot run in a DataLoader's worker. Use .parallel() in their place.")
    if dist is None or dist.get_world_size(group) != ranks:
        raise UsageError(
            f"end_together needs a process group of the {ranks} ranks that share the data. "
            "Call torch.distributed.init_process_group first, and pass group= if they are not all the ranks."
        )
    group = group or dist.group.WORLD
    if group not in _own_groups:
        _own_groups[group] = _connect(group, timeout)
    votes, options = torch.tensor([int(mine)], device="cpu"), dist.AllreduceOptions()
    options.timeout = timedelta(seconds=timeout)
    work = _own_groups[group].allreduce([votes], options)
    _latest_vote[:] = [work]

    def count() -> int:
        try:
            work.wait()
        except RuntimeError as error:  # Only the network can fail here.
            _own_groups.pop(group, None)
            raise _lost(timeout) from error
        return int(votes.item())

    return count


def _lost(timeout: float) -> ShardlineError:
    return ShardlineError(
        f"end_together lost a rank, or did not hear from every rank within {timeout:g} s. One "
        "has failed, or has left its loop early; every rank must take the same steps."
    )


def _connect(group: Any, timeout: float) -> Any:
    """A new gloo group. `new_group` would not do: ranks outside `group` would have to call it too."""
    dist = distributed()
    store, rank, size = store_of(group), dist.get_rank(group), dist.get_world_size(group)
    name = _agree_on_name(store, rank, size, timeout)
    try:
        return dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, size, timedelta(seconds=timeout))
    except RuntimeError as error:
        raise ShardlineError(
            f"end_together could not connect the ranks by gloo: {error}. If this machine has several network "
            "interfaces, set GLOO_SOCKET_IFNAME to the one that reaches the others."
        ) from error


def _agree_on_name(store: Any, rank: int, size: int, timeout: float) -> str:
    """A name that is the same on all ranks, and was never used before.

    torchrun keeps its store when it restarts the ranks, so any fixed key may be a dead process's. Each rank
    therefore draws a ticket, whose number is new, and the first rank writes the name under every ticket.
    """
    deadline, name, answered = time.monotonic() + timeout, secrets.token_hex(8), 0

    def wait(done: Callable[[], bool]) -> None:
        while not done():
            if time.monotonic() > deadline:
                raise _lost(timeout)
            time.sleep(0.005)

    def answer() -> bool:
        nonlocal answered
        for answered in range(answered + 1, store.add("tickets", 0) + 1):  # noqa: B020
            store.set(f"ticket/{answered}", name)
        return bool(store.add(f"{name}/joined", 0) >= size - 1)

    if rank == 0:
        wait(answer)
    else:
        ticket = f"ticket/{store.add('tickets', 1)}"
        wait(lambda: store.check([ticket]))
        name = store.get(ticket).decode()
        store.add(f"{name}/joined", 1)
    return name
