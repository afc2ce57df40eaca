"""How much of the machine this process may use."""

from __future__ import annotations

import os
from pathlib import Path


def allowed_cores() -> int:
    """The cores that this process's affinity allows."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def quota(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> float:
    """The cores' worth of time that this process's cgroup and those above it allow."""
    folders = [root, root / "cpu"]
    if own.exists():
        for line in own.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(path.lstrip("/"))
                folders += [root / ("cpu" if controllers else "") / part for part in (group, *group.parents)]
    quotas = [float("inf")]
    for folder in folders:
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            try:
                allowed, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            except (OSError, ValueError):  # No such file, or "max".
                continue
            quotas += [allowed / period] * (allowed > 0)
    return min(quotas)
