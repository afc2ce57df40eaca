"""The index of an MP4 or MOV file, from its sample tables. Times are those that FFmpeg's demuxer gives."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from shardline.sources.hashing import Numbers
from shardline.sources.media.containers import Box
from shardline.sources.media.seeking.boxes import MOST_IMPLIED, Contents, check_places, damaged, top_box
from shardline.sources.media.seeking.fragments import Fragments
from shardline.sources.media.seeking.index import Index, Listing, NoIndex, Packets, joined
from shardline.sources.media.seeking.pieces import Pieces

# Codecs whose packets go to the decoder as they lie in the file, and show one frame each.
_CODECS = b"avc1 avc3 hvc1 hev1 av01 vp09 mp4v jpeg apch apcn apcs apco ap4h ap4x".split()
_AFTER_MEDIA = 16 << 20  # Up to this much after the packets is taken for the header, and fetched in one request.
_MOST_BOXES = 16  # before the header; each may cost a round trip
_DESCRIBING = {
    b"trak": (b"tkhd", b"mdia"),
    b"mdia": (b"mdhd", b"hdlr", b"minf"),
    b"minf": (b"stbl",),
    b"stbl": (b"stsd",),
}


def read_index(file: Pieces) -> Index:
    """The index of the first video track."""
    brand, place = _find_header(file)
    movie = Contents(b"moov", file.read(place.start, place.stop, ahead=64))
    track = _video_track(movie)
    header, media = movie.one(b"mvhd"), track.one(b"mdia")
    (movie_rate,), (rate,) = (box.by_version("8xi", "16xi") for box in (header, media.one(b"mdhd")))
    if movie_rate <= 0 or rate <= 0:
        raise NoIndex("its clock has no rate")
    tables, tick = media.one(b"minf", b"stbl"), Fraction(1, rate)
    _check_plain(media, tables)
    description = brand + bytes(Contents(b"moov", bytes(header) + _describing(track)))
    packets, duration = _packets(tables, file.size)
    edit = _edit(track, Fraction(rate, movie_rate))
    if (extension := movie.get(b"mvex")) is not None:
        if edit and len(packets.stamps):
            raise NoIndex("it has an edit list, and packets both in its header and in fragments")
        (number,) = track.one(b"tkhd").by_version("8xI", "16xI")
        fragments = Fragments.of(extension, number, edit[0] - edit[1] if edit else 0)
        if fragments is not None:
            return Index(description, tick, fragments.frames(file, place.stop, packets, duration, tick))
        if not len(packets.stamps):
            raise damaged(b"mvex", "does not name the video track")
    _check_rest(file, place.stop)
    is_shown, advance = np.ones(len(packets.stamps), bool), 0
    if edit:
        delay, start, length = edit
        is_shown = (packets.stamps >= start) & (packets.stamps < start + length)
        if not is_shown.any():
            raise NoIndex("its edit list shows no frame")
        advance = int(packets.stamps[is_shown].min()) - start
        packets = packets._replace(stamps=packets.stamps - start - advance + delay)
    return Index(description, tick, Listing(packets, is_shown, tick), float(advance * tick))


def _find_header(file: Pieces) -> tuple[bytes, Box]:
    """The `ftyp` box, whole, and the place of the `moov` box."""
    brand, at, ahead = b"", 0, 0
    for _ in range(_MOST_BOXES):
        if (box := top_box(file, at, ahead)) is None:
            break
        if box.name == b"moov":
            return brand, box
        if box.name == b"ftyp" and box.stop - at < 4096:
            brand = file.read(at, box.stop)
        at = box.stop
        ahead = _AFTER_MEDIA if box.name == b"mdat" and file.size - at <= _AFTER_MEDIA else 4096
    raise NoIndex("we find no header in it")


def _check_rest(file: Pieces, at: int) -> None:
    """The box of packets after the header tells if the file is cut short, even in another track."""
    for _ in range(_MOST_BOXES):
        if (box := top_box(file, at, 64)) is None or box.name == b"mdat":
            return
        at = box.stop


def _video_track(movie: Contents) -> Contents:
    tracks = movie.all(b"trak")
    videos = [track for track in tracks if any(box.data[8:12] == b"vide" for box in track.all(b"mdia", b"hdlr"))]
    if not videos:
        raise NoIndex("we find no video track in it")
    (number,) = videos[0].one(b"tkhd").by_version("8xI", "16xI")
    if any(number in box.rows(0, len(box.data) // 4, 1) for box in movie.all(b"trak", b"tref", b"chap")):
        raise NoIndex("its first video track holds the pictures of chapters")
    return videos[0]


def _check_plain(media: Contents, tables: Contents) -> None:
    """Leave to FFmpeg the tracks whose packets are elsewhere, encrypted, or of several kinds."""
    descriptions = tables.one(b"stsd")
    names = [entry.name for entry in descriptions.children(8)]
    if descriptions.fields("I", 4) != (1,) or len(names) != 1:
        raise NoIndex("it has several sample descriptions")
    if names[0] not in _CODECS:
        raise NoIndex(f"its packets are of the kind {names[0].decode('latin-1')}")
    for references in media.all(b"minf", b"dinf", b"dref"):
        if not all(entry.fields("I")[0] & 1 for entry in references.children(8)):
            raise NoIndex("it refers to other files")


def _describing(box: Contents) -> bytes:
    """The box, with only what says how to decode and show its frames."""
    if box.name not in _DESCRIBING:
        return bytes(box)
    kept = (child for name in _DESCRIBING[box.name] for child in box.all(name))
    return bytes(Contents(box.name, b"".join(map(_describing, kept))))


def _edit(track: Contents, scale: Fraction) -> tuple[int, int, int] | None:
    """In ticks: how long nothing is shown, then from where in the track frames are shown, and for how long."""
    if (box := track.get(b"edts", b"elst")) is None or not (count := box.fields("I", 4)[0]):
        return None
    layout, size = ("qqi", 20) if box.data[0] == 1 else ("Iii", 12)
    *pauses, (length, start, speed) = (box.fields(layout, 8 + number * size) for number in range(min(count, 2)))
    if count > 2 or start < 0 or speed != 1 << 16 or any(pause[1] != -1 for pause in pauses):
        raise NoIndex("its edit list does more than trim it")
    delay, length = (int(ticks * scale + Fraction(1, 2)) for ticks in (sum(pause[0] for pause in pauses), length))
    if not all(0 <= ticks < 1 << 60 for ticks in (delay, start, length)):
        raise damaged(b"elst", "has times beyond all reason")
    return delay, start, length


def _packets(tables: Contents, file_size: int) -> tuple[Packets, int]:
    """The packets that the tables list, and how many ticks they last."""
    sizes = _sizes(tables.one(b"stsz"), file_size)
    if not (count := len(sizes)):
        return joined([]), 0
    offsets = _offsets(tables, sizes)
    check_places(b"stco", offsets, sizes, file_size)
    durations = _expanded(tables.one(b"stts"), count)
    if durations.min() < 0:
        raise NoIndex("its frames' times repeat or go back")
    stamps = np.cumsum(durations) - durations
    if (delays := tables.get(b"ctts")) is not None:
        stamps += _expanded(delays, count)
    is_key = np.ones(count, bool)
    if (keys := tables.get(b"stss")) is not None:
        (numbers,) = keys.table(1)
        is_key[:] = False
        is_key[numbers[(numbers > 0) & (numbers <= count)] - 1] = True
    return Packets(stamps, offsets, sizes, is_key), int(durations.sum())


def _sizes(box: Contents, file_size: int) -> Numbers:
    size, count = box.fields("II", 4)
    if not size:
        return np.asarray(box.rows(12, count, 1)[0])
    if size * count > file_size:
        raise damaged(b"stsz", f"claims {count:,} packets of {size:,} bytes in a file of {file_size:,}")
    if count > MOST_IMPLIED:
        raise NoIndex("it claims too many packets")
    return np.full(count, size, np.int64)


def _offsets(tables: Contents, sizes: Numbers) -> Numbers:
    """Packets lie in chunks, each right after the other. One table places the chunks, and one counts their packets."""
    wide = tables.get(b"co64")
    (chunks,) = wide.table(1, ">i8") if wide else tables.one(b"stco").table(1)
    firsts, counts, _ = tables.one(b"stsc").table(3)
    repeats = np.diff(firsts, append=len(chunks) + 1)
    if not len(firsts) or firsts[0] != 1 or repeats.min() < 0 or counts.max() > len(sizes):
        raise NoIndex("its tables disagree")
    counts = counts.repeat(repeats)
    if counts.sum() != len(sizes) or not counts.all():
        raise NoIndex("its tables disagree")
    before = np.cumsum(sizes) - sizes
    return np.asarray(before + (chunks - before[np.cumsum(counts) - counts]).repeat(counts))


def _expanded(box: Contents, count: int) -> Numbers:
    """A number for each packet, from a table of runs of equal numbers."""
    runs, values = box.table(2, ">i4")
    if runs.sum() != count or runs.min() < 0:
        raise NoIndex("its tables disagree")
    return np.asarray(values.repeat(runs))
