"""All that the command prints. Data is escaped here, so that a terminal never interprets it."""

from __future__ import annotations

import dataclasses
import json
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from shardline.tools.jobs.progress import Progress

_LOG_EVERY = 10.0  # seconds between lines of progress where they cannot replace each other


class Result(NamedTuple):
    """What a command has to say.

    Attributes:
        data: Printed under `--json`. Dataclasses become objects, and an iterator becomes JSON Lines.
        lines: Printed otherwise, each escaped. Bytes are written as they are.
        status: The exit status.
    """

    data: Any
    lines: Iterable[str] | bytes
    status: int = 0


def escape(text: str) -> str:
    """`text` with control characters, line breaks, direction marks and undecodable bytes spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def emit(result: Result, as_json: bool) -> None:
    if as_json:
        for value in result.data if isinstance(result.data, Iterator) else [result.data]:
            print(json.dumps(value, default=_plain))
    elif isinstance(result.lines, bytes):
        sys.stdout.buffer.write(result.lines)
    else:
        encoding = sys.stdout.encoding or "utf-8"
        for line in result.lines:
            print(escape(line).encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def _plain(value: Any) -> Any:
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if fields.get("format", "") is None:  # Results for tar shards name none.
        del fields["format"]
    return fields


def complain(message: str) -> None:
    print(f"shardline: {escape(as_flags(message))}", file=sys.stderr)


def as_flags(message: str) -> str:
    """A message of the library, with the keywords that it recommends spelled as the command's flags."""
    message = re.sub(r"\b(index|end_marker)=False\b", lambda m: "--no-" + m[1].replace("_", "-"), message)
    message = re.sub(r"\b(overwrite|rekey|skip_damaged)=True\b", lambda m: "--" + m[1].replace("_", "-"), message)
    return re.sub(r"\w+= \((--[\w-]+)\)", r"\1", message)


def size(count: float) -> str:
    """A number of bytes, in decimal units."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(rows: Iterable[Sequence[str]]) -> list[str]:
    """Lines with the first column aligned left and the others right."""
    cells = [[escape(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells]


def _describe(progress: Progress) -> str:
    text = f"{progress.action}: {progress.done:,.0f} of {progress.total:,.0f} {progress.unit}"
    if progress.seconds_left is None:
        return text
    minutes, seconds = divmod(round(progress.seconds_left), 60)
    return f"{text}, {progress.rate:,.1f}/s, {minutes // 60}:{minutes % 60:02d}:{seconds:02d} left"


class StatusLine:
    """Progress on stderr: one line that is redrawn on a terminal, and an occasional line in a log."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._drawn = 0
        self._due = time.monotonic() + (0.3 if self._live else 2.0)  # short work needs none

    def show(self, progress: Progress) -> None:
        if (now := time.monotonic()) < self._due:
            return None
        self._due = now + (0.2 if self._live else _LOG_EVERY)
        if not self._live:
            return self.say(_describe(progress))
        text = _describe(progress)[: shutil.get_terminal_size().columns - 1]
        print("\r" + text.ljust(self._drawn), end="", file=sys.stderr, flush=True)
        self._drawn = len(text)
        return None

    def say(self, message: str) -> None:
        self.clear()
        print(escape(message), file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._drawn:
            print("\r" + " " * self._drawn + "\r", end="", file=sys.stderr, flush=True)
            self._drawn = 0

    def __enter__(self) -> StatusLine:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()
