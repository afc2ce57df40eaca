"""`parallel(mode="ray")` on a real cluster of three nodes. The checks themselves are in `ray_trainer.py`."""

import json
import os
import select
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

pytest.importorskip("ray")

import local_ray
import psutil
from faulty_http import serve
from shardsets import make_shards

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def cluster():
    with (
        local_ray.confined(os.environ) as (outside, _),
        local_ray.cluster(outside, cpus=1, store=500 << 20) as (env, _),
        local_ray.node(env, cpus=1),
        local_ray.node(env, cpus=1) as doomed,
    ):
        yield env, doomed


@contextmanager
def running_trainer(env):
    command = [sys.executable, str(Path(__file__).with_name("ray_trainer.py"))]
    with subprocess.Popen(command, env=env, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(*request):
            print(json.dumps(request), file=process.stdin, flush=True)
            assert select.select([process.stdout], [], [], 400)[0], "The trainer hangs."
            result, error = json.loads(process.stdout.readline())
            assert error is None, error
            return result

        try:
            yield call
        finally:
            process.kill()


@pytest.fixture(scope="module")
def trainer(cluster):
    with running_trainer(cluster[0]) as call:
        call("no_cluster", "local")
        yield call


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("ray"), [32, 32], images=True, filler=50_000)


def test_batches_states_and_stats_while_the_workers_read_and_a_break_leaves_nothing(trainer, urls):
    with serve(Path(urls[1]).parent) as server:
        trainer("same_batches", [urls[0], f"{server.url}/s-001.tar"], os.path.getsize(urls[0]))


def test_a_node_with_other_files_of_the_same_name_is_sent_bytes(trainer, tmp_path):
    make_shards(tmp_path / "here", [24], images=True)
    make_shards(tmp_path / "there", [24], images=True, first=50)
    trainer("files_out_of_reach", str(tmp_path / "here"), str(tmp_path / "there"))


def test_a_lost_node_loses_no_sample(cluster, trainer):
    node, process = cluster[1]
    trainer("lost_node", node, [child.pid for child in process.children()])


def test_a_task_that_keeps_killing_workers_names_its_samples(trainer, urls):
    trainer("deadly_sample", urls)


def test_work_in_flight_is_bounded_in_bytes(trainer, tmp_path):
    trainer("bounded", str(tmp_path))


def test_two_ranks_go_on_where_one_cpu_is_free(trainer, urls):
    trainer("ranks_on_a_full_cluster", urls)


def test_sigkill_leaves_nothing(cluster, trainer):
    with running_trainer(cluster[0]) as doomed:
        worker = psutil.Process(doomed("held_open"))
    trainer("nothing_is_left")
    psutil.wait_procs([worker], 60)
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE
