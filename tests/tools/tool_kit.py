"""Small datasets, and ways to run the command and to read what it wrote."""

import io
import json
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import shardline as sl
from shardline.cli import main

COMMAND = [sys.executable, "-m", "shardline"]


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return root


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def write_dataset(folder, count=40, per_shard=10, suffix=".tar", **options):
    with sl.ShardWriter(f"{folder}/in-%02d{suffix}", max_count=per_shard, **options) as writer:
        for n in range(count):
            writer.write({"__key__": f"{n:04d}", "txt": f"text {n}", "cls": n})
    return folder


def shard_paths(folder):
    return sorted(path for path in Path(folder).glob("[!.]*.tar*") if path.suffix != ".index")


def by_shard(folder):
    """Each shard's samples, as the standard library reads them."""
    shards = []
    for path in shard_paths(folder):
        samples = []
        with tarfile.open(path) as tar:
            for member in tar:
                head, slash, name = member.name.rpartition("/")
                stem, _, field = name.partition(".")
                if not samples or samples[-1]["__key__"] != head + slash + stem:
                    samples.append({"__key__": head + slash + stem})
                samples[-1][field] = tar.extractfile(member).read()
        shards.append(samples)
    return shards


def read_back(folder):
    return [sample for shard in by_shard(folder) for sample in shard]


def snapshot(folder):
    """All that a folder holds, hidden files too."""
    return {str(p.relative_to(folder)): p.is_dir() or p.read_bytes() for p in Path(folder).rglob("*")}


def run(capsys, *args):
    """The command's status, output and errors."""
    status = main([str(arg) for arg in args])
    return status, *capsys.readouterr()


def run_json(capsys, *args):
    return json.loads(run(capsys, *args, "--json")[1])


def start(*args, **options):
    return subprocess.Popen([*COMMAND, *map(str, args)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
