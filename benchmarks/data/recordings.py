"""Long videos and recordings, and which of their bytes a clip needs, as PyAV and the containers tell."""

from __future__ import annotations

import itertools
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.data.utterances import RATE, sound

Cached = Callable[[str, Callable[[Path], object]], Path]

WIDTH, HEIGHT, FPS, GROUP = 640, 360, 30, 60
VIDEO = f"H.264 of {WIDTH}x{HEIGHT} at {FPS} fps, with B-frames, a keyframe every {GROUP // FPS} s and AAC sound"
FLAC = f"mono FLAC at {RATE // 1000} kHz"

_TRACK_RATE, _AAC_FRAME = 48_000, 1024
_SCENE = 4  # seconds


def _pictures(seconds: int) -> Iterator[Any]:
    """A camera that pans and zooms over one photo after another, with a sensor's grain."""
    import numpy as np
    from PIL import Image
    from skimage import data

    photos = [Image.fromarray(load()) for load in (data.coffee, data.astronaut, data.chelsea, data.rocket)]
    rng = np.random.default_rng(0)
    grain = rng.normal(0, 3, (2 * HEIGHT, WIDTH, 1)).astype(np.int16)
    for number in range(seconds * FPS):
        scene, progress = divmod(number / (_SCENE * FPS), 1)
        photo = photos[int(scene) % len(photos)]
        width = photo.width * (0.55 + 0.15 * progress)
        height = width * HEIGHT / WIDTH
        left, top = (photo.width - width) * progress, (photo.height - height) * (0.5 + 0.4 * np.sin(6 * progress))
        view = photo.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR, (left, top, left + width, top + height))
        yield (np.asarray(view) + grain[rng.integers(HEIGHT) :][:HEIGHT]).clip(0, 255).astype(np.uint8)


def write_piece(path: Path, seconds: int) -> None:
    """The few seconds that the long videos repeat. They are a whole number of groups of frames."""
    import av
    import numpy as np

    with av.open(str(path), "w") as file:
        options = {"crf": "21", "g": str(GROUP), "sc_threshold": "0", "threads": "1"}
        video = file.add_stream("libx264", FPS, options=options, width=WIDTH, height=HEIGHT, pix_fmt="yuv420p")
        audio = file.add_stream("aac", _TRACK_RATE, layout="mono", bit_rate=96_000)
        for picture in _pictures(seconds):
            file.mux(video.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        samples = sound(seconds * _TRACK_RATE, np.random.default_rng(0)).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        frame.sample_rate, frame.pts = _TRACK_RATE, 0
        file.mux([*audio.encode(frame), *audio.encode(None), *video.encode(None)])


def write_looped(path: Path, piece: Path, seconds: int, index_first: bool = True) -> None:
    """Repeat the piece's packets for so many seconds, a whole number of groups."""
    import av

    options = {"movflags": "faststart"} if index_first else {}
    with av.open(str(piece)) as source, av.open(str(path), "w", options=options) as file:
        video, audio = map(file.add_stream_from_template, source.streams)
        packets = [packet for packet in source.demux() if packet.size]
        frames = [p for p in packets if p.stream.type == "video"]
        sounds = itertools.cycle([bytes(p) for p in packets if p.stream.type == "audio"])

        def mux(stream: Any, data: bytes, rate: int, dts: int, pts: int, duration: int, is_key: bool) -> None:
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, rate), is_key
            packet.dts, packet.pts, packet.duration = dts, pts, duration
            file.mux(packet)

        heard = 0
        for number in range(seconds * FPS):
            frame, shift = frames[number % len(frames)], number - number % len(frames)
            dts, pts = (round(stamp * frame.time_base * FPS) + shift for stamp in (frame.dts, frame.pts))
            mux(video, bytes(frame), FPS, dts, pts, 1, frame.is_keyframe)
            while heard * FPS < number * _TRACK_RATE:
                mux(audio, next(sounds), _TRACK_RATE, heard, heard, _AAC_FRAME, True)
                heard += _AAC_FRAME


def write_flac(path: Path, seconds: int) -> None:
    """Stretches of different loudness, and some of near silence, so that a byte's place does not tell its time."""
    import numpy as np
    import soundfile

    rng = np.random.default_rng(0)
    with soundfile.SoundFile(path, "w", RATE, 1, "PCM_16") as file:
        while left := seconds * RATE - file.frames:
            gain = 0.02 if rng.random() < 0.1 else rng.uniform(0.3, 3)
            file.write(gain * sound(min(int(rng.uniform(2, 40) * RATE), left), rng))


