"""Ranks compare their plans through torch.distributed's store, without waiting for each other."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from dataclasses import replace
from types import FrameType
from typing import Any

from shardline.engine.state import State, differences
from shardline.sources.errors import UsageError
from shardline.sources.hashing import digest
from shardline.stages.ranks import distributed

_built: Counter[str] = Counter()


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


def compare_plans(name: str, ours: State, group: Any) -> None:
    """Raise if the first rank that got here has other data or another order."""
    dist = distributed()
    if dist is None or ours.layout[0] == 1:
        return
    members = digest(dist.get_process_group_ranks(group or dist.group.WORLD))
    key = f"shardline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{members}/{name}"
    plan = json.dumps(replace(ours, position=None, steps=0, history=[], notes=[]).to_json())
    first = State.from_json(json.loads(dist.distributed_c10d._get_default_store().compare_set(key, "", plan)))
    found = differences(first, ours, f"on rank {first.rank}", f"on rank {ours.rank}")
    if first.layout != ours.layout:
        found.append(f"[world size, lanes, nodes] is {first.layout} there and {ours.layout} here")
    if found:
        raise UsageError(
            f"The ranks do not plan the same epoch, so samples would be lost or repeated: {'; '.join(found)}. "
            "Give every rank the same seed and the same shards; the pipeline does the splitting. If each rank "
            "has data of its own, use .split_by_rank(False)."
        )
