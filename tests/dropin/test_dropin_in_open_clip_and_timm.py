"""open_clip's and timm's own readers give after `install()` what they give with webdataset 0.2.86."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from dropin_kit import OLD_FOLDER, SIZES, members, need_old, write_shards
from shardsets import write_tar

pytestmark = pytest.mark.trainers
GOOD = [*range(sum(SIZES)), 30, 32]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    need_old()
    folder = tmp_path_factory.mktemp("readers")
    write_shards(folder)
    broken = [(name, b"no image" if name.endswith("jpg") else data) for name, data in members(31)]
    write_tar(folder / "s-4.tar", [*members(30), *broken, *members(32)])
    split = {"name": "train", "num_samples": len(GOOD), "filenames": [f"s-{n}.tar" for n in range(5)]}
    (folder / "_info.json").write_text(json.dumps({"splits": {"train": {**split, "shard_lengths": [*SIZES, 3]}}}))
    environment = os.environ | {"PYTHONPATH": str(OLD_FOLDER), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("their_readers.py"), folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = {which: json.loads((folder / which).read_text()) for which in ("ours", "theirs")}
    assert found["ours"]["package"][0] == "shardline.webdataset"
    assert found["theirs"]["package"] == ["webdataset", "0.2.86"]
    return found


@pytest.mark.parametrize(
    "case",
    [
        *(f"open_clip {name}" for name in ("val", "train", "workers", "resampled", "legacy")),
        *(f"timm {name}" for name in ("val", "train", "workers", "pattern", "filenames")),
    ],
)
def test_the_same_samples_in_the_same_order(results, case):
    first, second = results["ours"][case]
    assert len(first) >= 12
    assert [first, second] == results["theirs"][case]
    if case.endswith("val"):
        assert [number for number, _ in first] == GOOD
    elif case.split()[1] in ("train", "workers", "resampled", "legacy"):
        assert first != second
