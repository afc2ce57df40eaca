"""Measure a sound file by its contents. libsndfile stops where the header says, and reads a cut file in silence."""

from __future__ import annotations

import itertools
import math
import re
import zlib
from collections.abc import Iterator
from functools import cache
from typing import Literal, NamedTuple

from shardline.sources.errors import DataError
from shardline.sources.media.containers import CLUSTER, MATROSKA, SEGMENT, elements
from shardline.sources.media.mp3 import after_id3
from shardline.sources.media.sparse import Sliced

_FLAC = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_FLAC_BLOCKS = [0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << shift for shift in range(8))]
_CONTAINERS = (b"OggS", b"RIFF", b"RIFX", b"RF64", b"BW64", b"riff", b"FORM", b"caff", b".snd", b"NIST_1A")
_TAGS = (b"ID3", b"id3 ", b"TAG", b"APETAGEX", b"LIST")
# A program that writes to a pipe cannot go back to fill in a size. It declares 0, or a size past this.
_PIPED = 0x7E000000
_MIRRORED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def parts(data: bytes) -> Iterator[bytes]:
    """The files that were joined to make `data`, usually one, each with its true length in its header.

    Raises:
        DataError: If one is cut short, or is an Ogg with a page that is damaged or missing.
    """
    if data.startswith(_CONTAINERS, after_id3(data)):  # Some taggers put an ID3 tag before any kind of file.
        data = data[after_id3(data) :]
    if data.startswith(b"OggS"):
        yield from _ogg_links(data)
    elif _FLAC.match(data, after_id3(data)):
        starts = [found.start() for found in _FLAC.finditer(data, after_id3(data))]
        for start, stop in itertools.pairwise([*starts, len(data)]):
            yield _measured_flac(data[start:stop])
    elif data.startswith(b"NIST_1A") and len(data) < _stated_sphere_size(data):
        raise DataError("The SPHERE file is cut short.")
    else:
        while (chunk := _samples_chunk(data)) and (stop := _next_file(data, chunk)):
            yield _measured_chunks(data[:stop], chunk)
            data = data[stop:]
        yield _measured_chunks(data, chunk) if chunk else data


def ogg_pages(data: bytes | bytearray) -> Iterator[tuple[int, int]]:
    """Where each page starts, and where it should stop."""
    stop = 0
    while (start := data.find(b"OggS", stop)) >= 0:
        table = start + 27
        segments = sum(data[table - 1 : table])
        stop = table + segments + sum(data[table : table + segments])
        yield start, stop


