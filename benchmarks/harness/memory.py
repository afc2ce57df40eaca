"""The memory of a family of processes, each page counted once."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

_SHARES = re.compile(r"^Pss_(?:Anon|Shmem): +(\d+)", re.M)
_MAPPINGS = re.compile(
    r"^\w+-\w+ \S+ (\w+) \S+ (\d+) +/(?!dev/|memfd:|SYSV).*\n"
    r"(?:.*\n)*?Rss: +(\d+).*\n(?:.*\n)*?Anonymous: +(\d+)",
    re.M,
)


def measure(pids: Iterable[int]) -> tuple[float, float]:
    """The family's PSS in MB, and the part of it that is mapped files: libraries, and perhaps shards.

    The kernel would divide a library's pages among all who map it, the waiting rivals too. So files
    are counted as if the family ran alone: each mapping once, where most of it is resident.
    """
    private = 0
    files: dict[tuple[str, str], int] = {}
    for pid in pids:
        try:
            totals = Path(f"/proc/{pid}/smaps_rollup").read_text(errors="replace")
            mappings = Path(f"/proc/{pid}/smaps").read_text(errors="replace")
        except (FileNotFoundError, ProcessLookupError):
            continue
        private += sum(map(int, _SHARES.findall(totals)))
        for offset, inode, resident, copied in _MAPPINGS.findall(mappings):
            files[inode, offset] = max(files.get((inode, offset), 0), int(resident) - int(copied))
    mapped = sum(files.values())
    return (private + mapped) * 1024 / 1e6, mapped * 1024 / 1e6


def own(field: str) -> float:
    """This process's resident memory in MB: "VmRSS" for now, "VmHWM" for its peak."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6
