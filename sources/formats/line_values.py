"""What a line stands for: its text, or the JSON value in it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardline.sources.codecs.text import (
    JSON_REFUSALS,
    parse_json,
    parse_strict_json,
    parse_strict_json_series,
)
from shardline.sources.compression import unsupported
from shardline.sources.errors import DataError
from shardline.sources.formats import _lines
from shardline.sources.formats.files import impostor
from shardline.sources.formats.newlines import Charset, Lines

BLANK = object()
"""The value of a line that is not a sample."""

_ARRAY = "one JSON array, not JSON Lines. `jq -c '.[]'` puts each value on a line."
_PRETTY = "pretty-printed JSON, not JSON Lines. `jq -c .` puts each value on a line."
# JSON spells a character past U+FFFF as two escapes, a high and then a low one. This finds either by itself.
_HIGH, _LOW = r"\\ud[89ab]..", r"\\ud[c-f].."
_LONE_SURROGATE = re.compile(rf"{_HIGH}(?!{_LOW})|{_LOW}(?<!{_HIGH}{_LOW})", re.IGNORECASE)


@dataclass(frozen=True)
class TextValues:
    """Lines as strings, without their endings."""

    keep_blank: bool = False

    def parse_all(self, lines: Lines, encoding: str) -> list[Any] | None:
        """A value for each line, with no Python call for each; None if some line needs `parse`."""
        try:
            text = lines.data.decode(encoding)
        except UnicodeError:
            return None
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        values = text.split("\n")
        if not values[-1]:
            values.pop()
        if len(values) != len(lines.edges) - 1 or "\ufeff" in text:
            return None
        return values if self.keep_blank or (all(values) and not any(map(str.isspace, values))) else None

    def parse(self, line: bytes, encoding: str) -> Any:
        """One line's value or `BLANK`, or a `DataError` raised with the cause."""
        try:
            # Files that were joined with `cat` keep their byte order marks.
            text = line.decode(encoding).rstrip("\r\n").removeprefix("\ufeff")
        except UnicodeError:
            raise DataError(
                f"The text is not {encoding.upper()}: {line[:60]!r}. "
                "Save the file as UTF-8, or name its encoding, such as encoding='cp1252'."
            ) from None
        return text if self.keep_blank or text.strip() else BLANK

    def has_lone_surrogate(self, line: bytes, encoding: str) -> bool:
        """Whether the value may hold text that cannot be encoded. `parse_all` takes no such line."""
        return False

    def mistaken(self, head: bytes, charset: Charset) -> str | None:
        """What the file that starts with `head` is, and the remedy, if it is not of this format."""
        return f"{compressed}." if (compressed := unsupported(head)) else impostor(head)

    def vet(self, batches: Iterator[Lines], encoding: str) -> tuple[str | None, Iterator[Lines]]:
        """The same as `mistaken` for what the head cannot show, and all of the file's `batches` again."""
        return None, batches


@dataclass(frozen=True)
class JsonValues(TextValues):
    """Lines as what `json.loads` gives."""

    def parse_all(self, lines: Lines, encoding: str) -> list[Any] | None:
        try:
            if encoding == "utf-8" and _lines.all_in_braces(lines.data, lines.edges):
                # No value has "}" and then "{", so none spans lines, and an equal count means one on each.
                values = parse_strict_json_series(lines.data)
                return values if len(values) == len(lines.edges) - 1 else None
            texts = super().parse_all(lines, encoding)
            return None if texts is None else list(map(parse_strict_json, texts))
        except JSON_REFUSALS:
            return None

    def parse(self, line: bytes, encoding: str) -> Any:
        text = super().parse(line, encoding)
        return BLANK if text is BLANK else parse_json(text)

    def has_lone_surrogate(self, line: bytes, encoding: str) -> bool:
        return b"\\" in line and bool(_LONE_SURROGATE.search(line.decode(encoding, "replace")))

    def mistaken(self, head: bytes, charset: Charset) -> str | None:
        text = head[charset.mark :].decode(charset.encoding, "replace").lstrip()
        if re.match(r"\[\s*[\r\n]|\[.*[}\]],[ \t]*[\r\n]+\s*[{\[].*[}\]][,\]][ \t]*([\r\n]|$)", text):
            return _ARRAY
        if re.match(r'\{[ \t]*[\r\n]+\s*"|\{.*[,{\[][ \t]*[\r\n]+[ \t]+\S', text):
            return _PRETTY
        return super().mistaken(head, charset)

    def vet(self, batches: Iterator[Lines], encoding: str) -> tuple[str | None, Iterator[Lines]]:
        # What json.dump() makes of a list would pass for a dataset of one sample.
        seen: list[Lines] = []
        starts: list[str] = []
        for batch in batches:
            seen.append(batch)
            texts = (line.decode(encoding, "replace").lstrip()[:64] for line in batch.each())
            starts += itertools.islice(filter(None, texts), 2)
            if len(starts) > 1 or (starts and not re.match(r"\[\s*\{", starts[0])):
                return None, itertools.chain(seen, batches)
        return _ARRAY if starts else None, iter(seen)