def ogg_checksum(page: bytes | bytearray) -> bytes:
    """What bytes 22 to 26 of a page should hold."""
    # It is zlib's with the bits in the other order, and with no inversions.
    checksum = zlib.crc32((page[:22] + bytes(4) + page[26:]).translate(_MIRRORED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4, "big").translate(_MIRRORED_BITS)


def ogg_granule(page: bytes) -> int:
    """The time at which the last packet that ends in a page ends: 0 in the header, and -1 if none ends."""
    return int.from_bytes(page[6:14], "little", signed=True)


def ogg_number(page: bytes | bytearray) -> int:
    """A page's place in its stream."""
    return int.from_bytes(page[18:22], "little")


def ogg_understates(data: bytes) -> bool:
    """Whether an Ogg's last page, which gives its length, counts fewer samples than an earlier page."""
    counts = [ogg_granule(data[start : start + 14]) for start, _ in ogg_pages(data)]
    return counts[-1] < max(counts)


def check_ogg(data: bytes) -> None:
    """Raise `DataError` if this is an Ogg with a page that is damaged or missing."""
    if data.startswith(b"OggS"):
        for _ in _ogg_links(data):
            pass


def _ogg_links(data: bytes) -> Iterator[bytes]:
    """A chained Ogg is files end to end. Each begins with one or more pages that are flagged as first."""
    link, end, was_first = 0, 0, True
    latest: dict[bytes, bytes] = {}  # the last page so far of each stream that has not ended
    for start, stop in ogg_pages(data):
        if stop > len(data):
            raise DataError("The OGG file is cut short.")
        page, is_first = data[start:stop], bool(data[start + 5] & 2)
        # Decoders pass over such pages, and the sound is then shorter.
        if ogg_checksum(page) != page[22:26]:
            raise ogg_damage(start, stop)
        before = latest.get(page[14:18], page)
        # A recorded broadcast lacks pages too, but only right after its header.
        if ogg_number(page) > ogg_number(before) + 1 and (start > end or ogg_granule(before)):
            raise ogg_damage(end, stop)
        if is_first and not was_first:
            if data[end:start][14:18] in latest:
                raise ogg_damage(end, start)
            yield data[link:end]
            link, latest = start, {}
        latest[page[14:18]] = page
        if page[5] & 4:
            del latest[page[14:18]]
        end, was_first = stop, is_first
    if data[end + 14 : end + 18] in latest:  # a page that has lost the mark at its start
        raise ogg_damage(end, len(data))
    yield data[link:end]


def ogg_damage(start: int, stop: int) -> DataError:
    """The error for a page that is damaged or missing."""
    return DataError(f"The OGG file is damaged between bytes {start:,} and {stop:,}. Copy the file again.")


def check_matroska(data: bytes) -> None:
    """Raise `DataError` if this is a Matroska file whose blocks do not follow each other."""
    if data.startswith(MATROSKA):
        for box in elements(data, 0, len(data)):
            if box.name == SEGMENT:
                check_clusters(data, box.start, min(box.stop, len(data)))
                return


def check_clusters(data: bytes, at: int, stop: int, offset: int = 0) -> None:
    """Walk Matroska's elements from `at`. Where they break off, FFmpeg would go on at the next cluster, in silence."""
    end = 0  # of the cluster, if it states its size
    while at + 12 < stop:  # the most bytes that a name and a size take
        box = next(elements(data, at, 1 << 62), None)
        if box is None or at < end < box.stop:
            if at < end or data.find(CLUSTER, at, stop) >= 0:
                raise DataError(f"The Matroska file is damaged near byte {offset + at:,}. Copy the file again.")
            return  # Other bytes may follow a live recording.
        if box.name == CLUSTER:
            end = box.stop if box.stop < 1 << 62 else 0
        at = box.start if box.name in (CLUSTER, SEGMENT) else box.stop


def _stated_sphere_size(data: bytes) -> int:
    """The least size of a NIST SPHERE file by its header of text, or 0 if it is compressed or does not say."""
    sizes = re.findall(rb"\n(?:sample_count|channel_count|sample_n_bytes) -i (\d+)", data[:1024])
    return 1024 + math.prod(map(int, sizes)) if len(sizes) == 3 and b"embedded" not in data[:1024] else 0


class _Chunk(NamedTuple):
    """The samples of a WAV or one of its kin."""

    start: int
    size: int  # as stated
    field: slice  # where it is stated
    order: Literal["little", "big"]
    extra: int = 0  # bytes before `start` that the field counts too
    file_size: int = 0  # as stated, in the formats that do
    description: slice = slice(0)  # the contents of a WAV's `fmt ` chunk


def wav_parts(data: Sliced) -> tuple[bytes, int, int] | None:
    """A WAV's format, and where its samples truly start and stop. None if it is no WAV, or is several."""
    chunk = _samples_chunk(data)
    if chunk is None or chunk.order != "little" or _next_file(data, chunk):
        return None
    return data[chunk.description], chunk.start, len(data) if _is_open_ended(data, chunk) else chunk.start + chunk.size


def _samples_chunk(data: Sliced) -> _Chunk | None:
    magic = data[:4]
    order: Literal["little", "big"] = "little" if magic in (b"RIFF", b"RF64", b"BW64", b"riff") else "big"
    if magic == b".snd":
        return _Chunk(int.from_bytes(data[4:8], order), int.from_bytes(data[8:12], order), slice(8, 12), order)
    # Where the chunks begin, the widths of a chunk's name and size, and the multiple to which it is padded.
    if data[8:12] in (b"WAVE", b"AIFF", b"AIFC"):
        at, name, width, padding = 12, 4, 4, 2
    elif magic == b"riff":  # Wave64, whose sizes count the chunk's header too
        at, name, width, padding = 40, 16, 8, 8
    elif magic == b"caff":
        at, name, width, padding = 8, 4, 8, 1
    else:
        return None
    extra, description = name + width if magic == b"riff" else 0, slice(0)
    while (start := at + name + width) <= len(data):
        field = slice(at + name, start)
        if data[at : at + 4] in (b"data", b"SSND"):
            whole = int.from_bytes(data[4:8], order) + 8 if width == 4 else 0
            if data[12:16] == b"ds64":  # RF64 keeps its sizes in a chunk of their own.
                field, whole = slice(28, 36), int.from_bytes(data[20:28], order) + 8
            size = max(int.from_bytes(data[field], order) - extra, 0)
            return _Chunk(start, size, field, order, extra, whole, description)
        size = max(int.from_bytes(data[field], order) - extra, 0)
        if data[at : at + 4] == b"fmt ":
            description = slice(start, start + min(size, 40))
        at = start + size + -size % padding
    if data[at : at + 4] in (b"data", b"SSND"):
        raise DataError("The sound file is cut short: it ends before its samples begin.")
    return None


def _next_file(data: Sliced, chunk: _Chunk) -> int:
    """Where another file of the same format starts, or 0."""
    stop = max(chunk.start + chunk.size, chunk.file_size)
    return stop if data[stop : stop + 4] == data[:4] else 0


def _is_open_ended(data: Sliced, chunk: _Chunk) -> bool:
    """Whether the samples reach to the end of the file, and their stated size is false."""
    if (stop := chunk.start + chunk.size) <= len(data):
        return _goes_on(data, stop, chunk)
    if chunk.size < (_PIPED if chunk.field.stop - chunk.field.start == 4 else 1 << 62):
        raise DataError(f"The sound file is cut short: it has {len(data):,} of {stop:,} bytes.")
    return True


def _measured_chunks(data: bytes, chunk: _Chunk) -> bytes:
    stop, width = chunk.start + chunk.size, chunk.field.stop - chunk.field.start
    if not _is_open_ended(data, chunk):
        return data[: stop + -stop % 8] if chunk.extra else data  # libsndfile reads a Wave64 to the last byte.
    size = min(len(data) - chunk.start + chunk.extra, 256**width - 1)
    mended = bytearray(data)
    mended[chunk.field] = size.to_bytes(width, chunk.order)
    if data[:4] in (b"RIFF", b"RIFX", b"FORM"):
        mended[4:8] = min(len(data) - 8, 0xFFFFFFFF).to_bytes(4, chunk.order)
    return bytes(mended)


def _goes_on(data: Sliced, stop: int, chunk: _Chunk) -> bool:
    """Whether samples follow their stated end, and not a chunk, a tag or padding."""
    for at in (stop, stop + chunk.size % 2, stop + -chunk.size % 8):
        size_at = at + (16 if chunk.extra else 8 if data[:4] == b"caff" else 4)
        is_named = re.fullmatch(rb"[ -~]{4}", data[at : at + 4])
        fits = int.from_bytes(data[size_at : size_at + 4], chunk.order) <= len(data) - at
        if data.startswith(_TAGS, at) or (is_named and fits):
            return False
    if chunk.size <= 8:  # An empty AIFF has 8.
        return stop < len(data)
    # Stray bytes are not sound. The rest is if the file's size counts it, or if a writer declared its first block only.
    rest = len(data) - stop
    is_owned = len(data) <= chunk.file_size or rest >= 4 * chunk.size
    pieces = (data[at : at + (1 << 14)] for at in range(stop, len(data), 1 << 14))
    return rest >= 1024 and is_owned and any(piece.strip(b"\0") for piece in pieces)


def _measured_flac(data: bytes) -> bytes:
    """`data` with the count of samples that its frames give."""
    at, is_last = 4, False
    while not is_last and at < len(data):
        is_last, at = data[at] > 127, at + 4 + int.from_bytes(data[at + 1 : at + 4], "big")
    block, fields = int.from_bytes(data[10:12], "big"), int.from_bytes(data[18:26], "big")
    stated, first = fields % (1 << 36), flac_frame(data, at, block)
    if first is None:
        return data
    # Compressed samples may look like a frame's header. A true one ends the stated count, or continues another.
    later: dict[int, range] = {}
    last, end = first, len(data)
    while (end := data.rfind(data[at : at + 2], at, end)) >= 0:
        if frame := flac_frame(data, end, block):
            if frame.stop in later or frame.stop - first.start == stated:
                last = later.get(frame.stop, frame)
                break
            later[frame.start] = frame
    count = last.stop - first.start
    if count == stated or count >> 36:
        return data
    is_final = data[at + 1] == 0xF8 and len(last) < block  # Where blocks have one size, only the last is shorter.
    if count < stated and not is_final:
        return data  # It is cut, as reading it will show.
    return data[:18] + (fields - stated + count).to_bytes(8, "big") + data[26:]


def flac_frame(data: bytes, at: int, block: int) -> range | None:
    """The numbers of the samples in the frame at `at`, if a frame's header is there."""
    header = data[at : at + 16].ljust(16, b"\0")
    # The frame's number is written as UTF-8 writes a character: leading ones count the bytes.
    ones = 8 - (header[4] ^ 0xFF).bit_length()
    if header[:2] not in (b"\xff\xf8", b"\xff\xf9") or ones in (1, 8):
        return None
    number, end = header[4] & (0x7F >> ones), 4 + max(ones, 1)
    for byte in header[5:end]:
        number = (number << 6) | (byte & 0x3F)
    size_code, rate_code = divmod(header[2], 16)
    width = {6: 1, 7: 2}.get(size_code, 0)
    size = _FLAC_BLOCKS[size_code] or int.from_bytes(header[end : end + width], "big") + 1
    checksum = crc8(header[: end + width + {12: 1, 13: 2, 14: 2}.get(rate_code, 0) + 1])
    start = number * block if header[1] == 0xF8 else number
    return None if checksum else range(start, start + size)


def crc8(header: bytes) -> int:
    """The checksum of a FLAC frame's header."""
    checksum, table = 0, _crc8_table()
    for byte in header:
        checksum = table[checksum ^ byte]
    return checksum


@cache
def _crc8_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(value << 1) ^ (0x107 if value & 0x80 else 0) for value in table]
    return table
