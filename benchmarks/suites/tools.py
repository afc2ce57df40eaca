"""Packing against webdataset's ShardWriter, indexing against DALI's wds2idx, and the memory of reshard."""

from __future__ import annotations

import os
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.data.dataset import Dataset
from benchmarks.harness import memory
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.environments import HOME, NotRun
from benchmarks.harness.results import Table

FILE_BYTES, PER_SHARD = 110_000, 1000


def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(dir=HOME)  # on the data's disk


def _loose(bench: Bench) -> tuple[Path, int]:
    count = 40 if bench.quick else 8000

    def write(folder: Path) -> None:
        for number in range(count):
            path = folder / f"class{number % 20}" / f"{number:06}.jpg"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(random.Random(number).randbytes(FILE_BYTES))

    return bench.cached(f"loose-{count}", write), count


def pack_shardline(source: Path, out: str, workers: int | None) -> float:
    from shardline.tools import pack

    start = perf_counter()
    pack(source, out, shard_samples=PER_SHARD, workers=workers)
    return perf_counter() - start


def pack_webdataset(source: Path, out: str, sync: bool) -> float:
    import webdataset

    def to_disk(path: str) -> None:
        with open(path, "rb") as file:
            os.fsync(file.fileno())

    start = perf_counter()
    classes = sorted(entry.name for entry in os.scandir(source) if entry.is_dir())
    files = [(label, name, file) for label, name in enumerate(classes) for file in sorted(os.listdir(source / name))]
    random.Random(0).shuffle(files)
    pattern = f"{out}/shard-%06d.tar"
    with webdataset.ShardWriter(pattern, maxcount=PER_SHARD, post=to_disk if sync else None, verbose=0) as writer:
        for label, name, file in files:
            with open(f"{source}/{name}/{file}", "rb") as photo:
                writer.write({"__key__": f"{name}/{file[:-4]}", "jpg": photo.read(), "cls": label})
    return perf_counter() - start


def packed_photos(out: str) -> tuple[int, int]:
    from shardline.tools import info

    photos = info(out, index=False, workers=1).fields["jpg"]
    return photos.present, photos.size


def index_shardline(paths: list[Path], out: str, workers: int | None) -> tuple[float, int]:
    from shardline.tools import index

    start = perf_counter()
    samples = index(paths, out=out, workers=workers).samples
    return perf_counter() - start, samples


def index_dali(paths: list[Path], out: str) -> tuple[float, int]:
    from wds2idx import IndexCreator

    start = perf_counter()
    for path in paths:
        with IndexCreator(str(path), f"{out}/{path.stem}.idx", verbose=False) as creator:
            creator.create_index()
    seconds = perf_counter() - start
    return seconds, sum(int(path.read_text().split(maxsplit=2)[1]) for path in Path(out).iterdir())


def reshard_peak(pattern: str, count: int, out: str) -> tuple[float, float]:
    """The peak MB of a process that does all the tasks, and its MB before them."""
    from shardline.tools import reshard

    before = memory.own("VmRSS")
    done = reshard(pattern, out, index=False, shuffle=True, rekey=True, shard_samples=PER_SHARD, workers=1)
    if done.samples != count:
        raise WrongOutput(f"{done.samples} samples of {count} were written")
    return memory.own("VmHWM"), before


def _compare(bench: Bench, table: Table, cases: dict[str, Callable[[str], float]]) -> None:
    """Measure the cases in turn, each into a new folder."""
    rates: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(bench.rounds):
        for name in list(rates):
            try:
                with _scratch() as out:
                    rates[name].append(cases[name](out))
            except NotRun as reason:
                table.skip(name, str(reason))
                del rates[name]
    for name, values in rates.items():
        table.add(name, values)


def _warm(paths: list[Path]) -> None:
    for path in paths:
        path.read_bytes()


def _pack(bench: Bench) -> Table:
    source, count = _loose(bench)

    def case(env: str | None, function: Callable[..., float], option: Any) -> Callable[[str], float]:
        def rate(out: str) -> float:
            with bench.process(env) as process:
                seconds = process.call(function, source, out, option)
            if bench.call(packed_photos, out) != (count, count * FILE_BYTES):
                raise WrongOutput("the shards lack photos")
            return count / seconds

        return rate

    _warm(list(source.glob("*/*")))
    table = Table("pack", f"Packing {count:,} files of 110 kB, shuffled", "files/s", "webdataset")
    table.method = "warm cache, after the imports; shardline also indexes, and syncs each shard to the disk"
    cases = {
        "shardline": case(None, pack_shardline, None),
        "shardline, one worker": case(None, pack_shardline, 1),
        "webdataset": case("webdataset", pack_webdataset, False),
        "webdataset, synced": case("webdataset", pack_webdataset, True),
    }
    _compare(bench, table, cases)
    table.require("shardline / webdataset", table.ratio("shardline", "webdataset"), at_least=3)
    return table


def _index(bench: Bench, kind: str, data: Dataset) -> Table:
    def case(env: str | None, function: Callable[..., Any], *options: Any) -> Callable[[str], float]:
        def rate(out: str) -> float:
            with bench.process(env) as process:
                seconds, samples = process.call(function, data.paths, out, *options)
            if samples != data.count:
                raise WrongOutput(f"the index has {samples} samples of {data.count}")
            return data.count / seconds

        return rate

    _warm(list({path.stat().st_ino: path for path in data.paths}.values()))
    table = Table(
        f"index-{kind}", f"Indexing {data.count:,} {kind} samples in {data.shards} shards", "samples/s", "dali"
    )
    table.method = "warm cache, after the imports; wds2idx is called for each shard in one process, and runs GNU tar"
    cases = {
        "shardline": case(None, index_shardline, None),
        "shardline, one worker": case(None, index_shardline, 1),
        "dali": case("dali", index_dali),
    }
    _compare(bench, table, cases)
    table.require("shardline / dali", table.ratio("shardline", "dali"), at_least=10)
    return table


def _reshard(bench: Bench) -> Table:
    base = bench.data.photos(2 if bench.quick else 6)
    table = Table("reshard-memory", "Peak memory of a global shuffle, one worker", "MB", "base")
    table.method = f"the base is {base.nbytes / 1e6:,.0f} MB; each further worker holds as much"
    for name, data in {"base": base, "10x the data": bench.data.repeated(base, 10)}.items():
        with _scratch() as out:
            top, before = bench.call(reshard_peak, data.pattern, data.count, out)
        table.add(name, [top], {"above the imports": top - before})
    table.require("10x the data / base", table.ratio("10x the data", "base"), at_most=1.1)
    return table


def _to_index(bench: Bench) -> dict[str, Dataset]:
    photos, small = bench.data.photos(1, 64 if bench.quick else 1920), bench.data.small()
    return {
        "photo": bench.data.repeated(photos, 2 if bench.quick else 60),
        "small": bench.data.repeated(small, 2 if bench.quick else 10),
    }


def prepare(bench: Bench) -> None:
    _loose(bench)
    _to_index(bench)


def run(bench: Bench) -> Iterator[Table]:
    yield _pack(bench)
    for kind, data in _to_index(bench).items():
        yield _index(bench, kind, data)
    yield _reshard(bench)
