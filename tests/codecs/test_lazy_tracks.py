"""A lazy video gives the frames of a whole decode, and reads little more than they need."""

import io
import itertools
import math
import random
import struct
import tracemalloc
import warnings
from fractions import Fraction
from functools import partial

import av
import numpy as np
import pytest
from faulty_http import serve
from indexed_films import FILMS, LISTED, PARTED, film, frames_at, inserted, patched, shown, whole_decode, with_edits

from shardline.sources.errors import DataError, LimitError, ShardlineWarning
from shardline.sources.limits import Limits
from shardline.sources.media import ffmpeg
from shardline.sources.media.seeking import decoding, pieces
from shardline.sources.media.tracks import with_video
from shardline.sources.storage.lazy import LazyFile

pytestmark = pytest.mark.filterwarnings("error::shardline.sources.errors.ShardlineWarning")
STSD = b"moov trak mdia minf stbl stsd"


@pytest.fixture
def lazy(tmp_path):
    names = itertools.count()

    def write(data):
        (path := tmp_path / f"{next(names)}.video").write_bytes(data)
        return LazyFile(path)

    return write


def check_against_ffmpeg(file, data, rounds=6):
    whole, clock = whole_decode(data)
    expected, rng = clock - clock[0], random.Random(len(whole))

    def job(video, spans):
        assert video.origin == pytest.approx(clock[0], abs=1e-9) and video.last == pytest.approx(expected[-1])
        times = video.times(spans)
        numbers = np.searchsorted(expected, times - 1e-9)
        assert np.allclose(times, expected[numbers], rtol=0, atol=1e-9) and np.diff(numbers).all()
        needed = set()
        for start, end in spans:
            first, stop = np.searchsorted(expected, [start - 1e-9, end + 1e-9])
            needed |= set(range(max(first - 1, 0), min(stop + 1, len(whole))))
        assert needed <= set(numbers)
        chosen = np.isin(numbers, rng.sample(sorted(needed), rng.randint(1, len(needed))))
        assert np.array_equal(shown(video.pictures(times[chosen].tolist())), whole[numbers[chosen]])

    for _ in range(rounds):
        starts = sorted(rng.choices([*expected, *(expected + 0.01)], k=rng.choice([1, 1, 4])))
        spans = [(start, start + rng.choice([0, 0, 0.4])) for start in starts]
        with_video(file, Limits(), partial(job, spans=spans))
    assert np.array_equal(frames_at(file), whole)


@pytest.mark.parametrize("kind", FILMS)
def test_frames_and_times_are_those_of_ffmpeg(kind, lazy):
    file = lazy(data := film(**FILMS[kind]))
    assert with_video(file, Limits(), lambda video: video.is_listed) == (kind in LISTED)
    check_against_ffmpeg(file, data)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FILMS)
def test_each_frame_alone(kind, lazy):
    file = lazy(data := film(**FILMS[kind]))
    whole, clock = whole_decode(data)

    def job(video, instant):
        times = video.times([(instant, instant)])
        return shown(video.pictures([times[np.abs(times - instant).argmin()]]))[0]

    for image, instant in zip(whole, clock - clock[0]):
        assert np.array_equal(with_video(file, Limits(), partial(job, instant=instant)), image)


@pytest.mark.parametrize(
    "edits",
    [[(2000, 1024)], [(1517, 9000)], [(700, -1), (1000, 15_360)], [(9000, 0)]],
    ids=["the end", "both ends", "a pause first", "longer than the track"],
)
def test_an_edit_list_trims(edits, lazy):
    check_against_ffmpeg(lazy(data := with_edits(*edits)), data, rounds=2)


@pytest.mark.parametrize("kind", ["index last", "mfra", "mkv"])
def test_a_whole_decode(kind, lazy):
    data = film(**FILMS[kind])
    found = with_video(lazy(data), Limits(), lambda video: shown(video.every_picture()))
    assert np.array_equal(found, whole_decode(data)[0])


def remuxed(data, container):
    with av.open(io.BytesIO(data)) as source, av.open(out := io.BytesIO(), "w", container) as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                copy.mux(packet)
    return out.getvalue()


