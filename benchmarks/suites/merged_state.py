"""The size of a state merged from 1,024 ranks and 20 sources, and of a rank's own before and after a resize."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.data import documents
from benchmarks.data.documents import SOURCES
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

STEPS, MERGED = 5, "merged"


def _bytes(state: Any) -> int:
    return len(json.dumps(state))


def _samples(pipeline: Any, merged: Any) -> int:
    return sum(source.samples for source in pipeline.consumed(merged).values())


def sizes(folder: Path, path: Path) -> tuple[dict[str, int], float]:
    """Bytes of JSON by case, and the seconds of the merge."""
    from shardline import merge_states

    states = json.loads(path.read_text())
    start = perf_counter()
    merged = merge_states(states)
    seconds = perf_counter() - start
    found = {MERGED: _bytes(merged), "a rank's own, the largest": max(map(_bytes, states))}
    for world_size in (len(states) * 3 // 4, len(states) * 3 // 2):
        resized = documents.packed(folder, SOURCES, world_size // 2, world_size)
        resized.load_state_dict(json.loads(json.dumps(merged)))
        if _samples(resized, merged) < len(states) * STEPS:
            raise WrongOutput(f"the merged state has consumed only {_samples(resized, merged)} samples")
        for steps, more in ((1, 1), (100, 99)):
            case = f"a rank's own, at step {steps} on {world_size:,} ranks"
            found[case] = _bytes(documents.state_after(resized, more))
    return found, seconds


def _ranks(bench: Bench) -> int:
    return 8 if bench.quick else 1024


def prepare(bench: Bench) -> None:
    documents.states(bench, SOURCES, _ranks(bench), STEPS)


def run(bench: Bench) -> Iterator[Table]:
    ranks = _ranks(bench)
    found, seconds = bench.call(sizes, documents.folder_of(bench), documents.states(bench, SOURCES, ranks, STEPS))
    table = Table("merged_state", f"States of {ranks:,} ranks and {SOURCES} sources, as JSON", "bytes")
    table.method = f"shuffled JSON Lines, mixed without end, filtered and packed; every rank has run {STEPS} steps"
    for case, size in found.items():
        table.add(case, [size], {"s to merge": seconds} if case == MERGED else {})
    table.require("bytes of the merged state", found[MERGED], at_most=1_000_000)
    yield table
