"""Decoding lazy fields: who gets a reference, many samples in flight, faults, and other processes."""

import itertools
import json
import random
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import pytest
import torch
from faulty_http import serve
from shardsets import jpeg, stop_after, write_tar

import shardline as sl
from shardline.sources.codecs import Decoder
from shardline.sources.codecs.parameters import field_value
from shardline.sources.storage.lazy import read_range, size_of

COUNT = 96


@dataclass(frozen=True)
class Peek(Decoder):
    """Gives 8 bytes as a number: at random, or at the place that a field names."""

    at: object = None
    is_random = reads_ranges = True

    @property
    def reads_fields(self):
        return isinstance(self.at, str)

    def given(self, sample):
        return replace(self, at=field_value(sample, self.at))

    def decode(self, data, seed, limits):
        if read_range(data, 0, 3) == b"bad":
            raise sl.DataError("It is bad.")
        at = seed % (size_of(data) - 8) if self.at is None else self.at
        return int.from_bytes(read_range(data, at, at + 7), "big")


def content(number):
    return random.Random(number).randbytes(3000)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("lazy")
    files = [
        (f"{n:03}.{field}", value)
        for n in range(COUNT)
        for field, value in [("bin", content(n)), ("json", json.dumps({"at": n}).encode())]
    ]
    write_tar(root / "s.tar", files)
    sl.build_index(root / "s.tar")
    for name, value in [*files[::2], ("bad.bin", b"bad" * 9), ("p.jpg", jpeg(1))]:
        (root / name).write_bytes(value)
    (root / "list.csv").write_text("file\n" + "".join(f"{n:03}.bin\n" for n in range(COUNT)))
    return root


def values(batches):
    return [(batch["__key__"], batch["bin"].tolist()) for batch in batches]


def test_who_gets_the_reference(data):
    def first(lazy, **decoders):
        return next(iter(sl.shards(data / "s.tar", lazy=lazy).decode(**decoders)))

    assert isinstance(first(["json"])["json"], sl.LazyFile)
    assert first(["bin"], bin=lambda file: file.open().read(5))["bin"] == content(0)[:5]
    picture, crop = sl.LazyFile(data / "p.jpg"), sl.image.random_resized_crop(8)
    lazy, eager = (next(iter(sl.mock({"a": x, "b": [x, x]}, 1).decode(a=crop, b=crop))) for x in (picture, jpeg(1)))
    assert torch.equal(torch.stack([lazy["a"], *lazy["b"]]), torch.stack([eager["a"], *eager["b"]]))
    assert torch.equal(crop(picture, seed=3), crop(jpeg(1), seed=3))
    with pytest.raises(sl.DataError, match="member_bytes"):
        list(sl.dataset([{"a": picture}], limits=sl.Limits(member_bytes=9)).decode(a=crop))


def test_decoders_that_read_fields_come_last(data):
    pipeline = sl.shards(data / "s.tar", lazy=["bin"]).decode(bin=Peek("json.at"))
    assert [s["bin"] for s in pipeline] == [int.from_bytes(content(n)[n : n + 7], "big") for n in range(COUNT)]
    samples = [{"bin": content(0), "json": text} for text in (b'{"at": 1}', b"{}", b'{"at": 2}')]
    assert [s["json"]["at"] for s in sl.dataset(samples).decode(bin=Peek("json.at"), on_error="skip")] == [1, 2]
    with pytest.raises(sl.DataError, match=r"item 1.*has no 'at'"):
        list(sl.dataset(samples).decode(bin=Peek("json.at")))


def test_a_call_in_a_map_draws_as_on_bytes(data):
    def draws(**options):
        return list(sl.shards(data / "s.tar", **options).map(lambda s: (Peek()(s["bin"]), Peek()(s["bin"]))))

    assert draws(lazy=["bin"]) == draws()
    assert len(set(draws()[0])) == 2


@pytest.mark.parametrize("shape", ["caller", "threads", "after a map", "unbatched"])
def test_many_samples_wait_at_once_and_the_batches_stay_the_same(data, shape):
    def build(base, **options):
        pipeline = sl.files(f"{base}/list.csv", **options).shuffle(10)
        pipeline = (pipeline.map(dict) if shape == "after a map" else pipeline).decode(bin=Peek())
        pipeline = pipeline.shuffle(1) if shape == "unbatched" else pipeline
        return pipeline.batched(4).parallel(2 * (shape == "threads"))

    now, most, lock = 0, 0, threading.Lock()

    def linger(handler):
        nonlocal now, most
        if handler.command == "GET":
            with lock:
                now += 1
                most = max(most, now)
            time.sleep(0.04 * (most < 16) * (3 if now > 4 else 1))
            with lock:
                now -= 1

    expected = values(build(data))
    with serve(data, intercept=linger) as server:
        assert values(build(server.url, lazy=["bin"], transport=sl.Transport(lazy_connections=32))) == expected
    assert 16 <= most <= 33
    assert not [thread for thread in threading.enumerate() if thread.name == "shardline-lazy"]


