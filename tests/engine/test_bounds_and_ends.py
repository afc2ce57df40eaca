"""Look-aheads are bounded in bytes, and passes end cleanly whatever happens."""

import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from itertools import count, islice

import numpy as np
import pytest
import torch
from faulty_http import serve
from shardsets import flat, make_shards, stop_after

import shardline as sl
from shardline.stages.base.values import size_of
from shardline.testing.leaks import nothing_left

MB = 1 << 20


class Large:
    """Counts the large samples that were made. Zeroed memory that is never touched costs nothing."""

    def __init__(self, small_first=0):
        self.made, self.small_first = 0, small_first

    def __len__(self):
        return self.small_first + 400

    def __getitem__(self, number):
        self.made += number >= self.small_first
        return {"n": number, "bin": np.zeros(10 * MB if number >= self.small_first else 1, np.uint8)}


LOOK_AHEADS = {
    "a dataset": lambda data: sl.dataset(data),
    "a map after a filter": lambda data: sl.dataset(range(len(data))).select(lambda _: True).map(data.__getitem__),
    "threads": lambda data: sl.dataset(data).parallel(2, mode="threads"),
    "a mixture": lambda data: sl.mix([sl.dataset(data), sl.dataset(data)]),
    "nested mixtures": lambda data: sl.mix([sl.mix([sl.dataset(data)] * 3, until="never")] * 2, tag="from"),
    "lanes": lambda data: sl.dataset(data, lanes=4).shuffle(3).compose(Identity()),
    "interleave": lambda data: sl.interleave([sl.dataset(data)] * 3),
    "a generator": lambda data: sl.generate(lambda: map(data.__getitem__, range(len(data)))),
    "compose": lambda data: sl.dataset(range(len(data))).compose(lambda numbers: map(data.__getitem__, numbers)),
    "small batches": lambda data: sl.dataset(data).batched(1, collate=list).map(lambda batch: batch[0]),
}


class Identity(sl.stages.WindowStage):
    window = 1

    def run(self, items):
        return items


