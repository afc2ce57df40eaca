"""A trainer for the tests on Ray. Each line of its input names one of its functions and the arguments, in JSON."""

import json
import os
import signal
import sys
import time
import traceback
import warnings
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

import psutil
import pytest
import ray
import torch

import shardline as sl


def actors():
    """Those that live or wait for room."""
    return [each for each in ray._private.state.actors().values() if each["State"] != "DEAD"]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def record(pipeline):
    return [(images.clone(), rest, pipeline.state_dict()) for images, *rest in pipeline]


def assert_same(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        assert torch.equal(ours[0], theirs[0]) and repr(ours[1:]) == repr(theirs[1:])


def noisy(sample):
    return sample | {"noise": torch.rand(()).item()}


def photos(urls, **options):
    samples = sl.shards(urls, **options).shuffle(20).decode(jpg=sl.image.random_resized_crop(64, flip=True))
    return samples.map(noisy).to_tuple("jpg", "cls", "noise", "__key__").batched(8)


@contextmanager
def warned(words):
    with pytest.warns(sl.ShardlineWarning, match=words):
        yield


def no_cluster(address):
    before = os.environ["RAY_ADDRESS"]
    os.environ["RAY_ADDRESS"] = address
    try:
        with pytest.raises(sl.UsageError, match="No Ray cluster was found"):
            list(sl.mock(1, 4).map(abs).parallel(2, mode="ray"))
    finally:
        os.environ["RAY_ADDRESS"] = before
    assert not ray.is_initialized()


def same_batches(urls, nbytes):
    """`nbytes` is the size of each of two shards, of which one is local and one remote."""
    signal.signal(signal.SIGTERM, handler := lambda *_: sys.exit(1))
    plain, pipeline = photos(urls), photos(urls).parallel(2, mode="ray")
    for epoch in range(2):
        plain.set_epoch(epoch), pipeline.set_epoch(epoch)
        assert_same(record(pipeline), expected := record(plain))
    assert signal.getsignal(signal.SIGTERM) is handler

    plain.close()  # It reads its next epoch ahead, which would count as the trainer's reading.
    before, read = pipeline.stats(), psutil.Process().io_counters().read_chars
    pipeline.load_state_dict(expected[0][2])
    assert_same(record(pipeline), expected[1:])
    by_trainer = psutil.Process().io_counters().read_chars - read
    record(photos(urls))
    without_ray = psutil.Process().io_counters().read_chars - read - by_trainer
    assert by_trainer < nbytes / 2 < without_ray, (by_trainer, nbytes, without_ray)
    source, decode = (row for row in (pipeline.stats() - before).stages if row.name in ("ListShards", "Decode"))
    assert source.fetched > nbytes / 2 and decode.items == 56 and decode.busy > 0, (source, decode)

    assert len(actors()) == 2
    for images, *_ in pipeline:
        images += 1  # It is the loop's own.
        break
    wait_until(lambda: not actors())


def files_out_of_reach(here, there):
    os.chdir(here)
    pipeline = photos("s-000.tar").parallel(1, mode="ray", init=lambda: os.chdir(there))
    with warned("cannot read what the trainer can"):
        assert_same(record(pipeline), record(photos("s-000.tar")))
    pipeline.close()


def lost_node(node, family):
    def slowly(number):
        time.sleep(0.02)
        return [(number, ray.get_runtime_context().get_node_id())]

    pipeline = sl.dataset(range(300)).flat_map(slowly).with_epoch(1 << 30).parallel(4, mode="ray")
    found = []
    with warned("was lost"):
        items = iter(pipeline)
        while not found or found[-1][1] != node:
            found.append(next(items))
        for pid in family:
            for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        found += islice(items, 400)
    assert [number for number, _ in found] == [number % 300 for number in range(len(found))]
    pipeline.close()


def deadly_sample(urls):
    def fragile(sample):
        if sample["cls"] == 21:
            os.kill(os.getpid(), signal.SIGKILL)
        return sample["cls"]

    pipeline = sl.shards(urls, fields=["cls"]).decode().map(fragile).batched(2).parallel(1, mode="ray")
    with warned("was lost"), pytest.raises(sl.WorkerError, match=r"keys .*'000021'.* of .*s-000\.tar"):
        list(pipeline)
    wait_until(lambda: not actors())


def bounded(folder):
    def large(number):
        Path(folder, str(number)).touch()
        return torch.zeros(16 << 20, dtype=torch.uint8)

    pipeline = sl.dataset(range(500)).map(large).parallel(1, mode="ray", prefetch=400)
    for taken, _ in enumerate(islice(pipeline, 30), 1):
        time.sleep(0.05)
        assert len(os.listdir(folder)) - taken <= (256 + 64) // 16 + 1
    pipeline.close()


def ranks_on_a_full_cluster(urls):
    nothing_is_left()  # Ray counts a lost node's CPUs until it has given the node up.
    cpus = int(ray.cluster_resources()["CPU"])
    taken = ray.util.placement_group([{"CPU": 1}] * (cpus - 1))
    assert taken.wait(120)
    ranks = [photos(urls, rank=rank, world_size=2).parallel(50, mode="ray") for rank in range(2)]
    steps = list(zip(*ranks, strict=True))
    for rank in range(2):
        assert repr([step[rank] for step in steps]) == repr(list(photos(urls, rank=rank, world_size=2)))
        ranks[rank].close()
    ray.util.remove_placement_group(taken)
    wait_until(lambda: not actors())


def held_open():
    global items
    items = iter(sl.mock(1, 10**6).map(lambda _: os.getpid()).parallel(1, mode="ray"))
    return next(items)


def nothing_is_left():
    wait_until(lambda: not actors() and ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])


if __name__ == "__main__":
    answers, sys.stdout = os.fdopen(os.dup(1), "w"), sys.stderr
    os.dup2(2, 1)
    warnings.filterwarnings("ignore", "parallel.* has only")
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = [globals()[name](*arguments), None]
        except BaseException:
            answer = [None, traceback.format_exc()]
        print(json.dumps(answer), file=answers, flush=True)
