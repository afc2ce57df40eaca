"""Parts of a sound in an MP4, a Matroska file or a raw AAC stream, from a list of its packets.

An MP4's header has the list. The others give only rounded times, which may also have gaps that a whole decode
closes, so their packets are counted once.
"""

from __future__ import annotations

import io
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from shardline.sources.errors import DataError
from shardline.sources.hashing import Numbers
from shardline.sources.limits import Limits
from shardline.sources.media.containers import declared_size
from shardline.sources.media.excerpts.index import Irregular, Samples
from shardline.sources.media.ffmpeg import load, opened_file
from shardline.sources.media.lengths import check_matroska
from shardline.sources.media.sound import check_packet, samples_of, verify_checksums
from shardline.sources.storage.lazy import Encoded, read_ranges

# For each codec, the seconds that its decoder needs to settle, beyond two packets.
LEADS = {"aac": 0.0, "ac3": 0.0, "eac3": 0.0, "alac": 0.0, "flac": 0.0, "vorbis": 0.0, "mp3float": 1.0, "opus": 1.5}
_EVEN = ("aac", "ac3", "mp3float")  # All of a stream's packets have as many samples, whatever their times say.
_NOISY = ("aac", "ac3", "eac3")  # They may add noise from a generator that runs from the start of the stream.
_OPUS_FRAMES = [*(480, 960, 1920, 2880) * 3, *(480, 960) * 2, *(120, 240, 480, 960) * 4]
_ENDS = 8  # packets that are decoded at each end, to see what the container trims
_GAP, _BATCH, _MOST_REQUESTS = 32 << 10, 4096, 32
_CHANGES, _UNEVEN = "its rate or its channels change midway", "its packets do not hold the samples that they should"


