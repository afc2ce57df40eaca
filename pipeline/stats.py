"""What `Pipeline.stats` gives: each stage's counts, and which of them keeps the training loop waiting."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.engine.running import counters
from shardline.sources.errors import UsageError
from shardline.stages import Decode, Parallel, ToDevice
from shardline.stages.base.source import Files, Listed, Source
from shardline.stages.base.stage import PipelineStage, SampleStage, parts, walk
from shardline.stages.parallel import usable_cores

if TYPE_CHECKING:
    from shardline.engine.progress import Progress

__all__ = ["StageStats", "Stats"]

# A loop that waits less than this share of its time is not held up by its data.
_KEEPING_UP = 0.1
# DataLoader workers that are idle for more than this share are waiting for the loop.
_WORKERS_IDLE = 0.4
_WIDEST_NAME = 48


class StageStats(NamedTuple):
    """One stage's totals, over all threads and processes.

    Attributes:
        name: The stage's class. A second of the same class is "Map_2", and so on.
        description: The stage with its arguments.
        items: What it has given, work ahead of the loop included.
        bytes: For a source, the size of those items.
        busy: Seconds of its own work, summed over workers. A source's include waiting for its storage.
        blocked: Seconds of the consumer's wait that are due to it.
        skips: Samples that `on_error` let go.
        fetched: For a source, the bytes that came from its storage, as `requests` and `retries` did.
    """

    name: str
    description: str
    items: int
    bytes: int
    busy: float
    blocked: float
    skips: int
    fetched: int
    requests: int
    retries: int
    cache_hits: int
    cache_misses: int


class Stats:
    """A snapshot of a pipeline's counts. It prints as a table, and `later - earlier` covers the time between.

    Attributes:
        stages: Each stage that has counted anything, in order.
        waited: The share of its time that the training loop waited for items. None if it has not been
            measured: before the first item, or where DataLoader workers read the pipeline.
        workers_busy: The share of their time that DataLoader workers spent in the pipeline, or None.
        bottleneck: The `name` of a stage, "consumer" if the pipeline keeps up, "engine" if no stage
            explains the wait, or None before the first item.
        advice: What to change.
    """

    def __init__(self, stages: Sequence[PipelineStage], counts: NDArray[np.float64]) -> None:
        self._stages, self._counts = stages, counts
        waited, consumed, workers_waited, workers_consumed = counts[: len(counters.TIMES)].tolist()
        # Trainers peek at a batch before they start their workers, so the longer record decides.
        by_workers = workers_waited + workers_consumed > waited + consumed
        self.waited = None if by_workers else _share(waited, consumed)
        self.workers_busy = _share(workers_waited, workers_consumed) if by_workers else None
        self._wait = waited + workers_waited
        rows = _rows(stages, counts)
        self.stages = tuple(row for row in rows if any(row[2:]))
        self.bottleneck, self.advice = self._verdict(rows)

    @classmethod
    def of(cls, progress: Progress) -> Stats:
        """The counts of a pipeline so far."""
        return cls(walk(progress.assembly.folded), progress.counts())

    def __sub__(self, earlier: Stats) -> Stats:
        if list(map(id, self._stages)) != list(map(id, earlier._stages)):
            raise UsageError("Only two snapshots of one pipeline can be subtracted.")
        return Stats(self._stages, self._counts - earlier._counts)

    def as_dict(self, prefix: str = "data/") -> dict[str, float]:
        """Every number under a flat name, such as "data/waited" or "data/Decode/busy", for a logger."""
        shares = {"waited": self.waited, "workers_busy": self.workers_busy}
        flat = {prefix + name: share for name, share in shares.items() if share is not None}
        for row in _rows(self._stages, self._counts):
            numbers = list(row._asdict().items())[2:]
            flat |= {f"{prefix}{row.name}/{name}": number for name, number in numbers}
        return flat

    def _verdict(self, rows: Sequence[StageStats]) -> tuple[str | None, str]:
        if self.waited is None and self.workers_busy is None:
            return None, "Nothing has been measured yet. Iterate over the pipeline first."
        if (self.waited or 0) < _KEEPING_UP and (self.workers_busy or 0) < 1 - _WORKERS_IDLE:
            return "consumer", "The pipeline keeps up: the time goes to the training step. No setting here will help."
        # The sources of a mixture hold the loop up together, each for its share.
        sources = [number for number, stage in enumerate(self._stages) if isinstance(stage, Listed)]
        together = sum(rows[number].blocked for number in sources)
        worst = max(range(len(rows)), key=lambda n: (together if n in sources else rows[n].blocked, rows[n].blocked))
        if self._wait - sum(row.blocked for row in rows) > (together if worst in sources else rows[worst].blocked):
            return "engine", (
                "No stage explains the wait: it goes to shuffling, grouping and handing items over. Batch them, or "
                "use larger batches. If the run was short, this is its start."
            )
        return rows[worst].name, _advice(self._stages, worst, rows[worst], self.workers_busy is not None)

    def __repr__(self) -> str:
        heads = ["stage", "items", "MB", "busy s", "blocked s", "retries", "skips", "cache hits"]
        table = [heads, *map(_cells, self.stages)]
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip() for name, *cells in table
        ]
        if self.waited is not None:
            lines.append(f"The training loop waited for data {self.waited:.0%} of the time.")
        if self.workers_busy is not None:
            lines.append(f"The DataLoader's workers were busy {self.workers_busy:.0%} of the time.")
        worst = next((row.description for row in self.stages if row.name == self.bottleneck), f"the {self.bottleneck}")
        return "\n".join([*lines, f"Bottleneck: {worst}. {self.advice}"]) if self.bottleneck else self.advice


def _share(part: float, rest: float) -> float | None:
    return part / (part + rest) if part + rest > 0 else None


def _cells(row: StageStats) -> list[str]:
    name = row.description if len(row.description) <= _WIDEST_NAME else row.description[: _WIDEST_NAME - 3] + "..."
    looked = row.cache_hits + row.cache_misses
    return [
        name,
        f"{row.items:,}",
        f"{row.bytes / 1e6:,.1f}" if row.bytes else "",
        f"{row.busy:,.2f}",
        f"{row.blocked:,.2f}",
        f"{row.retries:,}" if row.requests else "",
        f"{row.skips:,}",
        f"{row.cache_hits:,} of {looked:,}" if looked else "",
    ]


def _rows(stages: Sequence[PipelineStage], counts: NDArray[np.float64]) -> list[StageStats]:
    columns = {name: counters.column(counts, name) for name in counters.COLUMNS}
    blocked = _blame(stages, columns["busy"], columns["blocked"])
    seen: Counter[str] = Counter()
    rows = []
    for number, stage in enumerate(stages):
        kind = type(stage).__name__
        seen[kind] += 1
        whole = {name: round(float(column[number])) for name, column in columns.items()}
        rows.append(
            StageStats(
                kind if seen[kind] == 1 else f"{kind}_{seen[kind]}",
                repr(stage),
                whole["items"],
                whole["nbytes"],
                float(columns["busy"][number]),
                float(blocked[number]),
                *(whole[name] for name in ("skips", "bytes", "requests", "retries", "cache_hits", "cache_misses")),
            )
        )
    return rows


def _poolable(stage: PipelineStage) -> bool:
    return any(isinstance(part, SampleStage) and part.pooled for part in parts(stage))


def _pool(stages: Sequence[PipelineStage]) -> tuple[int, list[int]]:
    """The number of the `Parallel` stage, or -1, and those of the stages that run in its pool."""
    at = next((n for n, stage in enumerate(stages) if isinstance(stage, Parallel) and stage.workers != 0), -1)
    return at, [number for number in range(at) if _poolable(stages[number])]


def _blame(
    stages: Sequence[PipelineStage], busy: NDArray[np.float64], blocked: NDArray[np.float64]
) -> NDArray[np.float64]:
    """How much of the consumer's wait is due to each stage."""
    # Work in the consumer's own thread is all waited for. Of work elsewhere, only what it blocked on is.
    ahead = [isinstance(stage, Files) for stage in stages]
    blame = np.where(np.array(ahead) | (blocked > 0), blocked, busy)
    at, pooled = _pool(stages)
    if pooled:
        # Fused stages are waited for as one. A wait longer than all their work is the pool's own.
        wait, work = blocked[pooled].sum(), busy[pooled].sum()
        blame[pooled] = busy[pooled] * (min(wait / work, 1) if work else 0)
        blame[at] = max(wait - work, 0)
    return blame


