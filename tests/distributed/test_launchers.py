"""Ranks and cores under each launcher's variables, and ranks that torchrun restarts on the same store."""

import os
import subprocess
import threading
import time
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import shardline as sl
from shardline.engine import consensus, voting
from shardline.engine.state import State
from shardline.stages.parallel import usable_cores

STEP = {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_TASKS_PER_NODE": 8}
SHELL = STEP | {"SLURM_PTY_PORT": 4000, "SLURM_JOB_NAME": "bash"}


@pytest.fixture
def variables(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    return lambda names: [monkeypatch.setenv(name, str(value)) for name, value in names.items()]


def share_and_warnings():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        return len(sl.dataset(range(800))), bool(seen)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (STEP, (100, True)),
        ({"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 4}, (200, True)),
        (SHELL, (800, False)),
        (SHELL | {"PMI_RANK": 0, "PMI_SIZE": 8}, (800, False)),
        (SHELL | {"PMI_RANK": 0, "PMI_SIZE": 2, "MPI_LOCALNRANKS": 2}, (400, True)),
        (SHELL | {"RANK": 1, "WORLD_SIZE": 2}, (400, False)),
        (SHELL | {"SLURM_PROCID": 3}, (100, True)),
    ],
)
def test_a_rank_from_a_scheduler_warns_and_an_interactive_shell_is_one_rank(variables, names, expected):
    variables(names)
    assert share_and_warnings() == expected


@pytest.mark.skipif(not os.path.exists("/proc/self"), reason="SLURM runs on Linux")
@pytest.mark.parametrize(("command", "share"), [(["sh"], 800), (["sh", "-c", "read x; true"], 100), (["cat"], 100)])
def test_an_srun_typed_in_an_interactive_shell_has_all_its_ranks(variables, command, share):
    with subprocess.Popen(command, stdin=subprocess.PIPE) as task:
        variables(SHELL | {"SLURM_TASK_PID": task.pid})
        while not open(f"/proc/{task.pid}/cmdline").read():  # noqa: SIM115
            time.sleep(0.01)
        assert share_and_warnings()[0] == share


LIGHTNING = {"WORLD_SIZE": 8, "LOCAL_RANK": 0, "NODE_RANK": 0, "MASTER_ADDR": "127.0.0.1"}


@pytest.mark.parametrize(
    ("names", "gpus", "cores"),
    [
        (LIGHTNING, 0, 8),
        (LIGHTNING | {"MASTER_ADDR": "node0"}, 4, 16),
        (LIGHTNING | {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1, "SLURM_STEP_TASKS_PER_NODE": 1}, 8, 8),
        ({"RANK": 3, "WORLD_SIZE": 8, "MASTER_ADDR": "node0"}, 0, 64),
        (SHELL, 0, 64),
    ],
)
def test_ranks_share_the_cores_though_the_launcher_does_not_count_them(
    variables, monkeypatch, tmp_path, names, gpus, cores
):
    variables(names)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert usable_cores(tmp_path, tmp_path / "none") == cores


@pytest.fixture
def post(monkeypatch):
    """Lets a process of some start and rank compare a plan, on a store that all starts share."""
    store, plan = dist.HashStore(), State.from_json(sl.dataset(range(9), rank=0, world_size=3).state_dict())
    monkeypatch.setattr(consensus, "store_of", lambda _: store)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")

    def post(start, rank, seed):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(rank))
        monkeypatch.setattr(consensus, "_IMPORTED", (start, rank))
        monkeypatch.setattr(consensus, "distributed", lambda: SimpleNamespace(get_rank=lambda: rank))
        consensus.compare_plans("train", replace(plan, rank=rank, seed=seed), None)

    return post


def test_each_start_compares_its_own_plans_whatever_the_count_of_restarts(post):
    for start in range(3):
        post(start, start, seed=start)
        post(start, (start + 1) % 3, seed=start)
        with pytest.raises(sl.UsageError, match=f"the seed is {start} on rank {start}"):
            post(start, (start + 2) % 3, seed=9)


@pytest.mark.skipif(not os.path.exists("/proc/self"), reason="a process's age is read from /proc")
def test_a_start_that_died_before_every_rank_had_compared_is_passed_over(post, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", lambda: 1e9)
        post(0, 0, seed=1)
    post(1, 2, seed=2)
    post(1, 1, seed=2)
    with pytest.raises(sl.UsageError, match="the seed is 2 on rank 2"):
        post(1, 0, seed=1)


def test_the_voters_agree_on_a_new_name_among_a_dead_starts_keys():
    store, names = dist.HashStore(), []
    for dead in (1, 0):
        with pytest.raises(sl.ShardlineError, match="lost a rank"):
            voting._agree_on_name(store, dead, 3, 0.01)
    for _ in range(2):
        ranks = [
            threading.Thread(target=lambda r=r: names.append(voting._agree_on_name(store, r, 3, 20))) for r in (2, 1, 0)
        ]
        [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    assert names == [names[0]] * 3 + [names[3]] * 3 and names[0] != names[3]


def test_a_task_that_cannot_be_seen_keeps_its_ranks(variables):
    variables(SHELL | {"SLURM_TASK_PID": 1 << 30})
    assert share_and_warnings() == (100, True)