class PacketIndex:
    """See `Index`. Build one with `from_table` or `from_scan`."""

    origin: int | None = None  # where the first sample is on the container's clock, if the rest follow without gaps

    def __init__(self, stream: Any, head: Sequence[Any]) -> None:
        """`head` is the first packets."""
        codec = stream.codec_context
        self._codec, self._extradata, self._layout = codec.name, codec.extradata, codec.layout.name
        self._stated_rate, self._is_replicated = codec.sample_rate, "HE" in (codec.profile or "")
        verify_checksums(codec)
        frames = [frame for packet in [*head, None] for frame in codec.decode(packet)]
        if len(frames) < _ENDS // 2:
            raise Irregular("it has too few packets")
        self.rate: int = frames[-1].sample_rate
        self.channels: int = frames[-1].layout.nb_channels
        self._each: int = max(frame.samples for frame in frames)
        self._head = len(head), sum(frame.samples for frame in frames)
        self.length = self.nbytes = 0

    @classmethod
    def from_table(cls, file: Any, stream: Any) -> PacketIndex | None:
        """From an open MP4's own list, if that is complete and tells each packet's samples."""
        if stream.codec_context.name not in LEADS or len(stream.index_entries) < 4 * _ENDS:
            return None
        rows = [(entry.pos, entry.size, entry.timestamp, entry.is_discard) for entry in stream.index_entries]
        offsets, sizes, stamps, hidden = np.array(rows, np.int64).T.copy()
        shown = np.flatnonzero(hidden == 0)
        if len(shown) < 3 * _ENDS or shown[-1] - shown[0] >= len(shown) or not sizes.all():
            return None
        index = cls(stream, list(itertools.islice(file.demux(stream), shown[0] + _ENDS)))
        clock = (stamps - stamps[0]) * float(stream.time_base * index.rate)
        drift = np.abs(clock - np.arange(len(rows)) * index._each).max()
        if drift and index._codec not in _EVEN:
            return None
        last = shown[-1] - _ENDS
        file.seek(int(stamps[last - 1]), stream=stream)
        rest = itertools.dropwhile(lambda packet: packet.pos != offsets[last], file.demux(stream))
        tail = [packet for packet in itertools.islice(rest, len(rows) - last + 1) if packet.size]
        if [packet.pos for packet in tail] != offsets[last:].tolist():
            return None
        index._complete(offsets, sizes, np.full(len(rows), index._each), tail)
        if drift <= index.rate / 1000:
            index.origin = round(int(stamps[0]) * Fraction(stream.time_base) * index.rate) - int(index._bounds[0])
        return index

    @classmethod
    def from_scan(cls, data: bytes) -> PacketIndex:
        """By going through all the packets. They are decoded only if nothing else tells their samples."""
        with opened_file(io.BytesIO(data), "audio", len(data), declared_size(data)) as (file, stream):
            check_matroska(data)
            if stream.codec_context.name not in LEADS:
                raise Irregular(f"its packets are of the kind {stream.codec_context.name}")
            packets = (check_packet(packet, stream) for packet in file.demux(stream) if packet.size)
            head = list(itertools.islice(packets, 2 * _ENDS))
            index, rows, end = cls(stream, head), [], 0
            tail: deque[Any] = deque(maxlen=_ENDS)
            counter = index._decoder()
            for number, packet in enumerate(itertools.chain(head, packets)):
                if number > len(head) + _ENDS and (tail[0].is_discard or tail[0].has_sidedata("skip_samples")):
                    raise Irregular("its container drops samples midway")
                # Several packets may share a block, whose position they all give.
                contents, near = bytes(packet), max(packet.pos or 0, end)
                if (at := data.find(contents, near, near + len(contents) + 4096)) < 0:
                    raise Irregular("its packets do not lie in it as they are")
                rows.append((at, len(contents), index._count(contents, counter)))
                end = at + len(contents)
                tail.append(packet)
            if len(rows) < 4 * _ENDS:
                raise Irregular("it has too few packets")
            offsets, sizes, counts = np.array(rows, np.int64).T.copy()
            if file.format.name == "aac" and len({data[at + 2 : at + 3] for at in offsets.tolist()}) > 1:
                raise Irregular(_CHANGES)
            index._complete(offsets, sizes, counts, tail)
        return index

    def _count(self, packet: bytes, decoder: Any) -> int:
        if self._codec in _EVEN:
            return self._each
        if self._codec == "opus":  # The first byte tells the length of a frame, and how many there are.
            return _OPUS_FRAMES[packet[0] >> 3] * (1, 2, 2, sum(packet[1:2]) & 63)[packet[0] & 3]
        return sum(frame.samples for frame in decoder.decode(_packet(load("audio"), packet)))

    def _complete(self, offsets: Numbers, sizes: Numbers, counts: Numbers, tail: Sequence[Any]) -> None:
        self._offsets, self._sizes = offsets, sizes.astype(np.int32)
        bounds = np.concatenate([[0], np.cumsum(counts)])
        self._bounds = bounds - (bounds[self._head[0]] - self._head[1])  # each packet's place in a whole decode
        decoder = self._decoder()
        kept = sum(frame.samples for packet in [*tail, None] for frame in decoder.decode(packet))
        # A decoder that starts midway may drop samples of its own. Without the last packets, it shows how many.
        lost = counts[-len(tail) :][:2].sum() - len(self._decoded(map(bytes, list(tail)[:2])))
        self.length = int(self._bounds[-len(tail) - 1] + lost + kept)
        self.nbytes = 20 * len(offsets) + len(self._extradata or b"") + 1024
        if not 0 < self.length <= self._bounds[-1] or self._bounds[0] > 0:
            raise Irregular(_UNEVEN)

    def read(self, data: Encoded, first: int, stop: int, limits: Limits) -> Samples:
        begin, end = self._packets_for(first, stop)
        return self._cut(self._decoded(self._fetch(data, begin, end)), begin, end, first, stop)

    def read_exactly(self, data: Encoded, first: int, stop: int) -> tuple[Samples, bool]:
        """`read`, with the same noise as a whole decode has, and whether that took decoding from the start."""
        begin, end = self._packets_for(first, stop)
        if not begin or not self._is_replicated:
            packets, decoder = list(self._fetch(data, begin, end)), self._decoder()
            if not begin or self._codec not in _NOISY:
                return self._cut(self._decoded(packets), begin, end, first, stop), False
            # If the packets draw on the generator, it has moved on when they come again.
            once, twice = (self._cut(self._decoded(packets, decoder), begin, end, first, stop) for _ in range(2))
            if np.array_equal(once, twice):
                return once, False
        decoder = self._decoder()
        for at in range(0, begin, _BATCH):
            self._decoded(self._fetch(data, at, min(at + _BATCH, begin)), decoder)
        return self._cut(self._decoded(self._fetch(data, begin, end), decoder), begin, end, first, stop), True

    def _packets_for(self, first: int, stop: int) -> tuple[int, int]:
        lead = round((1.0 if self._is_replicated else LEADS[self._codec]) * self.rate)
        begin, end = np.searchsorted(self._bounds, [first - lead + 1, stop]).tolist()
        return max(begin - 3, 0), min(end + (self._codec == "opus"), len(self._offsets))

    def _cut(self, samples: Samples, begin: int, end: int, first: int, stop: int) -> Samples:
        """Counts back from the last packet, because a decoder may give nothing for its first."""
        extra = len(samples) - int(self._bounds[end] - self._bounds[begin])
        is_short_last = end == len(self._offsets) and self._codec in ("alac", "flac")
        start = int(self._bounds[begin]) - (0 if is_short_last else extra)
        if extra > 0 or start > first or start + len(samples) < stop or (extra and self._codec in _NOISY):
            raise Irregular(_UNEVEN)
        return samples[first - start : stop - start]

    def _fetch(self, data: Encoded, begin: int, end: int) -> Iterator[memoryview]:
        for first in range(begin, end, _BATCH):
            starts = self._offsets[first : min(first + _BATCH, end)]
            stops = starts + self._sizes[first : first + len(starts)]
            gaps = starts[1:] - stops[:-1]  # Another track's packets lie there.
            # Small gaps are read through, and larger ones too where the requests would be many.
            widest = max(_GAP, min(np.sort(gaps)[-_MOST_REQUESTS], 8 * _GAP) if len(gaps) > _MOST_REQUESTS else 0)
            cuts = [0, *(np.flatnonzero((gaps < 0) | (gaps > widest)) + 1).tolist(), len(starts)]
            places = list(zip(starts.tolist(), stops.tolist()))
            groups = [places[one:other] for one, other in itertools.pairwise(cuts)]
            for group, piece in zip(groups, read_ranges(data, [(group[0][0], group[-1][1]) for group in groups])):
                view, offset = memoryview(piece), group[0][0]
                yield from (view[start - offset : stop - offset] for start, stop in group)

    def _decoder(self) -> Any:
        decoder = load("audio").CodecContext.create(self._codec, "r")
        decoder.extradata, decoder.sample_rate, decoder.thread_count = self._extradata, self._stated_rate, 1
        decoder.layout = self._layout
        verify_checksums(decoder)
        return decoder

    def _decoded(self, packets: Iterable[bytes | memoryview], decoder: Any = None) -> Samples:
        """A decoder that is passed in is left ready for more packets."""
        av, ending = load("audio"), [] if decoder else [None]
        decoder, frames = decoder or self._decoder(), av.AudioFifo()
        try:
            for packet in itertools.chain(map(partial(_packet, av), packets), ending):
                for frame in decoder.decode(packet):
                    frame.pts = None
                    frames.write(frame)
        except av.FFmpegError as error:
            raise DataError(f"The sound is damaged: {error.strerror}. Copy the file again.") from None
        except ValueError:
            raise Irregular(_CHANGES) from None
        if (frame := frames.read()) is None:
            return np.empty((0, self.channels), np.float32)
        if (frames.sample_rate, frame.layout.nb_channels) != (self.rate, self.channels):
            raise Irregular(_CHANGES)
        frame.sample_rate = self.rate
        return samples_of(frame, {})


def _packet(av: Any, contents: bytes | memoryview) -> Any:
    packet = av.Packet(len(contents))  # A copy, because the decoder needs zeros after the end.
    packet.update(contents)
    return packet