def _advice(stages: Sequence[PipelineStage], number: int, row: StageStats, by_workers: bool) -> str:
    stage, (at, pooled) = stages[number], _pool(stages)
    if isinstance(stage, Files):
        return _reading_advice(row, stage.cache is not None)
    if isinstance(stage, Parallel) and stage.mode == "ray":
        return (
            "The time goes to starting Ray's workers, to waiting for free CPUs, or to the network. See `ray status`, "
            "put batched() before parallel(), and keep images uint8. If the run was short, this is its start."
        )
    if isinstance(stage, Parallel):
        return (
            "The time goes to starting the workers and to sending them samples. Put batched() before parallel(), "
            'or pass mode="threads". If the run was short, this is its start.'
        )
    if isinstance(stage, ToDevice) and str(stage.device) == "cpu":
        return "On the CPU it finishes images in the training loop's thread. Give it the device that the model is on."
    if isinstance(stage, ToDevice):
        return "Keep images uint8 until they are on the device, and let to_device(normalize=...) finish them."
    if not _poolable(stage):
        more = "Raise the DataLoader's num_workers, or move" if by_workers else "Move"
        what = "gives its items" if isinstance(stage, Source) else "runs"
        return f"It {what} in one thread. {more} its heavy work into a map() that parallel() covers."
    cheaper = "make the stage cheaper"
    if isinstance(stage, Decode):
        cheaper = "decode less: fields=, a decoder that crops (sl.image.random_resized_crop), or smaller images"
    parallel = stages[at]
    if number in pooled and isinstance(parallel, Parallel):
        if parallel.mode == "ray":
            return f"Raise parallel({parallel.workers}) if the Ray cluster has free CPUs, or {cheaper}."
        size, cores = parallel.workers or usable_cores(), usable_cores()
        if size < cores:
            return f"Raise parallel({size}) towards this rank's {cores} cores, or {cheaper}."
        return (
            f"parallel({size}) already covers this rank's cores ({cores}). Raise it only if the stage waits for I/O; "
            f"otherwise give the rank more cores, or {cheaper}."
        )
    if by_workers:
        return f"Raise the DataLoader's num_workers, or {cheaper}."
    return f"It runs in the training loop's thread. {'Add' if at < 0 else 'Move'} .parallel() after it, or {cheaper}."


def _reading_advice(row: StageStats, cached: bool) -> str:
    if not row.fetched and not row.cache_hits:
        return (
            "The disk, or parsing the files, is the limit. Read only what is used (fields=), or keep a slow mount's "
            "data on a local disk with cache=sl.Cache(folder, local=True)."
        )
    retried = f"{row.retries:,} of {row.requests:,} requests were retried. " * (row.retries * 20 > row.requests)
    keep = "make the cache's max_bytes hold the data" if cached else "keep the data on a local disk with cache="
    return (
        f"The storage or the network is the limit. {retried}Raise connections and read_ahead in "
        f"transport=sl.Transport(...), or {keep}."
    )
