"""Go through a tar's members in order. The C scanner reads the ordinary ones, and stops for the rest."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, Literal, NamedTuple

from shardline.sources.compression import CompressionError
from shardline.sources.errors import DataError, LimitError
from shardline.sources.tar import _scan, damage, sparse
from shardline.sources.tar.archive import BLOCK, Archive, Bytes, FileBytes, is_header, padded, run_bytes, unreadable
from shardline.sources.tar.options import KeyRule, TarOptions, split_name

_BIG = 32 << 20  # a larger member is read alone, so that its checksum can be taken in pieces
_LONGEST_MARKER = (1 << 20) + BLOCK  # more zeros at the end are space that a download never filled
AGAIN = "Copy or download the shard again."

# Key, field, value, offset of the first header, offset of the content, size. The value is the content or
# its CRC-32 (None if not wanted), a `Link`, or the `DataError` that says why the content cannot be had.
Member = tuple[str, str, Any, int, int, int]
Load = Literal["content", "checksum", "nothing"]


class Entry(NamedTuple):
    """A member that the C scanner leaves to Python."""

    type: str
    name: str
    link: str
    header: bytes
    pax: bytes
    start: int
    data: int
    size: int


class Link(NamedTuple):
    name: str
    target: str
    hard: bool


class Batch(NamedTuple):
    """Successive members. If `plain`, no value is a `Link` or an error."""

    members: list[Member]
    nbytes: int
    plain: bool = True


class Boundary(NamedTuple):
    """An archive or the request ends at `offset`. It is `marked` unless the bytes simply ran out."""

    offset: int
    marked: bool = True


class Gap(NamedTuple):
    """Members may be missing from `offset` on. If `final`, nothing follows.

    One with a `cursor` gives early notice of the next, whose end will take long to find. A scan from that cursor
    finds only that next one.
    """

    offset: int
    error: DataError
    final: bool = True
    cursor: int | None = None


Event = Batch | Boundary | Gap


class Walker:
    """The events of one request, from its start.

    Attributes:
        position: The offset after the last event.
        plain: So far, whether each member's content is one range of bytes behind its own header.
    """

    def __init__(self, archive: Archive, options: TarOptions, load: Load, rule: KeyRule | None) -> None:
        self._archive, self._options, self._load, self._rule = archive, options, load, rule
        self._name, self.position = archive.name, archive.start
        self._origin = None if archive.start else 0
        self._path = b""  # from a global header
        self.plain = True

    def __iter__(self) -> Iterator[Event]:
        try:
            self._source: Bytes = self._archive.connect(self._options.limits)
            if not self.position and (text := self._not_a_tar()):
                yield Gap(0, DataError(f"{self._name} {text}."))
                return
            for event in self._events():
                yield event
                if isinstance(event, Gap) and event.final:
                    return
        except CompressionError as error:
            kind = LimitError if isinstance(error, LimitError) else DataError
            yield Gap(self.position, kind(f"{error} The tar ends at offset {self.position:,}."))

    def _not_a_tar(self) -> str | None:
        head = self._source.peek(0, BLOCK)
        return None if self._archive.stop == 0 or is_header(head) else damage.impostor(head)

    def _events(self) -> Iterator[Event]:
        stop, need, member_bytes = self._archive.stop, BLOCK, 0
        while self.position != stop:
            start = self.position
            found, self.position, nbytes, status, detail = self._walk(need, run_bytes(member_bytes))
            if found:
                member_bytes = nbytes // len(found)
                yield Batch(_with_checksums(found) if self._load == "checksum" else found, nbytes)
            if status == _scan.SHORT and self.position != stop:
                if self.position == start and detail - start <= need:
                    yield self._ran_out()
                    return
                need = detail - self.position
                continue
            need = BLOCK
            if status == _scan.ZEROS:
                if not (yield from self._zeros()):
                    return
            elif status == _scan.SPECIAL:
                yield from self._special(Entry(*detail))
            elif status == _scan.BAD:
                yield self._bad_header(detail)
            elif status == _scan.OVERSIZE:
                yield from self._oversize(*detail)
        yield Boundary(self.position)

    def _walk(self, need: int, span: int) -> tuple[list[Member], int, int, int, Any]:
        source, limits, keep = self._source, self._options.limits, self._load != "nothing"
        whole_block = self._archive.stop is not None and self._archive.stop - self.position <= 2 * span
        window = source.window(self.position, need)
        try:
            result, stamp = _scan.walk(
                window,
                self.position,
                source.end,
                span * (32 if not keep else 2 if whole_block else 1),
                min(_BIG, limits.member_bytes),
                limits.header_bytes,
                keep,
                self._options.fields,
                self._rule,
                self._path,
            )
            if isinstance(source, FileBytes):
                source.check(*stamp)
        except OSError as error:
            raise unreadable(self._name, self.position, error) from None
        return result

    def _at(self, offset: int, text: str) -> DataError:
        return DataError(f"{self._name}, offset {offset:,}: {text}")

    def _over(self, limit: str, size: int, what: str, offset: int) -> Any:
        try:
            self._options.limits.check(limit, size, f"{self._name}, offset {offset:,}: the size of {what}")
        except LimitError as error:
            return error.with_traceback(None)
        return None

    def _ran_out(self) -> Boundary | Gap:
        offset = self.position
        rest = self._source.peek(offset, BLOCK)
        if not offset and rest[257:262] != b"ustar" and b"\0" not in rest[:100]:
            return Gap(0, DataError(f"{self._name} is not a tar: it is short, and starts with {rest[:40]!r}."))
        if rest:
            return Gap(offset, self._at(offset, f"the shard is truncated inside a header. {AGAIN}"))
        if self._archive.stop is not None or not self._source.reaches(offset):
            return Gap(offset, self._at(offset, f"the shard is truncated: more should follow. {AGAIN}"))
        return Boundary(offset, marked=False)

    def _zeros(self) -> Generator[Event, None, bool]:
        """Pass over zeros, and return whether anything follows them."""
        start = self.position
        stop, more = damage.after_zeros(self._source, start)
        zeroed = self._at(start, f"{stop - start:,} bytes are zeros where members should be. {AGAIN}")
        if not more:
            if self._archive.stop is None:
                yield Boundary(start, marked=stop - start <= _LONGEST_MARKER and (stop - start) % BLOCK == 0)
            else:  # no sample's range ends in zeros
                yield (Boundary(start) if stop == self._archive.stop == self._archive.size else Gap(start, zeroed))
        elif not is_header(self._source.peek(stop, BLOCK)):
            text = f"zeros are followed, at {stop:,}, by bytes that are no tar header. {AGAIN}"
            yield self._gap(stop, self._at(start, text))
        elif damage.is_hole(start, stop, self._find_origin):
            self.position = stop
            yield Gap(start, zeroed, final=False)
        else:
            self.position, self._origin, self._path = stop, stop, b""
            yield Boundary(start)
        return more

    def _find_origin(self) -> int:
        """Where the present one of several concatenated archives starts."""
        if self._origin is None:
            self._origin = 0
            if self._archive.storage.seekable(self._archive.url):
                with closing(Archive(self._archive.storage, self._archive.url, 0, self.position)) as before:
                    walker = Walker(before, self._options, "nothing", lambda name: None)
                    deque(walker, maxlen=0)
                    self._origin = walker._origin
        return self._origin or 0

    def _bad_header(self, offset: int) -> Gap:
        head = self._source.peek(offset, BLOCK)
        gap = self._gap(offset, self._at(offset, f"a tar header is damaged. {AGAIN}"))
        if not offset and gap.final and head[257:262] != b"ustar":
            return Gap(0, DataError(f"{self._name} is not a tar: it starts with {head[:40]!r}."))
        return gap

    def _oversize(self, offset: int, size: int) -> Iterator[Gap]:
        error = self._over("header_bytes", size, "a header", offset)
        if size > _BIG:  # one byte into the header is a damaged header, which leaves the same gap
            yield Gap(self.position, error, final=False, cursor=offset + 1)
        yield self._gap(offset, error)

    def _gap(self, bad: int, error: DataError) -> Gap:
        start, found = self.position, damage.next_header(self._source, bad)
        if found is not None:
            self.position = found
        return Gap(start, error, final=found is None)

    def _special(self, entry: Entry) -> Iterator[Event]:
        """Deal with a member that is rare, large, or not all there yet."""
        try:
            entry, holes = self._extended(entry)
        except (ValueError, LimitError) as error:
            kind = LimitError if isinstance(error, LimitError) else DataError
            text = self._at(entry.start, f"the header of {entry.name!r} is unusable: {error!s:.300}")
            yield self._gap(max(self._source.offset, entry.data - BLOCK), kind(str(text)))
            return
        member, size = self._member(entry, holes), holes.size if holes else entry.size
        stop = entry.start + padded((holes.stop if holes else entry.data + entry.size) - entry.start)
        if not self._source.reaches(stop):
            if member:  # so that a whole sample before it is not taken for the one that was cut
                yield Batch([(*member[:2], None, *member[3:])], 0)
            yield Gap(entry.start, self._at(entry.start, f"the shard is truncated in {entry.name!r}. {AGAIN}"))
            return
        self.position = stop
        if member:
            value = member[2]
            nbytes = len(value) if isinstance(value, bytes) else 0
            yield Batch([member], nbytes, plain=not isinstance(value, (Link, DataError)))
        elif self._options.fields is None and size > self._options.limits.member_bytes:
            yield Gap(entry.start, self._over("member_bytes", size, repr(entry.name), entry.start), final=False)

    def _extended(self, entry: Entry) -> tuple[Entry, sparse.Sparse | None]:
        """Read a global header or a sparse map, if `entry` has one."""
        source, limits = self._source, self._options.limits
        if entry.type == "g":
            self._path = dict(_scan.records(source.peek(entry.data, entry.size))).get(b"path", self._path)
        elif entry.type == "S":
            return entry, sparse.from_gnu(source, entry.header, entry.data, entry.size, limits)
        elif b" GNU.sparse." in entry.pax:
            records = [record for record in _scan.records(entry.pax) if record[0].startswith(b"GNU.sparse.")]
            if name := dict(records).get(b"GNU.sparse.name"):
                entry = entry._replace(name=name.decode(errors="surrogateescape"))
            if records:
                return entry, sparse.from_pax(source, records, entry.data, entry.size, limits)
        return entry, None

    def _member(self, entry: Entry, holes: sparse.Sparse | None) -> Member | None:
        if entry.type in "g3456ADEINV" or entry.name.endswith("/"):
            return None
        pair = (self._rule or split_name)(entry.name)
        if pair is None:
            return None
        size, fields = holes.size if holes else entry.size, self._options.fields
        self.plain = self.plain and not holes and entry.type not in "12"
        value: Any
        if fields is not None and pair[1] not in fields:
            value = None
        elif entry.type in "12":
            value = Link(entry.name, entry.link, hard=entry.type == "1")
        elif entry.type == "M":
            text = f"{entry.name!r} began in another volume. Pack the shards without tar --multi-volume."
            value = self._at(entry.start, text)
        elif size > self._options.limits.member_bytes:
            value = self._over("member_bytes", size, repr(entry.name), entry.start)
        elif self._load == "content":
            value = holes.read(self._source) if holes else self._source.read(entry.data, size)
        elif self._load == "checksum":
            value = 0
            for piece in holes.pieces(self._source) if holes else self._source.pieces(entry.data, size):
                value = zlib.crc32(piece, value)
        else:
            value = None
        return (*pair, value, entry.start, entry.data, size)


def _with_checksums(members: list[Member]) -> list[Member]:
    return [(m[0], m[1], None if m[2] is None else zlib.crc32(m[2]), m[3], m[4], m[5]) for m in members]
