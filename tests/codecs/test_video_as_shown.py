"""Frames are what a player shows."""

import io
import os
import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from shardline.sources import video
from shardline.sources.audio import waveform
from shardline.sources.errors import DataError, LimitError
from shardline.sources.limits import Limits
from shardline.sources.media.display import Converter

COLOURS = np.array([[(200, 40, 40), (40, 200, 40)], [(40, 40, 200), (230, 230, 30)]], np.uint8)
PICTURE = COLOURS.repeat(24, 0).repeat(32, 1)


def film(container="mp4", codec="libx264", *, aspect=None, turn=None, first=0, colour=None, muxing=None, **options):
    with av.open(out := io.BytesIO(), "w", container, container_options=muxing or {}) as file:
        stream = file.add_stream(codec, 30, options={"threads": "1", **options})
        stream.width, stream.height = 64, 48
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        for number in range(first, first + 6):
            frame = av.VideoFrame.from_ndarray(PICTURE, "rgb24").reformat(format="yuv420p", **colour or {})
            if colour and number == first:
                stream.codec_context.colorspace, stream.codec_context.color_range = frame.colorspace, frame.color_range
            frame.pts = number
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return out.getvalue()


def corners(images):
    return images[..., [3, -4], :, :][..., [3, -4], :].astype(int)


def shows(images, colours=COLOURS):
    return np.abs(corners(images) - colours).max() < 8


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_the_eight_orientations(turns, mirrored):
    def turned(images):
        images = np.rot90(images, turns, (-3, -2))
        return images[..., ::-1, :] if mirrored else images

    data = film(turn=(90 * turns, mirrored))
    assert np.array_equal(video.frames()(data), turned(video.frames()(film())))
    wide = film(turn=(90 * turns, mirrored), aspect=Fraction(2))
    assert video.clip(2)(wide).shape == ((2, 128, 48, 3) if turns % 2 else (2, 48, 128, 3))
    small = video.clip(2, size=(30, 40))(wide)
    assert small.shape == (2, 30, 40, 3) and shows(small, turned(COLOURS))


@pytest.mark.parametrize("kind", ["mp4 libx264", "matroska libx264", "avi mpeg4", "mpegts libx264"])
@pytest.mark.parametrize("aspect", [Fraction(2), Fraction(3, 4)])
def test_pixels_are_made_square(kind, aspect):
    data = film(*kind.split(), aspect=aspect)
    whole = video.frames()(data)
    assert whole.shape == (6, 48, 64 * aspect, 3) and np.array_equal(video.clip(6)(data), whole)
    assert np.array_equal(video.frames(size=48)(data), whole[:, :, int(32 * aspect) - 24 :][:, :, :48])


def test_the_container_overrules_the_codec_on_a_pixels_shape():
    data = film(aspect=Fraction(2))
    at = data.index(b"pasp") + 4
    assert video.frames()(data[:at] + struct.pack(">2I", 3, 1) + data[at + 8 :]).shape == (6, 48, 192, 3)
    with pytest.raises(LimitError):
        video.frames().decode(data, 0, Limits(image_pixels=64 * 48))


def test_a_pixels_shape_may_change_midway():
    first, second = film("mpegts"), film("mpegts", aspect=Fraction(2), first=30)
    with pytest.raises(DataError, match="Pass size="):
        video.frames()(first + second)
    fitted = video.frames(size=(24, 32))
    assert np.array_equal(fitted(first + second), np.concatenate([fitted(first), fitted(second)]))


@pytest.mark.parametrize("matrix", ["ITU601", "ITU709"])
@pytest.mark.parametrize("levels", ["MPEG", "JPEG"])
def test_colour_range_and_matrix(matrix, levels):
    data = film(colour={"dst_colorspace": matrix, "dst_color_range": levels}, qp="0")
    assert shows(video.frames()(data)) and shows(video.clip(1, size=(24, 32))(data))


def test_the_border_that_the_codec_crops():
    data = film(**{"x264-params": "crop-rect=6,4,2,0"})
    assert np.array_equal(video.frames()(data), video.frames()(film())[:, 4:, 6:-2])


def test_the_border_that_the_container_crops():
    data = bytearray(film())
    whole, index = video.frames()(film()), data.index(b"moov")
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.index(name, index) - 4
        data[at : at + 4] = (int.from_bytes(data[at : at + 4], "big") + 40).to_bytes(4, "big")
    at = data.index(b"avcC", index) - 4
    data[at:at] = struct.pack(">I4s8i", 40, b"clap", 40, 1, 30, 1, -8, 1, 3, 1)
    with av.open(io.BytesIO(data)) as source, av.open(matroska := io.BytesIO(), "w", "matroska") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])  # FFmpeg carries the border over.
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                copy.mux(packet)
    for cropped in (bytes(data), matroska.getvalue()):
        assert np.array_equal(video.frames()(cropped), whole[:, 12:42, 4:44])
        assert shows(video.clip(1, size=(60, 80))(cropped))


@pytest.mark.parametrize("muxing", [{}, {"movflags": "frag_keyframe"}])
def test_bytes_after_the_last_box_are_no_damage(muxing):
    data = film(muxing=muxing, g="2")
    whole = video.frames()(data)
    tails = [b"\n", bytes(100), b"someword and more", b"TAG" + b"x" * 125, b"\0\1\0\0SEFT", b"\0\0\0\1junk" * 3]
    for tail in [*tails, *(np.random.default_rng(seed).bytes(200) for seed in range(5))]:
        assert np.array_equal(video.frames()(data + tail), whole)
    for end in (len(data) - 1, data.rindex(b"mdat") + 9):
        with pytest.raises(DataError, match="cut short"):
            video.frames()(data[:end])


def test_cuts_that_no_size_reveals():
    fragments = film(muxing={"movflags": "frag_keyframe"}, g="2")
    open_ended = bytearray(fragments[: fragments.rindex(b"mfra") - 4])
    last = open_ended.rindex(b"mdat") - 4
    open_ended[last : last + 4] = bytes(4)
    for data in (bytes(open_ended), film("mpegts"), film("matroska", muxing={"live": "1"})):
        assert len(video.frames()(data)) == 6
        with pytest.raises(DataError, match="cut short"):
            video.frames()(data[:-5])
    with pytest.raises(DataError, match="cut short"):
        video.frames()(fragments[:last])


def test_the_sound_of_a_video():
    with av.open(out := io.BytesIO(), "w", "mp4") as file:
        pictures, track = file.add_stream("mpeg4", 30), file.add_stream("alac", 8000, layout="mono")
        pictures.width, pictures.height = 64, 48
        values = np.arange(8000, dtype=np.int16)[None]
        sound = av.AudioFrame.from_ndarray(values, "s16p", "mono")
        sound.rate = 8000
        file.mux(pictures.encode(av.VideoFrame.from_ndarray(PICTURE, "rgb24")) + pictures.encode())
        file.mux(track.encode(sound) + track.encode())
    assert np.array_equal(waveform()(out.getvalue()).samples, values / 32768)
    with pytest.raises(DataError, match="no audio stream"):
        waveform()(film())


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads as Linux lists them")
def test_a_converter_starts_no_threads(monkeypatch):
    data, reformat, started = film(), Converter.reformat, []

    def watched(*arguments):
        result = reformat(*arguments)
        started.append(set(os.listdir("/proc/self/task")) - before)
        return result

    monkeypatch.setattr(Converter, "reformat", watched)
    before = set(os.listdir("/proc/self/task"))
    video.encode_video(video.frames(size=32)(data), "mp4")
    assert started == [set()] * 12
