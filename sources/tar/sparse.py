"""Sparse members, in GNU's old form and its three PAX forms. Malformed maps raise `ValueError`."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import NamedTuple

from shardline.sources.limits import Limits
from shardline.sources.tar import _scan
from shardline.sources.tar.archive import BLOCK, Bytes

_ZEROS = bytes(1 << 20)


class Sparse(NamedTuple):
    """`size` bytes, all zero but for `parts` (offset, size), which are stored from `data` to `stop`."""

    size: int
    parts: list[tuple[int, int]]
    data: int
    stop: int

    def pieces(self, source: Bytes) -> Iterator[bytes | memoryview]:
        reached, stored = 0, self.data
        for offset, size in [*self.parts, (self.size, 0)]:
            for at in range(reached, offset, len(_ZEROS)):
                yield memoryview(_ZEROS)[: offset - at]
            yield from source.pieces(stored, size)
            reached, stored = offset + size, stored + size

    def read(self, source: Bytes) -> bytes:
        whole = io.BytesIO()
        for piece in self.pieces(source):
            whole.write(piece)
        return whole.getvalue()


def from_gnu(source: Bytes, header: bytes, data: int, size: int, limits: Limits) -> Sparse:
    table, extended = bytearray(header[386:482]), header[482]
    while extended:
        limits.check("header_bytes", len(table), "a sparse map")
        block = _block(source, data)
        table += block[:504]
        extended, data = block[504], data + BLOCK
    numbers = [_scan.number(bytes(table[at : at + 12])) for at in range(0, len(table), 12) if table[at]]
    return _checked(_scan.number(header[483:495]), numbers, data, data + size)


def from_pax(source: Bytes, records: list[tuple[bytes, bytes]], data: int, size: int, limits: Limits) -> Sparse:
    values, stop = dict(records), data + size
    if values.get(b"GNU.sparse.major") == b"1":  # the map is at the start of the content, a number a line
        text, lines, count = bytearray(), 0, 0
        while lines <= 2 * count:
            limits.check("header_bytes", len(text), "a sparse map")
            block = _block(source, data)
            text += block
            lines, data, count = lines + block.count(b"\n"), data + BLOCK, int(text[:BLOCK].split(b"\n")[0])
        numbers = [int(line) for line in text.split(b"\n")[1 : 2 * count + 1]]
    elif b"GNU.sparse.map" in values:
        numbers = [int(number) for number in values[b"GNU.sparse.map"].split(b",")]
    else:
        numbers = [int(v) for k, v in records if k in (b"GNU.sparse.offset", b"GNU.sparse.numbytes")]
    whole = values.get(b"GNU.sparse.realsize") or values.get(b"GNU.sparse.size", b"")
    return _checked(int(whole), numbers, data, stop)


def _block(source: Bytes, offset: int) -> bytes:
    block = source.peek(offset, BLOCK)
    if len(block) < BLOCK:
        raise ValueError("the map is cut short")
    return block


def _checked(size: int, numbers: list[int], data: int, stop: int) -> Sparse:
    parts, reached = list(zip(numbers[::2], numbers[1::2], strict=True)), 0
    for offset, length in parts:
        if offset < reached or length < 0:
            raise ValueError("the parts overlap")
        reached = offset + length
    if not reached <= size < 1 << 60 or sum(numbers[1::2]) != stop - data:
        raise ValueError("the parts do not add up")
    return Sparse(size, parts, data, stop)
