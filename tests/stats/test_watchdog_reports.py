"""Each planted hang ends when its report has been seen, so no test depends on the machine's speed."""

import threading
import time
import warnings

import pytest
from faulty_http import serve
from torch.utils.data import DataLoader

import shardline as sl

PATIENCE = 60


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    with sl.ShardWriter(str(folder / "%d.tar"), max_count=4) as writer:
        for n in range(8):
            writer.write({"__key__": f"{n:03d}", "cls": n})
    return folder


class Reports:
    """A file of warnings, which worker processes can write to as well."""

    def __init__(self, path):
        self.path = str(path)
        path.touch()

    def stages(self):
        path = self.path

        def listen():
            def show(message, *_):
                with open(path, "a") as file:
                    file.write(f"{message}\n\n")

            warnings.simplefilter("always")
            warnings.showwarning = show

        def until_reported(words):
            deadline = time.monotonic() + PATIENCE
            while time.monotonic() < deadline:
                with open(path) as file:
                    if found := [report for report in file.read().split("\n\n") if words in report]:
                        return found
                time.sleep(0.01)
            raise AssertionError(f"no report has {words!r}")

        def stuck(sample):
            if sample["__key__"] == "005":
                until_reported("'005'")
            return sample

        return listen, until_reported, stuck


@pytest.fixture
def planted(tmp_path):
    listen, *_ = functions = Reports(tmp_path / "reports").stages()
    with warnings.catch_warnings():
        listen()
        yield functions


def watchdogs():
    return [thread for thread in threading.enumerate() if thread.name == "shardline-watchdog"]


@pytest.mark.parametrize("where", ["caller", "threads", "processes", "loader"])
def test_a_hung_map_is_reported_with_its_sample_and_stack(folder, planted, where):
    listen, until_reported, stuck = planted
    pipeline = sl.shards(folder, hang_seconds=0.2).map(stuck).batched(2)
    if where in ("threads", "processes"):
        pipeline = pipeline.parallel(2, mode=where, init=listen)
    assert len(list(DataLoader(pipeline, batch_size=None, num_workers=2) if where == "loader" else pipeline)) == 4
    pipeline.close()
    (report,) = until_reported("'005'")
    assert report.startswith("Map(stuck) seems to hang")
    assert "1.tar" in report and " in stuck\n" in report
    assert {row.name: row.items for row in pipeline.stats().stages}["Map"] == 8


def test_a_hung_generator_is_reported(folder, planted):
    def each(samples):
        yield from map(planted[2], samples)

    assert len(list(sl.shards(folder, hang_seconds=0.2).compose(each))) == 8
    assert "each" in planted[1]("'005'")[0].partition("seems to hang")[0]


def test_a_read_that_does_not_return_is_reported_without_its_token(folder, planted):
    def hold(handler):
        if handler.command == "GET" and handler.path.startswith("/1.tar"):
            planted[1]("/1.tar")

    with serve(folder, intercept=hold) as server:
        urls = server.url + "/{0..1}.tar?token=hunter22"
        assert len(list(sl.shards(urls, index=False, hang_seconds=0.2))) == 8
    report = planted[1](f"reading {server.url}/1.tar")[0]
    assert report.startswith("ListShards") and "hunter22" not in report


def test_a_hang_outside_any_stage_is_reported_too(folder, planted):
    pipeline = (
        sl.shards(folder, hang_seconds=0.1).decode().parallel(1, mode="threads", init=lambda: planted[1]("no stage"))
    )
    assert len(list(pipeline)) == 8
    pipeline.close()
    assert planted[1]("no stage")[0].startswith("The pipeline seems to hang")


def test_slow_progress_and_a_resting_consumer_are_not_hangs(folder):
    def slow(sample):
        time.sleep(0.15)
        return sample

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sl.ShardlineWarning)
        for _ in sl.shards(folder, hang_seconds=0.6).map(slow).batched(8):
            time.sleep(1.5)
    assert [str(each.message) for each in caught if each.category is sl.ShardlineWarning] == []


def test_the_thread_lives_only_during_a_pass(folder):
    before = watchdogs()
    pipeline = sl.shards(folder)
    items = iter(pipeline)
    assert watchdogs() == before
    next(items)
    assert len(watchdogs()) == len(before) + 1
    del items
    assert watchdogs() == before
    list(pipeline)
    assert watchdogs() == before
    assert all(watchdogs() == before for _ in sl.shards(folder, hang_seconds=None))
    with pytest.raises(sl.UsageError, match="hang_seconds"):
        sl.shards(folder, hang_seconds=0)
