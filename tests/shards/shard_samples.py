"""Datasets and readers that the tests of indexes and writers share."""

import io
import random
import tarfile

import numpy as np

from shardline.sources.shards import ShardWriter, open_shards
from shardline.sources.storage import Storage
from shardline.sources.tar import TarOptions


def make(count, first=0, size=40, seed=0):
    rng = random.Random(seed)
    return [
        {"__key__": f"{n:06d}", "bin": rng.randbytes(rng.randint(size // 2, size)), "cls": b"%d" % n}
        for n in range(first, first + count)
    ]


def write(pattern, samples, **options):
    with ShardWriter(pattern, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return writer.urls


def write_plain(path, samples):
    """A shard as another tool writes it, with no index."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for sample in samples:
            for field, data in sample.items():
                if field != "__key__":
                    info = tarfile.TarInfo(f"{sample['__key__']}.{field}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
    return path


def opened(urls, fields=None, storage=None, **options):
    return open_shards(storage or Storage(), urls, TarOptions(fields=fields and frozenset(fields)), **options)


def drain(reading):
    try:
        values = [value for run in reading for value in run.values]
    finally:
        reading.close()
    return [bare(value) if isinstance(value, dict) else value for value in values]


def bare(sample):
    return {field: value for field, value in sample.items() if field != "__url__"}


def read(catalog, part, rows):
    return drain(catalog.read(part, np.array(rows, np.int64)))


def everything(catalog):
    parts = range(len(catalog.names))
    if catalog.counts is None:
        return [value for part in parts for value in drain(catalog.scan(part, 0))]
    return [value for part in parts for value in read(catalog, part, range(catalog.counts[part]))]


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x55
    path.write_bytes(data)
