"""A segment equals the same slice of a whole decode, and costs little more than its own bytes."""

import io
import json
import pickle
import shutil
import subprocess

import av
import numpy as np
import pytest
import soundfile
from faulty_http import serve
from long_sounds import (
    COMMON,
    FRAGMENTS,
    OTHERS,
    SOUNDS,
    aac,
    by_ffmpeg,
    by_libsndfile,
    flac,
    mp3,
    signal,
    whole,
    with_seek_table,
)

import shardline as sl
from shardline.sources.audio import encode_audio, segment, waveform
from shardline.sources.errors import DataError, LimitError, UsageError
from shardline.sources.limits import Limits
from shardline.sources.media import _lossless
from shardline.sources.media.excerpts import recordings
from shardline.sources.media.excerpts.flac import FlacIndex
from shardline.sources.media.lengths import crc8, flac_frame, ogg_pages
from shardline.sources.video import encode_video

slow = pytest.mark.slow
EVERY = [*COMMON, *(pytest.param(name, marks=slow) for name in OTHERS)]


@pytest.fixture
def lazy(tmp_path):
    def written(data):
        (path := tmp_path / f"sound-{len(list(tmp_path.iterdir()))}").write_bytes(data)
        return sl.LazyFile(path)

    return written


@pytest.fixture
def only_seeking(monkeypatch):
    monkeypatch.setattr(recordings, "Decoded", None)


def spans(length, count, seed=0):
    rng = np.random.default_rng(seed)
    starts = [0, length - 1, length - 2500, *rng.integers(0, length, count).tolist()]
    return [(start, min(start + int(rng.integers(1, 20_000)), length)) for start in starts]


def part(data, first, stop, rate, **options):
    return segment(offset=first / rate, end=stop / rate, pad=False, **options)(data).samples


@pytest.mark.parametrize("name", EVERY)
def test_a_segment_is_sought_and_equals_the_slice_of_a_whole_decode(name, lazy, only_seeking):
    data = SOUNDS[name]()
    (samples, rate), file = whole(data), lazy(data)
    tolerance = 1e-6 if "opus" in name or name == "webm" else 0
    for number, (first, stop) in enumerate(spans(samples.shape[1], 8)):
        found = part(file, first, stop, rate)
        assert found.flags.c_contiguous and found.flags.writeable and found.dtype == np.float32
        np.testing.assert_allclose(found, samples[:, first:stop], rtol=0, atol=tolerance)
        assert number % 4 or np.array_equal(part(data, first, stop, rate), found)
    assert segment(offset=1)(file).samples.shape == samples[:, rate:].shape


@pytest.mark.parametrize(("own", "wanted"), [(44_100, 16_000), (48_000, 44_100), (8000, 22_050), (96_000, 8000)])
@pytest.mark.parametrize("mono", [False, True])
def test_a_resampled_segment(own, wanted, mono):
    soundfile.write(out := io.BytesIO(), signal(60_240, 2), own, format="WAV")  # At 48 kHz, the length ends in a half.
    samples, _ = whole(data := out.getvalue(), wanted, mono)
    for first, stop in spans(samples.shape[-1], 8):
        found = part(data, first, stop, wanted, sample_rate=wanted, mono=mono)
        np.testing.assert_allclose(found, samples[..., first:stop], rtol=0, atol=1e-6)
    assert segment(offset=0, sample_rate=wanted, mono=mono)(data).samples.shape == samples.shape


def ramp(count=1000):
    """Each sample tells its number, at 100 a second."""
    soundfile.write(out := io.BytesIO(), np.arange(1, count + 1, dtype=np.int16), 100, format="WAV")
    return out.getvalue()


def numbers(decoder, data=None, seed=0):
    return (decoder(data or ramp(), seed).samples[0] * 32768 - 1).astype(int).tolist()


