"""The quick readers of FLAC and WAV give what libsndfile gives, or nothing."""

import io
import random

import av
import numpy as np
import pytest
import soundfile

from shardline.sources.limits import Limits
from shardline.sources.media.lossless import read_plain


def signal(rng, length, channels):
    """Tones, noise, silence, clicks and coarse steps, so that an encoder uses every kind of subframe."""
    time = np.arange(length)[:, None]
    tone = np.sin(time * rng.uniform(0.01, 0.5)) * rng.uniform(0.1, 0.5, channels) ** rng.integers(2) * 0.7
    noise = rng.uniform(-1, 1, (length, channels))
    kinds = [
        tone,
        tone + noise / 300,
        noise,
        0 * noise,
        (noise > 0.999) * 0.9,
        np.round(tone * 64) / 64,
        tone + noise[:, :1] / 9,
    ]
    return np.concatenate([kinds[n] for n in rng.permutation(len(kinds))[: rng.integers(1, 5)]])


def by_libsndfile(rng, kind="FLAC"):
    file, sound = io.BytesIO(), signal(rng, rng.choice([1, 17, 4096, 9000]), rng.choice([1, 2, 2, 3, 8]))
    subtype = rng.choice(["PCM_S8", "PCM_16", "PCM_24"]) if kind == "FLAC" else "PCM_16"
    level = {"compression_level": rng.random()} if kind == "FLAC" else {}
    soundfile.write(file, sound, rng.choice([8000, 11_025, 16_000, 37_000, 44_100]), subtype, format=kind, **level)
    return file.getvalue()


def by_ffmpeg(rng):
    file, sound = io.BytesIO(), (signal(rng, 7000, 2) * 32_000).astype(np.int16)
    options = {"compression_level": str(rng.integers(13)), "frame_size": str(rng.choice([16, 192, 576, 1000, 4608]))}
    with av.open(file, "w", "flac") as container:
        stream = container.add_stream("flac", 16_000, options | {"ch_mode": str(rng.integers(-1, 4))}, layout="stereo")
        frame = av.AudioFrame.from_ndarray(sound.reshape(1, -1), "s16", "stereo")
        frame.sample_rate = 16_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


@pytest.mark.parametrize("write", [by_libsndfile, by_ffmpeg, lambda rng: by_libsndfile(rng, "WAV")])
def test_the_samples_are_those_of_libsndfile(write):
    for seed in range(40):
        data = write(np.random.default_rng(seed))
        (samples, rate), expected = (
            read_plain(data, Limits()),
            soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True),
        )
        assert rate == expected[1] and samples.dtype == np.float32 and np.array_equal(samples, expected[0]), seed


def test_a_flac_that_is_cut_extended_or_damaged_is_never_read_wrongly():
    rng, refused = random.Random(0), 0
    for seed in range(30):
        data = by_libsndfile(np.random.default_rng(seed))
        whole = read_plain(data, Limits())[0]
        assert all(read_plain(other, Limits()) is None for other in (data[:-1], data + b"\0", data + data))
        for _ in range(30):
            changed, at = bytearray(data), rng.randrange(26, len(data))
            changed[at] ^= rng.randrange(1, 256)
            refused += (sound := read_plain(bytes(changed), Limits())) is None
            assert sound is None or np.array_equal(sound[0], whole)
    assert refused > 700
