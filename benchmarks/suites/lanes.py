"""Mixing, filtering, tokenizing and packing with 32 lanes on one rank, beside Zephon.

The mixture is endless, so starting up is not timed. Between its turns a contender is frozen with all its children.
Each has its settings found by a trial, which `--prepare` runs too.
"""

from __future__ import annotations

import functools
import json
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.harness import tuning
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.environments import NotRun, environment
from benchmarks.harness.process import Process
from benchmarks.harness.results import Table
from benchmarks.suites import text

LANES, LENGTH, BATCH, EOS = 32, 2048, 8, 50256
WEIGHTS = {"web": 0.7, "code": 0.3}
TURN_SECONDS = 8
ENVIRONMENTS = {"shardline": None, "zephon": "zephon"}


def choices(name: str, cores: int) -> dict[str, list[Any]]:
    """The values to try for each setting. The trial starts from the first of each."""
    if name == "shardline":
        return {"workers": [cores, 0, 2 * cores], "mode": ["auto", "threads"]}
    return {
        "runner": ["threads", "process", "inline"],
        "tokenize workers": [cores, 1, 2 * cores],
        "tokenizer threads": [True, False],
        "other workers": [1, None],
        "mtp_mode": [False, True],
        "arrays": [True, False],
        "fetch batch": [64, 512],
        "chunk_size": [1024, 2000],  # Zephon refuses a chunk that needs more samples than a source has.
    }


def keep(document: Mapping[str, Any]) -> bool:
    return 200 <= len(document["text"]) <= 8000


def _ours(folder: Path, settings: dict[str, Any]) -> Iterator[Any]:
    import shardline as sl

    sources = {name: sl.jsonl(str(folder / name / "*.jsonl"), lanes=LANES, elastic=True) for name in WEIGHTS}
    tokens = sl.mix(sources, WEIGHTS, until="never").select(keep).tokenize(folder / "tokenizer.json")
    batches = tokens.pack(LENGTH, eos=EOS).batched(BATCH).parallel(settings["workers"], mode=settings["mode"])
    return (batch["input_ids"] for batch in batches)


class _Current:
    """The batches of this process, which go on from one call to the next."""

    batches: Iterator[Any]


def begin(name: str, folder: Path, settings: dict[str, Any], rounds: int) -> Any:
    """Build the loader, and take so many batches for each lane. Returns the last of each, to be checked."""
    if name == "zephon":
        from benchmarks.contenders.zephon import packed

        _Current.batches = packed(folder, settings)
    else:
        _Current.batches = _ours(folder, settings)
    return np.stack([np.array(batch) for batch in islice(_Current.batches, rounds * LANES)][-LANES:])


def rate(seconds: float) -> float:
    """Tokens a second, over whole rounds of the lanes."""
    tokens, start = 0, perf_counter()
    while not tokens or perf_counter() - start < seconds:
        tokens += sum(batch.numel() for batch in islice(_Current.batches, LANES))
    return tokens / (perf_counter() - start)


def _as_text(tokens: Sequence[int]) -> str:
    """A character for each token, so that a run of tokens can be searched for."""
    return "".join(map(chr, tokens))


@functools.cache
def _expected(folder: Path) -> dict[str, list[list[int]]]:
    """By source, the tokens of the documents that pass the filter."""
    from tokenizers import Tokenizer

    tokenizer, found = Tokenizer.from_file(str(folder / "tokenizer.json")), {}
    for name in WEIGHTS:
        rows = [json.loads(line) for path in (folder / name).glob("*.jsonl") for line in path.read_text().splitlines()]
        found[name] = [each.ids for each in tokenizer.encode_batch([row["text"] for row in rows if keep(row)])]
    return found


