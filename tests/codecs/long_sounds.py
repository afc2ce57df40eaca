"""Sounds in every format that a segment is sought in."""

import functools
import io
import struct
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import soundfile

import shardline as sl

FRAGMENTS = "movflags=empty_moov+default_base_moof frag_duration=2000000"


@functools.cache
def signal(count, channels):
    """A gliding tone, noise of changing strength and a silence, so that the bit rate varies."""
    rng, steps = np.random.default_rng(count), np.arange(count)
    strength = np.repeat(rng.random(count // 3000 + 1) ** 3, 3000)[:count, None]
    tone = np.sin(steps / 11 + 90 * np.sin(steps / 7000))[:, None]
    samples = 6000 * tone + 12_000 * strength * rng.uniform(-1, 1, (count, channels))
    samples[count // 2 : count * 5 // 8] = 0
    return samples.astype(np.int16)


@functools.cache
def by_libsndfile(container, subtype=None, rate=16_000, channels=1, seconds=8, **options):
    samples = signal(rate * seconds + 77, channels) / 32768
    with soundfile.SoundFile(out := io.BytesIO(), "w", rate, channels, subtype, format=container, **options) as file:
        for start in range(0, len(samples), 50_000):
            file.write(samples[start : start + 50_000])
    return out.getvalue()


class Pipe:
    def __init__(self, file):
        self.write = file.write


@functools.cache
def by_ffmpeg(container, codec, rate=16_000, channels=1, seconds=6, muxing="", first=0, gap=0, **options):
    """`first` is the first sample's time, and `gap` the samples that are missing in the middle.

    With `video=True` there is a video track. With `piped=True` the header is never filled in.
    """
    muxer, piped, video = (
        dict(pair.split("=") for pair in muxing.split()),
        options.pop("piped", 0),
        options.pop("video", 0),
    )
    layout, samples = {1: "mono", 2: "stereo", 8: "7.1"}[channels], signal(rate * seconds + 77, channels)
    with tempfile.TemporaryDirectory() as folder, open(path := f"{folder}/sound", "wb") as out:
        with av.open(Pipe(out) if piped else path, "w", container, container_options=muxer) as file:
            if video:
                pictures = file.add_stream("mpeg4", 5, options={"g": "5", "b": "2M"})
                pictures.width = pictures.height = 96
            stream, rng = file.add_stream(codec, rate, layout=layout, options=options), np.random.default_rng(0)
            for start in range(0, len(samples), rate // 5):
                frame = av.AudioFrame.from_ndarray(samples[start : start + rate // 5].reshape(1, -1), "s16", layout)
                frame.rate, frame.pts = rate, first + start
                for packet in stream.encode(frame):
                    shift = gap * (packet.pts >= len(samples) // 4)
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    file.mux(packet)
                if video:
                    picture = av.VideoFrame.from_ndarray(rng.integers(0, 255, (96, 96, 3), np.uint8), "rgb24")
                    picture.pts, picture.time_base = start * 5 // rate, Fraction(1, 5)
                    file.mux(pictures.encode(picture))
            for packet in stream.encode(None):
                packet.pts, packet.dts = packet.pts + gap, packet.dts + gap
                file.mux(packet)
            file.mux(pictures.encode(None) if video else [])
        out.flush()
        return Path(path).read_bytes()


def aac(container="mp4", **options):
    """With no bands of noise, so that a part decodes to the same samples alone."""
    return by_ffmpeg(container, "aac", **{"aac_pns": "0", "aac_coder": "fast", **options})


def with_seek_table(data, every=20, error=0):
    with av.open(io.BytesIO(data)) as file:
        frames = [(packet.pts, packet.pos) for packet in file.demux(audio=0) if packet.size]
    points = [struct.pack(">QQH", time + error, at - frames[0][1], 0) for time, at in frames[::every]]
    table = b"".join(points) + b"\xff" * 8 + bytes(10)
    return data[:42] + b"\3" + len(table).to_bytes(3, "big") + table + data[42:]


def with_counted_samples(data):
    """A FLAC whose frames tell their first sample and not their number, as those of varying size do."""

    def checksum(piece, polynomial, bits):
        value = 0
        for byte in piece:
            value ^= byte << bits - 8
            for _ in range(8):
                value = value << 1 ^ (polynomial if value >> bits - 1 else 0)
        return value.to_bytes(bits // 8, "big")

    with av.open(io.BytesIO(data)) as file:
        packets = [(packet.pts, packet.pos, bytes(packet)) for packet in file.demux(audio=0) if packet.size]
    frames = []
    for time, _, frame in packets:
        end = 5 + {6: 1, 7: 2}.get(frame[2] >> 4, 0)
        header = b"\xff\xf9" + frame[2:4] + chr(time).encode("utf-8", "surrogatepass") + frame[5:end]
        frames += [body := header + checksum(header, 0x107, 8) + frame[end + 1 : -2], checksum(body, 0x18005, 16)]
    return data[: packets[0][1]] + b"".join(frames)


ID3 = b"ID3\3\0\0\0\1\0\0" + bytes(1 << 14)
ID3_V1 = b"TAG" + b"x" * 125
flac = functools.partial(by_libsndfile, "FLAC")
mp3 = functools.partial(by_ffmpeg, "mp3", "libmp3lame", compression_level="9")
variable_mp3 = functools.partial(by_libsndfile, "MP3", bitrate_mode="VARIABLE", compression_level=0.5)

COMMON = {
    "wav": lambda: by_libsndfile("WAV", channels=2),
    "extensible wav": lambda: by_libsndfile("WAVEX", "PCM_24", channels=3, seconds=2),
    "rf64": lambda: by_libsndfile("RF64", "FLOAT", seconds=2),
    "piped wav": lambda: by_ffmpeg("wav", "pcm_s16le", piped=True),
    "flac": lambda: flac(channels=2),
    "flac with a seek table": lambda: with_seek_table(flac(), 4),
    "flac with tags": lambda: ID3 + flac() + ID3_V1,
    "piped flac": lambda: by_ffmpeg("flac", "flac", piped=True, frame_size="300"),
    "vorbis": lambda: by_libsndfile("OGG", "VORBIS"),
    "mp3": mp3,
    "variable mp3": variable_mp3,
    "m4a": aac,
    "mka": lambda: aac("matroska"),
}
OTHERS = {
    "wave64": lambda: by_libsndfile("W64", "PCM_32", seconds=2),
    "mu-law": lambda: by_libsndfile("WAV", "ULAW", seconds=2),
    "8-bit wav": lambda: by_libsndfile("WAV", "PCM_U8", seconds=2) + ID3_V1,
    "24-bit flac": lambda: flac("PCM_24", 11_025, 3),
    "flac with a stale seek table": lambda: with_seek_table(flac(), 4, error=9000),
    "flac that counts samples": lambda: with_counted_samples(flac()),
    "opus": lambda: by_libsndfile("OGG", "OPUS", seconds=12),
    "opus of long pages": lambda: by_ffmpeg("ogg", "libopus", 48_000, seconds=10, compression_level="0"),
    "stereo mp3": lambda: ID3 + mp3(44_100, 2, 4) + ID3_V1,
    "mp3 with no header": lambda: mp3(muxing="write_xing=0"),
    "variable mp3 with no header": lambda: mp3(muxing="write_xing=0", abr="1", b="40k"),
    "joined mp3s": lambda: variable_mp3() + ID3_V1 + ID3 + variable_mp3(),
    "m4a with its index first": lambda: aac(muxing="movflags=faststart", channels=8, seconds=3),
    "m4a that hides its start": lambda: aac(first=-20_000),
    "m4a with a gap": lambda: aac(gap=8192),
    "fragmented m4a": lambda: aac(muxing=FRAGMENTS),
    "m4a with a sidx": lambda: aac(muxing="movflags=dash+global_sidx frag_duration=500000"),
    "alac": lambda: by_ffmpeg("mp4", "alac", seconds=12),
    "video": lambda: aac(video=True),
    "adts": lambda: aac("adts"),
    "mka with a gap": lambda: aac("matroska", gap=8192),
    "webm": lambda: by_ffmpeg("webm", "libopus", 48_000, compression_level="0"),
    "webm with vorbis": lambda: by_ffmpeg("webm", "vorbis", 44_100, 2, 2, strict="-2"),
}
SOUNDS = COMMON | OTHERS


@functools.cache
def whole(data, rate=None, mono=False):
    return sl.audio.waveform(rate, mono)(data)
