"""Which frames `sl.video.clip`, `spread` and `at` give, from bytes and from a lazy file, beside a whole decode."""

import io
import random
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from indexed_films import FILMS, LISTED, film, whole_decode

import shardline as sl
from shardline.sources.errors import DataError, LimitError, UsageError

KINDS = ["late start", "uneven times", "mfra", "fragments amid open groups", "mkv"]


@pytest.fixture(params=[(kind, form) for kind in KINDS for form in ("bytes", "lazy")], ids="-".join)
def case(request, tmp_path):
    """A video, all its frames, and their times."""
    kind, form = request.param
    data = film(**FILMS[kind])
    whole, clock = whole_decode(data)
    return (data if form == "bytes" else lazy(tmp_path, data)), whole, clock - clock[0]


def lazy(folder, data):
    (folder / "film").write_bytes(data)
    return sl.LazyFile(folder / "film")


def numbers(value, whole, times):
    """The frames' numbers, once it is sure that their pixels and times belong together."""
    found = np.searchsorted(times, value["times"] - 1e-9)
    assert np.allclose(times[found], value["times"], rtol=0, atol=1e-9)
    assert np.array_equal(value["frames"], whole[found])
    return found


def nearest(times, instants):
    return np.abs(times - np.asarray(instants)[:, None]).argmin(1)


def test_frames_at_times_are_the_nearest(case):
    data, whole, times = case
    rng = random.Random(0)
    wanted = [rng.uniform(0, times[-1]) for _ in range(5)] + [times[-1], 0, 0]
    assert np.array_equal(numbers(sl.video.at(wanted, times=True)(data), whole, times), nearest(times, wanted))
    assert np.array_equal(sl.video.at(times[9], tolerance=1e-4)(data), whole[[9]])
    with pytest.raises(DataError, match="No frame is within"):
        sl.video.at(times[9] + 0.01, tolerance=1e-3)(data)
    with pytest.raises(DataError, match="last frame is at"):
        sl.video.at([1, times[-1] + 0.2])(data)


def test_a_spread_has_a_frame_from_each_part(case):
    data, whole, times = case
    middles = (np.arange(5) + 0.5) / 5 * (2 * times[-1] - times[-2])
    got = numbers(sl.video.spread(5, times=True)(data), whole, times)
    assert (times[got] <= middles + 1e-3).all() and (middles < times[got + 1]).all()
    drawn = sl.video.spread(4, random=True, within=(1, 3), times=True)
    picks = np.array([times[numbers(drawn(data, seed), whole, times)] for seed in range(6)])
    assert (abs(picks - [1.25, 1.75, 2.25, 2.75]) < 0.33).all() and picks.min() > 0.999 and picks.max() < 3
    assert len(np.unique(picks)) > 14


def test_clips_stay_in_their_span_and_reach_both_its_ends(case):
    data, whole, times = case
    first, stop = 30, 42
    within = (times[first], times[stop])
    got = numbers(sl.video.clip(3, stride=2, within=within, clips=150, times=True)(data, 1), whole, times)
    assert (np.diff(got) == 2).all() and got.min() == first and got.max() == stop - 1
    spaced = numbers(sl.video.clip(4, start="center", clips=3, times=True)(data), whole, times)
    assert (np.diff(spaced) == 1).all() and spaced[0, 0] == 0 and abs(spaced[1, 0] - 58) <= 3
    assert spaced[2, -1] >= len(whole) - 2
    short = sl.video.clip(4, start=0, within=(times[first], times[first + 2]), times=True)
    assert numbers(short(data), whole, times).tolist() == [first] + [first + 1] * 3
    with pytest.raises(DataError, match="pad=True"):
        sl.video.clip(4, within=(times[first], times[first + 2]), pad=False)(data, 0)
    with pytest.raises(DataError, match="span starts at"):
        sl.video.clip(4, within=(60, None))(data, 0)


