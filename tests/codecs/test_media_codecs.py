import functools
import io
import random
import time
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
from torch.utils.data import default_collate

from shardline.sources import audio, video
from shardline.sources.codecs import decoder_for, encode
from shardline.sources.errors import DataError, LimitError, UsageError
from shardline.sources.limits import Limits
from shardline.sources.media import tracks

SOUNDS = ["wav", "flac", "mp3", "ogg", "opus"]


def tones(rate=24_000, seconds=1):
    times = np.arange(rate * seconds) / rate
    return (0.4 * np.sin(2 * np.pi * np.array([[440], [660]]) * times)).astype(np.float32)


@pytest.mark.parametrize("extension", SOUNDS)
def test_a_sound_comes_back(extension):
    samples, rate = decoder_for(extension)(encode(extension, (tones(), 24_000)))
    assert (rate, samples.shape, samples.dtype) == (24_000, (2, 24_000), np.float32)
    assert samples.flags.writeable and samples.flags.c_contiguous
    assert np.abs(samples - tones()).mean() <= {"wav": 0, "flac": 1e-6}.get(extension, 0.02)


def test_a_sound_is_the_same_bytes_a_second_later():
    first = [encode(extension, (tones(), 24_000)) for extension in SOUNDS]
    time.sleep(1.05)  # libsndfile's stamps count seconds
    assert first == [encode(extension, (tones(), 24_000)) for extension in SOUNDS]


@pytest.mark.parametrize("extension", ["wav", "flac"])
def test_sixteen_bits_stay_exact(extension):
    values = np.array([-32768, -1, 0, 1, 12345, 32767], np.int16)
    data = encode(extension, (values, 8000))
    assert np.array_equal(soundfile.read(io.BytesIO(data), dtype="int16")[0], values)
    assert encode(extension, decoder_for(extension)(data)) == data


def test_resampling_keeps_the_pitch_and_sounds_collate():
    data = encode("wav", (tones()[0], 24_000))
    samples, rate = audio.waveform(16_000, mono=True)(data)
    assert (rate, samples.shape, np.abs(np.fft.rfft(samples)).argmax()) == (16_000, (16_000,), 440)
    fitted = audio.waveform(16_000, mono=True, seconds=1.5)
    batch = default_collate([fitted(data), fitted(encode("flac", (tones(8000, 2), 8000)))])
    assert batch.samples.shape == (2, 24_000) and batch.sample_rate.tolist() == [16_000] * 2
    assert not batch.samples[0, 16_000:].any() and batch.samples[1, 16_000:].any()


