"""Tokenizing and packing JSON Lines beside Hugging Face datasets, the padding of whole samples, and a wide mixture."""

from __future__ import annotations

import functools
import json
import os
import platform
import random
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.harness import memory
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

TOKENIZER, LENGTH, BATCH, FILES, CALL = "openai-community/gpt2", 2048, 8, 8, 1000
SOURCES, SAMPLE_BYTES = 100, 4096
ALONE, ONE = "the tokenizer alone", "one source"


def write_text(folder: Path, size: int, quick: bool) -> None:
    """Python's manual and standard library, a document for each topic and top-level definition."""
    from pydoc_data.topics import topics

    from tokenizers import ByteLevelBPETokenizer, Tokenizer

    root = Path(sysconfig.get_path("stdlib"))
    files = [file for file in sorted(root.rglob("*.py")) if "site-packages" not in file.relative_to(root).parts]
    texts = [*topics.values(), *(text for file in files for text in file.read_text("utf-8", "replace").split("\n\n\n"))]
    random.Random(0).shuffle(texts)
    chosen = []
    while texts and size > 0:
        chosen.append(texts.pop())
        size -= len(chosen[-1])
    for number, path in enumerate(text_files(folder)):
        Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in chosen[number::FILES]))
    if quick:  # A check needs no download.
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(chosen, vocab_size=1000, show_progress=False)
    else:
        tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    tokenizer.save(str(folder / "tokenizer.json"))


def text_files(folder: Path) -> list[str]:
    return [str(folder / f"text-{number}.jsonl") for number in range(FILES)]


def _tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def _texts(folder: Path) -> list[str]:
    return [json.loads(line)["text"] for path in text_files(folder) for line in Path(path).read_text().splitlines()]


def _real_tokens(batches: Iterable[Any]) -> int:
    return sum(int(batch["attention_mask"].numpy().sum()) for batch in batches)


def alone(folder: Path) -> Callable[[], int]:
    """The fastest batch call, on texts in memory. Like the others, it counts an end token for each."""
    encode, texts = _tokenizer(folder).encode_batch_fast, _texts(folder)
    return lambda: sum(len(each.ids) + 1 for at in range(0, len(texts), CALL) for each in encode(texts[at : at + CALL]))


def ours(folder: Path, workers: int) -> Callable[[], int]:
    import shardline as sl

    documents = sl.jsonl(text_files(folder)).tokenize(folder / "tokenizer.json")
    return functools.partial(_real_tokens, documents.pack(LENGTH, eos=0).batched(BATCH).parallel(workers))


def theirs(folder: Path, workers: int) -> Callable[[], int]:
    """One batched map with the same tokenizer call, packing in NumPy. It pads each call's last block."""
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "huggingface")}
    if workers:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import datasets
    import numpy as np
    from torch.utils.data import DataLoader

    tokenizer = _tokenizer(folder)

    def pack(rows: dict[str, list[str]]) -> dict[str, Any]:
        encodings = tokenizer.encode_batch_fast(rows["text"])
        ids = np.concatenate([np.array([*each.ids, 0], np.int64) for each in encodings])
        padded = np.pad(ids, (0, -len(ids) % LENGTH))
        mask = np.arange(len(padded)) < len(ids)
        return {"input_ids": list(padded.reshape(-1, LENGTH)), "attention_mask": list(mask.reshape(-1, LENGTH))}

    stream = datasets.load_dataset("json", data_files=text_files(folder), split="train", streaming=True)
    blocks = stream.map(pack, batched=True, batch_size=CALL, remove_columns=["text"])
    loader = DataLoader(blocks, BATCH, num_workers=workers, persistent_workers=workers > 0)
    return functools.partial(_real_tokens, loader)


def write_sources(folder: Path, each: int) -> None:
    import shardline as sl

    for source in range(SOURCES):
        with sl.ShardWriter(folder / f"source-{source:03}.tar") as writer:
            for number in range(each):
                writer.write({"__key__": f"{source:03}-{number:06}", "bin": os.urandom(SAMPLE_BYTES), "cls": source})


def sources(folder: Path, mixed: bool) -> Callable[[], int]:
    import shardline as sl

    paths = [str(folder / f"source-{source:03}.tar") for source in range(SOURCES)]
    samples = sl.mix([sl.shards(path) for path in paths]) if mixed else sl.shards(paths)
    batches = samples.shuffle(10_000).decode().to_tuple("bin", "cls").batched(256)
    return lambda: sum(len(labels) for _, labels in batches)


def photo_sources(paths: tuple[Path, ...], mixed: bool) -> Callable[[], int]:
    import shardline as sl

    samples = sl.mix([sl.shards(path, index=False) for path in paths]) if mixed else sl.shards(paths, index=False)
    crops = samples.shuffle(1000).decode(jpg=sl.image.random_resized_crop(224, flip=True))
    batches = crops.to_tuple("jpg", "cls").batched(64).parallel()
    return lambda: sum(len(labels) for _, labels in batches)


@functools.cache
def _warm(make: Callable[..., Callable[[], int]], *arguments: Any) -> Callable[[], int]:
    one_pass = make(*arguments)
    one_pass()
    return one_pass


