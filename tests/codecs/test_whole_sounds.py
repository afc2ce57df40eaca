"""A sound is read to its end whatever its header says, in any format, and a cut one is an error."""

import functools
import io
import wave

import av
import numpy as np
import pytest
import soundfile

import shardline as sl
from shardline.sources.audio import waveform
from shardline.sources.codecs import decoder_for
from shardline.sources.errors import DataError, LimitError
from shardline.sources.limits import Limits

# Noise and then a quiet tone, so that the first frames are a poor guide to the bit rate.
SOUND = np.concatenate([np.random.default_rng(0).integers(-9000, 9000, 6000), np.sin(np.arange(30_000) / 9) * 900])
SOUND = SOUND.astype(np.int16)
EXACT = SOUND[None] / 32768
ID3 = b"ID3\3\0\0\0\0\1\0" + bytes(128)
ID3_V1 = b"TAG" + b"x" * 125


class Pipe:
    def __init__(self):
        self.buffer = io.BytesIO()
        self.write, self.getvalue = self.buffer.write, self.buffer.getvalue


@functools.cache
def by_ffmpeg(container, codec, piped=False, layout="mono", **options):
    with av.open(out := Pipe() if piped else io.BytesIO(), "w", container, container_options=options) as file:
        stream = file.add_stream(codec, 48_000, layout=layout)
        if codec == "wmav2":
            stream.bit_rate = 64_000
        channels = np.stack([SOUND // (number + 1) for number in range(stream.layout.nb_channels)], axis=1)
        frame = av.AudioFrame.from_ndarray(channels.reshape(1, -1), "s16", layout)
        frame.rate, frame.pts = 48_000, 0
        file.mux(stream.encode(frame) + stream.encode(None))
    return out.getvalue()


@functools.cache
def by_libsndfile(container, subtype=None, rate=16_000, channels=1, **options):
    samples = EXACT.T.repeat(channels, 1) if container in ("MP3", "OGG") else SOUND
    soundfile.write(out := io.BytesIO(), samples, rate, subtype, format=container, **options)
    return out.getvalue()


def mp3(**options):
    return by_libsndfile("MP3", bitrate_mode="VARIABLE", compression_level=0.2, **options)


def ffmpeg_reads(data):
    with av.open(io.BytesIO(data)) as file:
        floats = av.AudioResampler("flt")
        frames = [piece for frame in file.decode(audio=0) for piece in floats.resample(frame)]
        return np.concatenate([frame.to_ndarray().reshape(frame.samples, -1) for frame in frames]).T


def read(data):
    return waveform()(data).samples


def patched(data, at, value):
    return data[:at] + value + data[at + len(value) :]


@pytest.mark.parametrize(
    "kind", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "FLAC", "MP3", "OGG", "OGG OPUS", "WAV IMA_ADPCM"]
)
def test_a_sound_file_has_the_values_of_libsndfile_and_a_cut_one_is_an_error(kind):
    data = by_libsndfile(*kind.split())
    with soundfile.SoundFile(io.BytesIO(data)) as file:
        expected = file.read(dtype="float32")[None]
    for tail in (b"", ID3_V1, b"some stray words\n", bytes(2000)):
        assert np.array_equal(read(data + tail), expected)
    for lost in (21, len(data) // 3):
        for cut in (data[:-lost], data + data[:-lost]):
            with pytest.raises(DataError):
                read(cut)
    if kind != "MP3":
        assert np.array_equal(read(data + data), np.tile(expected, 2))


@pytest.mark.parametrize("options", [{}, {"rate": 44_100, "channels": 2}])
def test_an_mp3_without_a_length_header(options):
    with av.open(io.BytesIO(mp3(**options))) as file:
        data = b"".join(bytes(packet) for packet in file.demux(audio=0))
    expected = ffmpeg_reads(data)
    assert soundfile.info(io.BytesIO(data)).frames < len(SOUND) <= expected.shape[1]
    for tagged in (data, ID3 + data + ID3_V1, bytes(100) + data):
        assert np.array_equal(read(tagged), expected)


@pytest.mark.parametrize("missing", [1, 30])
def test_an_mp3_whose_header_understates(missing):
    at = mp3().index(b"Xing") + 8
    count = int.from_bytes(mp3()[at : at + 4], "big")
    samples = read(patched(mp3(), at, (count - missing).to_bytes(4, "big")))
    assert samples.shape == EXACT.shape and np.allclose(samples, read(mp3()), atol=1e-4)


def test_joined_mp3s():
    expected = ffmpeg_reads(mp3() * 3)
    assert expected.shape[1] >= 3 * len(SOUND)
    assert np.array_equal(read(mp3() * 3), expected)
    assert np.array_equal(read((ID3 + mp3() + ID3_V1) * 3), expected)


@pytest.mark.parametrize("container", ["MP3", "OGG"])
def test_the_rate_and_the_channels_may_change_midway(container):
    samples, rate = waveform()(by_libsndfile(container) + by_libsndfile(container, rate=32_000, channels=2))
    assert (rate, samples.shape) == (16_000, (2, len(SOUND) * 3 // 2))
    pitch = np.abs(np.fft.rfft(samples[1, -8000:])).argmax() * 2
    assert abs(pitch - 32_000 / 9 / 2 / np.pi) < 3


@pytest.mark.parametrize(
    "kind", ["wav pcm_s16le", "w64 pcm_s16le", "aiff pcm_s16be", "au pcm_s16be", "caf pcm_s16be", "flac flac"]
)
def test_a_file_written_to_a_pipe(kind):
    assert np.array_equal(read(by_ffmpeg(*kind.split(), piped=True)), EXACT)


def test_a_wav_with_wrong_lengths():
    data = by_libsndfile("WAV")
    for size in (0, 2000, 0x7FFFF000):
        wrong = patched(data, 40, size.to_bytes(4, "little"))
        assert np.array_equal(read(wrong), EXACT)
        assert np.array_equal(read(patched(wrong, 4, (size + 36).to_bytes(4, "little"))), EXACT)
    assert np.array_equal(read(by_ffmpeg("wav", "pcm_s16le", piped=True, rf64="always")), EXACT)


def test_cuts_that_libsndfile_would_not_report():
    assert np.array_equal(read(by_libsndfile("NIST")), EXACT)
    for data in (by_libsndfile("NIST")[:-2], by_libsndfile("WAV")[:42]):
        with pytest.raises(DataError, match="cut short"):
            read(data)


def test_what_follows_a_wav_is_not_sound():
    noise = np.random.default_rng(0).bytes(3000)
    for tail in (noise, b"iXML" + len(noise).to_bytes(4, "little") + noise):
        assert np.array_equal(read(by_libsndfile("WAV") + tail), EXACT)
    with wave.open(out := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
    assert read(out.getvalue() + b"LIST\4\0\0\0INFO").shape == (1, 0)


@pytest.mark.parametrize("count", [0, 1000, 4096, 10**6])
def test_a_flac_with_a_wrong_length(count):
    data = patched(by_libsndfile("FLAC"), 22, count.to_bytes(4, "big"))
    assert np.array_equal(read(data), EXACT) and np.array_equal(read(ID3 + data), EXACT)
    with pytest.raises(DataError):
        read(data[:-40])


def test_a_flac_that_is_cut_between_frames():
    data = by_libsndfile("FLAC")
    with av.open(io.BytesIO(data)) as file:
        last = [packet.size for packet in file.demux() if packet.size][-1]
    with pytest.raises(DataError):
        read(data[:-last])


def test_an_ogg_whose_last_page_understates():
    from shardline.sources.audio import _clear_serial_number

    data = bytearray(by_ffmpeg("ogg", "libopus", page_duration="100000"))
    at = data.rindex(b"OggS") + 6
    data[at : at + 8] = (5000).to_bytes(8, "little")
    _clear_serial_number(data)  # which mends the checksums
    assert np.array_equal(read(bytes(data)), ffmpeg_reads(bytes(data)))
    assert read(bytes(data)).shape[1] > 30_000


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ipod aac", {}),
        ("ipod alac", {}),
        ("mp4 aac", {"layout": "7.1"}),
        ("mp4 aac", {"piped": True, "movflags": "empty_moov", "frag_duration": "200000"}),
        ("adts aac", {"write_id3v2": "1"}),
        ("webm libopus", {}),
        ("webm libopus", {"piped": True}),
        ("matroska pcm_u8", {}),
        ("matroska pcm_s24le", {}),
        ("asf wmav2", {}),
        ("ogg flac", {}),
        ("ac3 ac3", {}),
        ("wv wavpack", {}),
        ("mpegts mp2", {}),
    ],
)
def test_formats_that_only_ffmpeg_reads(kind, options):
    data = by_ffmpeg(*kind.split(), **{"layout": "stereo", **options})
    samples, rate = waveform()(data)
    assert rate == 48_000 and samples.dtype == np.float32 and samples.flags.writeable
    assert samples.shape[1] > 33_000 and np.array_equal(samples, ffmpeg_reads(data))
    with pytest.raises(DataError):
        read(data[: len(data) * 2 // 3 + 21])


def test_other_extensions_stay_bytes_unless_named():
    assert [decoder_for(extension) for extension in ("m4a", "aac", "wma", "mka")] == [None] * 4


def test_the_limit_counts_all_of_a_sound():
    one = len(SOUND) * 4
    for data in (mp3() * 2, by_libsndfile("OGG") * 2, by_ffmpeg("adts", "aac") * 2, by_libsndfile("FLAC") * 2):
        assert waveform().decode(data, 0, Limits(field_bytes=3 * one)).samples.nbytes >= 2 * one
        with pytest.raises(LimitError):
            waveform().decode(data, 0, Limits(field_bytes=one * 3 // 2))


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    (tmp_path / "other.aac").write_bytes(by_ffmpeg("adts", "aac"))
    monkeypatch.chdir(tmp_path)
    concat = b"ffconcat version 1.0\nfile other.aac\n"
    hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/other.aac\n#EXT-X-ENDLIST\n".encode()
    for data in (concat, hls):
        with pytest.raises(DataError):
            read(data)


def test_a_tag_before_a_wav_and_a_trailer_after_it_are_no_sound():
    soundfile.write(file := io.BytesIO(), np.linspace(-1, 1, 4000), 16_000, format="WAV")
    tag, clean = b"ID3\3\0\0\0\0\x20\0" + bytes(4096), sl.audio.waveform()(file.getvalue())[0]
    for data in (tag + file.getvalue(), file.getvalue() + b"\xff\x01" * 4500):
        assert np.array_equal(sl.audio.waveform()(data)[0], clean)
    with pytest.raises(sl.DataError, match="cut short"):
        sl.audio.waveform()(tag + file.getvalue()[:-100])