def in_description(box):
    return inserted(film(count=14), STSD + b" avc1", b"avcC", box)


SHOWN = {
    "turned": lambda: film(count=14, turn=(90, False)),
    "mirrored": lambda: film(count=14, turn=(180, True)),
    "wide pixels": lambda: film(count=14, aspect=Fraction(2)),
    "the container's pixels": lambda: patched(film(count=14, aspect=Fraction(2)), b"pasp", 0, "II", 3, 1),
    "the codec's pixels": lambda: film(count=14, aspect=Fraction(2)).replace(b"pasp", b"free"),
    "the codec's border": lambda: film(count=14, **{"x264-params": "crop-rect=6,4,2,0"}),
    "the container's border": lambda: in_description(struct.pack(">I4s8i", 40, b"clap", 40, 1, 30, 1, -8, 1, 3, 1)),
    "the container's colours": lambda: in_description(struct.pack(">I8s3HB", 19, b"colrnclx", 1, 1, 1, 128)),
    "the codec's colours": lambda: film(count=14, **{"x264-params": "colormatrix=bt709:fullrange=on"}),
}


@pytest.mark.parametrize("kind", SHOWN)
def test_pictures_are_shown_as_those_of_bytes(kind, lazy):
    mp4 = SHOWN[kind]()
    assert not np.array_equal(frames_at(mp4, [1, 13]), frames_at(film(count=14), [1, 13]))
    for data in (mp4, remuxed(mp4, "matroska")):
        assert np.array_equal(frames_at(lazy(data), [1, 13]), frames_at(data, [1, 13]))


def twice_described(data):
    at = data.rindex(b"avc1") - 4
    entry = data[at : at + int.from_bytes(data[at : at + 4], "big")]
    return patched(inserted(data, STSD, b"avc1", entry), b"stsd", 4, "I", 2)


UNINDEXED = {
    "avi": lambda: film("avi", count=30),
    "transport stream": lambda: film("mpegts", count=30),
    "no cues": lambda: film("matroska", count=30, muxing="live=1"),
    "vp8": lambda: film("webm", "libvpx", count=30, **{"cpu-used": "8"}),
    "several edits": lambda: with_edits((500, 1024), (500, 30_000)),
    "several descriptions": lambda: twice_described(film()),
    "times in the order of decoding": lambda: film(muxing="use_editlist=0").replace(b"ctts", b"free"),
    "false keyframes": lambda: film().replace(b"stss", b"free"),
}


@pytest.mark.parametrize("kind", UNINDEXED)
def test_without_an_index_to_rely_on_all_is_read(kind, lazy):
    file = lazy(data := UNINDEXED[kind]())
    with pytest.warns(ShardlineWarning, match="read whole, because .* run: ffmpeg -i") as caught:
        assert np.array_equal(frames_at(file, [1, 17]), whole_decode(data)[0][[1, 17]])
    assert len(caught) == 1
    with pytest.raises(LimitError, match="member_bytes"):
        frames_at(file, [1, 17], member_bytes=len(data) - 1)


def test_times_in_the_order_of_decoding_never_give_another_frame(lazy):
    data = film(count=14, muxing="use_editlist=0", b_strategy="0").replace(b"ctts", b"free")
    with pytest.warns(ShardlineWarning, match="not those that its index lists"):
        for number, image in enumerate(whole_decode(data)[0]):
            assert np.array_equal(frames_at(data, [number])[0], image)
            assert np.array_equal(frames_at(lazy(data), [number])[0], image)


def long_film(container, muxing=""):
    """Ten minutes, of the same two seconds over and over."""
    with av.open(io.BytesIO(film(count=60, g="60", crf="12", sc_threshold="0"))) as source:
        template = source.streams.video[0]
        packets = [(bytes(one), one.pts, one.dts, one.is_keyframe) for one in source.demux(template) if one.size]
        options = dict(pair.split("=") for pair in muxing.split())
        with av.open(out := io.BytesIO(), "w", container, container_options=options) as file:
            stream = file.add_stream_from_template(template)
            for start in range(0, 600 * 15_360, 2 * 15_360):
                for data, pts, dts, is_key in packets:
                    packet = av.Packet(data)
                    packet.pts, packet.dts, packet.is_keyframe = start + pts, start + dts, is_key
                    packet.stream, packet.time_base, packet.duration = stream, template.time_base, 512
                    file.mux(packet)
    return out.getvalue(), sum(len(packet[0]) for packet in packets)


