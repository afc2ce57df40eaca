"""Blocks of 2,048 from token files: fully shuffled beside nanoGPT and Megatron, and from a slow server."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.harness import servers
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.environments import NotRun, environment
from benchmarks.harness.results import Table
from benchmarks.suites.network import SLOW

LENGTH, BATCH, VOCABULARY, DOCUMENT, CONNECTIONS, COPIES = 2048, 32, 50257, 1000, 16, 5
STEPS = 300
NANO, OURS, TAR = "nanoGPT's loop", "shardline", "shardline, tar shards"
Batches = Callable[[], Iterator[tuple[Any, Any]]]


def write_tokens(folder: Path, tokens: int) -> None:
    """Documents of about 1,000 tokens. Within one, each id is the one before it plus 7, which a check can see."""
    import shardline as sl

    def document(number: int) -> Any:
        random = np.random.default_rng(number)
        ids = (random.integers(VOCABULARY) + 7 * np.arange(random.integers(2 * DOCUMENT))) % (VOCABULARY - 1)
        return np.append(ids, VOCABULARY - 1)

    sl.dataset(range(tokens // DOCUMENT)).map(document).write_shards(folder / "train.bin", dtype="uint16")
    for copy in range(COPIES):
        (folder / f"copy-{copy}.bin").hardlink_to(folder / "train.bin")


def ours(folder: Path) -> Batches:
    import shardline as sl

    blocks = sl.tokens(folder / "train.bin", LENGTH, overlap=True, run_length=1, last="drop", seed=0)
    batches = blocks.shuffle_shards().batched(BATCH)
    return lambda: ((batch["input_ids"][:, :-1], batch["input_ids"][:, 1:]) for batch in batches)


def nano(folder: Path, tuned: bool) -> Batches:
    """Inputs and targets, each sliced from a new memory map at random offsets. Tuned, it shares all that it can."""
    import torch

    path = folder / "train.bin"
    kept = np.asarray(np.memmap(path, np.uint16, "r"))

    def rows(ids: Any, starts: Any, width: int) -> Any:
        return torch.stack([torch.from_numpy(ids[start : start + width].astype(np.int64)) for start in starts])

    def batch() -> tuple[Any, Any]:
        starts = torch.randint(len(kept) - LENGTH, (BATCH,))
        if tuned:
            both = rows(kept, starts.tolist(), LENGTH + 1)
            return both[:, :-1], both[:, 1:]
        ids = np.memmap(path, np.uint16, "r")
        return rows(ids, starts, LENGTH), rows(ids, starts + 1, LENGTH)

    return lambda: (batch() for _ in range(len(kept) // LENGTH // BATCH))


def megatron(folder: Path, workers: int) -> Batches:
    """With no attention mask, so that its other masks are made once."""
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split
    from torch.utils.data import DataLoader

    tokenizer = SimpleNamespace(vocab_size=VOCABULARY, eod=VOCABULARY - 1, unique_identifiers={"name": "none"})
    off = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"), False)
    prefix = str(folder / "train")
    config = GPTDatasetConfig(0, LENGTH, ([prefix], None), split="1,0,0", tokenizer=tokenizer, **off)
    stored = IndexedDataset(prefix)
    dataset = GPTDataset(stored, prefix, np.arange(len(stored), dtype=np.int32), None, Split.train, config)
    loader = DataLoader(dataset, BATCH, num_workers=workers, persistent_workers=workers > 0)
    return lambda: ((batch["tokens"], batch["labels"]) for batch in loader)


@functools.cache
def _checked(make: Callable[..., Batches], *arguments: Any) -> Batches:
    batches = make(*arguments)
    for number, (inputs, targets) in enumerate(islice(batches(), STEPS // 4)):
        if number % 4 == 0:
            x, y = inputs.numpy(), targets.numpy()
            follows = (y == (x + 7) % (VOCABULARY - 1)) | (x == VOCABULARY - 1) | (y == VOCABULARY - 1)
            if x.dtype != np.int64 or x.shape[1] != LENGTH or not follows.all() or (x[:, 1:] != y[:, :-1]).any():
                raise WrongOutput(f"{make.__name__} gave wrong tokens in batch {number}")
    return batches


def timed(make: Callable[..., Batches], *arguments: Any) -> float:
    """Blocks a second. The first call runs an untimed, checked run before."""
    batches = _checked(make, *arguments)
    start = perf_counter()
    return sum(len(inputs) for inputs, _ in islice(batches(), STEPS)) / (perf_counter() - start)


def fetched(pattern: str, as_tokens: bool, check: bool = False) -> tuple[float, int]:
    """MB a second of the stored data, listing included, and with `check` the sum of the samples' checksums."""
    import shardline as sl

    source, size, total = functools.partial(sl.tokens, length=LENGTH) if as_tokens else sl.shards, 0, 0
    transport = sl.Transport(connections=CONNECTIONS, read_ahead=CONNECTIONS * 8_000_000)
    samples = source(pattern, seed=0, transport=transport).shuffle(1000)
    start = perf_counter()
    for sample in samples:
        data = sample["input_ids" if as_tokens else "jpg"]
        size += len(data) * (2 if as_tokens else 1)
        total += zlib.crc32(data) if check else 0
    return size / 1e6 / (perf_counter() - start), total


