"""examples/train_ddp.py under torchrun: three ranks, five steps an epoch, killed in the second epoch."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from launching import EVERYTHING, EXAMPLES, SIZES, check_epochs, reports, run, samples, started, torchrun
from shardsets import make_shards

pytestmark = pytest.mark.slow

WATCHED = Path(__file__).with_name("ddp_watched.py")
OPTIONS = ["data", "--classes=53", "--save-every=7"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """After an unbroken run and a killed one."""
    folder = tmp_path_factory.mktemp("ddp")
    make_shards(folder / "data", SIZES, images=True)
    with started([*torchrun(3), WATCHED, "kill", *OPTIONS], folder) as (launcher, output):
        while len(pids := reports(folder).get("pid", [])) < 3:
            assert launcher.poll() is None, output.read_text()
            time.sleep(0.1)
        for pid in (launcher.pid, *pids):
            os.kill(pid, signal.SIGKILL)
    assert torch.load(folder / "killed.pt")["step"] == 7
    return folder


def test_each_epoch_holds_each_sample_once(folder):
    check_epochs(reports(folder)["whole"], 3)


def test_a_killed_run_ends_with_the_same_weights(folder):
    shutil.copy(folder / "killed.pt", folder / "same.pt")
    run([*torchrun(3), EXAMPLES / "train_ddp.py", *OPTIONS, "--checkpoint=same.pt"], folder)
    assert "epoch 0" not in (folder / "output.txt").read_text()
    whole, killed, resumed = (torch.load(folder / f"{name}.pt") for name in ("whole", "killed", "same"))
    assert resumed["step"] == whole["step"] == 15
    for name, weights in whole["model"].items():
        assert torch.equal(resumed["model"][name], weights)
        assert not torch.equal(killed["model"][name], weights)


def test_a_killed_run_goes_on_with_fewer_ranks(folder):
    shutil.copy(folder / "killed.pt", folder / "fewer.pt")
    run([*torchrun(2), WATCHED, "fewer", *OPTIONS], folder)
    whole, fewer = (reports(folder)[name] for name in ("whole", "fewer"))
    assert len(fewer[0]) == len(fewer[1])
    assert sorted(samples(whole, 5, 7) + samples(fewer, 0, -7)) == EVERYTHING
    assert samples(fewer, -7) == EVERYTHING