def write_with_seek_table(path: Path, plain: Path) -> None:
    """A copy with a seek point every ten seconds, as the `flac` program writes. libsndfile and FFmpeg write none."""
    groups, points = layout(plain).groups, {}
    for group in groups:
        first, end = round(group.start * RATE), round(group.end * RATE)
        points.setdefault(first // (10 * RATE), struct.pack(">QQH", first, group.place - groups[0].place, end - first))
    table, content = b"".join(points.values()), plain.read_bytes()
    after_stream_info = 42
    block = b"\x03" + len(table).to_bytes(3, "big") + table
    path.write_bytes(content[:after_stream_info] + block + content[after_stream_info:])


class Group(NamedTuple):
    """A keyframe and the frames that rest on it, or one frame of a FLAC file. Other tracks' bytes are not counted."""

    start: float
    end: float
    place: int
    size: int


class Layout(NamedTuple):
    """`header` is the bytes of the file that belong to no packet of any track."""

    header: int
    groups: list[Group]

    def needed(self, spans: Iterable[tuple[float, float]]) -> int:
        """The bytes of the header and of each group that overlaps a span of seconds."""
        touched = {g for start, end in spans for g in self.groups if g.start < end - 1e-6 and start < g.end - 1e-6}
        return self.header + sum(group.size for group in touched)


def layout(path: Path) -> Layout:
    """Of the file's first track, whose groups must be closed."""
    import av

    header, groups = path.stat().st_size, []
    with av.open(str(path)) as file:
        for packet in file.demux():
            header -= packet.size
            if packet.size and packet.stream.index == 0:
                start, end = (float(t * packet.time_base) for t in (packet.pts, packet.pts + packet.duration))
                group = Group(start, end, packet.pos, 0) if packet.is_keyframe else groups.pop()
                groups.append(group._replace(end=max(group.end, end), size=group.size + packet.size))
    return Layout(header, groups)


def frames_at(path: Path, times: Iterable[float]) -> Any:
    """The frames that start at these seconds, in RGB."""
    import av
    import numpy as np

    found = []
    with av.open(str(path)) as file:
        stream, frames, reached = file.streams.video[0], iter(()), -np.inf
        for time in times:
            if not 0 < time - reached < 1:
                file.seek(round(time / stream.time_base), stream=stream)
                frames = file.decode(stream)
            found.append(next(frame for frame in frames if abs(frame.time - time) < 1e-6).to_ndarray(format="rgb24"))
            reached = time
    return np.stack(found)


def names(file: Path, first: int, count: int) -> list[str]:
    """Further names in the file's folder. They are hard links, so that no path resolves to another's."""
    found = [f"{number:05}{file.suffix}" for number in range(first, first + count)]
    for name in found:
        if not (link := file.with_name(name)).exists():
            os.link(file, link)
    return found


class Recordings:
    """The files, each in a folder of its own and made when it is first asked for."""

    def __init__(self, cached: Cached, quick: bool) -> None:
        self._cached = cached
        self._piece_seconds = 2 if quick else 4 * _SCENE

    def _file(self, name: str, extension: str, write: Callable[[Path], None]) -> Path:
        return self._cached(name, lambda folder: write(folder / f"file.{extension}")) / f"file.{extension}"

    def _piece(self) -> Path:
        return self._file(f"video-piece-{self._piece_seconds}", "mp4", lambda p: write_piece(p, self._piece_seconds))

    def video(self, seconds: int, index_first: bool = True) -> Path:
        piece, name = self._piece(), f"video-{self._piece_seconds}-{seconds}s-{'first' if index_first else 'last'}"
        return self._file(name, "mp4", lambda path: write_looped(path, piece, seconds, index_first))

    def video_of_size(self, size: float) -> Path:
        """A video of about so many bytes. A larger one is longer, so its header is larger too."""
        seconds, each = size / self._piece().stat().st_size * self._piece_seconds, GROUP // FPS
        return self.video(max(round(seconds / each), 1) * each)

    def flac(self, seconds: int, seek_table: bool = False) -> Path:
        plain = self._file(f"flac-{seconds}s", "flac", lambda path: write_flac(path, seconds))
        if not seek_table:
            return plain
        return self._file(f"flac-{seconds}s-seek-table", "flac", lambda path: write_with_seek_table(path, plain))
