"""Cutting files by their durations, and what segments cost: how well they mix, and what is fetched and held."""

import random
import warnings
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from faulty_http import serve
from scored_data import leg
from segmented_data import keys_in, name, save, source, write_recordings

import shardline as sl
from shardline.sources.joins.sharing import RecentSamples

pytestmark = pytest.mark.filterwarnings("ignore:.*hangs DDP")


def measured(root, durations):
    return save(root / "durations.parquet", [{"key": name(n), "duration": each} for n, each in enumerate(durations)])


def spans(pipeline):
    return [(each["__key__"], each["start"], each["end"]) for each in pipeline]


def timed(tmp_path, durations):
    rows = [{"__key__": name(n), "duration": each} for n, each in enumerate(durations)]
    return sl.parquet(save(tmp_path / "timed.parquet", rows))


def exact_spans(duration, seconds, stride, remainder, short):
    """By stepping through the file, in fractions."""
    if duration < seconds:
        return [(0, duration)] * (short == "keep")
    found, start = [], 0
    while start + seconds <= duration:
        found.append((start, start + seconds))
        start += stride
    if found[-1][1] < duration and start < duration and remainder != "drop":
        found.append((start if remainder == "keep" else duration - seconds, duration))
    return found


@pytest.mark.parametrize("short", ["keep", "drop"])
@pytest.mark.parametrize("remainder", ["keep", "overlap", "drop"])
@pytest.mark.filterwarnings("ignore:.*leaves out")
def test_the_times_are_those_of_exact_arithmetic(tmp_path, remainder, short):
    draw = random.Random(remainder + short)
    durations = [Fraction(tenths, 10) for tenths in range(40)]
    whole = timed(tmp_path, map(float, durations))
    for seconds, stride in [(1, 1), (3, 3), (7, 2), (3, 8), (draw.randint(1, 20), draw.randint(1, 20))]:
        pipeline = whole.segments(seconds / 10, stride=stride / 10, remainder=remainder, short=short)
        expected = [
            (f"{name(n)}#{at}", float(start), float(end))
            for n, each in enumerate(durations)
            for at, (start, end) in enumerate(
                exact_spans(each, Fraction(seconds, 10), Fraction(stride, 10), remainder, short)
            )
        ]
        assert spans(pipeline) == expected and len(pipeline) == len(expected)
        assert list(zip(pipeline.column("start"), pipeline.column("end"))) == [each[1:] for each in expected]


@pytest.mark.parametrize("remainder", ["keep", "overlap", "drop"])
def test_the_rounding_of_a_float32_neither_adds_nor_costs_a_segment(tmp_path, remainder):
    durations = [{"duration": np.float32(each)} for each in (600.2, 300.1, 900.3)]  # One is a little more, one less.
    cut = sl.parquet(save(tmp_path / "float32.parquet", durations)).segments(300.1, remainder=remainder)
    assert cut.column("end").tolist() == [300.1, 600.2, 300.1, 300.1, 600.2, 900.3]


def test_what_is_left_out_is_counted_in_a_warning(tmp_path):
    whole = timed(tmp_path, [25, 20, 4, 13, 999]).where(lambda columns: columns["duration"] < 99)
    with pytest.warns(sl.ShardlineWarning, match=r"the ends of 2 files and 1 short files: 12\.0 of 62\.0 seconds"):
        assert len(whole.segments(10, remainder="drop", short="drop")) == 5
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert sum(end - start for _, start, end in spans(whole.segments(10))) == 62


@pytest.mark.parametrize("wrong", [None, -1.0, float("inf"), 1e15], ids=str)
def test_a_wrong_duration_is_an_error_unless_its_file_was_left_out(tmp_path, wrong):
    whole = timed(tmp_path, [3.0, wrong])
    with pytest.raises(sl.UsageError, match=r"cannot cut key 1 of .*\.where\(\) before it"):
        len(whole.segments(2))
    assert len(whole.where(lambda columns: columns["duration"] == 3).segments(2)) == 2


def test_durations_may_be_worked_out_and_bad_arguments_are_refused(tmp_path):
    whole = timed(tmp_path, [2500])
    assert spans(whole.segments(2, duration=lambda c: c["duration"] / 1000)) == [("r0000#0", 0, 2), ("r0000#1", 2, 2.5)]
    for seconds, options in (0, {}), ("2", {}), (np.nan, {}), (2, {"stride": -1}), (2, {"remainder": "pad"}):
        with pytest.raises(sl.UsageError):
            whole.segments(seconds, **options)
    for pipeline, message in [
        (whole.segments(2, duration="length"), "shardline measure"),
        (whole.segments(2, duration="__key__"), "needs durations in seconds"),
        (whole.segments(2).segments(1), "already have a field 'start'"),
    ]:
        with pytest.raises(sl.UsageError, match=message):
            len(pipeline)