def test_local_files_are_decoded_on_the_callers_thread(data):
    threads = set()

    class Noting(Peek):
        def decode(self, data, seed, limits):
            threads.add(threading.current_thread())
            return 0

    assert len(list(sl.shards(data / "s.tar", lazy=["bin"]).decode(bin=Noting()).batched(8))) == COUNT // 8
    assert threads == {threading.current_thread()}


def test_resuming_under_faults(data):
    expected = values(sl.shards(data / "s.tar").shuffle(10).decode(bin=Peek()).batched(8))
    with serve(data, seed=2, reset=0.05, early_close=0.05) as server:
        one, two = (
            sl.shards(f"{server.url}/s.tar", lazy=["bin"]).shuffle(10).decode(bin=Peek()).batched(8).parallel(2)
            for _ in range(2)
        )
        head, state = stop_after(one, 3)
        two.load_state_dict(state)
        assert values(head) + values(two) == expected
        assert server.faults


@pytest.mark.parametrize("remote", [False, True])
def test_a_storage_fault_follows_the_sources_on_error(data, remote):
    with serve(data) as server:
        names = ["000", "001", "bad", "003", "gone", "005"]
        samples = [{"n": n, "bin": sl.LazyFile(f"{server.url if remote else data}/{n}.bin")} for n in names]
        with pytest.raises(sl.NotFoundError, match=r"item 4: its field 'bin' cannot be read: .*gone\.bin"):
            list(sl.dataset(samples).decode(bin=Peek(), on_error="skip"))
        with pytest.raises(sl.NotFoundError, match="item 4"):
            list(sl.dataset(samples).map(lambda sample: sample["bin"].read(), on_error="skip"))
        good = []
        with pytest.raises(sl.DataError, match=r"item 2.*It is bad"):
            good.extend(sample["n"] for sample in sl.dataset(samples).decode(bin=Peek()))
        assert good == ["000", "001"]
        skipping = sl.dataset(samples, on_error="skip").decode(bin=Peek())
        assert [sample["n"] for sample in skipping] == ["000", "001", "003", "005"]
        replacing = sl.dataset(samples, on_error="replace").decode(bin=Peek()).batched(2)
        assert [batch["n"] for batch in replacing] == [["000", "001"], ["003", "003"], ["005", "005"]]


def test_closing_does_not_wait_for_a_stalled_server(data):
    release = threading.Event()

    def stall(handler):
        if handler.command == "GET" and handler.path.endswith(".bin") and handler.path > "/004":
            release.wait(30)

    with serve(data, intercept=stall) as server:
        pipeline = sl.files(f"{server.url}/list.csv", lazy=["bin"]).decode(bin=Peek()).batched(4).parallel(2)
        began = time.monotonic()
        assert len(stop_after(pipeline, 1)[0]) == 1
        pipeline.close()
        left = [thread for thread in threading.enumerate() if thread.name in ("shardline-lazy", "shardline-work")]
        release.set()
    assert not left
    assert time.monotonic() - began < 20


def borrowing(url, other):
    transport = sl.Transport(headers={"X-Key": "k"}, refresh=lambda url: None)
    rows = sl.csv(f"{url}/list.csv", transport=transport)
    return rows.map(lambda row: {n: sl.LazyFile(f"{base}/{row['file']}") for n, base in [("a", url), ("b", other)]})


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_file_made_in_a_map_borrows_the_settings_only_for_the_sources_host(data, workers):
    own, foreign = set(), set()
    with (
        serve(data, intercept=lambda handler: own.add(handler.headers["X-Key"])) as server,
        serve(data, intercept=lambda handler: foreign.add(handler.headers["X-Key"])) as other,
    ):
        pipeline = borrowing(server.url, other.url).decode(a=Peek(0), b=Peek(0)).parallel(workers, mode="processes")
        assert [s["a"] == s["b"] for s in stop_after(pipeline, 3)[0]] == [True] * 3
    assert (own, foreign) == ({"k"}, {None})