def spread(video, count):
    instants = (np.arange(count) + 0.3) / count * video.last
    times = video.times([(instant, instant) for instant in instants])
    return shown(video.pictures(times[np.searchsorted(times, instants)].tolist()))


@pytest.mark.parametrize(
    ("container", "muxing", "index", "first", "later"),
    [
        ("mp4", "", b"moov", 19, 16),
        ("mp4", "movflags=frag_keyframe+empty_moov", b"mfra", 50, 42),
        ("matroska", "", b"\x1c\x53\xbb\x6b", 23, 18),
    ],
    ids=["mp4", "fragments", "matroska"],
)
def test_sixteen_frames_of_ten_minutes_cost_little(container, muxing, index, first, later, tmp_path):
    data, group = long_film(container, muxing)
    (tmp_path / "long").write_bytes(data)
    with serve(tmp_path) as server:
        images = with_video(LazyFile(f"{server.url}/long"), Limits(), lambda video: spread(video, 16))
        requests, sent = server.requests, server.bytes_sent
        assert requests <= first and sent <= 1.5 * (len(data) - data.rindex(index) + 16 * group)
        with_video(LazyFile(f"{server.url}/long"), Limits(), lambda video: spread(video, 16))
        # The header is remembered. Outside a pass, the size is asked for again.
        assert server.requests - requests <= later + 1 and server.bytes_sent - sent < sent
    assert np.array_equal(images, with_video(data, Limits(), lambda video: spread(video, 16)))


@pytest.mark.parametrize("kind", ["index last", "index first"])
def test_a_header_takes_two_round_trips_and_the_packets_one(kind, lazy, monkeypatch):
    file, trips, read = lazy(film(count=600, bf="0", preset="ultrafast", **FILMS[kind])), [], pieces.read_ranges
    monkeypatch.setattr(pieces, "read_ranges", lambda *arguments: trips.append(1) or read(*arguments))
    frames_at(file, [100, 300, 500])
    assert len(trips) <= 3
    trips.clear()
    frames_at(file, [200, 400])
    assert len(trips) == 1


@pytest.mark.parametrize(("kind", "skips"), [("open groups", True), ("hevc", True), ("hevc in layers", False)])
def test_frames_that_nothing_rests_on_are_skipped(kind, skips, lazy, monkeypatch):
    decoded = []
    monkeypatch.setattr(decoding.Seeker, "_check_final", lambda *_: decoded.append(1))
    frames_at(lazy(film(**FILMS[kind])), [8])
    assert len(decoded) == (4 if skips else 6)  # Its packet is the sixth.


def test_memory_is_bounded_however_much_is_read(lazy, monkeypatch):
    data, _ = long_film("matroska")
    monkeypatch.setattr(pieces, "_BATCH_BYTES", 100_000)
    file = lazy(data)
    with_video(file, Limits(), lambda video: video.last)
    tracemalloc.start()
    try:
        count = with_video(file, Limits(), lambda video: len(video.times([(0, 300)])))
        assert count > 9000 and tracemalloc.get_traced_memory()[1] < len(data) / 2
    finally:
        tracemalloc.stop()


def test_fragments_with_no_list_are_pointed_out(tmp_path):
    data = film(muxing="movflags=frag_every_frame+empty_moov+skip_trailer")
    (tmp_path / "film").write_bytes(data)
    with serve(tmp_path) as server, pytest.warns(ShardlineWarning, match="no list of its fragments"):
        assert np.array_equal(frames_at(LazyFile(f"{server.url}/film"), [70]), whole_decode(data)[0][[70]])
        assert server.requests < 6  # Small fragments come many at a time.


