"""Ranks compare their plans through torch.distributed's store, without waiting for each other."""

from __future__ import annotations

import json
import os
import sys
import time
from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import FrameType
from typing import Any

from shardline.engine.state import State, differences
from shardline.sources.errors import UsageError
from shardline.sources.hashing import digest
from shardline.stages.launchers import distributed

_built: Counter[str] = Counter()
_IMPORTED = time.time()


def identity() -> str:
    """Names the pipeline being built, alike on all ranks: by the calls that led here, and their count.

    The seed and the shards cannot name it, since they are what is to be compared.
    """
    frame: FrameType | None = sys._getframe(1)
    calls = []
    while frame is not None:
        calls.append((frame.f_code.co_name, frame.f_lineno))
        frame = frame.f_back
    site = digest(calls)
    _built[site] += 1
    return f"{site}/{_built[site]}"


def store_of(group: Any) -> Any:
    """The part of torch.distributed's store that belongs to the ranks of `group`."""
    dist = distributed()
    members = digest(dist.get_process_group_ranks(group or dist.group.WORLD))
    return dist.PrefixStore(f"shardline/{members}", dist.distributed_c10d._get_default_store())


def compare_plans(name: str, ours: State, group: Any) -> None:
    """Raise if the first rank that got here has other data or another order."""
    dist = distributed()
    if dist is None or ours.layout[0] == 1:
        return
    plan = replace(ours, position=None, steps=0, history=[], notes=[], shape=[], consumed=[], carry=[], complete=None)
    store, own = store_of(group), json.dumps([time.time(), plan.to_json()])
    # torchrun keeps its store when it restarts the ranks, and its count of restarts differs between nodes. So each
    # start of the ranks is a round, and a rank that finds the last one to be over opens the next.
    process = f"{os.getpid()} {_IMPORTED}"
    for turn in count(store.add(f"{name}/round", 0)):
        if store.compare_set(f"{name}/{turn}/rank/{dist.get_rank()}", "", process).decode() != process:
            continue
        posted, first = json.loads(store.compare_set(f"{name}/{turn}/plan", "", own))
        # A round that ended before this rank took part can be told only by its age.
        if not (found := _differences(State.from_json(first), ours)) or not _is_from_earlier_start(posted):
            break
    store.set(f"{name}/round", str(turn))
    if found:
        raise UsageError(
            f"The ranks do not plan the same epoch, so samples would be lost or repeated: {'; '.join(found)}. "
            "Give every rank the same seed and the same shards; the pipeline does the splitting. If each rank "
            "has data of its own, use .split_by_rank(False)."
        )


def _differences(first: State, ours: State) -> list[str]:
    found = differences(first, ours, f"on rank {first.rank}", f"on rank {ours.rank}")
    if first.elastic != ours.elastic:
        found.append(f"elastic is {first.elastic} there and {ours.elastic} here")
    if first.layout != ours.layout:
        found.append(f"[world size, lanes, nodes] is {first.layout} there and {ours.layout} here")
    return found


def _is_from_earlier_start(posted: float) -> bool:
    """Whether the store outlives the ranks, and this time is before this process began."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or sys.platform != "linux":
        return False
    ticks_after_boot = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks_after_boot / os.sysconf("SC_CLK_TCK")
    return posted < time.time() - age
