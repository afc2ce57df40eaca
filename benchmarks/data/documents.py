"""JSON Lines sources of tokenized documents, a packed mixture of them, and the states of its many ranks."""

from __future__ import annotations

import json
import random
import zlib
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.harness.bench import Bench

SOURCES, FILES, WINDOW, LENGTH, BATCH = 20, 4, 100, 512, 4
# Small, so that each of a thousand ranks has several parts of every source, as it would of a real corpus.
PART_BYTES = 1000


def _write(folder: Path, documents: int) -> None:
    """So many documents in each source, of 10 to 100 tokens."""
    rng = random.Random(0)
    for source in range(SOURCES):
        (own := folder / f"source-{source:02}").mkdir()
        for file in range(FILES):
            rows = ({"input_ids": list(rng.randbytes(rng.randint(10, 100)))} for _ in range(documents // FILES))
            lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
            (own / f"{file}.jsonl").write_text("".join(lines))


def _keep(document: dict[str, list[int]]) -> bool:
    return len(document["input_ids"]) >= 20


def packed(folder: Path, sources: int, rank: int, world_size: int) -> Any:
    """An endless mixture of the first so many sources, each shuffled; filtered, packed and batched."""
    import shardline as sl

    names = [f"source-{source:02}" for source in range(sources)]
    options = {"rank": rank, "world_size": world_size, "part_bytes": PART_BYTES}
    parts = {name: sl.jsonl(folder / name, **options).shuffle(WINDOW) for name in names}
    mixture = sl.mix(parts, list(range(1, sources + 1)), until="never")
    return mixture.select(_keep).pack(LENGTH, eos=256).batched(BATCH)


def state_after(pipeline: Any, steps: int) -> dict[str, Any]:
    """The state after so many more batches, as it comes back from JSON."""
    batches = iter(pipeline)
    for _ in islice(batches, steps):
        pass
    state: dict[str, Any] = json.loads(json.dumps(pipeline.state_dict()))
    pipeline.close()
    return state


def folder_of(bench: Bench) -> Path:
    each = 400 if bench.quick else 20_000
    return bench.cached(f"documents-{SOURCES}x{each}", lambda folder: _write(folder, each))


def run_ranks(folder: Path, sources: int, ranks: range, world_size: int, steps: int) -> list[dict[str, Any]]:
    """Each rank's state. Their steps are the same in number, as in training."""
    return [state_after(packed(folder, sources, rank, world_size), steps) for rank in ranks]


def states(bench: Bench, sources: int, world_size: int, steps: int) -> Path:
    """A JSON file with the states of all ranks of `packed` after so many steps. Each rank is really run."""
    data = folder_of(bench)

    def make(folder: Path) -> None:
        found, at_once = [], 32  # A call must answer within the harness's patience.
        with ExitStack() as stack:
            processes = [stack.enter_context(bench.process()) for _ in bench.cores]
            shares = [range(world_size)[start : start + at_once] for start in range(0, world_size, at_once)]
            for start in range(0, len(shares), len(processes)):
                busy = list(zip(processes, shares[start:]))
                for process, ranks in busy:
                    process.send(run_ranks, data, sources, ranks, world_size, steps)
                found += [state for process, _ in busy for state in process.receive()]
        (folder / "states.json").write_text(json.dumps(found))

    # One rank's state is in the name, so that all are made again when the package writes other states.
    tag = zlib.crc32(json.dumps(run_ranks(data, sources, range(1), world_size, steps)).encode())
    name = f"{data.name}-states-{sources}-sources-{world_size}-ranks-{steps}-steps-{tag:08x}"
    return bench.cached(name, make) / "states.json"
