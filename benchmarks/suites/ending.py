"""What end_together adds to a step, on two gloo ranks."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

RANKS, BATCH, SLEEP, GRADIENTS = 2, 8, 0.005, 10_000
WITHOUT, WITH = "without", "end_together"


def _epoch(rank: int, steps: int, together: bool) -> tuple[float, float]:
    """The mean milliseconds of a step, and of the wait for its batch. The first step is not timed."""
    import torch

    import shardline as sl

    # With the vote, the last rank has more batches than the first, so that only the vote can end its epoch in time.
    own = BATCH * (steps + 1 + 5 * rank * together)
    samples = sl.dataset(range(RANKS * BATCH * (steps + 10)), share="strided")
    batches = samples.select(lambda number: number // RANKS < own).batched(BATCH)
    gradients, waits, ends = torch.zeros(GRADIENTS), [], [time.perf_counter()]
    for _ in batches.end_together() if together else batches:
        waits.append(time.perf_counter() - ends[-1])
        time.sleep(SLEEP)
        torch.distributed.all_reduce(gradients)
        ends.append(time.perf_counter())
    if len(waits) != steps + 1:
        raise WrongOutput(f"rank {rank} took {len(waits)} steps, not {steps + 1}")
    return 1000 * (ends[-1] - ends[1]) / steps, 1000 * statistics.fmean(waits[1:])


def one_rank(rank: int, store: Path, steps: int, pairs: int) -> dict[str, list[tuple[float, float]]]:
    """Epochs without and with the vote, each going first in turn."""
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # as torchrun does
    torch.distributed.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=RANKS)
    _epoch(rank, 5, True)
    found: dict[str, list[tuple[float, float]]] = {WITHOUT: [], WITH: []}
    for pair in range(pairs):
        for name in (WITHOUT, WITH)[:: -1 if pair % 2 else 1]:
            found[name].append(_epoch(rank, steps, name == WITH))
    torch.distributed.destroy_process_group()
    return found


def run(bench: Bench) -> Iterator[Table]:
    steps, pairs = (20, 2) if bench.quick else (200, 4 * bench.rounds)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ranks = [stack.enter_context(bench.process()) for _ in range(RANKS)]
        for rank, process in enumerate(ranks):
            process.send(one_rank, rank, Path(folder, "store"), steps, pairs)
        first, *_ = [process.receive() for process in ranks]
    table = Table("ending", f"A step on {RANKS} gloo ranks, without and with end_together", "ms", WITHOUT)
    table.method = f"a step sleeps {1000 * SLEEP:g} ms and all-reduces {GRADIENTS:,} floats; "
    table.method += f"the mean step of the first rank in {pairs} pairs of epochs of {steps} steps"
    for name, epochs in first.items():
        whole, waits = zip(*epochs)
        table.add(name, whole, {"of it waiting for the batch": statistics.median(waits)})
    added = [voting - plain for plain, voting in zip(*(line.values for line in table.lines))]
    table.lines[1].note = f"the pairs' differences range from {min(added):.2f} to {max(added):.2f} ms"
    table.require("ms added to a step, the median over the pairs", statistics.median(added), at_most=0.2)
    yield table
