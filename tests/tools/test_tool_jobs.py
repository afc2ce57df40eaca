"""Worker processes, and jobs that are killed."""

import os
import signal
import sys
import threading
import warnings
from contextlib import contextmanager, suppress

import psutil
import pytest
from faulty_http import serve
from tool_kit import run, run_json, snapshot, start, wait_for, write_dataset, write_files

import shardline as sl
from shardline.sources.shards import write_shard
from shardline.tools.jobs.runner import Runner


def in_a_worker(tmp_path, action):
    """Run two tasks on two workers, so that `action` runs in the other process."""
    caller, began = os.getpid(), str(tmp_path / "began")

    def task(_):
        if os.getpid() != caller:
            open(began, "w").close()
            return action()
        return wait_for(lambda: os.path.exists(began))

    with Runner(2, False, None) as runner:
        return next(result for result in runner.map(task, [0, 1], "Testing") if result is not None)


def test_a_worker_has_no_torch_and_passes_on_warnings(tmp_path):
    def action():
        warnings.warn("look", sl.ShardlineWarning, stacklevel=1)
        return os.getpid(), "torch" in sys.modules

    with pytest.warns(sl.ShardlineWarning, match="look"):
        pid, has_torch = in_a_worker(tmp_path, action)
    assert not has_torch and not psutil.pid_exists(pid)


def test_a_workers_error_is_raised(tmp_path):
    with pytest.raises(ZeroDivisionError):
        in_a_worker(tmp_path, lambda: 1 / 0)


def test_a_workers_death_is_raised(tmp_path):
    with pytest.raises(sl.WorkerError, match="killed by SIGKILL"):
        in_a_worker(tmp_path, lambda: os.kill(os.getpid(), signal.SIGKILL))


@contextmanager
def holding(root, name):
    """A server that leaves reads of `name` unanswered until `release`, and lists the files that were read."""
    asked, release, reads = threading.Event(), threading.Event(), []

    def intercept(handler):
        if handler.command == "GET" and handler.headers["Range"] != "bytes=0-0":
            reads.append(handler.path)
            if handler.path.endswith(name):
                asked.set()
                release.wait()

    with serve(root, intercept=intercept) as server:
        try:
            yield server.url, asked, release, reads
        finally:
            release.set()


def kill_when(args, condition):
    """SIGKILL the command alone, and see its workers go."""

    def gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    with start(*args, "-j2") as process:
        try:
            wait_for(lambda: process.poll() is not None or condition())
            assert process.poll() is None, process.stderr.read()
            workers = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert len(workers) == 2  # The worker, and the interpreter that forked it.
    wait_for(lambda: all(map(gone, workers)))


def count(folder, pattern):
    return len(list(folder.rglob(pattern))) if folder.exists() else 0


def test_pack_continues_after_a_kill(tmp_path, capsys):
    rows = "".join(f"{n}.txt,c{n % 2}\n" for n in range(8))
    write_files(tmp_path / "in", {f"{n}.txt": str(n) for n in range(8)} | {"list.csv": "path,label\n" + rows})
    out = tmp_path / "out"
    with holding(tmp_path / "in", "/2.txt") as (url, asked, release, reads):
        args = ["pack", f"{url}/list.csv", out, "--shards", 4, "--no-shuffle"]
        kill_when(args, lambda: asked.is_set() and count(out, "*.done") == 3)
        release.set()
        assert "has not finished" in run(capsys, "verify", out, "--work", tmp_path, "-j1")[1]
        before = snapshot(out)
        status, _, error = run(capsys, *args, "--checksums")
        assert status == 2 and "differs from this one in: checksums" in error and snapshot(out) == before
        reads.clear()
        assert run(capsys, *args)[0] == 0
        assert sorted(set(reads)) == ["/2.txt", "/3.txt", "/list.csv"]
    sl.tools.pack(tmp_path / "in/list.csv", tmp_path / "whole", shards=4, shuffle=False, workers=1)
    assert snapshot(out) == snapshot(tmp_path / "whole")


