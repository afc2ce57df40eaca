"""The first batch after a resume on another world size, from 1,000 ranks, beyond that of a cold start."""

from __future__ import annotations

import json
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.data import documents
from benchmarks.data.dataset import Dataset
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

BATCH, WINDOW, PACKED_SOURCES, STEPS_BETWEEN = 8, 1000, 4, 3

# Makes the pipeline of a rank, given the rank and the world size.
Build = Callable[[int, int], Any]


def indices(rank: int, world_size: int) -> Any:
    """An epoch that is long enough for a million steps of a thousand ranks."""
    import shardline as sl

    return sl.dataset(range(10**10), shuffle=True, rank=rank, world_size=world_size).batched(BATCH)


def repeated(data: Dataset, rank: int, world_size: int) -> Any:
    import shardline as sl

    samples = sl.shards(data.pattern, rank=rank, world_size=world_size).shuffle(WINDOW)
    return samples.repeat().decode().to_tuple("cls").batched(BATCH)


def mixture(data: Dataset, rank: int, world_size: int) -> Any:
    import shardline as sl

    sources = [sl.shards(data.paths[n::3], rank=rank, world_size=world_size).shuffle(WINDOW) for n in range(3)]
    return sl.mix(sources, [5, 3, 2], until="never").decode().to_tuple("cls").batched(BATCH)


def _skipped(build: Build, ranks: int, steps: int) -> str:
    """A countable pipeline's state after so many steps. One rank's stands for all."""
    pipeline = build(0, ranks)
    pipeline.skip(steps - 1)
    return json.dumps(documents.state_after(pipeline, 1))


def _merged(path: Path) -> str:
    import shardline as sl

    return json.dumps(sl.merge_states(json.loads(path.read_text())))


def _values(batch: Any) -> list[Any]:
    return list(
        (batch["input_ids"] if isinstance(batch, dict) else batch[0] if isinstance(batch, tuple) else batch).tolist()
    )


def _first_batch(build: Build, ranks: int, state: str | None) -> tuple[float, Any, str, Any]:
    """The seconds to the first batch, and that batch; then a state a few steps on, and the batch after that."""
    start, pipeline = perf_counter(), build(ranks // 2, ranks)
    if state:
        pipeline.load_state_dict(json.loads(state))
    batches = iter(pipeline)
    first = next(batches)
    seconds = perf_counter() - start
    for _ in range(STEPS_BETWEEN):
        next(batches)
    return seconds, _values(first), json.dumps(pipeline.state_dict()), _values(next(batches))


def _forked(function: Callable[..., Any], *args: Any) -> Any:
    """Call it in a fork, which has the imports done and nothing cached by an earlier call."""
    import torch  # noqa: F401

    import shardline as sl

    sl.mock(0, 1).batched(1)  # the exports are lazy
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def starts(build: Build, save: Callable[[], str], ranks: int, rounds: int) -> list[tuple[float, float, float]]:
    """For each round, the seconds of a cold start on so many ranks, of the resize, and of the resume after it."""
    state, found = _forked(save), []
    for _ in range(rounds):
        cold, beginning, _, _ = _forked(_first_batch, build, ranks, None)
        resized, first, later, expected = _forked(_first_batch, build, ranks, state)
        again, resumed, _, _ = _forked(_first_batch, build, ranks, later)
        if first == beginning:
            raise WrongOutput("the resized pipeline began anew")
        if resumed != expected:
            raise WrongOutput("the second resume's batch is not that of the unbroken run")
        found.append((cold, resized, again))
    return found


def _ranks(bench: Bench) -> int:
    return 8 if bench.quick else 1000


def _cases(bench: Bench) -> dict[str, dict[int, tuple[Build, Callable[[], str]]]]:
    """By kind of pipeline and steps taken: how to build it, and how to get its state."""
    ranks, data = _ranks(bench), bench.data.repeated(bench.data.small(), 10)
    bench.index(data.pattern)
    countable: dict[str, Build] = {
        "countable, in one epoch": indices,
        "countable shards, repeated": partial(repeated, data),
        "countable endless mixture of 3": partial(mixture, data),
    }
    counts = (10, 1000) if bench.quick else (10_000, 1_000_000)
    cases: dict[str, dict[int, tuple[Build, Callable[[], str]]]] = {
        kind: {steps: (build, partial(_skipped, build, ranks, steps)) for steps in counts}
        for kind, build in countable.items()
    }
    # These ranks cannot skip, and each has to be run, so they take few steps.
    packed = partial(documents.packed, documents.folder_of(bench), PACKED_SOURCES)
    cases[f"filtered, packed endless mixture of {PACKED_SOURCES}"] = {
        steps: (packed, partial(_merged, documents.states(bench, PACKED_SOURCES, ranks, steps))) for steps in (3, 30)
    }
    return cases


def prepare(bench: Bench) -> None:
    _cases(bench)


def run(bench: Bench) -> Iterator[Table]:
    before, after = _ranks(bench), _ranks(bench) * 3 // 4
    title = f"The first batch after a resize from {before:,} ranks to {after:,}, beyond a cold start"
    table = Table("resize", title, "s more")
    table.method = (
        "from building the pipeline, through load_state_dict, to its first batch; each start in a new process"
    )
    cases = _cases(bench)
    with bench.process() as process:
        for kind, by_steps in cases.items():
            longest = []
            for steps, (build, save) in by_steps.items():
                rounds = process.call(starts, build, save, after, bench.rounds)
                more = [resized - cold for cold, resized, _ in rounds]
                second = statistics.median(again - cold for cold, _, again in rounds)
                columns = {"at a second resume": second, "cold s": statistics.median(cold for cold, _, _ in rounds)}
                table.add(f"{kind}, {steps:,} steps", more, columns)
                longest.append(max(statistics.median(more), second))
            table.require(f"{kind}: s more, at worst", max(longest), at_most=2)
            table.require(f"{kind}: s that the further steps add", longest[-1] - longest[0], at_most=0.25)
    yield table
