"""The README's first screen and the tutorial, run as they are written, from a folder of photos."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from launching import reports, run, started, torchrun
from PIL import Image
from shardsets import jpeg

ROOT = Path(__file__).resolve().parents[2]
FIRST_SCREEN = (ROOT / "README.md").read_text().split("\n## ")[0]
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()

# Runs train.py, reports the photos of each step, and dies when it is given batch number KILL_AT.
WATCHER = """
import itertools, os, runpy, signal
import shardline as sl
from launching import report

batches, count = sl.Pipeline.__iter__, itertools.count(1)

def watched(self):
    epoch = self.epoch
    for batch in batches(self):
        if next(count) == int(os.environ["KILL_AT"]):
            os.kill(os.getpid(), signal.SIGKILL)
        keys = [key for key, repeat in zip(batch["__key__"], batch["__pad__"]) if not repeat]
        report(f"rank {os.environ['RANK']}", [epoch, keys], os.environ["RANK"])
        yield batch

sl.Pipeline.__iter__ = watched
runpy.run_path("train.py", run_name="__main__")
"""


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def executed(sources):
    names = {"__name__": "__main__"}
    exec("\n".join(sources), names)
    return names


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    shutil.rmtree(tmp_path / "shards", ignore_errors=True)


@pytest.mark.parametrize(
    ("count", "size", "shards"),
    [pytest.param(7, 0, 1, id="one shard"), pytest.param(200, 2_000_000, 2, id="two shards", marks=pytest.mark.slow)],
)
def test_the_first_screen_leads_from_photos_to_a_trained_step(count, size, shards, capsys):
    for number in range(count):
        path = Path("photos", ["cat", "dog", "owl"][number % 3], f"{number}.{'JPEG' if number % 2 else 'jpg'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg(number))
        if size:
            os.truncate(path, size)  # Zeros after the image give the file a real photo's size.
    Image.new("RGBA", (30, 20)).save("photos/cat/drawing.png")

    (commands,) = blocks(FIRST_SCREEN, "sh")
    install, rest = commands.split("\n", 1)
    assert install == "pip install '.[image]'"  # test_install.py installs for real.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(["sh", "-ec", rest], check=True, env=os.environ | {"PATH": path})
    assert len(list(Path("shards").glob("*.tar"))) == shards

    names = executed(blocks(FIRST_SCREEN, "python"))
    names["train"].close()
    assert capsys.readouterr().out.count("loss") == count // 64 + 1
    assert len(names["labels"]) == (count + 1) % 64 and names["classes"] == ["cat", "dog", "owl"]
    assert all(weights.grad.any() and weights.isfinite().all() for weights in names["model"].parameters())


def test_the_tutorial_runs_and_its_model_learns(capsys):
    torch.manual_seed(0)
    names = executed(blocks(TUTORIAL, "python"))
    printed = capsys.readouterr().out
    assert "failed on key 'red/broken'" in printed and "epoch 2 is done" in printed
    for batch in names["train"]:
        assert names["model"](batch["jpg"]).argmax(1).equal(batch["cls"])
    names["train"].close()
    names["fast"].close()


@pytest.mark.slow
def test_the_tutorials_script_is_killed_on_two_ranks_and_goes_on_with_three(tmp_path):
    *lessons, script = blocks(TUTORIAL, "python")
    names = executed(lessons)
    names["fast"].close()
    Path("train.py").write_text(script)
    Path("watcher.py").write_text(WATCHER)

    with started([*torchrun(2), "watcher.py"], tmp_path, KILL_AT="7") as (process, output):
        assert process.wait() != 0 and Path("checkpoint.pt").exists(), output.read_text()
    steps = [step for rank in reports(tmp_path).values() for step in rank[:5]]  # The checkpoint is of step 5.
    assert len(steps) == 10
    for path in tmp_path.glob("report-*"):
        path.unlink()

    run([*torchrun(3), "watcher.py"], tmp_path, KILL_AT="0")
    resumed = reports(tmp_path).values()
    assert len(resumed) == 3 and len({len(rank) for rank in resumed}) == 1
    steps += [step for rank in resumed for step in rank]
    trained = Counter((epoch, key) for epoch, keys in steps for key in keys)
    assert trained == Counter((epoch, key) for epoch in range(3) for key in names["everything"])