def test_a_state_is_refused_for_other_times_even_if_the_counts_are_the_same(tmp_path):
    whole = timed(tmp_path, [7.0, 8.0])
    state = leg(lambda **ranks: whole.segments(4), 1, steps=1)[1]
    for pipeline in whole.segments(5), whole.segments(4, remainder="overlap"):
        with pytest.raises(sl.StateError, match="other samples"):
            pipeline.load_state_dict(state)


def test_a_config_can_cut_and_join(tmp_path):
    table = str(measured(write_recordings(tmp_path, [2], ["tar"]), [3.0, 5.0]))
    for stages, count in [
        ([{"join": table}, {"segments": 2, "remainder": "overlap"}], 5),
        ([{"join": {"table": [table, str(save(tmp_path / "b.parquet", [{"key": name(0)}]))], "many": True}}], 3),
    ]:
        pipeline = sl.from_config({"shards": str(tmp_path / "tar"), "mode": "train", "stages": stages})
        assert len(set(keys_in([pipeline]))) == len(pipeline) == count


@pytest.mark.parametrize("kind", ["tar", "files"])
@pytest.mark.parametrize(("files", "each", "ranks"), [(200, 20, 1), (16, 5000, 2), (3, 20_000, 8)])
def test_a_batch_has_as_many_files_as_after_a_perfect_shuffle(tmp_path, kind, files, each, ranks):
    table = measured(write_recordings(tmp_path, [files // 2, files - files // 2], [kind]), [float(each)] * files)
    found = []
    for rank in 0, ranks - 1:
        pipeline = source(tmp_path, kind, shuffle=True, rank=rank, world_size=ranks).join(table).segments(1).batched(32)
        found += [len({key[:5] for key in pipeline.keys(step, epoch=0)}) for step in range(12)]
    assert np.mean(found) > 0.95 * files * (1 - (1 - 1 / files) ** 32)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_sample_is_fetched_once_for_all_its_segments(tmp_path, shuffle):
    table = measured(write_recordings(tmp_path, [3, 3], ["tar"], filler=1_000_000), [50.0] * 6)
    with serve(tmp_path) as server:
        pipeline = sl.shards(f"{server.url}/tar/{{0..1}}.tar").join(table).segments(1)
        pipeline = pipeline.shuffle_shards() if shuffle else pipeline
        samples = list(pipeline.slice(299))  # The next epoch is not read ahead of a pass that stops short.
        assert len(set(keys_in([samples]))) == 299 and len({id(each["bin"]) for each in samples}) == 6
        assert server.bytes_sent < 6_100_000


def test_lanes_that_want_the_same_samples_from_a_faulty_server_get_each_segment_once(tmp_path, monkeypatch):
    monkeypatch.setattr(RecentSamples, "BYTES", 1)
    table = measured(write_recordings(tmp_path, [3, 3], ["tar"], filler=300_000), [15.0] * 6)
    with serve(tmp_path, seed=1, reset=0.2, max_faults=3) as server:
        remote = sl.shards(f"{server.url}/tar/{{0..1}}.tar", lanes=4, transport=sl.Transport(read_ahead=400_000))
        found = keys_in([remote.join(table).segments(1).shuffle_shards()])
    assert found == sorted(f"{name(n)}#{at}" for n in range(6) for at in range(15)) and server.faults


def test_bytes_that_segments_hold_are_shared_and_fetching_them_again_earns_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(RecentSamples, "BYTES", 1)
    table = measured(write_recordings(tmp_path, [6], ["files"], filler=5_000_000), [20.0] * 6)
    pipeline = source(tmp_path, "files", shuffle=True).join(table).segments(1)
    assert len({id(each["bin"]) for each in list(pipeline)}) == 6
    with pytest.warns(sl.ShardlineWarning, match="lazy="):
        assert Counter(each["bin"][:5] for each in pipeline) == {name(n).encode(): 20 for n in range(6)}


def test_only_the_latest_samples_and_those_in_use_are_kept(monkeypatch):
    monkeypatch.setattr(RecentSamples, "BYTES", 250_000)
    recent, held = RecentSamples(), []
    for row in range(20):
        slot, _ = recent.claim((0, row))
        slot.fill(dict.fromkeys("ab"[: 1 + row % 2], bytes([row]) * 100_000), 0)
        recent.keep(slot)
        held += [slot.sample["a"]] * (row in (2, 5))
    assert [row for row in range(20) if (0, row) in recent] == [2, 5, 18, 19]
