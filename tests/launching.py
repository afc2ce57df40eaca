"""For tests that start several ranks: launching them on loopback, and learning what each one saw.

A launch is slow, so one script runs many cases and reports each. Sample number i has the class i, so the
labels that reach the loss name the samples that were trained on.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path

TESTS = Path(__file__).resolve().parent
EXAMPLES = TESTS.parent / "examples"
SIZES = [17, 0, 30, 6]
EVERYTHING = list(range(sum(SIZES)))


class Interrupted(Exception):
    pass


def environment(**more):
    paths = [str(TESTS), str(EXAMPLES), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MASTER_ADDR": "127.0.0.1",
        "RES_OPTIONS": "attempts:0",  # torch's store would ask the name server what ::ffff:127.0.0.1 is called.
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        **more,
    }


def torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    addresses = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *addresses]


@contextlib.contextmanager
def started(arguments, folder, **more):
    """A Python process in `folder`, and the file with its output. Its process group ends with the block."""
    with (folder / "output.txt").open("w") as output:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(
            command, cwd=folder, env=environment(**more), stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process, folder / "output.txt"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on to its ranks.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(40)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run(arguments, folder, **more):
    with started(arguments, folder, **more) as (process, output):
        assert process.wait() == 0, output.read_text()[-6000:]


def report(name, value, rank, folder="."):
    with open(f"{folder}/report-{rank}.jsonl", "a") as file:
        file.write(json.dumps([name, value]) + "\n")


def reports(folder):
    """For each name, what the ranks reported, in their order."""
    found = {}
    for path in sorted(folder.glob("report-*.jsonl")):
        for name, value in map(json.loads, path.read_text().splitlines()):
            found.setdefault(name, []).append(value)
    return found


def outcome(function, *arguments, **keywords):
    """What the function returns, or its error as text."""
    try:
        return function(*arguments, **keywords)
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"


def trained_on(train, *arguments, stop=None, **keywords):
    """The labels of each step of `train`, which is interrupted when it has taken `stop` steps."""
    from torch.nn import functional

    steps, real = [], functional.cross_entropy

    def watching(logits, labels):
        if len(steps) == stop:
            raise Interrupted
        steps.append(labels.tolist())
        return real(logits, labels)

    functional.cross_entropy = watching
    try:
        with contextlib.suppress(Interrupted):
            train(*arguments, **keywords)
    finally:
        functional.cross_entropy = real
    return steps


def samples(ranks, start=0, stop=None):
    """The sorted samples of some steps of all ranks."""
    assert not any(isinstance(steps, str) for steps in ranks), ranks
    return sorted(number for steps in ranks for step in steps[start:stop] for number in step)


def check_epochs(ranks, epochs, expected=EVERYTHING):
    """Each epoch holds every sample once, in as many steps on each rank, and in an order of its own."""
    assert samples(ranks) == sorted(expected * epochs)
    (length,) = {len(steps) // epochs for steps in ranks}
    for epoch in range(epochs):
        assert samples(ranks, epoch * length, (epoch + 1) * length) == expected
    assert len({str(ranks[0][epoch * length : (epoch + 1) * length]) for epoch in range(epochs)}) == epochs


def check_resume(whole, resumed, saved_at):
    """A resumed run takes the steps that the unbroken one took after the checkpoint."""
    assert samples(resumed)
    assert resumed == [steps[saved_at:] for steps in whole]


def check_refused(ranks, *words):
    for message in ranks:
        assert isinstance(message, str) and all(word in message for word in words), message
