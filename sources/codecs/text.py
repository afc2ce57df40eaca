"""Text, integers and JSON. These fields are small, so a chunk is decoded with no Python call for each."""

from __future__ import annotations

import json
import operator
from codecs import BOM_UTF8
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from shardline.sources.codecs.charset import decode_text, sniff_charset
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.codecs.stacks import Room
from shardline.sources.errors import DataError
from shardline.sources.hashing import Seeds
from shardline.sources.limits import Limits

_PARSER = msgspec.json.Decoder()
parse_strict_json: Callable[[bytes | str], Any] = _PARSER.decode
"""The fast parser. It gives what the standard library gives, or raises one of `JSON_REFUSALS`."""

parse_strict_json_series: Callable[[bytes], list[Any]] = _PARSER.decode_lines
"""The same for a series of values. It does not mind how they fall on lines."""

JSON_REFUSALS = (msgspec.DecodeError, ValueError, RecursionError)


def parse_json(data: bytes | str) -> Any:
    """Parse as `json.loads` does, with NaN, lone surrogates, byte order marks and UTF-16."""
    try:
        return parse_strict_json(data)
    except JSON_REFUSALS:
        pass
    text = data.removeprefix("\ufeff") if isinstance(data, str) else decode_text(data)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(_explain(error)) from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"The JSON cannot be read: {error}") from None


def _explain(error: json.JSONDecodeError) -> str:
    text, at = error.doc, error.pos
    if not text.strip():
        return "Not valid JSON: it is empty."
    if error.msg == "Extra data":
        cause = "more follows the first value"
    elif text.startswith(("'", "True", "False", "None"), at):
        cause = "it looks like Python's repr(), in place of json.dumps()"
    elif text.startswith(("//", "/*", "#"), at):
        cause = "JSON has no comments"
    elif text.startswith("```", at):
        cause = "remove the Markdown code fence"
    elif text[:at].rstrip().endswith(",") and text.startswith(("]", "}"), at):
        cause = "JSON allows no trailing comma"
    elif at >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
        cause = "it ends before the value does"
    else:
        cause = error.msg.removesuffix(" at")
    return f"Not valid JSON: {cause}. See character {at}, in {text[max(0, at - 20) : at + 20]!r}."


@dataclass(frozen=True)
class Text(Decoder):
    """A `str`, without a byte order mark, and with its newlines and spaces as they are."""

    def decode(self, data: bytes, seed: int, limits: Limits) -> str:
        return decode_text(data)

    def decode_all(self, fields: Sequence[bytes], seeds: Seeds, limits: Limits, room: Room) -> list[Any]:
        joined = b"".join(fields)
        if 0 not in joined and (0xEF not in joined or BOM_UTF8 not in joined):
            with suppress(UnicodeDecodeError):
                return list(map(bytes.decode, fields))
        return list(map(decode_text, fields))


@dataclass(frozen=True)
class Integer(Decoder):
    """An `int`, from decimal digits."""

    def decode(self, data: bytes, seed: int, limits: Limits) -> int:
        with suppress(ValueError):
            return int(data)
        try:
            return int(decode_text(data))
        except (ValueError, DataError):
            raise DataError(
                f"{data[:40]!r} is not an integer, as this extension requires. "
                "For names or fractions, give the field a decoder of its own, such as bytes.decode or float."
            ) from None

    def decode_all(self, fields: Sequence[bytes], seeds: Seeds, limits: Limits, room: Room) -> list[Any]:
        with suppress(ValueError):
            return list(map(int, fields))
        return super().decode_all(fields, seeds, limits, room)


@dataclass(frozen=True)
class Json(Decoder):
    """What `json.loads` gives."""

    def decode(self, data: bytes, seed: int, limits: Limits) -> Any:
        return parse_json(data)

    def decode_all(self, fields: Sequence[bytes], seeds: Seeds, limits: Limits, room: Room) -> list[Any]:
        with suppress(*JSON_REFUSALS):
            return list(map(parse_strict_json, fields))
        return list(map(parse_json, fields))


def encode_text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError("it takes a str")
    data = value.encode()
    # The mark keeps a text that only looks marked, or like UTF-16, from being read back as another.
    return data if sniff_charset(data) == ("utf-8", 0) else BOM_UTF8 + data


def encode_integer(value: Any) -> bytes:
    return b"%d" % (int(value) if isinstance(value, str) else operator.index(value))


def encode_json(value: Any) -> bytes:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        # Scripts written for WebDataset pass the result of json.dumps().
        with suppress(DataError):
            parse_json(value)
            return value.encode()
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=as_builtin)
    return text.encode("utf-8", "backslashreplace")  # Python's escape for a lone surrogate is also JSON's.


def as_builtin(value: Any) -> Any:
    """An array, a tensor or a NumPy scalar as lists and numbers, for formats that have only those."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"the format has no place for a {type(value).__name__}")
    return value.tolist()