def check(batches: Any, expected: Mapping[str, Sequence[Sequence[int]]]) -> None:
    """Blocks hold nothing but kept documents, whole except at a block's ends, and the sources have their weights."""
    if batches.shape[1:] != (BATCH, LENGTH):
        raise WrongOutput(f"the batches have the shape {batches.shape[1:]}")
    end = chr(EOS)
    source_of = {_as_text(tokens): name for name, documents in expected.items() for tokens in documents}
    everything = end.join(["", *source_of, ""])
    drawn: Counter[str] = Counter()
    for block in batches.reshape(-1, LENGTH).tolist():
        pieces = _as_text(block).split(end)
        cut = [pieces[0] + end, end + pieces[-1]] if pieces[1:] else pieces
        if not all(piece in source_of for piece in pieces[1:-1]) or not all(piece in everything for piece in cut):
            raise WrongOutput("a block has tokens that are not those of a kept document")
        drawn.update(source_of[piece] for piece in pieces[1:-1])
    for name, weight in WEIGHTS.items():
        if abs((share := drawn[name] / max(1, sum(drawn.values()))) - weight) > 0.1:
            raise WrongOutput(f"{name} has {share:.0%} of the documents, not {weight:.0%}")


def _sources(bench: Bench) -> Path:
    """The text suite's files, as two sources."""
    corpus = text.corpus(bench, quick_size=4_000_000)  # enough that every lane has documents to keep

    def divide(folder: Path) -> None:
        shutil.copy(corpus / "tokenizer.json", folder)
        for number, name in enumerate(WEIGHTS):
            (folder / name).mkdir()
            for path in text.text_files(corpus)[number :: len(WEIGHTS)]:
                shutil.copy(path, folder / name)

    return bench.cached(f"{corpus.name}-two-sources", divide)


def _start(bench: Bench, stack: ExitStack, name: str, settings: dict[str, Any]) -> Process:
    """A contender that is under way, has been checked, and is frozen."""
    folder, process = _sources(bench), stack.enter_context(bench.process(ENVIRONMENTS[name]))
    batches = process.call(begin, name, folder, settings, 1 if bench.quick else 4)
    process.freeze()
    check(batches, _expected(folder))
    return process


def _turn(process: Process, seconds: float) -> float:
    process.thaw()
    found = float(process.call(rate, seconds))
    process.freeze()
    return found


def _settings(bench: Bench, name: str) -> dict[str, Any]:
    """The fastest settings, found by changing one at a time."""
    options = choices(name, len(bench.cores))
    first = {setting: values[0] for setting, values in options.items()}

    def attempt(settings: dict[str, Any]) -> float:
        with ExitStack() as stack:
            found = _turn(_start(bench, stack, name, settings), TURN_SECONDS)
        print(f"{name}, {settings}: {found:,.0f} tokens/s", file=sys.stderr)
        return found

    def trial() -> dict[str, Any]:
        best, fastest = first, attempt(first)
        for setting, values in options.items():
            for value in values[1:]:
                if (found := attempt(best | {setting: value})) > fastest * tuning.MARGIN:
                    best, fastest = best | {setting: value}, found
        return best

    return first if bench.quick else tuning.remembered(bench, f"{name} lanes", trial)


def prepare(bench: Bench) -> None:
    for name in ENVIRONMENTS:
        if name in bench.contenders:
            with suppress(NotRun):  # the table will list it, with the reason
                _settings(bench, name)


def run(bench: Bench) -> Iterator[Table]:
    table = Table("lanes", f"Mix, filter, tokenize and pack with {LANES} lanes on one rank", "tokens/s", "zephon")
    table.method = f"two JSON Lines sources, 7 to 3, endless; {text.TOKENIZER}, by the same call; "
    table.method += f"batches of {BATCH} blocks of {LENGTH:,}; turns of {TURN_SECONDS} s, after a warm-up"
    settings = {}
    for name in ENVIRONMENTS:
        if name in bench.contenders:
            try:
                environment(ENVIRONMENTS[name])
                settings[name] = _settings(bench, name)
            except NotRun as reason:
                table.skip(name, str(reason))
    _expected(_sources(bench))  # Now, and not on the first contender's clock.
    with ExitStack() as stack:
        running = []
        for name, chosen in settings.items():
            note = ", ".join(f"{setting} {value}" for setting, value in chosen.items())
            start, process = perf_counter(), _start(bench, stack, name, chosen)
            running.append((table.add(name, [], {"s to start and warm up": perf_counter() - start}, note), process))
        for number in range(bench.rounds):
            for line, process in running[:: -1 if number % 2 else 1]:
                line.values.append(_turn(process, 0 if bench.quick else TURN_SECONDS))
    table.require("shardline / zephon", table.ratio("shardline", "zephon"), at_least=1.5)
    yield table
