"""Parts of an Ogg with Vorbis or Opus. The header and the pages that are needed become a small file."""

from __future__ import annotations

import io
import itertools
from collections.abc import Sequence
from typing import Any

from shardline.sources.errors import DataError
from shardline.sources.extras import require
from shardline.sources.limits import Limits
from shardline.sources.media.excerpts.index import Irregular, Samples
from shardline.sources.media.excerpts.landmarks import Landmarks, Mark
from shardline.sources.media.lengths import ogg_checksum, ogg_damage, ogg_granule, ogg_number, ogg_pages
from shardline.sources.media.sound import with_libsndfile
from shardline.sources.media.sparse import Sparse
from shardline.sources.storage.lazy import Encoded

_LARGEST_PAGE = 65_307
_VORBIS_LEAD = 1 << 14  # samples: two of the largest blocks
_OPUS_LEAD, _OPUS_CLOCK = 72_000, 48_000  # Opus predicts from all that went before, and takes this long to forget it.


class OggIndex:
    """See `Index`. A page states its granule: the time at which the last packet that ends in it ends."""

    def __init__(self, file: Sparse, limits: Limits) -> None:
        self._serial, is_opus = file[14:18], file.startswith(b"OpusHead", 28)
        if not is_opus and not file.startswith(b"\1vorbis", 28):
            raise Irregular("it holds neither Vorbis nor Opus")
        self._header, opening = self._first_pages(file, 2 if is_opus else 3, limits)
        end, last = self._last_page(file)
        if not last[5] & 4 and file[end + 14 : end + 18] == self._serial:  # The last page has lost its mark.
            raise ogg_damage(end, len(file))
        start = sum(map(len, self._header))
        if start + sum(map(len, opening)) >= end:
            raise Irregular("it has too few pages")
        with self._opened(opening) as sound:
            self.rate: int = sound.samplerate
            self.channels: int = sound.channels
            self._ticks = _OPUS_CLOCK // self.rate if is_opus else 1
            self._origin: int = ogg_granule(opening[-1]) - sound.frames * self._ticks
        with self._opened([*opening, last]) as sound:
            self.length: int = sound.frames
        if abs(self._place(last) - self.length) > 1 or self.length <= 0:
            raise Irregular("its pages disagree on its length")
        if is_opus and self._origin != int.from_bytes(file[38:40], "little"):
            raise Irregular("its clock does not start at 0")
        self._lead = _OPUS_LEAD // self._ticks if is_opus else _VORBIS_LEAD
        step = min(3 * (end - start) // (2 * max(ogg_number(last) - ogg_number(opening[0]), 1)), _LARGEST_PAGE) + 300
        self._marks = Landmarks(self._scan, Mark(0, start), Mark(self.length, end), step, self.rate, trails=True)
        self.nbytes = self._marks.nbytes + start + 1024
        # A serial number that was drawn at random tells joined files apart. Reproducible writers count from 0.
        self._marks.survey(file.data, closely=not any(self._serial[1:]))

    def read(self, data: Encoded, first: int, stop: int, limits: Limits) -> Samples:
        lead = self._lead
        while True:
            held, marks = self._marks.cover(data, first - lead, stop)
            pages = self._checked(held, marks[0].offset)
            # libsndfile finds the start from the first page, which it cannot if that is the last one too.
            if len(pages) > 2 or marks[0] == self._marks.first:
                break
            lead = 2 * max(lead, first - marks[0].sample)
        with self._opened(pages, is_start=marks[0] == self._marks.first) as sound:
            samples, _ = with_libsndfile(sound, limits)
        start = marks[-1].sample - len(samples)
        if not marks[0].sample <= start <= max(first - self._lead // 8, 0):
            raise Irregular("its pages' times do not match their contents")
        return samples[first - start : stop - start]

    def _first_pages(self, file: Sparse, packets: int, limits: Limits) -> tuple[list[bytes], list[bytes]]:
        """The pages of the header, which has so many packets, and those up to the first that states a time."""
        header, opening, at = list[bytes](), list[bytes](), 0
        while not opening or ogg_granule(opening[-1]) <= 0:
            table = file[at + 27 : at + 27 + sum(file[at + 26 : at + 27])]
            (page,) = self._checked(file[at : at + 27 + len(table) + sum(table)], at)
            (header if packets > 0 else opening).append(page)
            at, packets = at + len(page), packets - (packets > 0) * sum(size < 255 for size in table)
            if packets < 0 or at >= len(file) or at > limits.header_bytes:
                raise Irregular("its header is not apart from its sound")
        return header, opening

    def _last_page(self, file: Sparse) -> tuple[int, bytes]:
        for at in file.tails(4 * _LARGEST_PAGE):
            tail = file[at:]
            if pages := [(start, stop) for start, stop in ogg_pages(tail) if tail.startswith(b"OggS\0", start)]:
                start, stop = pages[-1]
                return at + stop, self._checked(tail[start:stop], at + start)[0]
        raise Irregular("no page is near its end")

    def _checked(self, data: bytes, offset: int) -> list[bytes]:
        """The pages that `data` consists of."""
        spans = list(ogg_pages(data))
        pages = [data[start:stop] for start, stop in spans]
        if spans and spans[-1][1] > len(data):
            raise DataError("The OGG file is cut short.")
        if any(ogg_checksum(page) != page[22:26] for page in pages):
            raise ogg_damage(offset, offset + len(data))
        if any(page[14:18] != self._serial for page in pages):
            raise Irregular("it holds several streams")
        is_run = all(ogg_number(one) + 1 == ogg_number(other) for one, other in itertools.pairwise(pages))
        if not pages or not is_run or spans[0][0] or spans[-1][1] < len(data):
            raise Irregular("its pages do not follow each other")
        return pages

    def _opened(self, pages: Sequence[bytes], is_start: bool = True) -> Any:
        """The header and these pages as a `SoundFile`."""
        small = io.BytesIO()
        for number, page in enumerate(map(bytearray, [*self._header, *pages])):
            if is_changed := not number and not is_start and page.startswith(b"OpusHead", 28):
                page[38:40] = bytes(2)  # the samples to skip at the start
            if is_changed or ogg_number(page) != number:
                page[18:22] = number.to_bytes(4, "little")
                page[22:26] = ogg_checksum(page)
            small.write(page)
        small.seek(0)
        soundfile = require("soundfile", "audio")
        try:
            return soundfile.SoundFile(small)
        except soundfile.LibsndfileError:
            raise Irregular("libsndfile does not open a part of it") from None

    def _scan(self, data: bytes, offset: int) -> list[Mark]:
        heads = [(data[start : start + 27], start, stop) for start, stop in ogg_pages(data)]
        whole = [(head, stop) for head, start, stop in heads if len(head) == 27 and start + 27 + head[26] <= len(data)]
        ours = [(head, stop) for head, stop in whole if head[14:18] == self._serial and ogg_granule(head) >= 0]
        return [Mark(max(self._place(head), 0), offset + stop) for head, stop in ours]

    def _place(self, page: bytes) -> int:
        return (ogg_granule(page) - self._origin) // self._ticks