def test_a_clip_by_rate_or_at_a_time(case):
    data, whole, times = case
    got = numbers(sl.video.clip(5, fps=7, start=times[50], times=True)(data), whole, times)
    assert np.array_equal(got, nearest(times, times[50] + np.arange(5) / 7))
    assert np.array_equal(sl.video.clip(4, start=times[-2])(data), whole[[-2, -1, -1, -1]])


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind in LISTED])
def test_a_seed_gives_one_clip_whether_the_field_is_lazy_or_the_clip_has_company(kind, tmp_path):
    file = lazy(tmp_path, data := film(**FILMS[kind]))
    for seed in range(4):
        alone = sl.video.clip(3)(data, seed)
        assert np.array_equal(sl.video.clip(3)(file, seed), alone)
        assert np.array_equal(sl.video.clip(3, clips=2)(file, seed)[0], alone)


def test_all_frames_of_a_clip_share_one_crop_and_flip():
    whole, _ = whole_decode(data := film())
    crop = sl.image.random_resized_crop((24, 32), scale=(0.25, 0.25), ratio=(4 / 3, 4 / 3), flip=True)  # no scaling
    value = sl.video.clip(3, stride=5, clips=12, crop=crop, times=True)(data, 7)
    assert value["frames"].shape == (12, 3, 24, 32, 3)
    draws = []
    for frames, times in zip(value["frames"], value["times"]):
        sources = whole[np.round(times * 30).astype(int)]
        places = [(y, x, way) for y in range(25) for x in range(33) for way in (1, -1)]
        (draw,) = [(y, x, w) for y, x, w in places if (sources[:, y : y + 24, x : x + 32][:, :, ::w] == frames).all()]
        draws.append(draw)
    assert len(set(draws)) == 12 and {way for *_, way in draws} == {1, -1}
    assert np.array_equal(sl.video.at(0, crop=sl.image.center_crop(20))(data), whole[:1, 14:34, 22:42])
    assert sl.video.spread(2, crop=sl.image.resize(24))(data).shape == (2, 24, 32, 3)


def test_the_sound_is_in_step_after_a_trim_between_two_frames(tmp_path):
    data = bytearray(talkie("mp4", 0))
    pictures = data.index(b"elst") + 12
    for at, ticks_skipped in ((pictures, 6528), (data.index(b"elst", pictures) + 12, 4080)):  # 0.51 s of each track
        length, start = struct.unpack_from(">II", data, at)
        struct.pack_into(">II", data, at, length - 510, start + ticks_skipped)
    for field in (bytes(data), lazy(tmp_path, data)):
        value = sl.video.clip(2, start=1, audio=sl.audio.waveform(mono=True))(field)
        assert abs(value["frames"][0].mean() - 38) < 1.5
        assert abs(value["audio"].samples[0] * 10 - 38 / 25) < 1e-3


