"""The tools on a real Ray, which is kept to this machine's loopback."""

import json
import os
import subprocess
import threading
from contextlib import suppress

import local_ray
import psutil
import pyarrow.parquet as pq
import pytest
import tokenizers
from faulty_http import serve
from tool_kit import COMMAND, snapshot, start, wait_for, write_dataset, write_files

import shardline as sl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with local_ray.confined(os.environ) as (env, _), local_ray.cluster(env) as running:
        yield running


def connections(head):
    for process in head.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            yield from [(process, connection) for connection in process.net_connections("tcp")]


def on_ray(cluster, *args):
    done = subprocess.run([*COMMAND, *map(str, args), "--ray", "--json"], env=cluster[0], capture_output=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_pack_gives_the_same_bytes_though_a_worker_is_killed(cluster, tmp_path):
    env, head = cluster
    files = {f"{n}.txt": str(n) * 1000 for n in range(40)}
    write_files(tmp_path / "in", files | {"list.csv": "path\n" + "\n".join(files)})
    held, release = [], threading.Event()

    def intercept(handler):
        if handler.command == "GET" and handler.path == "/25.txt":
            held.append(handler.client_address[1])
            release.wait()

    with (
        serve(tmp_path / "in", intercept=intercept) as server,
        start("pack", f"{server.url}/list.csv", tmp_path / "ray", "--shards", 4, "--ray", env=env) as command,
    ):
        try:
            wait_for(lambda: held or command.poll() is not None)
            (worker,) = [process for process, connection in connections(head) if connection.laddr.port == held[0]]
            assert list((tmp_path / "ray").glob(".shard-*.tmp"))
            worker.kill()
            wait_for(lambda: len(held) > 1)
        finally:
            release.set()
        assert command.wait() == 0, command.stderr.read()
    sl.tools.pack(tmp_path / "in/list.csv", tmp_path / "local", shards=4)
    assert snapshot(tmp_path / "ray") == snapshot(tmp_path / "local")


def test_index_verify_and_reshard_give_the_same_results(cluster, tmp_path):
    source = write_dataset(tmp_path / "in", index=False)
    on_ray(cluster, "index", source, "--checksums")
    assert snapshot(source) == snapshot(write_dataset(tmp_path / "written", checksums=True))
    assert on_ray(cluster, "verify", source, "--work", tmp_path) == {"shards": 4, "samples": 40, "findings": []}
    on_ray(cluster, "reshard", source, tmp_path / "ray", "--shuffle", "--regroup", "--shards", 3)
    sl.tools.reshard(source, tmp_path / "local", shuffle=True, regroup=True, shards=3)
    assert snapshot(tmp_path / "ray") == snapshot(tmp_path / "local")


def test_measure_gives_the_same_tables(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset("in")
    write_files(tmp_path, {"ray_columns.py": "def label(sample):\n    return {'label': int(sample['cls'])}\n"})
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    flags = ["--tokens", "tokenizer.json", "--decodes", "--function", "ray_columns:label"]
    assert on_ray(cluster, "measure", "in", "ray", *flags)["samples"] == 40
    sl.tools.measure("in", "local", tokens=tokenizer, decodes=True, function=lambda s: {"label": int(s["cls"])})
    assert snapshot("ray") == snapshot("local")
    row = {"key": "0039", "tokens": 2, "decodes": True, "error": None, "label": 39}
    assert pq.read_table("ray/in-03.parquet").to_pylist()[-1] == row


def test_relative_paths_are_the_callers(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert on_ray(cluster, "reshard", write_dataset("in"), "out")["urls"] == ["out/shard-000000.tar"]
    assert sl.tools.info(tmp_path / "out").samples == 40


def test_the_cluster_is_on_loopback_alone(cluster):
    addresses = {connection.laddr.ip.removeprefix("::ffff:") for _, connection in connections(cluster[1])}
    assert addresses and addresses <= {"127.0.0.1", "::1"}