def test_a_random_offset_is_any_at_which_the_segment_fits():
    assert {numbers(segment(0.05), ramp(8), seed)[0] for seed in range(60)} == {0, 1, 2, 3}
    assert {numbers(segment(0.05, within=(2, 2.07)), seed=seed)[0] for seed in range(60)} == {200, 201, 202}
    assert segment(1).is_random and not segment(1, offset=0).is_random and not segment(within=(1, 2)).is_random


def test_rounding_neither_pads_a_segment_that_fits_nor_changes_its_size():
    data = ramp()
    for start in np.arange(0, 0.3, 0.005).tolist():
        assert len(numbers(segment(within=(start, start + 0.07)), data)) == 7
        for seconds in (0.07, 0.076):
            found = numbers(segment(seconds, within=(start, start + seconds), pad=False), data)
            assert len(found) == round(seconds * 100) and min(found) >= 0 and abs(found[0] - start * 100) < 0.51


def test_where_a_segment_starts_and_stops():
    assert numbers(segment(0.03, offset=1)) == numbers(segment(offset=1, end=1.03)) == [100, 101, 102]
    assert (
        numbers(segment(within=(1, 1.03))) == numbers(segment(offset=0.5, end=0.53, within=(0.5, 9))) == [100, 101, 102]
    )
    assert numbers(segment(offset=9.98)) == [998, 999]
    for options in (
        {"duration": 0.04, "offset": 9.98},
        {"within": (9.98, 10.02)},
        {"duration": 0.04, "within": (9.98, 11)},
    ):
        assert numbers(segment(**options)) == [998, 999, -1, -1]
        with pytest.raises(DataError, match=r"ends at 10\.020 s, but the sound ends at 10\.000 s"):
            segment(**options, pad=False)(ramp(), 0)
    assert numbers(segment(0.04, within=(1, 1.02))) == [100, 101, -1, -1]
    blank = segment(within=("from", "to")).given({"from": 9.98, "to": None})
    assert numbers(blank) == [998, 999]
    for options in ({"offset": 10}, {"within": (10, 12)}, {"offset": 2, "within": (1, 3)}):
        with pytest.raises(DataError, match="The segment starts at"):
            segment(1, **options)(ramp(), 0)
    with pytest.raises(LimitError):
        segment(1e6, offset=0).decode(ramp(), 0, Limits(field_bytes=10_000))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"end": 3},
        {"duration": 0},
        {"duration": float("nan")},
        {"duration": [1]},
        {"duration": 1, "end": 2, "offset": 0},
        {"duration": 1, "offset": -1},
        {"duration": 1, "offset": None},
        {"offset": 2, "end": 1},
        {"within": (2, 1)},
        {"within": "start"},
        {"duration": 1, "sample_rate": 0.5},
    ],
    ids=str,
)
def test_arguments_that_make_no_sense(options):
    with pytest.raises(UsageError):
        segment(**options)


@pytest.mark.parametrize("lazy_fields", [[], ["wav"]], ids=["bytes", "lazy"])
def test_times_from_a_samples_fields(tmp_path, lazy_fields):
    with sl.ShardWriter(f"{tmp_path}/sounds.tar") as writer:
        for n in range(6):
            writer.write(
                {"__key__": str(n), "wav": ramp(), "json": json.dumps({"start": n, "end": n + 0.5, "for": 0.1})}
            )

    def decoded(decoder):
        sounds = sl.shards(f"{tmp_path}/sounds.tar", lazy=lazy_fields).decode(wav=pickle.loads(pickle.dumps(decoder)))
        return [(sample["wav"].samples[0] * 32768 - 1).tolist() for sample in sounds]

    assert decoded(segment(offset="json.start", end="json.end")) == [[*range(n, n + 50)] for n in range(0, 600, 100)]
    assert decoded(segment("json.for", offset="json.end")) == [[*range(n, n + 10)] for n in range(50, 600, 100)]
    starts = [found[0] - 100 * n for n, found in enumerate(decoded(segment(0.1, within=("json.start", "json.end"))))]
    assert min(starts) >= 0 and max(starts) <= 40 and len(set(starts)) > 2
    with pytest.raises(DataError, match="must end after it starts"):
        decoded(segment(offset="json.end", end="json.start"))
    with pytest.raises(UsageError, match="only in decode"):
        segment(1, offset="start")(ramp())