@pytest.mark.parametrize("command", ["reshard", "regroup", "verify", "index"])
def test_the_others_continue_after_a_kill(tmp_path, capsys, command):
    source = write_dataset(tmp_path / "in", index=False, suffix=".tar.gz")
    with holding(source, "in-01.tar.gz") as (url, asked, release, reads):

        def args(out):
            urls = f"{url}/in-{{00..03}}.tar.gz"
            return {
                "reshard": ["reshard", urls, out, "--shuffle", "--shards", 3],
                "regroup": ["reshard", urls, out, "--regroup"],
                "verify": ["verify", urls, "--work", out],
                "index": ["index", urls, "--out", out],
            }[command]

        out = tmp_path / "out"
        kill_when(args(out), lambda: asked.is_set() and count(out, "*.index" if command == "index" else "*.done") == 3)
        release.set()
        reads.clear()
        assert run_json(capsys, *args(out), "-j1")["samples"] == 40
        assert {path for path in reads if path.endswith(".gz")} == {"/in-01.tar.gz"}
        assert run(capsys, *args(tmp_path / "whole"), "-j1")[0] == 0
    assert snapshot(out) == snapshot(tmp_path / "whole")


def test_changed_input_is_another_job(tmp_path):
    source, out = write_dataset(tmp_path / "in"), tmp_path / "out"

    def interrupt(progress):
        if progress.action == "Writing" and progress.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sl.tools.reshard(source, out, shards=4, workers=1, progress=interrupt)
    write_dataset(source, 30, overwrite=True)
    with pytest.raises(FileExistsError, match="differs from this one in: input"):
        sl.tools.reshard(source, out, shards=4, workers=1)
    sl.tools.reshard(source, out, shards=4, workers=1, overwrite=True)
    sl.tools.reshard(source, tmp_path / "whole", shards=4, workers=1)
    assert snapshot(out) == snapshot(tmp_path / "whole")


def interrupt(source, out):
    """Leave a job that has written two of its four shards."""
    written = []

    def write_two(*args, **options):
        if len(written) == 2:
            raise KeyboardInterrupt
        written.append(write_shard(*args, **options))
        return written[-1]

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("shardline.tools.jobs.destination.write_shard", write_two)
        sl.tools.reshard(source, out, shards=4, workers=1, work=os.path.dirname(source) + "/work")


@pytest.mark.parametrize("name", ["", "%03d.tar", "v2%02d.tar", "a-%d-of-4.tar.gz"])
@pytest.mark.parametrize("remote", [False, True])
def test_an_unfinished_job_is_not_read_as_a_smaller_dataset(tmp_path, name, remote):
    source, out = f"{write_dataset(tmp_path / 'in')}/*.tar", f"{'memory:/' * remote}{tmp_path}/out"
    interrupt(source, f"{out}/{name}")
    for urls, options in [(out, {}), (f"{out}/*", {"index": False}), (f"{out}/", {"on_error": "skip"})]:
        with pytest.raises(sl.DataError, match=r"has not finished.*run the same command again"):
            list(sl.shards(urls, **options))
    sl.tools.reshard(source, f"{out}/{name}", shards=4, workers=1, work=tmp_path / "in/work")
    assert len(sl.shards(out)) == 40


def test_an_unfinished_job_leaves_named_shards_and_its_neighbours_readable(tmp_path):
    sl.tools.reshard(write_dataset(tmp_path / "in"), f"{tmp_path}/v1-%02d.tar", workers=1)
    interrupt(f"{tmp_path}/v1-*.tar", f"{tmp_path}/v2-%02d.tar")
    assert len(sl.shards(f"{tmp_path}/v1-*.tar")) == 40
    assert len(sl.shards(f"{tmp_path}/v2-{{00..01}}.tar")) == 20


def test_a_folder_that_lacks_a_shard_of_its_manifest_warns(tmp_path):
    folder = write_dataset(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(sl.shards(f"{folder}/*[01].tar")) == 20
        (folder / "in-02.tar").unlink()
        with pytest.warns(sl.ShardlineWarning, match=r"lacks 1 of the shards in its manifest, such as in-02\.tar"):
            assert len(sl.shards(folder)) == 30
        sl.build_index(folder)
        assert len(sl.shards(folder)) == 30