def _folder(bench: Bench) -> Path:
    tokens = 1_000_000 if bench.quick else 80_000_000
    return bench.cached(f"tokens-{tokens}x{COPIES}", lambda folder: bench.call(write_tokens, folder, tokens))


def _tars(bench: Bench) -> Any:
    data = bench.data.repeated(bench.data.photos(2 if bench.quick else 12), 3)
    bench.index(data.pattern_at(str(data.folder)))
    return data


def prepare(bench: Bench) -> None:
    _folder(bench)
    _tars(bench)
    if not bench.quick:
        environment("megatron")


def _local(bench: Bench) -> Table:
    folder = _folder(bench)
    table = Table("token_blocks", f"Fully shuffled blocks of {LENGTH:,} from a local token file", "blocks/s", NANO)
    table.method = f"uint16 in the page cache; int64 inputs and targets in {STEPS} batches of {BATCH}; ours has no pool"
    cases: dict[str, tuple[Any, ...]] = {OURS: (None, ours, folder), NANO: (None, nano, folder, False)}
    cases[f"{NANO}, rewritten: one map, one slice for inputs and targets"] = (None, nano, folder, True)
    theirs = {f"Megatron, num_workers={n}": ("megatron", megatron, folder, n) for n in (0, len(bench.cores))}
    try:
        if bench.quick:
            raise NotRun("a quick run installs nothing")
        environment("megatron")
        cases |= theirs
    except NotRun as reason:
        table.skip("Megatron", str(reason))
    with ExitStack() as stack:
        processes = {name: stack.enter_context(bench.process(case[0])) for name, case in cases.items()}
        rounds = [{name: processes[name].call(timed, *cases[name][1:]) for name in cases} for _ in range(bench.rounds)]
    for name in cases:
        table.add(name, [rates[name] for rates in rounds])
    table.require(f"{OURS} / {NANO}", table.ratio(OURS, NANO), at_least=2)
    ratios = [ratio for name in theirs if (ratio := table.ratio(OURS, name))]
    table.require(f"{OURS} / Megatron at its best", min(ratios, default=None), at_least=3)
    return table


def _remote(bench: Bench) -> Table:
    name, cases = "shardline, token files", {}
    table = Table("token_server", f"The default shuffle, {SLOW}", "MB/s", TAR)
    table.method = f"stored bytes; shuffle(1000); {CONNECTIONS} connections; indexed tars of JPEG files, not decoded"
    folder, tars = _folder(bench), _tars(bench)
    with ExitStack() as stack:
        process = stack.enter_context(bench.process())
        for line, home, pattern in (
            (name, folder, lambda base: f"{base}/copy-{{0..{COPIES - 1}}}.bin"),
            (TAR, tars.folder, tars.pattern_at),
        ):
            server = stack.enter_context(servers.Faulty(bench, home, latency=0.05, rate=25e6))
            cases[line] = pattern(server.url.rstrip("/")), line != TAR
            local = process.call(fetched, pattern(str(home)), line != TAR, True)
            if process.call(fetched, *cases[line], True)[1] != local[1]:
                raise WrongOutput(f"{line}: the server's samples differ from the disk's")
        rounds = [{line: process.call(fetched, *cases[line])[0] for line in cases} for _ in range(bench.rounds)]
    for line in cases:
        table.add(line, [rates[line] for rates in rounds])
    table.require("token files / tar shards", table.ratio(name, TAR), at_least=0.7)
    return table


def run(bench: Bench) -> Iterator[Table]:
    yield _local(bench)
    yield _remote(bench)
