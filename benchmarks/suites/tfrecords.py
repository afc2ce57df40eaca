"""TFRecord examples to dicts, beside the tfrecord package."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

FILES, OURS, PEER = 4, "shardline", "tfrecord"
KINDS = {
    "text": (40_000, "a label, a weight, 128 token ids, 128 mask values and 200 bytes of text"),
    "clicks": (16_000, "a label, 13 floats and 26 ids, each a feature of its own"),
    "images": (8_000, "a label, a height, a width, a name and 20 kB that stand for an encoded image"),
}

Read = Callable[[list[str]], Iterable[dict[str, Any]]]


def _files(folder: Path) -> list[str]:
    return [str(folder / f"part-{number}.tfrecord") for number in range(FILES)]


def _features(kind: str, rng: Any) -> dict[str, tuple[Any, str]]:
    def ints(below: int, count: int = 1) -> tuple[Any, str]:
        return rng.integers(below, size=count).tolist(), "int"

    if kind == "text":
        own = {"ids": ints(30_000, 128), "mask": ints(2, 128), "text": (rng.bytes(200), "byte")}
        own["weight"] = rng.random(), "float"
    elif kind == "clicks":
        own = {f"dense{n}": (rng.random(), "float") for n in range(13)} | {f"id{n}": ints(10**6) for n in range(26)}
    else:
        own = {"image/encoded": (rng.bytes(20_000), "byte"), "image/name": (rng.bytes(20), "byte")}
        own |= {"image/height": ints(500), "image/width": ints(500)}
    return {"label": ints(1000), **own}


def write(folder: Path, kind: str, count: int) -> None:
    """With the peer's writer."""
    import numpy as np
    from tfrecord.writer import TFRecordWriter

    rng = np.random.default_rng(0)
    for path in _files(folder):
        writer = TFRecordWriter(path)
        for _ in range(count // FILES):
            writer.write(_features(kind, rng))
        writer.close()


def ours(paths: list[str]) -> Iterable[dict[str, Any]]:
    import shardline as sl

    return sl.tfrecords(paths)


def theirs(paths: list[str]) -> Iterable[dict[str, Any]]:
    from tfrecord.reader import tfrecord_loader

    return (sample for path in paths for sample in tfrecord_loader(path, None))


def content(read: Read, folder: Path) -> int:
    """A checksum of every name, type and value, whatever the samples' order."""
    total = 0
    for sample in read(_files(folder)):
        fields = (f"{name}{getattr(value, 'dtype', '')}".encode() + bytes(value) for name, value in sample.items())
        total += zlib.crc32(b"".join(sorted(fields)))
    return total


def rate(read: Read, folder: Path, count: int, seconds: float) -> float:
    """Examples a second, over whole passes, each of which opens the files anew."""
    start, passes = perf_counter(), 0
    while not passes or perf_counter() - start < seconds:
        if (found := sum(1 for sample in read(_files(folder)) if "label" in sample)) != count:
            raise WrongOutput(f"a pass gave {found:,} examples, not {count:,}")
        passes += 1
    return passes * count / (perf_counter() - start)


def _data(bench: Bench, kind: str) -> tuple[Path, int]:
    count = 200 if bench.quick else KINDS[kind][0]

    def make(folder: Path) -> None:
        with bench.process(PEER) as process:
            process.call(write, folder, kind, count)

    return bench.cached(f"tfrecords-{kind}-{count}", make), count


def prepare(bench: Bench) -> None:
    for kind in KINDS:
        _data(bench, kind)


def run(bench: Bench) -> Iterator[Table]:
    readers, seconds = {PEER: theirs, OURS: ours}, 0 if bench.quick else 0.5
    with ExitStack() as stack:
        processes = {name: stack.enter_context(bench.process(PEER if name == PEER else None, 1)) for name in readers}
        for kind, (_, what) in KINDS.items():
            folder, count = _data(bench, kind)
            if len({processes[name].call(content, read, folder) for name, read in readers.items()}) > 1:
                raise WrongOutput(f"the two readers give different {kind} examples")
            table = Table(f"tfrecords_{kind}", f"TFRecord examples to dicts: {kind}", "examples/s", PEER)
            table.method = f"{count:,} examples of {what}; one core each; only shardline verifies the checksums"
            rounds = [
                {name: processes[name].call(rate, read, folder, count, seconds) for name, read in readers.items()}
                for _ in range(bench.rounds)
            ]
            for name in readers:
                table.add(name, [rates[name] for rates in rounds])
            table.require(f"{OURS} / {PEER}", table.ratio(OURS, PEER), at_least=3)
            yield table
