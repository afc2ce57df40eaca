"""Find the way on after a bad header or a run of zeros, and name files that are no tars."""

from __future__ import annotations

import re
from collections.abc import Callable

from shardline.sources.compression import unsupported
from shardline.sources.tar import _scan
from shardline.sources.tar.archive import BLOCK, Bytes, is_header

_STEP = 1 << 16
_RECORD = 10240  # most writers pad an archive to a multiple of this

_IMPOSTORS = [
    (rb"\Z", "is empty. Its download or its writer probably failed"),
    (
        rb"version https://git-lfs",
        "is a Git LFS pointer, not the shard. Run `git lfs pull`, or use the URL of the file itself",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)",
        "is an HTML page, not a tar. A server probably sent a login or error page: check the URL",
    ),
    (rb"\s*<(\?xml|Error>)", "is XML, not a tar. It is probably a server's error reply: check the URL"),
    (rb'\s*(\{|\[\s*\{)\s*"', "is JSON, not a tar. If it is a server's error reply, check the URL"),
    (rb"PK(\x03\x04|\x05\x06|\x07\x08)", "is a zip archive, not a tar. Unpack it, and pack it with tar"),
    (rb"7z\xbc\xaf|Rar!\x1a", "is a 7z or RAR archive, not a tar. Unpack it, and pack it with tar"),
    (rb"PAR1", "is a Parquet file, not a tar"),
    (rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY", "is compressed twice. Decompress it once"),
]


def impostor(head: bytes) -> str | None:
    """Say what a file is whose first block, `head`, is no header; None if it may be a damaged tar."""
    if head[257:262] == b"ustar":
        return None
    if compressed := unsupported(head):
        return f"is {compressed}"
    return next((text for magic, text in _IMPOSTORS if re.match(magic, head)), None)


def next_header(source: Bytes, bad: int) -> int | None:
    """The offset of the first header after the bad one. Bytes may have gone in or out: any alignment."""
    blocks = source.peek(bad, 2 * BLOCK)
    size, offset = _scan.number(blocks[124:136]), bad + 1
    if size >= 3 * BLOCK and blocks[156:157] == b"0" and is_header(blocks[BLOCK:]):
        offset = bad + BLOCK + size  # the content is itself a tar, whose members are not ours
    while len(data := source.peek(offset, _STEP)) >= BLOCK:
        found = _scan.find_header(data, (bad - offset) % BLOCK)
        if found >= 0:
            return offset + found
        offset += len(data) - BLOCK + 1
    return None


def after_zeros(source: Bytes, offset: int) -> tuple[int, bool]:
    """Where the blocks of zeros at `offset` end, and whether anything follows them."""
    while True:
        data = source.peek(offset, _STEP)
        if data != bytes(len(data)):
            return offset + (len(data) - len(data.lstrip(b"\0"))) // BLOCK * BLOCK, True
        offset += len(data)
        if len(data) < _STEP:
            return offset, False


def is_hole(start: int, stop: int, origin: Callable[[], int]) -> bool:
    """Whether zeros with a header after them are lost data, and not the end of a concatenated archive.

    Writers end with two blocks, or pad to a whole record from the start of their archive, which
    `origin` finds. A few empty archives may follow.
    """
    if not 2 * BLOCK <= stop - start <= 4 * _RECORD:
        return True
    return all(length % _RECORD for length in (stop - start - 2 * BLOCK, stop)) and (stop - origin()) % _RECORD != 0
