"""Replaying a teacher's outputs: the cost to the loader, a store of 14 million keys, and the gain for a student."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.contenders import SIDE, Job
from benchmarks.harness import memory
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.results import Table

K, CLASSES = 100, 1000
LARGE_K = 10  # The index does not depend on k, and this keeps the file at a gigabyte.
PLAIN, REPLAYED, LIVE = "without replay", "replayed", "live ResNet-50"


def _recipes(job: Job, store: str, limit: int | None = None) -> tuple[Any, Any, Any]:
    """The JPEG recipe: plain, recording and replaying."""
    import shardline as sl

    crop = sl.stages.Decode({"jpg": sl.image.random_resized_crop(SIDE, flip=True)})
    source = sl.shards(job.dataset.pattern, seed=0)
    if limit:
        source = source.subset(keep=[key for step in range(limit) for key in source.batched(1).keys(step)])
    source = source.shuffle(job.window)
    pipelines = (
        source.compose(crop).to_tuple("jpg", "cls"),
        source.record(crop).to_tuple("jpg", "__key__", "__seed__"),
        source.replay(store, crop, cycle=1).to_tuple("jpg", "cls", "__indices__", "__values__"),
    )
    plain, recording, replaying = (pipeline.batched(job.batch).parallel(job.workers) for pipeline in pipelines)
    return plain, recording, replaying


def _record(pipeline: Any, store: str, teacher: Any) -> None:
    import shardline as sl

    with sl.distill.Writer(store, pipeline, epoch=0, k=K) as writer:
        for images, keys, seeds in writer:
            writer.write(keys, seeds, teacher(images))


def throughput(job: Job, rounds: int) -> dict[str, list[float]]:
    """Images a second. The two take turns, after two untimed passes each."""
    import torch

    rates: dict[str, list[float]] = {PLAIN: [], REPLAYED: []}
    with tempfile.TemporaryDirectory() as store:
        plain, recording, replaying = _recipes(job, store)
        _record(recording, store, lambda images: torch.randn(len(images), CLASSES))
        for _ in range(2 + rounds):
            for name, pipeline in ((PLAIN, plain), (REPLAYED, replaying)):
                start = perf_counter()
                count = sum(len(batch[0]) for batch in pipeline)
                pipeline.close()  # Or it would read into its next epoch on the other's time.
                rates[name].append(count / (perf_counter() - start))
                if count != job.dataset.count:
                    raise WrongOutput(f"{name}: {count} images of {job.dataset.count}")
    return {name: values[2:] for name, values in rates.items()}


def student_epochs(job: Job, images: int, rounds: int) -> dict[str, list[float]]:
    """Seconds for an epoch of MobileNetV3-Small, on a GPU if there is one."""
    import torch
    from torchvision.models import mobilenet_v3_small, resnet50

    import shardline as sl

    device = "cuda" if torch.cuda.is_available() else "cpu"
    teacher, student = torch.no_grad()(resnet50().eval().to(device).forward), mobilenet_v3_small().to(device)
    optimizer = torch.optim.SGD(student.parameters(), 0.01)
    losses = {
        LIVE: lambda batch: torch.nn.functional.cross_entropy(student(batch[0]), teacher(batch[0]).softmax(1)),
        REPLAYED: lambda batch: sl.distill.loss(student(batch[0]), batch[2], batch[3]),
    }
    seconds: dict[str, list[float]] = {LIVE: [], REPLAYED: []}
    with tempfile.TemporaryDirectory() as store:
        plain, recording, replaying = (p.to_device(device, normalize="imagenet") for p in _recipes(job, store, images))
        _record(recording, store, teacher)
        for name, pipeline in [(REPLAYED, replaying), *[(LIVE, plain), (REPLAYED, replaying)] * rounds]:
            start = perf_counter()
            for batch in pipeline:
                optimizer.zero_grad()
                (loss := losses[name](batch)).backward()
                optimizer.step()
            loss.item()
            seconds[name].append(perf_counter() - start)
    return {name: values[-rounds:] for name, values in seconds.items()}


def write_large(folder: Path, count: int) -> None:
    """A store whose keys are numbers, each its own seed."""
    import numpy as np

    from shardline.sources.teacher import Facts, Recording, Store

    facts, recording = Facts(LARGE_K, 21_841), Recording(Store(folder), 0, 0, 1, "benchmark")
    for start in range(0, count, 500_000):
        keys = range(start, min(start + 500_000, count))
        records = np.zeros(len(keys), facts.record)
        records["seed"] = keys
        recording.add(facts, keys, records, np.zeros((len(keys), 1), np.uint32))
    recording.finish()
    recording.close()


def open_large(folder: Path, count: int) -> tuple[float, float]:
    """Seconds to open it and look up a batch, and the private MB after 100,000 lookups."""
    import numpy as np

    from shardline.sources.teacher.store import Store, open_epoch

    batches = np.random.default_rng(0).integers(count, size=(400, 250))
    before, start, seconds = memory.own("RssAnon"), perf_counter(), 0.0
    records = open_epoch(Store(folder), 0)
    for keys in batches:
        rows = records.look_up(keys.tolist())[1]
        seconds = seconds or perf_counter() - start
        if (rows.view(records.facts.record)["seed"][:, 0] != keys).any():
            raise WrongOutput("a key led to another's record")
    return seconds, memory.own("RssAnon") - before


def _large(bench: Bench) -> tuple[Path, int]:
    count = 20_000 if bench.quick else 14_000_000
    return bench.cached(f"teacher-v1-{count}", lambda folder: bench.call(write_large, folder, count)), count


def prepare(bench: Bench) -> None:
    bench.data.photos()
    _large(bench)


def run(bench: Bench) -> Iterator[Table]:
    photos, workers = bench.data.photos(), len(bench.cores)
    bench.index(photos.pattern)
    table = Table("distill-replay", f"The JPEG training recipe, replaying the top {K}", "images/s", PLAIN)
    table.method = f"{workers} threads, from disk, every sample's checksum compared"
    for name, rates in bench.call(throughput, Job("train", photos, workers=workers), bench.rounds).items():
        table.add(name, rates)
    table.require("replayed / without replay", table.ratio(REPLAYED, PLAIN), at_least=0.9)
    yield table

    folder, count = _large(bench)
    seconds, megabytes = zip(*(bench.call(open_large, folder, count) for _ in range(bench.rounds)))
    table = Table("distill-store", f"Opening a local store of {count:,} keys", "s")
    table.method = f"k = {LARGE_K}; until 250 keys are looked up; memory after 100,000; the page cache is not emptied"
    line = table.add("shardline", seconds, {"private MB": max(megabytes)})
    table.require("seconds", line.median, at_most=1)
    table.require("private MB", max(megabytes), at_most=50)
    yield table

    images, batch = (4, 2) if bench.quick else (64, 32)
    table = Table("distill-student", f"A student's epoch of {images} images", "s", REPLAYED)
    table.method = "MobileNetV3-Small, on a GPU if there is one; the teacher has random weights: only its time counts"
    job = Job("train", photos, workers=workers, batch=batch)
    for name, times in bench.call(student_epochs, job, images, bench.rounds).items():
        table.add(name, times)
    yield table