@pytest.mark.parametrize("kind", ["index last", "index first", "mfra", "sidx", "mkv", "cues first"])
def test_a_cut_file_is_an_error(kind, lazy):
    data = film(**FILMS[kind])
    for size in (len(data) - 1, len(data) * 3 // 4, len(data) // 3, 100):
        with pytest.raises(DataError, match="cut short"):
            frames_at(lazy(data[:size]), [0])


@pytest.mark.parametrize(
    ("box", "offset", "values", "message"),
    [
        (b"stsz", 8, [0xFFFFFFFF], "stsz box claims 4,294,967,295 entries"),
        (b"stsz", 4, [9, 0x7FFFFFFF], "stsz box claims 2,147,483,647 packets"),
        (b"stts", 4, [1 << 30], "stts box claims"),
        (b"stco", 8, [1 << 31], "cut short"),
    ],
    ids=["sizes", "one size", "durations", "offsets"],
)
def test_absurd_tables_are_an_error(box, offset, values, message, lazy):
    with pytest.raises(DataError, match=message):
        frames_at(lazy(patched(film(), box, offset, f"{len(values)}I", *values)), [0])


def fuzz(kind, rounds, lazy):
    data, rng = film(**FILMS[kind]), random.Random(f"{kind} {rounds}")
    marks = b"mvhd tkhd elst mdhd stsd stts stss ctts stsc stsz stco trex sidx moof tfhd tfdt trun tfra mfro".split()
    marks += [b"\x1a\x45\xdf\xa3", b"\x11\x4d\x9b\x74", b"\x16\x54\xae\x6b", b"\x1c\x53\xbb\x6b", b"\x1f\x43\xb6\x75"]
    places = [at for mark in marks for at in (data.find(mark), data.rfind(mark)) if at >= 0]
    outcomes = set()
    for _ in range(rounds):
        changed = bytearray(data)
        for _ in range(rng.choice([1, 1, 3])):
            at = min(max(rng.choice(places) + rng.randrange(-4, rng.choice([16, 60])), 0), len(data) - 4)
            value = rng.choice([b"\0", b"\xff", b"\x7f\xff\xff\xff", b"\xff" * 4, bytes(4), rng.randbytes(1)])
            changed[at : at + len(value)] = value
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ShardlineWarning)
            try:
                count = with_video(lazy(bytes(changed)), Limits(image_pixels=1 << 20), one_picture)
            except DataError:
                count = None
        outcomes.add(count)
    assert outcomes == {1, None}


def one_picture(video):
    times = video.times([(video.last / 2, math.inf)])
    assert (np.diff(times) > 0).all()
    return len(list(video.pictures(times[-1:].tolist())))


FUZZED = ["index first", "mfra", "sidx", "mkv"]


@pytest.mark.parametrize("kind", FUZZED)
def test_a_damaged_index_gives_frames_or_an_error(kind, lazy):
    fuzz(kind, 40, lazy)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FUZZED)
def test_many_damaged_indexes(kind, lazy):
    fuzz(kind, 400, lazy)


@pytest.mark.parametrize("error", [TimeoutError("storage"), ValueError("storage"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("good", [0, 2000, 9000])
def test_a_failed_read_comes_out_of_ffmpeg_as_itself(error, good):
    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell() >= good:
                raise error
            return super().read(min(size, 1000))

    data = film(**PARTED["mkv"])
    with pytest.raises(type(error)) as caught, ffmpeg.opened_file(Failing(data), "video", len(data)) as (file, stream):
        list(file.decode(stream))
    assert caught.value is error


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in FILMS if kind != "interlaced"])
def test_frames_and_times_are_those_of_torchcodec(kind, lazy):
    decoders = pytest.importorskip("torchcodec.decoders")
    file = lazy(data := film(**FILMS[kind]))
    batch = decoders.VideoDecoder(data, dimension_order="NHWC", num_ffmpeg_threads=1)
    batch = batch.get_frames_in_range(0, len(batch))
    clock, numbers = batch.pts_seconds.numpy(), [0, 9, 10, 11, 12, 25, len(batch) - 1]
    assert np.allclose(with_video(file, Limits(), lambda video: video.times()), clock - clock[0], atol=1e-6)
    # Its FFmpeg is another version, which may round colours otherwise. Neighbouring frames differ by far more.
    assert np.abs(frames_at(file, numbers).astype(int) - batch.data.numpy()[numbers]).max() <= 3