@pytest.mark.parametrize("extension", ["wav", "flac", "ogg", "opus"])
def test_a_cut_sound_is_an_error(extension):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 96_000)
    data = encode(extension, (noise, 24_000))
    with pytest.raises(DataError):
        decoder_for(extension)(data[: len(data) * 2 // 3])


def test_a_wav_from_a_pipe_reads_whole():
    data = bytearray(encode("wav", (np.ones(100, np.int16), 8000)))
    data[4:8] = data[40:44] = b"\xff" * 4
    assert decoder_for("wav")(bytes(data)).samples.shape == (1, 100)


@functools.cache
def film(container="mp4", codec="libx264", count=90, first=0, uneven=False, **options):
    """Every frame differs, and keyframes come every 12."""
    texture = np.random.default_rng(0).integers(0, 255, (12, 60, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    buffer = io.BytesIO()
    muxing = {"movflags": "frag_keyframe"} if options.pop("fragments", False) else {}
    with av.open(buffer, "w", container, container_options=muxing) as file:
        stream = file.add_stream(codec, 30, options={"g": "12", "bf": "3", "threads": "1", **options})
        stream.width, stream.height = 64, 48
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(np.roll(texture, number, 1)[:, :64].copy(), "rgb24")
            frame.pts = first + number + (number // 7 * 3 if uneven else 0)
            frame.time_base = Fraction(1, 30)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return buffer.getvalue()


def every_frame(data):
    with av.open(io.BytesIO(data)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


FILMS = {
    "b-frames": {},
    "late start": {"first": 100},
    "edit list hides frames": {"first": -5},
    "open groups": {"x264-params": "open-gop=1:scenecut=0:b-adapt=0:keyint=10"},
    "uneven times": {"uneven": True},
    "fragments": {"fragments": True},
    "mkv": {"container": "matroska", "first": 31},
    "transport stream": {"container": "mpegts"},
    "avi": {"container": "avi"},
    "mpeg4": {"codec": "mpeg4"},
    "vp8": {"container": "webm", "codec": "libvpx", "cpu-used": "8"},
    "vp9": {"container": "webm", "codec": "libvpx-vp9", "cpu-used": "8", "deadline": "realtime"},
}


@pytest.mark.parametrize("kind", FILMS)
def test_a_clip_equals_frames_of_the_whole(kind):
    data = film(**FILMS[kind])
    whole = every_frame(data)
    assert np.array_equal(video.frames()(data), whole)
    rng, starts = random.Random(kind), set()
    for seed in range(12):
        stride = rng.choice([1, 2, 5, 20])
        got = video.clip(4, stride=stride)(data, seed)
        first = [np.array_equal(frame, got[0]) for frame in whole].index(True)
        assert np.array_equal(got, whole[first::stride][:4])
        starts.add(first)
    assert len(starts) > 6
    assert np.array_equal(video.clip(len(whole), pad=False)(data), whole)
    middle = (len(whole) - 5) // 2
    assert np.array_equal(video.clip(5, start="center")(data), whole[middle : middle + 5])


@pytest.mark.parametrize("kind", ["b-frames", "late start", "mkv", "avi", "vp8"])
def test_seconds_count_from_the_first_frame(kind):
    data = film(**FILMS[kind])
    whole = every_frame(data)
    assert np.array_equal(video.clip(4, fps=10, start=1.0)(data), whole[30:40:3])
    assert np.array_equal(video.clip(3, fps=90, start=0)(data), whole[[0, 0, 1]])


@pytest.mark.parametrize("kind", [kind for kind in FILMS if kind not in ("avi", "vp8")])
def test_a_clip_decodes_little(kind, monkeypatch):
    decoded, decode = [], tracks.decode_track
    monkeypatch.setattr(tracks, "decode_track", lambda *args: (decoded.append(1) or f for f in decode(*args)))
    for seed in range(8):
        decoded.clear()
        video.clip(4)(film(**FILMS[kind]), seed)
        assert 4 <= len(decoded) <= 20


def test_a_short_video_is_padded_or_refused():
    data = film(count=3)
    assert np.array_equal(video.clip(5)(data), every_frame(data)[[0, 1, 2, 2, 2]])
    assert np.array_equal(video.clip(2, fps=1)(data), every_frame(data)[[0, 2]])
    with pytest.raises(DataError, match="pad=True"):
        video.clip(5, pad=False)(data)
    with pytest.raises(DataError, match="last frame is at"):
        video.clip(1, start=2)(data)


def test_sizes():
    whole = video.frames(size=32)(film())
    assert whole.shape == (90, 32, 32, 3)
    assert np.array_equal(video.clip(2, start=1, size=32)(film()), whole[30:32])
    assert np.array_equal(video.frames(30, size=(48, 20))(film()), every_frame(film())[::30, :, 22:42])


def test_a_phone_video_is_turned_upright():
    data = bytearray(film(count=3))
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = np.array([0, 65536, 0, -65536, 0], ">i4").tobytes()  # a quarter, clockwise
    assert np.array_equal(video.frames()(bytes(data)), np.rot90(every_frame(film(count=3)), -1, (1, 2)))
    assert video.frames(size=(30, 20))(bytes(data)).shape == (3, 30, 20, 3)


@pytest.mark.parametrize("extension", ["mp4", "m4v", "mov", "mkv", "webm", "avi"])
def test_a_video_comes_back_and_a_cut_one_is_an_error(extension):
    images = np.broadcast_to(np.arange(0, 240, 20, np.uint8)[:, None, None, None], (12, 33, 40, 3))
    data = encode(extension, (images, 12))
    assert data == encode(extension, (images, 12))
    assert np.abs(decoder_for(extension)(data).astype(int) - images).max() < 6
    assert abs(video.clip(1, start=0.5)(data).mean() - 120) < 6
    with pytest.raises(DataError, match="cut short"):
        decoder_for(extension)(data[:-30])


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    (tmp_path / "other.mp4").write_bytes(film())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError):
        video.frames()(b"ffconcat version 1.0\nfile other.mp4\n")


def test_limits_and_bad_input():
    for limits in (Limits(field_bytes=50_000), Limits(image_pixels=1000)):
        with pytest.raises(LimitError):
            video.frames().decode(film(), 0, limits)
    with pytest.raises(LimitError):
        audio.waveform().decode(encode("flac", (tones(), 24_000)), 0, Limits(field_bytes=1000))
    for extension in ("wav", "mp4"):
        for data in (b"", b"<html>no such file</html>"):
            with pytest.raises(DataError):
                decoder_for(extension)(data)
    for field, value in (("wav", tones()), ("wav", (tones().T, 8000)), ("mp4", np.zeros((2, 3, 8, 8)))):
        with pytest.raises(UsageError, match=field):
            encode(field, value)
    for options in ({"frames": 0}, {"stride": 2, "fps": 3}, {"start": "end"}, {"size": 0}):
        with pytest.raises(UsageError):
            video.clip(**options)


@pytest.mark.parametrize("tag", [b"", b"ID3\3\0\0\0\0\1\0" + bytes(128)])
def test_a_cut_mp3_is_an_error(tag):
    from shardline.sources.audio import encode_audio, waveform

    data = tag + encode_audio((np.sin(np.arange(44100) / 9), 44100), "mp3")
    assert waveform()(data).samples.shape[-1] == 44100
    with pytest.raises(DataError, match="cut short"):
        waveform()(data[: len(data) * 2 // 3])
