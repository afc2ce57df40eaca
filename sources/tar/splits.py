"""Recognise the pieces into which `split` or an archiver has cut one tar, and say how to read them."""

from __future__ import annotations

import re
import shlex
from string import ascii_lowercase, digits
from typing import NamedTuple

from shardline.sources import compression
from shardline.sources.errors import DataError, LimitError, ReadError, UsageError
from shardline.sources.storage import Storage, basename
from shardline.sources.storage.urls import is_command, local_path, scheme
from shardline.sources.tar import _scan
from shardline.sources.tar.archive import BLOCK, is_header, padded
from shardline.sources.tar.damage import impostor

_TAR = r"\.(?:tar(?:\.(?:gz|zstd?|xz|bz2))?|tgz|tzst|txz|tbz2)"
_WORD = r"(?:part|split|chunk)[._-]?"
_COUNTER = r"[0-9]{1,9}|(?![gxlbs]z$|br$)[a-z]{2}|a[a-z]{2,3}"  # the lookahead leaves out compressions
_NAME = re.compile(rf"(?P<prefix>(?P<whole>.*{_TAR})[._-]?(?:{_WORD})?|.*[._-]{_WORD}|x)(?P<counter>{_COUNTER})")
UNNAMED = "whole.tar"
_TAIL_BYTES = 1 << 20
_AGAIN = re.compile(r" Copy or download the (?:shard|file) again\.|$")


class PartName(NamedTuple):
    """A name such as data.tar.ab: the prefix "data.tar.", the counter "ab", and the whole "data.tar"."""

    prefix: str
    counter: str
    whole: str

    def neighbour(self, step: int) -> str | None:
        """The name of the next part (1) or the one before (-1), if the counter has room for it."""
        if self.counter.isdigit():
            number = int(self.counter) + step
            return None if number < 0 else self.prefix + str(number).zfill(len(self.counter))
        number = step + sum(26**at * ascii_lowercase.index(c) for at, c in enumerate(reversed(self.counter)))
        letters = [ascii_lowercase[number // 26**at % 26] for at in reversed(range(len(self.counter)))]
        return self.prefix + "".join(letters) if 0 <= number < 26 ** len(self.counter) else None


def part_name(name: str) -> PartName | None:
    """The pieces of a file's name, if a part might have it. So might a whole tar."""
    match = _NAME.fullmatch(name)
    return match and PartName(match["prefix"], match["counter"], match["whole"] or UNNAMED)


def remedy(url: str, name: PartName) -> str:
    """How to read all the parts, of which one is at `url`."""
    local = not is_command(url) and scheme(url) == "file"
    folder = local_path(url).removesuffix(name.prefix + name.counter) if local else ""
    files = shlex.quote(folder + name.prefix) + ("[0-9]*" if name.counter[0] in digits else "?" * len(name.counter))
    if name.counter[0] in digits[1:]:  # without leading zeros, a shell puts 10 before 2
        files = f"$(ls {files} | sort -V)"
    return (
        f"{'Join' if local else 'Fetch and join'} all the parts (`cat {files} > {shlex.quote(folder + name.whole)}`), "
        f'or read them as one shard with the URL "pipe:cat {files}".'
    )


def explained(error: DataError, url: str) -> DataError:
    """`error`, with another remedy if what looks like damage may be the edge of a part."""
    # Of a command, only a word that names a tar may be shown: any other could be a secret.
    tars = [word.strip("'\"") for word in url.split() if re.search(_TAR, word)] if is_command(url) else [url]
    name = part_name(basename(tars[-1])) if tars else None
    if name is None or isinstance(error, LimitError):
        return error
    text = f" The name is that of a part of a split tar, which cannot be read alone. {remedy(url, name)}"
    return type(error)(_AGAIN.sub(lambda _: text, str(error), count=1))


def continues(storage: Storage, first: str, second: str, needs_marker: bool) -> bool:
    """Whether both files exist, and their edges show that they are not a tar each.

    With `needs_marker`, it is enough that the first lacks its end marker.
    """
    try:
        size = storage.stat(first).size
        if not size or not (after := storage.read(second, 0, BLOCK)):
            return False
        head, tail = storage.read(first, 0, BLOCK), storage.read(first, max(size - _TAIL_BYTES, 0), size)
        is_empty_tar = size == len(tail) and not any(tail) and not size % BLOCK and is_header(after)
        is_whole = is_header(head) and not size % BLOCK and not any(tail[-2 * BLOCK :]) and _has_end_marker(tail)
        if is_empty_tar or is_whole:
            return False
        if not (after[257:262] == b"ustar" or is_header(after) or compression.detect(after) or impostor(after)):
            return True
        if not is_header(head) and compression.detect(head):
            return False
        if is_header(after) and (size % BLOCK or (is_header(head) and not needs_marker)):
            return False
        return _has_end_marker(tail) is False
    except (ReadError, UsageError):  # a shard's own failure is raised when it is read
        return False


def _has_end_marker(tail: bytes) -> bool | None:
    """Whether the last bytes of a file are zeros that lie beyond its last member. None if `tail` does not show."""
    if any(tail[-BLOCK:]):
        return False
    for at in range(len(tail) - BLOCK, -1, -BLOCK):
        if is_header(block := tail[at : at + BLOCK]):
            return at + BLOCK + padded(_scan.number(block[124:136])) < len(tail)
    return None
