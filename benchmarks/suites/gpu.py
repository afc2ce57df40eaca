"""The JPEG training recipe, normalised on a CUDA device: decoded on the CPU, and with nvJPEG."""

from __future__ import annotations

from collections.abc import Iterator
from time import perf_counter, process_time

from benchmarks.contenders import SIDE, Job
from benchmarks.harness.bench import Bench
from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.environments import NotRun
from benchmarks.harness.results import Table

CASES = {"decoded on the CPU": False, "nvJPEG": True}


def gpu_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def one_pass(job: Job, device: str, on_device: bool) -> tuple[float, float]:
    """Samples a second and busy cores, in the second pass of a new pipeline."""
    import shardline as sl

    crop = sl.image.random_resized_crop(SIDE, flip=True)
    samples = sl.shards(job.urls, seed=0).shuffle(job.window)
    pairs = samples.decode(jpg=sl.image.on_device(crop) if on_device else crop).to_tuple("jpg", "cls")
    pipeline = pairs.batched(job.batch).parallel().to_device(device, normalize="imagenet")
    for _ in range(2):
        wall, cpu = perf_counter(), process_time()
        corners = [images[:, 0, 0, 0].clone() for images, _ in pipeline]
        count = sum(int(corner.isfinite().sum()) for corner in corners)  # Waits for the device.
        wall, cpu = perf_counter() - wall, process_time() - cpu
    pipeline.close()
    if count != job.dataset.count:
        raise WrongOutput(f"a pass gave {count} images, not {job.dataset.count}")
    return count / wall, cpu / wall


def run(bench: Bench) -> Iterator[Table]:
    if (gpu := bench.call(gpu_name)) is None:
        raise NotRun("there is no CUDA device")
    job = Job("train", bench.data.photos(), batch=256)
    table = Table("gpu", "The JPEG training recipe, normalised on the GPU", "samples/s", "decoded on the CPU")
    table.method = f"{gpu}; {job.dataset.count:,} samples in batches of {job.batch}; a fresh process for each pass"
    rounds = [[bench.call(one_pass, job, "cuda", case) for case in CASES.values()] for _ in range(bench.rounds)]
    for name, passes in zip(CASES, zip(*rounds)):
        rates, cores = zip(*passes)
        table.add(name, rates, {"busy cores": max(cores)})
    yield table
