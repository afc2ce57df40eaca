"""sl.mds on files that MosaicML Streaming writes, with its reader as the oracle."""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from faulty_http import serve
from PIL import Image

import shardline as sl

MAKERS = Path(__file__).resolve().parents[2] / ".tools" / "makers-mosaic"
COMPRESSIONS = ["none", "zstd", "zstd:16", "gz", "gz:1", "bz2", "bz2:3", "br", "br:4", "snappy"]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not MAKERS.is_dir(), reason="run make test-slow")]

SCRIPT = """
import io, pickle, sys, types
from decimal import Decimal
import numpy as np
from PIL import Image

# These are ready-made datasets, which want an older transformers and have no part in the format.
for name in ("text", "vision", "multimodal"):
    sys.modules[f"streaming.{name}"] = types.ModuleType(name)
from streaming import CSVWriter, JSONWriter, LocalDataset, MDSWriter
from streaming.base.format.mds.encodings import get_mds_encodings
from streaming.base.util import merge_index

rng = np.random.default_rng(0)
NUMBERS = [f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64)]
NUMBERS.remove("float8")
MODES = ["RGB", "L", "RGBA", "1", "LA", "CMYK", "I", "F", "P", "I;16"]

def image(mode="RGB"):
    made = Image.fromarray(rng.integers(0, 256, (*rng.integers(1, 20, 2), 3), np.uint8))
    return made.convert("I").convert(mode) if mode == "I;16" else made.convert(mode)

def jpeg():
    image().save(file := io.BytesIO(), "JPEG")
    return file.getvalue()

def sample(n):
    return {
        **{kind: n * 3 for kind in NUMBERS},
        "bytes": rng.bytes(n), "str": "\\ufeffé\\0😀"[: n % 5], "int": -n << 50,
        "ndarray": rng.integers(0, 99, [(70_000,), (300, 2), (1, 2, 3)][min(n, 2)]).astype(NUMBERS[n % 11]),
        "ndarray:float32": rng.random((n + 1, 2), np.float32),
        "ndarray:int16:2,3": rng.integers(-9, 9, (2, 3), np.int16),
        "str_int": -(7 ** (9 * n)), "str_float": [0.1 * n, float("inf")][n % 2], "str_decimal": Decimal(n) / 7,
        "json": [{"a": [n, None, "é"]}, float("nan"), 10**30, "\\ud800"][n % 4], "pkl": {n, (1, 2)},
        "pil": image(MODES[n % len(MODES)]), "jpeg": image(), "png": image("RGBA"),
        **{f"list[{kind}]": [image() for _ in range(n % 3)] for kind in ("pil", "jpeg", "png")},
        **{kind: [jpeg() for _ in range(1 + n % 2)] for kind in ("jpeg_array", "jpegarray")},
    }

def plain(value):
    if isinstance(value, Image.Image):
        return ("image", value.mode.replace("P", "L"), value.size, value.tobytes())
    return [plain(each) for each in value] if isinstance(value, list) else value

samples = [sample(n) for n in range(24)]
assert get_mds_encodings() <= samples[0].keys()
for compression in sys.argv[1:]:
    options = {"compression": None if compression == "none" else compression, "size_limit": 80_000}
    hashes = ["sha1", "xxh3_64"] if ":" in compression else ["sha256"]
    out = "all/" + compression.replace(":", "-")
    with MDSWriter(out=out, columns={kind: kind for kind in samples[0]}, hashes=hashes, **options) as writer:
        for each in samples:
            writer.write(each)
merge_index("all", keep_local=True)
for kind in JSONWriter, CSVWriter:
    with kind(out=kind.format, columns={"a": "int"}) as writer:
        writer.write({"a": 1})
oracle = LocalDataset("all/none")
with open("oracle.pkl", "wb") as file:
    pickle.dump([{name: plain(value) for name, value in oracle[n].items()} for n in range(len(oracle))], file)
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mosaic")
    env = {**os.environ, "PYTHONPATH": str(MAKERS), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", SCRIPT, *COMPRESSIONS], cwd=folder, env=env, check=True)
    return folder, pickle.loads((folder / "oracle.pkl").read_bytes())


def assert_same(ours, theirs):
    if isinstance(theirs, tuple):
        image = Image.open(io.BytesIO(ours))
        assert ("image", image.mode, image.size, image.tobytes()) == theirs
        return
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()))
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert ours.flags.writeable
    else:
        assert ours == theirs or repr(ours) == repr(theirs) == "nan"


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_every_encoding_reads_as_the_makers_read_it(made, compression):
    folder, expected = made
    assert len(expected) == 24
    assert_same(list(sl.mds(folder / "all" / compression.replace(":", "-"), allow_pickle=True)), expected)


def test_a_merged_index_over_a_faulty_server(made):
    folder, expected = made
    with serve(folder, seed=1, early_close=0.2) as server:
        assert_same(list(sl.mds(f"{server.url}/all", allow_pickle=True)), expected * len(COMPRESSIONS))
        assert server.faults["early_close"]


def test_every_image_column_takes_a_crop(made):
    names = ["pil", "jpeg", "png", "list[pil]", "list[jpeg]", "list[png]", "jpeg_array"]
    pipeline = sl.mds(made[0] / "all" / "none", columns=[*names, "uint8"])
    pipeline = pipeline.select(lambda each: each["uint8"] // 3 % 10 not in (6, 7))  # 32-bit pixels have no 8-bit form
    decoded = list(pipeline.decode(dict.fromkeys(names, sl.image.random_resized_crop(8))).parallel(2))
    images = [
        each for s in decoded for value in map(s.get, names) for each in (value if isinstance(value, list) else [value])
    ]
    assert len(images) == 150 and {tuple(each.shape) for each in images} == {(3, 8, 8)}


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_the_makers_other_formats_are_named(made, kind):
    with pytest.raises(sl.DataError, match=f"has the format '{kind}', not 'mds'"):
        list(sl.mds(made[0] / kind))
