"""Parquet beside pyarrow, JSON Lines beside a bare loop, tensors beside DataLoader, and a clip beside a whole video."""

from __future__ import annotations

import functools
import json
import os
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import count, islice
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

FILES, GROUP_ROWS, BATCH_ROWS, BATCH_IDS = 4, 131_072, 8192, 1024
FPS, CLIP, HEIGHT, WIDTH = 30, 8, 240, 320
OURS = "shardline"

Pass = Callable[[], int]


def _files(folder: Path, extension: str) -> list[str]:
    return [str(folder / f"part-{number}.{extension}") for number in range(FILES)]


def write_tables(folder: Path, rows: int) -> None:
    """A click log: a label, eight floats and seven integer features."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, each = np.random.default_rng(0), rows // FILES
    for path in _files(folder, "parquet"):
        columns = {"label": rng.integers(2, size=each)}
        columns |= {f"dense{n}": rng.standard_normal(each, np.float32) for n in range(8)}
        columns |= {f"sparse{n}": rng.integers(10 ** (n + 1), size=each) for n in range(7)}
        pq.write_table(pa.table(columns), path, row_group_size=GROUP_ROWS)


def _rows(batches: Iterable[dict[str, Any]]) -> int:
    return sum(len(batch["label"]) for batch in batches)


def our_columns(folder: Path) -> Pass:
    import shardline as sl

    return functools.partial(_rows, sl.parquet(_files(folder, "parquet"), batch_rows=BATCH_ROWS))


def pyarrow_columns(folder: Path, rows: int) -> Pass:
    """Reads `rows` at a time, and gives the same dicts of NumPy arrays."""
    import pyarrow.parquet as pq

    def batches() -> Iterator[dict[str, Any]]:
        for path in _files(folder, "parquet"):
            with pq.ParquetFile(path) as file:
                for batch in file.iter_batches(rows):
                    arrays = {name: column.to_numpy() for name, column in zip(batch.schema.names, batch.columns)}
                    for start in range(0, len(batch), BATCH_ROWS):
                        yield {name: array[start : start + BATCH_ROWS] for name, array in arrays.items()}

    return lambda: _rows(batches())


def write_objects(folder: Path, rows: int) -> None:
    """Passages of Python's manual, each with a few other fields."""
    from pydoc_data.topics import topics

    rng, manual, names = random.Random(0), " ".join(topics.values()), sorted(topics)
    for part, path in enumerate(_files(folder, "jsonl")):
        with open(path, "w", encoding="utf-8") as file:
            for number in range(part, rows, FILES):
                start = rng.randrange(len(manual) - 1000)
                row = {"id": number, "text": manual[start : start + rng.randrange(100, 900)], "score": rng.random()}
                row["meta"] = {"url": f"https://example.com/{number}", "tags": rng.sample(names, 2)}
                file.write(json.dumps(row, ensure_ascii=False) + "\n")


def _objects(rows: Iterable[dict[str, Any]]) -> int:
    return sum(1 for row in rows if row["text"])


def our_objects(folder: Path) -> Pass:
    import shardline as sl

    return functools.partial(_objects, sl.jsonl(_files(folder, "jsonl")))


def bare_objects(folder: Path) -> Pass:
    import msgspec

    parse = msgspec.json.Decoder().decode

    def rows() -> Iterator[dict[str, Any]]:
        for path in _files(folder, "jsonl"):
            with open(path, "rb", buffering=1 << 18) as file:
                yield from map(parse, file)

    return lambda: _objects(rows())


def streamed_objects(folder: Path) -> Pass:
    """Only the first file, to save time."""
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "huggingface")}
    import datasets

    stream = datasets.load_dataset("json", data_files=_files(folder, "jsonl")[0], split="train", streaming=True)
    return functools.partial(_objects, stream)


def _ids(batches: Iterable[Any]) -> int:
    return sum(batch.shape[0] for batch in batches)


def our_ids(size: int) -> Pass:
    import torch

    import shardline as sl

    return functools.partial(_ids, sl.tensors(torch.arange(size), BATCH_IDS, shuffle=True))


