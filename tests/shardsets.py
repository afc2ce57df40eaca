"""Small datasets for tests. Sample number i has the key f"{i:06d}" and the class i."""

import io
import json
import tarfile

import numpy as np
import pytest

import shardline as sl


def jpeg(number, height=40, width=48):
    from PIL import Image

    coarse = np.random.default_rng(number).integers(0, 256, (5, 6, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((width, height), Image.BILINEAR).save(file, "JPEG", quality=90)
    return file.getvalue()


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode, format=tarfile.USTAR_FORMAT) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))


def make_shards(folder, sizes, *, index=True, images=False, gzip=False, first=0, filler=0):
    """One shard for each of `sizes`, written by `tarfile`. Returns their paths."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for shard, size in enumerate(sizes):
        members = []
        for number in range(first, first + size):
            members.append((f"{number:06d}.cls", str(number).encode()))
            members += [(f"{number:06d}.jpg", jpeg(number))] if images else []
            members += [(f"{number:06d}.bin", bytes(filler))] if filler else []
        first += size
        paths.append(str(folder / f"s-{shard:03d}.tar{'.gz' * gzip}"))
        write_tar(paths[-1], members, "w:gz" if gzip else "w")
    if index:
        sl.build_index(paths)
    return paths


def numbers(item):
    """The sample numbers in a sample or a batch."""
    keys = item["__key__"]
    return [int(keys)] if isinstance(keys, str) else [int(key) for key in keys]


def flat(items):
    return [number for item in items for number in numbers(item)]


def through_json(state):
    return json.loads(json.dumps(state))


def stop_after(pipeline, steps):
    """The first items, and the state that a checkpoint taken after them would hold."""
    iterator = iter(pipeline)
    items = [next(iterator) for _ in range(steps)]
    state = through_json(pipeline.state_dict())
    iterator.close()
    return items, state


def seeds(count, quick=None):
    """Parameters for a property test. `make test` runs the first few, and `make test-slow` the others."""
    quick = count // 4 if quick is None else quick
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(count)]