@pytest.mark.slow
def test_processes_share_connections_and_report_their_bytes(data):
    expected = values(sl.shards(data / "s.tar").decode(bin=Peek()).batched(8))
    with serve(data) as server:
        source = sl.shards(f"{server.url}/s.tar", lazy=["bin"], transport=sl.Transport(connections=4))
        pipeline = source.decode(bin=Peek()).batched(8).parallel(2, mode="processes")
        assert values(pipeline) == expected
        assert server.accepted < 40 < 3 * COUNT < server.requests
        whole = sl.files(f"{server.url}/list.csv", lazy=["bin"]).decode(bin=bytes).parallel(1, mode="processes")
        assert len(list(whole)) == COUNT
        assert whole.stats().stages[0].fetched >= 3000 * COUNT


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:This DataLoader will create")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_references_come_back_from_dataloader_workers(data, context):
    with serve(data) as server:
        transport = sl.Transport(refresh=lambda url: None)
        pipeline = sl.shards(f"{server.url}/s.tar", lazy=["bin"], transport=transport).batched(8)
        loader = torch.utils.data.DataLoader(pipeline, batch_size=None, num_workers=2, multiprocessing_context=context)
        found = {key: file.read() for batch in loader for key, file in zip(batch["__key__"], batch["bin"])}
    assert found == {f"{n:03}": content(n) for n in range(COUNT)}


PEAK = """
import resource, sys
import shardline as sl
samples = sl.shards(sys.argv[1], lazy=["mp4"]).shuffle(1000).decode(mp4=lambda file: len(file.read(10**6, 10**6 + 999)))
assert sum(sample["mp4"] for sample in samples) == 999_000
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.slow
def test_a_window_of_large_members_takes_no_more_memory(tmp_path):
    peaks = []
    for size in (5 << 20, 500 << 20):
        with open(tmp_path / f"{size}.tar", "wb") as file:  # Its members' bytes are holes in the file.
            for n in range(1000):
                info = tarfile.TarInfo(f"{n}.mp4")
                info.size = size
                file.write(info.tobuf())
                file.seek(size, 1)
            file.write(bytes(1024))
        sl.build_index(tmp_path / f"{size}.tar")
        with serve(tmp_path) as server:
            peaks.append(int(subprocess.check_output([sys.executable, "-c", PEAK, f"{server.url}/{size}.tar"])))
            assert server.bytes_sent < 3_000_000
        (tmp_path / f"{size}.tar").unlink()
    assert peaks[1] < 1.2 * peaks[0]


def test_closing_ends_the_reads_of_a_function_on_threads(data):
    stalled, release, ended = threading.Event(), threading.Event(), []

    def stall(handler):
        if handler.command == "GET" and handler.path == "/001.bin":
            stalled.set()
            release.wait(30)

    def read(sample):
        try:
            return sample["bin"].read()
        finally:
            ended.append(sample["__key__"])

    with serve(data, intercept=stall) as server:
        files = [{"__key__": n, "bin": sl.LazyFile(f"{server.url}/{n}.bin")} for n in ("000", "001")]
        samples = iter(sl.dataset(files).map(read).parallel(2, mode="threads"))
        assert next(samples) == content(0)
        assert stalled.wait(20)
        samples.close()
        keys = sorted(ended)
        release.set()
    assert keys == ["000", "001"]


def test_a_resume_notices_that_a_generator_gives_other_references(data):
    def build(step):
        def files(_):
            return ({"bin": sl.LazyFile(data / f"{n:03}.bin")} for n in range(6)[::step])

        return sl.dataset([0]).flat_map(files)

    state, same, other = stop_after(build(1), 2)[1], build(1), build(-1)
    same.load_state_dict(state)
    assert [sample["bin"].read() for sample in same] == [content(n) for n in range(2, 6)]
    other.load_state_dict(state)
    with pytest.raises(sl.StateError, match="not as it was"):
        list(other)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_each_pass_asks_once_for_a_files_size(tmp_path, workers):
    with serve(tmp_path) as server:
        urls = sl.dataset([f"{server.url}/a.bin"] * 5)
        sizes = urls.map(lambda url: sl.LazyFile(url).size).parallel(workers, mode="processes")
        for size in (3, 7):
            (tmp_path / "a.bin").write_bytes(bytes(size))
            assert list(sizes) == [size] * 5
        sizes.close()
        assert server.requests == 2


def test_the_first_batches_wait_together(data):
    barrier, arrivals = threading.Barrier(32, timeout=10), itertools.count()

    def hold(handler):
        if handler.command == "GET" and handler.path.endswith(".bin") and next(arrivals) < 32:
            with suppress(threading.BrokenBarrierError):
                barrier.wait()

    with serve(data, intercept=hold) as server:
        pipeline = (
            sl.files(f"{server.url}/list.csv", lazy=["bin"]).decode(bin=Peek()).batched(16).parallel(2, mode="threads")
        )
        assert len(list(pipeline)) == COUNT // 16
    assert not barrier.broken