def loader_ids(size: int, steps: int) -> Pass:
    """The next `steps` batches. Only the untimed first call pays for the epoch's permutation, as a rule."""
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    ids = torch.arange(size)
    loader = DataLoader(ids, BATCH_IDS, sampler=DistributedSampler(ids, 1, 0), drop_last=True)
    batches = (batch for _ in count() for batch in loader)
    return lambda: _ids(islice(batches, steps))


def batch_sampler_ids(size: int) -> Pass:
    """DataLoader at its best: one indexing call for each batch."""
    import torch
    from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

    ids = torch.arange(size)
    sampler = BatchSampler(DistributedSampler(ids, 1, 0), BATCH_IDS, drop_last=False)
    return functools.partial(_ids, DataLoader(ids, batch_size=None, sampler=sampler))


def write_video(folder: Path, seconds: int) -> None:
    """A pan over a texture, with x264's default of a keyframe every 250 frames, as a shard's only sample."""
    import av
    import numpy as np
    from PIL import Image

    import shardline as sl

    coarse = np.random.default_rng(0).integers(256, size=(HEIGHT // 4, WIDTH // 2, 3), dtype=np.uint8)
    texture = np.asarray(Image.fromarray(coarse).resize((4 * WIDTH, 2 * HEIGHT), Image.Resampling.BICUBIC))
    with av.open(folder / "video.mp4", "w") as file:
        stream = file.add_stream("libx264", FPS, options={"preset": "veryfast", "sc_threshold": "0"})
        stream.height, stream.width = HEIGHT, WIDTH
        for number in range(seconds * FPS):
            top, left = int(HEIGHT * np.sin(number / 90) ** 2), int(3 * WIDTH * np.sin(number / 400) ** 2)
            pixels = np.ascontiguousarray(texture[top : top + HEIGHT, left : left + WIDTH])
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode(None))
    with sl.ShardWriter(folder / "video.tar") as writer:
        writer.write({"__key__": "video", "mp4": (folder / "video.mp4").read_bytes()})


def _from_whole(folder: Path, first: int) -> Any:
    """Decodes every frame, and converts only the clip's."""
    import av
    import numpy as np

    with av.open(folder / "video.mp4") as file:
        frames = enumerate(file.decode(video=0))
        return np.stack([frame.to_ndarray(format="rgb24") for n, frame in frames if first <= n < first + CLIP])


def our_clips(folder: Path, clips: int) -> Pass:
    import shardline as sl

    video = sl.shards(folder / "video.tar")
    (sample,) = video.decode(mp4=sl.video.clip(CLIP, start=1))
    if not (sample["mp4"] == _from_whole(folder, FPS)).all():
        raise WrongOutput("the clip is not those frames of a whole decode")
    samples = video.repeat(clips).decode(mp4=sl.video.clip(CLIP))
    return lambda: sum(len(sample["mp4"]) == CLIP for sample in samples)


def whole_clips(folder: Path) -> Pass:
    return lambda: int(len(_from_whole(folder, FPS)) == CLIP)


@functools.cache
def _warm(make: Callable[..., Pass], *arguments: Any) -> Pass:
    one_pass = make(*arguments)
    one_pass()
    return one_pass


def rate(seconds: float, expected: int, make: Callable[..., Pass], *arguments: Any) -> float:
    """Items a second, over whole passes that take `seconds` or more. The first call runs an untimed pass before."""
    one_pass, start, passes = _warm(make, *arguments), perf_counter(), 0
    while not passes or perf_counter() - start < seconds:
        if (found := one_pass()) != expected:
            raise WrongOutput(f"a pass gave {found:,} items, not {expected:,}")
        passes += 1
    return passes * expected / (perf_counter() - start)


def _take_turns(bench: Bench, table: Table, cases: dict[str, tuple[Any, ...]], cores: int | None = None) -> None:
    """Each case is what a pass must count, a function that makes the pass, and its arguments."""
    seconds = 0 if bench.quick else 0.5
    with ExitStack() as stack:
        processes = {name: stack.enter_context(bench.process(cores=cores)) for name in cases}
        rounds = [{n: processes[n].call(rate, seconds, *cases[n]) for n in cases} for _ in range(bench.rounds)]
    for name in cases:
        table.add(name, [rates[name] for rates in rounds])


def _data(bench: Bench, write: Callable[[Path, int], None]) -> tuple[Path, int]:
    full, quick = {write_tables: (16 * GROUP_ROWS, 20_000), write_objects: (400_000, 400), write_video: (60, 2)}[write]
    size = quick if bench.quick else full
    name = f"inputs-{write.__name__.removeprefix('write_')}-{size}"
    return bench.cached(name, lambda folder: bench.call(write, folder, size)), size


def prepare(bench: Bench) -> None:
    for write in (write_tables, write_objects, write_video):
        _data(bench, write)


def _parquet(bench: Bench) -> Table:
    folder, rows = _data(bench, write_tables)
    table = Table("parquet", f"Parquet to column batches of {BATCH_ROWS:,} rows", "rows/s")
    table.method = f"{rows:,} rows of 16 numbers, Snappy, row groups of {GROUP_ROWS:,}; to dicts of NumPy arrays"
    peers = {
        f"pyarrow, reading {n:,} rows a call": (rows, pyarrow_columns, folder, n) for n in (BATCH_ROWS, GROUP_ROWS)
    }
    _take_turns(bench, table, {**peers, OURS: (rows, our_columns, folder)})
    table.baseline = max(table.lines[:-1], key=lambda line: line.median or 0).name
    table.require(f"{OURS} / pyarrow alone, at its faster", table.ratio(OURS, table.baseline), at_least=0.85)
    return table


def _jsonl(bench: Bench) -> Table:
    (folder, rows), bare, streaming = _data(bench, write_objects), "a bare loop", "datasets streaming"
    table = Table("jsonl", "JSON Lines to objects", "objects/s", bare)
    table.method = (
        f"{rows:,} objects in {FILES} files, each with about 500 characters of text; the bare loop parses with "
        "msgspec too; datasets reads the first file"
    )
    cases = {bare: (rows, bare_objects, folder), OURS: (rows, our_objects, folder)}
    if find_spec("datasets"):
        cases[streaming] = (rows // FILES, streamed_objects, folder)
    _take_turns(bench, table, cases)
    if streaming not in cases:
        table.skip(streaming, "pip install datasets")
    table.require(f"{OURS} / {bare}", table.ratio(OURS, bare), at_least=0.8)
    return table


def _tensors(bench: Bench) -> Table:
    (size, steps), loader = (20_000, 4) if bench.quick else (10_000_000, 250), "DataLoader, DistributedSampler"
    table = Table("tensors", f"{size:,} ids, shuffled, in batches of {BATCH_IDS:,}", "ids/s", loader)
    table.method = (
        f"one rank, no workers; whole epochs, except that the plain DataLoader is timed {steps} batches at a time, "
        "without making its permutation"
    )
    cases = {loader: (steps * BATCH_IDS, loader_ids, size, steps), OURS: (size, our_ids, size)}
    cases["the same DataLoader, indexing by BatchSampler"] = (size, batch_sampler_ids, size)
    _take_turns(bench, table, cases)
    table.require(f"{OURS} / {loader}", table.ratio(OURS, loader), at_least=20)
    return table


def _video(bench: Bench) -> Table:
    (folder, seconds), whole, clips = _data(bench, write_video), "PyAV, decoding it whole", 2 if bench.quick else 24
    table = Table("video_clip", f"A random clip of {CLIP} frames from a video of {seconds} s", "clips/s", whole)
    table.method = f"H.264, {WIDTH}x{HEIGHT}, {FPS} fps, a keyframe every 250; one core; both convert only the clip"
    _take_turns(bench, table, {whole: (1, whole_clips, folder), OURS: (clips, our_clips, folder, clips)}, cores=1)
    table.require(f"{OURS} / {whole}", table.ratio(OURS, whole), at_least=5)
    return table


def run(bench: Bench) -> Iterator[Table]:
    for measure in (_parquet, _jsonl, _tensors, _video):
        yield measure(bench)
