import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest
from faulty_http import serve
from tool_kit import run, run_json, start, write_dataset, write_tar

import shardline as sl
from shardline.cli import COMMANDS, main, terminal
from shardline.tools.jobs.progress import Progress

HOSTILE = "\x1b]0;title\x07\x9b2J\u202e\r"


def test_help_and_the_data_tools_never_import_torch(tmp_path):
    source = write_dataset(tmp_path / "in")
    commands = [
        ["info", source],
        ["verify", source, "--decode", "--work", tmp_path],
        ["reshard", source, tmp_path / "a"],
    ]
    commands += [["pack", source, tmp_path / "b"], ["index", source], ["ls", source], ["get", "0001", source]]
    script = f"""
import sys
from shardline.cli import main
try:
    main(["--help"])
except SystemExit:
    assert "numpy" not in sys.modules
for command in {[list(map(str, command)) for command in commands]}:
    assert main(command) == 0 and "torch" not in sys.modules, command
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(name in done.stdout for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_and_a_function(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert "--json" in capsys.readouterr().out and callable(getattr(sl.tools, name))


@pytest.mark.parametrize("indexed", [False, True])
def test_info_ls_and_get(tmp_path, capsys, indexed):
    write_tar(tmp_path / "0.tar", [("a.txt", b"one"), ("a.cls", b"1"), ("b.txt", b"three")])
    write_tar(tmp_path / "1.tar", [("../c.txt", b"\xff")])
    if indexed:
        assert run_json(capsys, "index", tmp_path, "-j1") == {"shards": 2, "samples": 3, "size": 20480}
    info = run_json(capsys, "info", tmp_path, "-j1")
    assert (info["samples"], info["size"], [s["indexed"] for s in info["shards"]]) == (3, 20480, [indexed] * 2)
    assert info["fields"] == {
        "cls": {"present": 1, "missing": 2, "size": 1, "smallest": 1, "largest": 1},
        "txt": {"present": 3, "missing": 0, "size": 9, "smallest": 1, "largest": 5},
    }
    assert re.search(r"cls +1 +2 ", run(capsys, "info", tmp_path, "-j1")[1])
    assert run(capsys, "ls", tmp_path) == (0, "a\nb\n../c\n", "")
    assert run_json(capsys, "ls", tmp_path, "-n1") == {
        "key": "a",
        "shard": f"{tmp_path}/0.tar",
        "fields": {"txt": 3, "cls": 1},
    }
    assert run(capsys, "get", "b", tmp_path, "--field", "txt") == (0, "three", "")
    assert run(capsys, "get", "../c", tmp_path, "--out", tmp_path / "saved")[0] == 0
    assert (tmp_path / "saved/c.txt").read_bytes() == b"\xff"
    assert "--overwrite" in run(capsys, "get", "../c", tmp_path, "--out", tmp_path / "saved")[2]
    assert run(capsys, "get", "z", tmp_path)[0] == 1


def test_a_stale_index_is_not_reported_as_the_truth(tmp_path, capsys):
    write_tar(write_dataset(tmp_path) / "in-00.tar", [("a.txt", b"")])
    status, out, error = run(capsys, "info", tmp_path, "-j1")
    assert (status, out) == (1, "") and "--no-index" in error
    assert run_json(capsys, "info", tmp_path, "-j1", "--no-index")["samples"] == 31


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["info", "absent.tar"], 1, "absent.tar"),
        (["frobnicate"], 2, "invalid choice"),
        (["pack", "a", "b", "--shard-size", "big"], 2, "not a size"),
        (["pack", "absent", "b"], 1, "absent"),
        (["ls", "a.tar", "--storage-options", '{"secret": "hunter2"'], 2, "not JSON"),
        (["ls", "a.tar", "--storage-options", "secret=hunter2"], 2, "neither"),
        (["index", "pipe:true"], 2, "cannot be indexed"),
    ],
)
def test_a_failure_is_one_line(tmp_path, monkeypatch, capsys, args, status, words):
    monkeypatch.chdir(tmp_path)
    code, out, error = run(capsys, *args)
    assert (code, out, error.count("\n")) == (status, "", 1) and words in error and "hunter2" not in error


def test_storage_options_reach_the_server_and_no_output(tmp_path, capsys):
    seen = set()
    with serve(write_dataset(tmp_path), intercept=lambda handler: seen.add(handler.headers["X-Token"])) as server:
        options = ["--storage-options", json.dumps({"headers": {"X-Token": "hunter2"}})]
        status, out, _ = run(capsys, "info", f"{server.url}/in-{{00..03}}.tar?token=hunter2", *options, "--json", "-j1")
    assert (status, seen, json.loads(out)["samples"]) == (0, {"hunter2"}, 40) and "hunter2" not in out


def test_data_never_reaches_the_terminal_raw(tmp_path, capsys):
    write_tar(tmp_path / f"in/{HOSTILE}.tar", [(f"{HOSTILE}.{HOSTILE}", HOSTILE.encode()), ("\udcff.txt", b"")])
    twice = write_tar(tmp_path / f"{HOSTILE}.tar", [(f"{HOSTILE}.txt", b"")] * 2)
    source, work = tmp_path / "in", ["--work", tmp_path]
    for args in (
        ["ls", "-l", source],
        ["info", source],
        ["get", HOSTILE, source],
        ["verify", twice, *work],
        ["ls", twice],
    ):
        for flags in ([], ["--json"]):
            text = "".join(run(capsys, *args, *flags)[1:])
            assert "title" in text and text.replace("\n", "").isprintable()
    ours, theirs = pty.openpty()
    field = HOSTILE.lower()
    subprocess.run(
        [sys.executable, "-m", "shardline", "get", HOSTILE, source, "--field", field], stdout=theirs, check=True
    )
    assert os.read(ours, 1000) == b"\\x1b]0;title\\x07\\x9b2J\\u202e\r\n"
    os.close(ours)
    os.close(theirs)


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    with start("ls", "-l", write_dataset(tmp_path, 4000, 4000)) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_ctrl_c_is_one_line(tmp_path):
    fifo = tmp_path / "stream.tar"
    os.mkfifo(fifo)
    with (
        start("ls", fifo, "--no-index", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process,
        open(fifo, "wb"),
    ):
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == (b"shardline: interrupted.\n", 130)


def test_standard_input(tmp_path):
    data = (write_dataset(tmp_path / "in") / "in-00.tar").read_bytes()
    with start("reshard", "-", tmp_path / "in/in-01.tar", tmp_path / "out", "--json", stdin=subprocess.PIPE) as process:
        assert json.loads(process.communicate(data)[0])["samples"] == 20


def test_progress_has_a_rate_and_the_time_left(tmp_path, capsys, monkeypatch):
    reports = []
    sl.tools.reshard(write_dataset(tmp_path / "in"), tmp_path / "out", shards=2, workers=1, progress=reports.append)
    assert {r.action: (r.done, r.total, r.unit) for r in reports} == {
        "Copying": (4, 4, "shards"),
        "Writing": (40, 40, "samples"),
    }
    clock = iter([0, 100])
    monkeypatch.setattr(terminal, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    terminal.StatusLine().show(Progress("Writing", "samples", 1000, 9000, 100))
    assert capsys.readouterr() == ("", "Writing: 1,000 of 9,000 samples, 100.0/s, 0:01:20 left\n")


@pytest.mark.parametrize(
    ("args", "shown"),
    [
        (["info", "a.tar", "--storage_options", '{"secret": "SECRET"}'], "--storage_options ***"),
        (["info", "a.tar", "--token=SECRET"], "--token."),
        (["ls", "a.tar", "--json", "-x", "http://me:SECRET@127.0.0.1/a.tar"], "-x ***"),
        (["http://127.0.0.1/a.tar?sig=SECRET"], "invalid choice"),
    ],
)
def test_bad_usage_shows_no_secret(capsys, args, shown):
    status, _, error = run(capsys, *args)
    assert status == 2 and shown in error and "SECRET" not in error