def talkie(container, first):
    """The sound's level is a tenth of the time on the container's clock. The picture starts `first` frames late."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", container) as file:
        pictures = file.add_stream("libx264", 25, options={"g": "10", "threads": "1"})
        pictures.width = pictures.height = 16
        sounds = file.add_stream("alac" if container == "mp4" else "flac", 8000, layout="mono")
        for number in range(100):
            if number >= first:
                frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), number, np.uint8), "rgb24")
                frame.pts, frame.time_base = number, Fraction(1, 25)
                file.mux(pictures.encode(frame))
            ramp = np.round((number * 320 + np.arange(320)) / 80_000 * 32768).astype(np.int16)
            sound = av.AudioFrame.from_ndarray(ramp[None], "s16", "mono")
            sound.rate, sound.pts = 8000, number * 320
            file.mux(sounds.encode(sound))
        file.mux(pictures.encode(None) + sounds.encode(None))
    return buffer.getvalue()


@pytest.mark.parametrize("first", [0, 10])
@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_the_sound_is_the_clips_own(container, first, tmp_path):
    data = talkie(container, first)
    decoder = sl.video.clip(5, stride=2, clips=3, times=True, audio=sl.audio.waveform(mono=True))
    for field in (data, lazy(tmp_path, data)):
        value = decoder(field, 3)
        samples, rate = value["audio"]
        assert (samples.shape, rate) == ((3, 3200), 8000)
        expected = value["times"][:, :1] + first / 25 + np.arange(3200) / 8000
        assert np.abs(samples * 10 - expected)[expected < 4].max() < 1e-3
    with pytest.raises(DataError, match=r"audio|sound"):
        decoder(film(), 0)


@pytest.mark.parametrize("fields", [[], ["mp4"]], ids=["bytes", "lazy"])
def test_spans_and_times_come_from_the_sample(fields, tmp_path):
    whole, _ = whole_decode(data := film())
    with sl.ShardWriter(f"{tmp_path}/films.tar") as writer:
        for n in range(4):
            writer.write({"__key__": f"{n}", "mp4": data, "json": {"from": n, "to": n + 0.1, "at": [n, 0.5]}})
    source = sl.shards(f"{tmp_path}/films.tar", lazy=fields)
    (batch,) = source.decode(mp4=sl.video.clip(3, within=("json.from", "json.to"), times=True)).batched(4)
    assert np.array_equal(batch["mp4"]["frames"], whole.reshape(4, 30, 48, 64, 3)[:, :3])
    assert torch.allclose(batch["mp4"]["times"][:, 0], torch.arange(4.0, dtype=torch.float64))
    for n, sample in enumerate(source.decode(mp4=sl.video.at("json.at"))):
        assert np.array_equal(sample["mp4"], whole[[30 * n, 15]])
    with pytest.raises(DataError, match=r"from 0\.1 to 0\.0"):
        list(source.decode(mp4=sl.video.spread(within=("json.to", "json.from"))))
    with pytest.raises(DataError, match="'start'"):
        list(source.decode(mp4=sl.video.spread(within=("start", None))))


def test_what_cannot_work_is_refused():
    for wrong in ({"within": 3}, {"within": (2, 1)}, {"within": (-1, 1)}, {"clips": 0}, {"clips": 2, "start": 1}):
        with pytest.raises(UsageError):
            sl.video.clip(**wrong)
    for wrong in ([], [-1], [np.nan], [[1]]):
        with pytest.raises(UsageError):
            sl.video.at(wrong)
    with pytest.raises(UsageError, match="random_resized_crop"):
        sl.video.spread(crop=224)
    with pytest.raises(UsageError, match="waveform"):
        sl.video.spread(audio=True)
    with pytest.raises(UsageError, match="only in decode"):
        sl.video.at("times")(film())
    with pytest.raises(LimitError):
        sl.video.spread(100).decode(film(), 0, sl.Limits(field_bytes=100_000))


@pytest.mark.parametrize("kind", ["mfra", "mkv"])
def test_starts_that_are_drawn_in_time_are_even(kind, tmp_path):
    data = film(**FILMS[kind])
    whole, clock = whole_decode(data)
    times = clock - clock[0]
    decoder = sl.video.clip(4, within=(times[20], times[44]), clips=630, times=True)
    got = numbers(decoder(lazy(tmp_path, data), 0), whole, times)
    counts = np.bincount(got[:, 0])[20:]
    assert (np.diff(got) == 1).all() and len(counts) == 21 and counts.min() > 15 and counts.max() < 50


def stamped(container, stamps, rate):
    """A film with frames at these multiples of 1 / rate."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", container, container_options={"cluster_size_limit": "1"}) as file:
        stream = file.add_stream("libx264", rate, options={"g": "5", "threads": "1"})
        stream.width = stream.height = 16
        for number, stamp in enumerate(stamps):
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), number, np.uint8), "rgb24")
            frame.pts, frame.time_base = stamp, Fraction(1, rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return buffer.getvalue()


def ticks(decoder, data, rate=30, seed=0):
    return np.round(decoder(data, seed)["times"] * rate).astype(int).tolist()


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_spread_treats_all_frames_alike(container, tmp_path):
    data = stamped(container, range(60), 30)
    for field in (data, lazy(tmp_path, data)):
        assert ticks(sl.video.spread(6, times=True), field) == [5, 15, 25, 35, 45, 55]
        assert ticks(sl.video.spread(120, times=True), field) == np.arange(60).repeat(2).tolist()
        for start, first in ((0, 0), (0.7, 21), (0.71, 22), (0.73, 22)):
            all_nine = sl.video.spread(9, within=(start, start + 0.3), times=True)
            assert ticks(all_nine, field) == list(range(first, first + 9))
        drawn = np.array(ticks(sl.video.spread(30, random=True, times=True), field))
        assert (drawn // 2 == np.arange(30)).all() and 0 < (drawn % 2).sum() < 30


def test_a_lazy_clip_that_starts_after_a_pause_goes_on(tmp_path):
    data = stamped("matroska", [*range(30), *range(90, 120)], 30)
    decoder = sl.video.clip(4, fps=15, start=2.3, times=True)
    assert ticks(decoder, lazy(tmp_path, data)) == ticks(decoder, data) == [90, 92, 94, 96]


def test_the_edges_of_a_span(tmp_path):
    data = stamped("matroska", range(60), 30)
    for field in (data, lazy(tmp_path, data)):
        assert ticks(sl.video.clip(1, within=(1, 1.0005), times=True), field) == [30]
        ends = sl.video.clip(1, start="center", clips=2, within=(0, 31 / 30), times=True)  # Frame 31 is at 1.033.
        assert ticks(ends, field) == [[0], [30]]
    fast = stamped("mp4", range(60), 2000)
    assert ticks(sl.video.clip(3, within=(0.01, 0.0115), times=True), fast, 2000) == [20, 21, 22]


def test_late_times_may_have_been_float32():
    stamps = [0, *range(2_000_000, 2_000_012)]
    data = stamped("mp4", stamps, 30)
    rounded = (np.array(stamps) / 30).astype(np.float32).tolist()
    assert ticks(sl.video.at(rounded, tolerance=1e-4, times=True), data) == stamps
    for n in range(3, 10):
        assert ticks(sl.video.clip(2, within=(rounded[n], rounded[n + 2]), times=True), data) == stamps[n : n + 2]
    with pytest.raises(DataError, match="No frame is within"):
        sl.video.at(stamps[5] / 30 + 1e-3, tolerance=1e-4)(data)


def test_a_sound_is_never_empty_and_ends_with_its_span():
    data, sound = talkie("mp4", 0), sl.audio.waveform(mono=True)
    assert sl.video.at(1, audio=sound)(data)["audio"].samples.shape == (320,)
    assert sl.video.spread(2, audio=sound)(data, 0)["audio"].samples.shape == (32_000,)
    for end, heard in ((1.04, 320), (1.08, 640)):
        samples = sl.video.clip(5, within=(1, end), audio=sound)(data, 0)["audio"].samples
        assert samples.shape == (1600,) and samples[:heard].all() and not samples[heard:].any()
    with pytest.raises(DataError, match="seconds="):
        sl.video.clip(2, audio=sound)(talkie("mp4", 99), 0)


@pytest.mark.parametrize("kind", ["mkv", "webm"])
def test_a_hole_in_matroska_gives_no_wrong_frame(kind, tmp_path):
    data = film(**FILMS[kind])
    whole, clock = whole_decode(data)
    middle, size = len(data) // 2, len(data) // 8
    damaged = data[:middle] + bytes(size) + data[middle + size :]
    with pytest.raises(DataError, match="damaged near byte"):
        sl.video.clip(4)(damaged, 0)
    file, refused = lazy(tmp_path, damaged), 0
    for number in range(0, len(whole), 5):
        try:
            assert np.array_equal(sl.video.at(clock[number] - clock[0])(file), whole[[number]])
        except DataError:
            refused += 1
    assert refused
