"""torch.distributed.checkpoint loads only the keys that a fresh state has, and refuses one that it has not stored."""

from __future__ import annotations

import re

from shardline.adapters.base import Callers


def stored_ranks() -> int:
    """If it is loading a checkpoint: how many states `AllRanks` has listed there. Version 1 listed each rank's."""
    loading = Callers().locals_of("torch.distributed.checkpoint.state_dict_loader", "load")
    if (reader := loading.get("storage_reader")) is None:
        return 0
    entry = re.compile(re.escape(str(loading.get("key", ""))) + r".*\branks\.(\d+)\.salt")
    found = map(entry.fullmatch, reader.read_metadata().state_dict_metadata)
    return max((int(match[1]) + 1 for match in found if match), default=0)
