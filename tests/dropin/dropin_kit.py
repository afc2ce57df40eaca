"""The real webdataset in two releases, and a way to run one program on them and on ours."""

import functools
import importlib.util
import json
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from shardsets import jpeg, write_tar

import shardline.webdataset as ours

ROOT = Path(__file__).resolve().parents[2]
OLD_FOLDER = ROOT / ".tools" / "webdataset-0.2.86"
NEW, OLD = "1.0.2", "0.2.86"
BOTH = [NEW, OLD]
SIZES = [7, 5, 1, 9]


def need_old():
    if not OLD_FOLDER.is_dir():
        pytest.skip("webdataset 0.2.86 is not in .tools (make test puts it there)")


@functools.cache
def real(version):
    if version == NEW:
        module = importlib.import_module("webdataset")
    else:
        need_old()
        spec = importlib.util.spec_from_file_location("old_webdataset", OLD_FOLDER / "webdataset" / "__init__.py")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    assert module is not ours and module.__version__ == version
    return module


def members(number):
    """Sample 3, 13, ... has an upper-case extension, and each odd one a field more."""
    key = f"part.{number % 2}/{number:04d}"
    yield f"{key}.cls", str(number).encode()
    yield f"{key}.{'JPG' if number % 10 == 3 else 'jpg'}", jpeg(number, 8, 12)
    yield f"{key}.json", json.dumps({"id": number}).encode()
    if number % 2:
        yield f"{key}.left.txt", b"odd"
    yield f"{key}.txt", f"caption é {number}".encode()


def write_shards(folder):
    """Returns the pattern of shards of `SIZES` samples."""
    numbers = iter(range(sum(SIZES)))
    for shard, size in enumerate(SIZES):
        files = [member for _ in range(size) for member in members(next(numbers))]
        write_tar(folder / f"s-{shard}.tar", [("README", b"no sample"), ("__meta__/a.json", b"{}"), *files])
    return f"{folder}/s-{{0..{len(SIZES) - 1}}}.tar"


def plain(value):
    """What `==` can compare, types included. 1.0.2 alone adds `__local_path__`."""
    if isinstance(value, torch.Tensor):
        return "tensor", plain(value.numpy())
    if isinstance(value, np.ndarray):
        return "array", str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, Image.Image):
        return "image", value.mode, value.size, value.tobytes()
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items() if name != "__local_path__"}
    if isinstance(value, tuple):
        return "tuple", [plain(item) for item in value]
    if isinstance(value, list | Iterator | torch.utils.data.IterableDataset):
        return [plain(item) for item in value]
    return type(value).__name__, value


def outcome(program, wds, *args):
    random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return plain(program(wds, *args))


def agree(version, program, *args):
    """Run `program(wds, *args)` on both packages. It must give the same, and not nothing."""
    expected = outcome(program, real(version), *args)
    assert expected, "the program gives nothing to compare"
    found = outcome(program, ours, *args)
    assert found == expected, _difference(found, expected)


def cases(both, new=(), old=()):
    """Parameters (version, program) from dicts of named programs, for both releases or for one."""
    tables = {NEW: {**both, **dict(new)}, OLD: {**both, **dict(old)}}
    return pytest.mark.parametrize(
        ("version", "program"),
        [pytest.param(v, program, id=f"{name}-{v}") for v, table in tables.items() for name, program in table.items()],
    )


def keys(samples):
    return [sample["__key__"] for sample in samples]


def _difference(found, expected, path=""):
    """Where two results of `plain` first differ."""
    if isinstance(found, list | tuple) and type(found) is type(expected) and len(found) == len(expected):
        found, expected = dict(enumerate(found)), dict(enumerate(expected))
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        name = next(name for name in found if found[name] != expected[name])
        return _difference(found[name], expected[name], f"{path}[{name!r}]")
    return f"At {path or 'the top'}, ours gives {found!r:.300} and webdataset {expected!r:.300}"