def timed(make: Callable[..., Callable[[], int]], *arguments: Any) -> tuple[int, float, float]:
    """What a pass counted, its seconds, and the process's peak MB. The first call runs an untimed pass before."""
    one_pass = _warm(make, *arguments)
    start = perf_counter()
    return one_pass(), perf_counter() - start, memory.own("VmHWM")


def _race(bench: Bench, table: Table, cases: dict[str, tuple[Any, ...]], show_memory: bool = False) -> None:
    """Each case in a process of its own, taking turns. All must count the same."""
    with ExitStack() as stack:
        processes = {name: stack.enter_context(bench.process()) for name in cases}
        rounds = [{name: processes[name].call(timed, *cases[name]) for name in cases} for _ in range(bench.rounds)]
    counts = {(name, results[name][0]) for results in rounds for name in cases}
    if len({count for _, count in counts}) > 1:
        raise WrongOutput(f"the counts differ: {sorted(counts)}")
    for name in cases:
        columns = {"peak MB": rounds[-1][name][2]} if show_memory else {}
        table.add(name, [results[name][0] / results[name][1] for results in rounds], columns)


def padding(folder: Path, length: int) -> tuple[float, int, int]:
    """The percentage of padding, the documents packed, and those too long for a block."""
    import shardline as sl

    blocks = (
        sl.jsonl(text_files(folder))
        .tokenize(folder / "tokenizer.json")
        .pack(length, eos=0, whole=True, on_error="skip")
    )
    filled, counts = zip(*((block["attention_mask"].mean(), len(block["samples"])) for block in blocks))
    if sum(counts) + blocks.skipped != len(_texts(folder)):
        raise WrongOutput("documents were lost")
    return float(100 * (1 - sum(filled) / len(filled))), sum(counts), blocks.skipped


def corpus(bench: Bench, quick_size: int = 200_000) -> Path:
    """The folder of the documents and their tokenizer."""
    size = quick_size if bench.quick else 8_000_000
    name = f"text-{size}-python-{platform.python_version()}"
    return bench.cached(name, lambda folder: write_text(folder, size, bench.quick))  # Here: contenders are offline.


def _sources(bench: Bench) -> Path:
    each = 10 if bench.quick else 1000
    return bench.cached(f"sources-{SOURCES}x{each}", lambda folder: bench.call(write_sources, folder, each))


def prepare(bench: Bench) -> None:
    corpus(bench)
    _sources(bench)


def _tokenizing(bench: Bench) -> Table:
    folder, cores = corpus(bench), len(bench.cores)
    table = Table("tokenize", f"JSON Lines, tokenized and packed into blocks of {LENGTH:,}", "tokens/s", ALONE)
    table.method = (
        f"Python's manual and standard library; {TOKENIZER}; alone: {CALL:,} texts a call, from memory, to ids"
    )
    best = f"shardline, parallel({cores})"
    cases: dict[str, tuple[Any, ...]] = {ALONE: (alone, folder), best: (ours, folder, cores)}
    cases["shardline, no parallel"] = (ours, folder, 0)
    if find_spec("datasets"):
        for workers in (0, min(cores, FILES)):
            cases[f"datasets streaming, num_workers={workers}"] = (theirs, folder, workers)
    _race(bench, table, cases)
    if not find_spec("datasets"):
        table.skip("datasets streaming", "pip install datasets")
    table.require(f"{best} / {ALONE}", table.ratio(best, ALONE), at_least=0.85)
    return table


def _whole_samples(bench: Bench) -> Table:
    table = Table("whole_samples", "Padding when whole documents are packed", "%")
    table.method = "the same documents and tokenizer; the default window; documents longer than a block are skipped"
    with bench.process() as process:
        for length in (2048, 8192):
            percent, packed, skipped = process.call(padding, corpus(bench), length)
            table.add(f"shardline, blocks of {length:,}", [percent], {"documents": packed, "too long": skipped})
            table.require(f"padding in blocks of {length:,}", percent, at_most=2)
    return table


def _mixture(bench: Bench) -> Table:
    folder, mixed = _sources(bench), f"a mix of {SOURCES}"
    table = Table("wide_mix", f"A mix of {SOURCES} sources, and one source of the same shards", "samples/s", ONE)
    table.method = f"local indexed shards; samples of {SAMPLE_BYTES:,} bytes; shuffled and batched; default read-ahead"
    _race(bench, table, {ONE: (sources, folder, False), mixed: (sources, folder, True)}, show_memory=True)
    table.require(f"{mixed} / {ONE}", table.ratio(mixed, ONE), at_least=0.8)
    return table


def _photo_mixture(bench: Bench) -> Table:
    paths, mixed = tuple(bench.data.photos(SOURCES, 2 if bench.quick else 48).paths), f"a mix of {SOURCES}"
    table = Table("wide_mix_photos", f"A mix of {SOURCES} sources on the JPEG training recipe", "samples/s", ONE)
    table.method = "local shards without an index; one source has the same shards; default read-ahead"
    _race(bench, table, {ONE: (photo_sources, paths, False), mixed: (photo_sources, paths, True)}, show_memory=True)
    table.require(f"{mixed} / {ONE}", table.ratio(mixed, ONE), at_least=0.8)
    return table


def run(bench: Bench) -> Iterator[Table]:
    yield _tokenizing(bench)
    yield _whole_samples(bench)
    yield _mixture(bench)
    yield _photo_mixture(bench)
