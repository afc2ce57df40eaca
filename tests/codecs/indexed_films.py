"""Small videos in every layout that a lazy read has to understand, and the means to alter them."""

import functools
import io
import struct
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from shardline.sources.limits import Limits
from shardline.sources.media.display import Converter
from shardline.sources.media.tracks import with_video

TEXTURE = np.random.default_rng(0).integers(0, 255, (12, 200, 3), np.uint8).repeat(4, 0).repeat(4, 1)
OPEN = {"x264-params": "open-gop=1:scenecut=0:b-adapt=0:keyint=10"}
HEVC = {"codec": "libx265", "preset": "ultrafast", "x265-params": "log-level=none:pools=none:frame-threads=1:keyint=12"}
VP9 = {"codec": "libvpx-vp9", "cpu-used": "8", "deadline": "realtime"}
FRAGMENTS = "movflags=frag_keyframe+empty_moov+default_base_moof"

LISTED = {
    "index last": {},
    "index first": {"muxing": "movflags=faststart", "sound": True},
    "mov": {"container": "mov", "sound": True},
    "no b-frames": {"bf": "0"},
    "late start": {"first": 100, "sound": True},
    "edit list hides frames": {"first": -17},
    "no edit list": {"muxing": "use_editlist=0"},
    "negative delays": {"muxing": "movflags=negative_cts_offsets"},
    "open groups": OPEN,
    "uneven times": {"uneven": True},
    "interlaced": {"x264-params": "interlaced=1"},
    "hevc": HEVC,
    "hevc in layers": HEVC | {"x265-params": HEVC["x265-params"] + ":temporal-layers=3"},
    "vp9": VP9,
    "av1": {"codec": "libsvtav1", "preset": "12", "count": 30, "side": 64},
    "mpeg4": {"codec": "mpeg4"},
    "mpeg2": {"codec": "mpeg2video", "count": 40},
    "motion jpeg": {"container": "mov", "codec": "mjpeg", "pixels": "yuvj420p", "bf": "0", "count": 30},
    "prores": {"container": "mov", "codec": "prores", "pixels": "yuv422p10le", "count": 30},
    "few fragments": {"muxing": FRAGMENTS, "count": 40},
    "fragments with no list": {"muxing": FRAGMENTS + "+skip_trailer", "sound": True},
    "fragments with no clock": {"container": "ismv"},
}
PARTED = {
    "mfra": {"muxing": FRAGMENTS, "sound": True},
    "sidx": {"muxing": FRAGMENTS + "+global_sidx+skip_trailer", "sound": True},
    "a sidx for each fragment": {"muxing": "movflags=frag_keyframe+dash"},
    "packets in the header too": {"muxing": "movflags=frag_keyframe", "sound": True},
    "fragments with an edit list": {"muxing": FRAGMENTS + "+delay_moov", "first": 7},
    "fragments with negative delays": {"muxing": FRAGMENTS + "+negative_cts_offsets"},
    "fragments amid open groups": {"muxing": "movflags=empty_moov frag_duration=150000", "uneven": True, **OPEN},
    "a fragment for each track": {"muxing": FRAGMENTS + "+separate_moof", "sound": True},
    "mkv": {"container": "matroska", "first": 31, "sound": True, "crf": "10"},
    "mkv with open groups": {"container": "matroska", "crf": "5", "uneven": True, **OPEN},
    "clusters amid groups": {"container": "matroska", "muxing": "cluster_time_limit=170", "crf": "40"},
    "cues first": {"container": "matroska", "muxing": "reserve_index_space=1000", **HEVC},
    "ffv1": {"container": "matroska", "codec": "ffv1", "count": 40},
    "mpeg4 in mkv": {"container": "matroska", "codec": "mpeg4", "count": 40},
    "webm": {"container": "webm", **VP9},
}
FILMS = LISTED | PARTED


@functools.cache
def film(container="mp4", codec="libx264", count=120, first=0, uneven=False, muxing="", sound=False, **options):
    """Every frame differs, and keyframes come every 12."""
    muxer = dict(pair.split("=") for pair in muxing.split())
    with tempfile.TemporaryDirectory() as folder:  # To move an index to the front, FFmpeg opens the file again.
        with av.open(f"{folder}/film", "w", container, container_options=muxer) as file:
            _write(file, codec, count, first, uneven, sound, options)
        return Path(folder, "film").read_bytes()


def _write(file, codec, count, first, uneven, sound, options):
    height, turn, aspect = options.pop("side", 48), options.pop("turn", None), options.pop("aspect", None)
    pixels = options.pop("pixels", "yuv420p")
    stream = file.add_stream(codec, 30, pix_fmt=pixels, options={"g": "12", "bf": "3", "threads": "1", **options})
    stream.width, stream.height = 64, height
    if turn:
        stream.set_display_rotation(turn[0], hflip=turn[1])
    if aspect:
        stream.codec_context.sample_aspect_ratio = aspect
    track = file.add_stream("aac", 7350, layout="mono") if sound else None
    for number in range(count):
        frame = av.VideoFrame.from_ndarray(np.roll(TEXTURE, number, 1)[:, :64].copy(), "rgb24")
        frame.pts, frame.time_base = first + number + (number // 7 * 3 if uneven else 0), Fraction(1, 30)
        file.mux(stream.encode(frame))
        if track:
            noise = av.AudioFrame.from_ndarray(np.zeros((1, 245), np.float32), "fltp", "mono")
            noise.rate, noise.pts = 7350, number * 245
            file.mux(track.encode(noise))
    file.mux(stream.encode(None) + (track.encode(None) if track else []))


def whole_decode(data):
    """FFmpeg's frames, and their times on the container's clock."""
    converter = Converter()
    with av.open(io.BytesIO(data)) as file:
        file.streams.video[0].thread_count = 1
        frames = list(file.decode(video=0))
        images = [converter.reformat(one, one.width, one.height, "rgb24").to_ndarray() for one in frames]
        return np.stack(images), np.array([frame.time for frame in frames])


def shown(pictures):
    converter = Converter()
    return np.stack([converter.show(picture, None, Limits()) for picture in pictures])


def frames_at(data, numbers=slice(None), **limits):
    return with_video(data, Limits(**limits), lambda video: shown(video.pictures(video.times()[numbers].tolist())))


def patched(data, name, offset, layout, *values):
    """With other numbers at an offset into the first box of a name in the header."""
    at = data.index(name, data.index(b"moov")) + 4 + offset
    return data[:at] + struct.pack(">" + layout, *values) + data[at + struct.calcsize(">" + layout) :]


def inserted(data, parents, before, extra):
    """With more bytes before a box in the header, which must come last in the file."""
    data, header = bytearray(data), data.rindex(b"moov")
    for name in parents.split():
        at = data.index(name, header) - 4
        data[at : at + 4] = (int.from_bytes(data[at : at + 4], "big") + len(extra)).to_bytes(4, "big")
    at = data.index(before, header) - 4
    return bytes(data[:at] + extra + data[at:])


def with_edits(*edits):
    """An edit is a length in milliseconds, and a start in 15,360ths of a second or -1 for a pause."""
    entries = b"".join(struct.pack(">Iii", length, start, 1 << 16) for length, start in edits)
    box = struct.pack(">I4sI4sII", 24 + len(entries), b"edts", 16 + len(entries), b"elst", 0, len(edits)) + entries
    return inserted(film(muxing="use_editlist=0"), b"moov trak", b"mdia", box)
