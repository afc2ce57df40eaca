"""Threads at once on the C modules and on what pipelines share. Without the GIL, they truly run together."""

import csv
import json
import os
import random
import struct
import sys
import sysconfig
import threading
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from shardsets import make_shards

import shardline as sl
from shardline.engine.running.counters import Meter
from shardline.sources.formats import _tfrecord
from shardline.sources.image.jpeg import decodes_natively
from shardline.sources.media import lossless
from shardline.sources.storage.recent import Recent
from shardline.stages.base.buffers import BufferPool

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
THREADS, ROUNDS = (8, 5) if FREE_THREADED else (2, 1)


@pytest.fixture(autouse=True)
def the_gil_stays_off():
    yield
    assert not (FREE_THREADED and sys._is_gil_enabled())


def together(work):
    """The results of `work(number)` on threads that start at the same moment."""
    barrier = threading.Barrier(THREADS)
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda number: (barrier.wait(), work(number))[1], range(THREADS)))


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    return np.asarray(value).tobytes() if isinstance(value, (np.ndarray, torch.Tensor)) else value


def checked(data):
    crc = _tfrecord.crc32c(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def nested(payload, *fields):
    for field in fields:
        payload = bytes([field << 3 | 2, len(payload)]) + payload
    return payload


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")
    make_shards(folder / "tars", [20, 13], images=True)
    rows = [{"id": number, "text": f'a "{number}",\nb'} for number in range(300)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with open(folder / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    examples = [nested(nested(b"id", 1) + nested(b"%d" % number, 1, 1, 2), 1, 1) for number in range(300)]
    (folder / "rows.tfrecord").write_bytes(b"".join(checked(struct.pack("<Q", len(e))) + checked(e) for e in examples))
    np.arange(20_000, dtype="uint16").tofile(folder / "ids.bin")
    (folder / "loose").mkdir()
    for number in range(30):
        (folder / "loose" / f"{number}.txt").write_text(str(number))
    return folder


CROP = sl.image.random_resized_crop(16, flip=True)
PIPELINES = {
    "images": lambda data: sl.shards(f"{data}/tars").shuffle(9).decode(jpg=CROP).batched(8).parallel(2),
    "jsonl": lambda data: sl.jsonl(f"{data}/rows.jsonl").shuffle(50),
    "csv": lambda data: sl.csv(f"{data}/rows.csv"),
    "tfrecords": lambda data: sl.tfrecords(f"{data}/rows.tfrecord"),
    "tokens": lambda data: sl.tokens(f"{data}/ids.bin", 64, run_length=1, last="drop").shuffle_shards().batched(8),
    "files": lambda data: sl.files(f"{data}/loose"),
    "best-fit": lambda data: sl.dataset([{"input_ids": np.arange(1 + n % 29)} for n in range(200)]).pack(
        32, whole=True
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines_on_many_threads_give_what_one_gives_alone(data, name):
    def read():
        return plain(list(PIPELINES[name](data)))

    results = together(lambda _: [read() for _ in range(ROUNDS)])
    assert (alone := read()) and results == [[alone] * ROUNDS] * THREADS


def test_jpegs_are_decoded_in_c():
    assert decodes_natively() or not FREE_THREADED


def test_sounds_are_decoded_on_many_threads(tmp_path):
    samples = np.random.default_rng(0).integers(-30_000, 30_000, 50_000, np.int16)
    with wave.open(os.fspath(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    encoded = (tmp_path / "a.wav").read_bytes()
    results = together(lambda _: lossless.read_plain(encoded, sl.Limits()))
    assert all(np.array_equal(sound[:, 0], samples / 32768) for sound, _ in results)


def test_no_count_is_lost():
    meter = Meter()
    together(lambda _: [meter.add(1, 1.0, 1) for _ in range(10_000 * ROUNDS)])
    assert meter.items == meter.busy == meter.nbytes == 10_000 * ROUNDS * THREADS


def test_no_buffer_is_lent_twice():
    pool = BufferPool()

    def fill(number):
        for turn in range(40 * ROUNDS):
            buffer = pool.take((1 << 20,))[::4096]
            buffer[:] = number
            pool.expect(turn % 9)
            assert (buffer == number).all()

    together(fill)


def test_a_cache_gives_each_key_its_value_while_it_evicts():
    cache = Recent(8_000)

    def ask(number):
        keys = random.Random(number).choices(range(20), k=500 * ROUNDS)
        assert [cache.get(key, lambda key=key: bytes(key)) for key in keys] == list(map(bytes, keys))

    together(ask)


def test_threads_share_one_random_access(data):
    samples = sl.random_access(f"{data}/tars")
    results = together(lambda _: [int(samples[number % 33]["cls"]) for number in range(33 * ROUNDS)])
    assert results == [list(range(33)) * ROUNDS] * THREADS


def test_functions_run_together_on_threads_and_give_the_same_batches(data):
    barrier, waited = threading.Barrier(2), set()

    def noisy(sample):
        return int(sample["cls"]), sl.rng().random(), CROP(sample["jpg"])

    def meeting(sample):
        if threading.get_ident() not in waited:
            waited.add(threading.get_ident())
            barrier.wait(60)
        return noisy(sample)

    source = sl.shards(f"{data}/tars").shuffle(9)
    pooled = source.map(meeting).batched(16).parallel(2, mode="threads")
    assert plain(list(pooled)) == plain(list(source.map(noisy).batched(16))) and len(waited) == 2


def test_auto_keeps_functions_in_processes_and_explain_says_what_threads_would_change(capsys):
    def explained(pipeline, mode):
        pipeline.parallel(2, mode=mode).explain()
        return capsys.readouterr().out

    drawing = sl.mock(0, 8).map(lambda _: random.random())
    assert "2 processes" in (auto := explained(drawing, "auto")) and ("no GIL" in auto) == FREE_THREADED
    assert "sl.rng()" in explained(drawing, "threads")
    assert "sl.rng()" not in explained(sl.mock(0, 8).batched(2), "threads")