def test_noise_in_aac_is_that_of_a_whole_decode_unless_that_is_waived(monkeypatch):
    monkeypatch.setattr(recordings, "_WASTED_SECONDS", 1)
    samples, rate = whole(data := by_ffmpeg("mp4", "aac", 44_100, seconds=3, b="32k"))
    with pytest.warns(sl.ShardlineWarning, match="exact=False"):
        assert np.array_equal(part(data, 90_000, 120_000, rate), samples[:, 90_000:120_000])
    other = part(data, 90_000, 120_000, rate, exact=False)
    assert 0.8 < np.corrcoef(other[0], samples[0, 90_000:120_000])[0, 1] < 1 - 1e-6


LENGTHS = (16_000, 200_000)
IRREGULAR = {
    "aiff": lambda: by_libsndfile("AIFF"),
    "adpcm": lambda: by_libsndfile("WAV", "IMA_ADPCM"),
    "joined wavs": lambda: by_libsndfile("WAV") * 2,
    "joined flacs": lambda: flac() + flac(seconds=3),
    "two flacs of one length": lambda: flac() * 2,
    "three flacs of one length": lambda: flac() * 3,
    "chained oggs": lambda: by_libsndfile("OGG", "VORBIS") + by_libsndfile("OGG", "VORBIS", seconds=3),
    "one ogg twice": lambda: by_libsndfile("OGG", "VORBIS") * 2,
    "a short ogg before a long one": lambda: b"".join(encode_audio((signal(n, 1).T, 8000), "ogg") for n in LENGTHS),
    "a short piped flac before a long one": lambda: b"".join(
        by_ffmpeg("flac", "flac", 8000, seconds=n // 8000, piped=True) for n in LENGTHS
    ),
    "eleven flacs of one length": lambda: flac(seconds=3) * 11,
    "mp3s of two rates": lambda: mp3() + mp3(22_050, seconds=2),
}


@pytest.mark.parametrize("name", IRREGULAR)
def test_a_file_that_cannot_be_sought_in_is_decoded_whole(name, lazy, monkeypatch):
    monkeypatch.setattr(recordings, "_WASTED_SECONDS", 1)
    samples, rate = whole(data := IRREGULAR[name]())
    first = samples.shape[1] - 20_000
    for source in (data, lazy(data)):
        with pytest.warns(sl.ShardlineWarning, match="decoded whole for each segment, because .* ffmpeg -i"):
            assert np.array_equal(part(source, first, first + 999, rate), samples[:, first : first + 999])


@pytest.mark.parametrize("name", [name for name in IRREGULAR if "before a long" in name])
def test_a_short_sound_in_front_does_not_shift_the_rest(name, lazy):
    samples, rate = whole(data := IRREGULAR[name]())
    for source in (data, lazy(data)):
        assert np.array_equal(part(source, 150_000, 151_000, rate), samples[:, 150_000:151_000])


@pytest.mark.parametrize("codec", ["VORBIS", "OPUS", "flac"])
def test_an_ogg_page_that_is_damaged_or_missing_is_an_error(codec, lazy):
    data = by_ffmpeg("ogg", codec) if codec == "flac" else by_libsndfile("OGG", codec)
    pages = list(ogg_pages(data))
    broken = [data[: pages[3][0]] + data[pages[3][1] :]]
    for start, stop in (pages[2], pages[3], pages[-1]):
        broken += [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (start, stop - 5)]
    for one in broken:
        for decode, source in ((waveform(), one), (waveform(), one + data), (segment(offset=0), one)):
            with pytest.raises(DataError, match="damaged between bytes"):
                decode(source)
        for source in (one, lazy(one)):
            with pytest.raises(DataError, match="damaged between bytes"):
                waveform().between(source, 0, 8, Limits())
    broadcast = data[: pages[2][0]] + data[pages[4][0] :]
    assert 0 < waveform()(broadcast).samples.size < whole(data).samples.size


@pytest.mark.parametrize("name", [name for name in COMMON if name != "piped wav"])
def test_a_cut_file_is_an_error_even_if_the_segment_is_there(name, lazy):
    data = SOUNDS[name]()
    for cut in (data[:-150], data[: len(data) * 2 // 3]):
        for source in (cut, lazy(cut)):
            with pytest.raises(DataError):
                segment(0.1, offset=0)(source)


@pytest.mark.parametrize("name", ["flac", "vorbis"])
def test_damage_in_the_segment_is_an_error(name):
    data = bytearray(SOUNDS[name]())
    data[len(data) // 3] ^= 4
    with pytest.raises(DataError, match="damaged between bytes"):
        segment(6, offset=0.5)(bytes(data))


@slow
@pytest.mark.parametrize("name", [*COMMON, "opus", "fragmented m4a", "webm", "adts"])
def test_a_mangled_file_gives_an_error_or_what_a_whole_decode_gives(name):
    original, rng, compared = SOUNDS[name](), np.random.default_rng(0), 0
    for _ in range(25):
        data = bytearray(original)
        for _ in range(rng.integers(1, 4)):
            at = int(rng.choice([rng.integers(80), rng.integers(700), -1 - rng.integers(900)]))
            data[at] = rng.choice([0, 255, data[at] ^ 1 << rng.integers(8)])
        data, limits, offset = bytes(data), Limits(field_bytes=1 << 24), int(rng.integers(5))
        try:
            found, rate = segment(0.25, offset=offset).decode(data, 0, limits)
            samples, own = waveform().decode(data, 0, limits)
        except DataError:
            continue
        compared, expected = compared + 1, samples[:, offset * rate :][:, : found.shape[1]]
        assert rate == own
        np.testing.assert_allclose(found[:, : expected.shape[1]], expected, rtol=0, atol=1e-6)
    assert compared or name in ("opus", "vorbis")  # Their checksums cover every byte.


def costs(server, call):
    before = server.bytes_sent, server.requests
    result = call()
    return result, server.bytes_sent - before[0], server.requests - before[1]


@pytest.mark.parametrize("has_table", [False, True], ids=["searched", "seek table"])
def test_the_bytes_and_requests_for_ten_seconds_of_a_long_flac(tmp_path, has_table):
    data = flac(seconds=300, compression_level=0)
    (tmp_path / "long.flac").write_bytes(with_seek_table(data, 140) if has_table else data)
    samples, rate = whole(data)
    with serve(tmp_path) as server:
        for number, offset in enumerate(sl.dataset([211, 30, 95, 260, 97])):  # A pass asks once for the size.
            file, expected = sl.LazyFile(f"{server.url}/long.flac"), samples[:, offset * rate : (offset + 10) * rate]
            soundfile.write(alone := io.BytesIO(), expected[0], rate, format="FLAC", compression_level=0)
            found, fetched, requests = costs(server, lambda: segment(10, offset=offset)(file))  # noqa: B023
            assert np.array_equal(found.samples, expected)
            assert fetched < 1.5 * len(alone.getvalue())
            assert requests <= (3 if has_table else 6) + 6 * (number == 0)
        assert requests == 1


@slow
@pytest.mark.parametrize("name", ["wav", "vorbis", "constant mp3", "m4a"])
def test_little_of_a_long_file_is_fetched(tmp_path, name):
    data = {
        "wav": lambda: by_libsndfile("WAV", seconds=120),
        "vorbis": lambda: by_libsndfile("OGG", "VORBIS", seconds=120),
        "constant mp3": lambda: mp3(seconds=120),
        "m4a": lambda: aac(seconds=120),
    }[name]()
    (tmp_path / "long").write_bytes(data)
    samples, rate = whole(data)
    with serve(tmp_path) as server:
        for offset, share in ((100, 0.25), (20, 0.1)):
            decode = segment(2, offset=offset)
            found, fetched, _ = costs(server, lambda: decode(sl.LazyFile(f"{server.url}/long")))  # noqa: B023
            assert np.array_equal(found.samples, samples[:, offset * rate : (offset + 2) * rate])
            assert fetched < share * len(data)


VIDEOS = {
    "mp4": {},
    "mkv": {"container": "matroska"},
    "fragments": {"muxing": FRAGMENTS + " use_editlist=1", "first": 1024},
    "sidx": {"muxing": "movflags=dash+global_sidx frag_duration=500000"},
    "late sound": {"first": 16_384},
    "gap": {"gap": 8192},
    "mkv with a gap": {"container": "matroska", "gap": 8192},
    "mpegts": {"container": "mpegts"},
}


def on_the_clock(data, seconds=12):
    """Every decoded frame at its own time."""
    with av.open(io.BytesIO(data)) as file:
        placed = np.zeros((seconds + 1) * 16_000, np.float32)
        for frame in file.decode(audio=0):
            placed[16_000 + round(frame.time * 16_000) :][: frame.samples] = frame.to_ndarray()[0]
    return placed


@pytest.mark.parametrize("name", [name if n < 3 else pytest.param(name, marks=slow) for n, name in enumerate(VIDEOS)])
def test_the_sound_of_a_clip_is_on_the_containers_clock(name, lazy):
    data = aac(video=True, **VIDEOS[name])
    expected, file = on_the_clock(data), lazy(data)  # At 16 kHz, an AAC frame lasts a whole number of milliseconds.
    for start in (-0.25, 0, 1.25, 1.75, 4.5, 5.75, 9):
        found = waveform(mono=True).between(file, start, 1.0, Limits())
        assert found.sample_rate == 16_000
        assert np.array_equal(found.samples, expected[round((start + 1) * 16_000) :][:16_000])
    assert np.array_equal(waveform().between(data, 1.25, 1.0, Limits()).samples[0], expected[36_000:52_000])
    resampled = waveform(8000, True, seconds=0.5).between(file, 4.5, 1.0, Limits()).samples
    soxr = pytest.importorskip("soxr")
    np.testing.assert_allclose(resampled, soxr.resample(expected, 16_000, 8000)[44_000:48_000], rtol=0, atol=1e-6)


@slow
@pytest.mark.parametrize("name", ["mp4", "mkv", "fragments", "sidx"])
def test_a_videos_header_is_fetched_once_for_the_sound_of_all_its_clips(tmp_path, name):
    (tmp_path / "film").write_bytes(data := aac(video=True, seconds=90, **VIDEOS[name]))
    expected = on_the_clock(data, 92)
    with serve(tmp_path) as server:
        for start, share, most in ((70, 0.2, 70), (20, 0.08, 4), (45, 0.08, 4)):
            file = sl.LazyFile(f"{server.url}/film")
            found, fetched, requests = costs(server, lambda: waveform().between(file, start, 1, Limits()))  # noqa: B023
            assert np.array_equal(found.samples[0], expected[(start + 1) * 16_000 :][:16_000])
            assert fetched < share * len(data) and requests <= most


def test_a_clip_comes_with_its_own_sound(lazy):
    expected = on_the_clock(data := aac(video=True))
    for source in (data, lazy(data)):
        clip = sl.video.clip(5, start=2, audio=waveform(mono=True))(source)
        assert np.array_equal(clip["audio"].samples, expected[48_000:64_000])


@pytest.mark.parametrize("piped", [False, True], ids=["file", "piped"])
def test_a_hole_in_a_matroska_file_is_an_error_and_no_pause(piped, lazy):
    data = aac("matroska", muxing="cluster_time_limit=1000", piped=piped)
    assert np.array_equal(waveform()(data + bytes(500)).samples, whole(data).samples)
    for at in (len(data) // 2, len(data) - 4000):
        with av.open(io.BytesIO(data)) as file:  # Whole blocks only, so that the decoder has nothing to refuse.
            last = max((p.pos, p.size) for p in file.demux(audio=0) if p.size and p.pos + p.size + 4 < at)
        at = sum(last) + 4
        holed = data[:at] + bytes(1500) + data[at + 1500 :]
        for decode, source in ((waveform(), holed), (segment(offset=0), lazy(holed))):
            with pytest.raises(DataError, match="Matroska file is damaged"):
                decode(source)
        for source in (holed, lazy(holed)):
            with pytest.raises(DataError, match="Matroska file is damaged"):
                waveform().between(source, 1, 6, Limits())


def test_a_video_with_no_sound(lazy):
    data = encode_video((np.zeros((4, 16, 16, 3), np.uint8), 5), "mp4")
    for source in (data, lazy(data)):
        with pytest.raises(DataError, match="no audio stream"):
            waveform().between(source, 0, 1, Limits())
        with pytest.raises(DataError, match="no audio stream"):
            segment(1, offset=0)(source)


@slow
@pytest.mark.parametrize("name", ["wav", "flac", "vorbis", "variable mp3", "m4a"])
def test_ffmpeg_and_torchcodec_give_the_same_samples(name, tmp_path):
    decoders = pytest.importorskip("torchcodec.decoders")
    if not shutil.which("ffmpeg"):
        pytest.skip("needs the ffmpeg command")
    (path := tmp_path / "sound").write_bytes(SOUNDS[name]())
    found, rate = segment(1.5, offset=2.25)(sl.LazyFile(path))
    tolerance = 0 if name in ("wav", "flac") else 1e-5
    raw = subprocess.run(["ffmpeg", "-v", "error", "-i", path, "-f", "f32le", "-"], capture_output=True, check=True)
    theirs = np.frombuffer(raw.stdout, "<f4").reshape(-1, len(found)).T[:, 36_000:60_000]
    np.testing.assert_allclose(found, theirs, rtol=0, atol=tolerance)
    decoder = decoders.AudioDecoder(str(path))
    if tolerance:  # Its own seeking is not exact in every lossy format.
        theirs = decoder.get_all_samples().data[:, 36_000:60_000]
    else:
        theirs = decoder.get_samples_played_in_range(2.25, 3.75).data
    assert decoder.metadata.sample_rate == rate
    np.testing.assert_allclose(found, theirs.numpy(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("sync", [0xF8, 0xF9])
def test_the_scan_for_flac_headers_agrees_with_the_parser(sync):
    rows = np.random.default_rng(sync).integers(0, 256, (20_000, 12), np.uint8)
    rows[:, :2], rows[:, 2], rows[:, 3] = (0xFF, sync), np.maximum(rows[:, 2], 16), 8
    data = rows.tobytes()
    frames = [(at, frame.start, frame.stop) for at in range(0, len(data), 12) if (frame := flac_frame(data, at, 4096))]
    found = [frame for rate in range(16) for frame in _lossless.flac_headers(data, bytes([0xFF, sync, rate, 8]), 4096)]
    assert len(frames) > 30 and sorted(found) == frames


def test_a_flac_header_that_a_read_cuts_off_is_no_landmark():
    index = FlacIndex.__new__(FlacIndex)
    index._model, index._block = b"\xff\xf8\xca\xa8", 4096
    bare = [index._model + chr(number).encode() for number in range(5695, 5699)]
    headers = [header + bytes([crc8(header)]) for header in bare]
    data = bytes(20).join(headers)
    true = [(28 * n, (5695 + n) * 4096, (5696 + n) * 4096) for n in range(4)]
    assert index._frames(data) == true
    assert index._frames(data[:-2]) == true[:3]  # With zeros for the rest, it would pass for frame 5696.
