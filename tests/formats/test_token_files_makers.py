"""Megatron's own writer makes the files, and its own reader is the oracle."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import shardline as sl

MAKERS = Path(__file__).parents[2] / ".tools/makers-megatron"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not MAKERS.is_dir(), reason="run make test-slow")]

SCRIPT = """
import json
import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

random = np.random.default_rng(0)
for dtype in (np.uint16, np.int32):
    name = "theirs-" + dtype.__name__
    builder = IndexedDatasetBuilder(name + ".bin", dtype, multimodal=dtype is np.int32)
    for _ in range(5000):
        lengths = random.integers(0, 9, random.integers(1, 4)).tolist()
        builder.add_document(random.integers(0, 60000, sum(lengths)), lengths, [0] * len(lengths))
    builder.finalize(name + ".idx")
found = {}
for name in ("theirs-uint16", "theirs-int32", "ours-uint16", "ours-int32"):
    data = IndexedDataset(name)
    edges = data.document_indices.tolist()
    found[name] = [[t for n in range(a, b) for t in data[n].tolist()] for a, b in zip(edges, edges[1:])]
json.dump(found, open("found.json", "w"))
"""


def test_each_reads_what_the_other_writes(tmp_path):
    written = [list(range(number, 2 * number)) for number in range(50)]
    for dtype in ("uint16", "int32"):
        sl.dataset(written).write_shards(tmp_path / f"ours-{dtype}.bin", dtype=dtype)
    env = os.environ | {"PYTHONPATH": str(MAKERS), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=env, check=True)
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["ours-uint16"] == found["ours-int32"] == written
    for name, documents in found.items():
        path = tmp_path / f"{name}.bin"
        assert [sample["input_ids"].tolist() for sample in sl.tokens(path, documents=True)] == documents
        expected = sl.dataset(documents).pack(100, boundaries=True)
        for ours, packed in zip(sl.tokens(path, 100, boundaries=True), expected, strict=True):
            assert all((ours[field] == packed[field]).all() for field in packed)