@pytest.mark.parametrize("small_first", [0, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LOOK_AHEADS)
def test_a_look_ahead_is_bounded_in_bytes(name, small_first):
    data, ahead, taken = Large(small_first), [], 0
    for sample in LOOK_AHEADS[name](data):
        taken += sample["n"] >= small_first
        ahead.append(data.made - taken)
        if taken == 200:
            break
    assert taken == 200 and max(ahead) <= 24


@pytest.mark.parametrize("mode", [None, "threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_a_task_that_runs_out_of_room_loses_nothing_and_does_nothing_twice(mode):
    def build():
        numbers = sl.dataset(range(3000)).flat_map(lambda n: [n] * (n % 3))
        large = numbers.map(lambda n: (n, bytes(9 * MB if 2000 < n < 2030 else 1))).map(lambda pair: pair[0])
        return large.parallel(2, mode=mode) if mode else large

    wanted, pipeline = [n for n in range(3000) for _ in range(n % 3)], build()
    assert list(pipeline) == wanted and pipeline.stats().as_dict()["data/Map/items"] == len(wanted)
    for steps in range(2003, 2009) if mode != "processes" else ():
        head, state = stop_after(build(), steps)
        (resumed := build()).load_state_dict(state)
        assert head + list(resumed) == wanted
    pipeline.close()


def test_the_size_of_what_users_keep_in_samples():
    from PIL import Image

    holder = dataclasses.make_dataclass("Holder", ["x"])
    for value in (
        [bytes(1000)] * 1000,
        {"a": ("x" * MB,)},
        torch.zeros(MB // 4),
        Image.new("RGB", (512, 512)),
        holder(np.zeros(MB, np.uint8)),
    ):
        assert 0.9 * MB < size_of(value) < 1.2 * MB
    (loop := []).append(loop)
    assert size_of(loop) < 1000 and size_of(torch.zeros(9).to_sparse()) < 1000


UNLUCKY = sl.dataset(range(3)).select(lambda _: sl.rng().random() < 0.1)


def test_a_cycle_that_happens_to_be_empty_ends_nothing():
    assert len(list(UNLUCKY.with_epoch(60))) == len(list(islice(UNLUCKY.repeat(), 60))) == 60
    assert 40 < len(list(UNLUCKY.repeat(200))) < 80
    assert sum(n < 9 for n in islice(sl.mix([UNLUCKY, sl.dataset([9])], [1, 1], until="never"), 256)) == 128
    flaky = sl.dataset(range(2)).map(lambda n: n if sl.rng().random() < 0.5 else 1 / 0, on_error="skip")
    assert len(list(flaky.with_epoch(60))) == 60


@pytest.mark.parametrize(
    "build",
    [
        lambda empty: empty.repeat(),
        lambda empty: empty.with_epoch(3),
        lambda empty: sl.mix([sl.dataset([1]), empty], until="never").slice(999),
        lambda empty: sl.generate(list).repeat(),
        lambda empty: sl.dataset([[]] * 50_000).repeat().pack(4),
    ],
)
@pytest.mark.filterwarnings("ignore::shardline.ShardlineWarning")
def test_a_source_that_stays_empty_is_an_error(build, monkeypatch):
    monkeypatch.setattr("shardline.engine.operators.base.Operator.patience", 60_000)
    with pytest.raises(sl.ShardlineError, match="stays empty"):
        list(build(sl.dataset(range(3)).select(lambda _: False).shuffle_shards()))


def test_empty_shards_are_an_error_only_in_an_endless_pass(tmp_path):
    urls = make_shards(tmp_path, [0, 0], index=False)
    assert list(sl.shards(urls).repeat(3)) == []
    with pytest.raises(sl.ShardlineError, match="64 resampled shards in a row"):
        list(sl.shards(urls, resample=True))


def test_one_mask_marks_every_kind_of_padding(monkeypatch):
    votes = iter([1, 1, 0] * 3)
    monkeypatch.setattr("shardline.engine.operators.delivery.Together._vote", lambda *_: votes.__next__)
    rows = sl.dataset([{"x": n} for n in range(3)]).select(bool)
    own, filler = rows.batched(4, pad=True).end_together("last")
    assert own["__pad__"].tolist() == [False, False, False, True] and filler["__pad__"].tolist() == [True] * 4
    own, filler = rows.to_tuple("x").batched(4, pad=True).end_together("last")
    assert (own[1].tolist(), own[2], filler[1].tolist(), filler[2]) == ([False] * 3 + [True], False, [True] * 4, True)
    assert [batch["__pad__"] for batch in rows.batched(4).end_together("last")] == [False, True]
    (again,) = rows.batched(4, pad=True).unbatched().batched(5, pad=True)
    assert again["__pad__"].tolist() == [False, False, False, True, True]


def warnings_of(pipeline):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(3):
            list(pipeline)
    pipeline.close()
    return sum("same first samples" in str(warning.message) for warning in said)


@pytest.mark.parametrize("index", [True, False])
def test_short_epochs_that_never_reach_most_samples_warn_once(tmp_path, index):
    source = sl.shards(make_shards(tmp_path, [30], index=index))
    for short in (
        source.with_epoch(10),
        source.decode().parallel(2).batched(4).with_epoch(3),
        source.with_epoch(10).batched(4, drop_last=True),
        sl.mix([sl.dataset(range(999)), source], until="never").with_epoch(10),
    ):
        assert warnings_of(short) == 1
    for sound in (
        source.with_epoch(30),
        source.with_epoch(45),
        source.shuffle(99).with_epoch(9),
        source.repeat().with_epoch(45),
    ):
        assert warnings_of(sound) == 0
    # Without an index, a shard is read from its start however the shards are shuffled.
    assert warnings_of(source.shuffle(4).with_epoch(8)) == (not index)


class Mute(Exception):
    def __str__(self):
        raise RuntimeError("no words")


class MuteData(Mute, sl.DataError):
    pass


@pytest.mark.parametrize("kind", [Mute, MuteData])
def test_an_exception_without_words_is_skipped_like_any_other(kind):
    def check(value):
        if value in (2, b"2"):
            raise kind
        return value

    numbers, fields = sl.dataset(range(4)), sl.dataset([{"a": b"%d" % n} for n in range(4)])
    for pipeline in (
        numbers.map(check, on_error="skip"),
        numbers.map(check, on_error="skip").parallel(2, mode="threads" if kind is Mute else "processes"),
        numbers.batched_by(check, 2, on_error="skip"),
        fields.decode(a=check, on_error="skip"),
    ):
        assert (len(list(pipeline)), pipeline.skipped) == (3, 1)
        pipeline.close()
    with pytest.raises(sl.DataError, match=f"item 2: {kind.__name__}, whose message cannot be shown"):
        list(numbers.map(check))


def in_a_fork(act):
    """What `act` returns in a forked child, as text. A child that hangs is killed."""
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        try:
            os.write(write, repr(act()).encode())
        except BaseException as error:
            os.write(write, repr(error).encode())
        os._exit(0)
    os.close(write)
    with open(read) as said:
        text = said.read()
    os.waitpid(child, 0)
    return text


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["threads", "http"])
def test_a_forked_child_cannot_go_on_with_its_parents_pass(tmp_path, kind):
    urls = make_shards(tmp_path, [300], filler=20_000)
    with serve(tmp_path) as server:
        pipeline = sl.shards(f"{server.url}/s-000.tar") if kind == "http" else sl.shards(urls).decode().parallel(2)
        items = iter(pipeline)
        next(items)
        state = pipeline.state_dict()
        assert "This pass began in another process" in in_a_fork(lambda: list(items))
        assert in_a_fork(items.close) == "None"
        assert in_a_fork(lambda: pipeline.load_state_dict(state) or len(list(pipeline))) == "299"
        assert flat(items) == list(range(1, 300))
        pipeline.close()


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("mode", ["threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_ctrl_c_while_any_thread_starts(tmp_path, monkeypatch, started, mode):
    make_shards(tmp_path, [20])
    start, me = threading.Thread.start, threading.current_thread()
    with serve(tmp_path) as server:
        for nth in count():
            calls = count()

            def interrupted(thread):
                due = threading.current_thread() is me and next(calls) == nth  # noqa: B023
                if started or not due:
                    start(thread)
                if due:
                    raise KeyboardInterrupt

            pipeline = sl.shards(f"{server.url}/s-000.tar").decode().batched(4).parallel(2, mode=mode)
            with nothing_left(), monkeypatch.context() as patch:
                patch.setattr(threading.Thread, "start", interrupted)
                try:
                    next(iter(pipeline))
                    break
                except KeyboardInterrupt:
                    pass
                finally:
                    pipeline.close()
                    # A lookup of the index that was under way may open a connection yet, and so a server's thread.
                    time.sleep(0.05)
                    pipeline.close()
            if mode == "threads":
                assert flat(pipeline) == list(range(20))
                pipeline.close()
    assert nth >= 4


def test_the_warning_of_short_epochs_does_not_search_the_rest_of_the_data():
    asked = []
    pipeline = sl.dataset(range(300_000)).select(lambda n: asked.append(n) or n < 100).with_epoch(100)
    assert warnings_of(pipeline) == 1 and len(asked) < 3000
    assert warnings_of(sl.iterable(list(range(999))).with_epoch(10)) == 1


def test_a_fault_comes_after_all_that_precedes_it_however_large():
    def check(n):
        return n if n != 58 else 1 / 0

    seen = []
    with pytest.raises(sl.DataError, match="item 58"):
        for number, _ in sl.dataset(range(99)).map(check).map(lambda n: (n, bytes(9 * MB * (n > 40)))):
            seen.append(number)
    assert seen == list(range(58))


def test_a_pass_that_is_open_at_exit_says_nothing():
    script = (
        "import shardline as sl; items = iter(sl.dataset(range(9)).map(abs).parallel(1, mode='threads')); next(items)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""
