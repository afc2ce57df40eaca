"""What the tools make of a sample of any format: its fields, their sizes, and the images and sounds in them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from shardline.sources.loose.naming import IMAGE_EXTENSIONS

_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff[\xc0-\xc4\xdb\xe0-\xef\xfe]",
    "png": rb"\x89PNG",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "tiff": rb"II\*\0\x08\0\0\0..\0\x01|MM\0\*\0\0\0\x08..\x01\0",
    "bmp": rb"BM....\0\0\0\0..\0\0[\x0c\x28\x6c\x7c]\0\0\0",
    "wav": rb"RIFF....WAVE",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "mp3": rb"ID3[\x02-\x04]\0",
    "m4a": rb"....ftypM4A",
    "mp4": rb"....ftyp(?:iso.|mp4.|avc1|M4V|qt)",
    "mkv": rb"\x1a\x45\xdf\xa3",
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%s>%s)" % (k.encode(), v) for k, v in _SIGNATURES.items()), re.DOTALL)

SOUNDS = frozenset({"wav", "flac", "mp3", "ogg", "opus", "m4a"})
VIDEOS = frozenset({"mp4", "m4v", "mov", "mkv", "webm", "avi"})
MEDIA = IMAGE_EXTENSIONS | SOUNDS | VIDEOS

_NOT_FIELDS = ("__key__", "__url__")


def sniff(data: bytes) -> str:
    """The extension that suits an image, a sound or a video, by its first bytes. Empty for anything else."""
    found = _SIGNATURE.match(data)
    return found.lastgroup or "" if found else ""


def is_stored_file(value: Any) -> bool:
    """Whether this is `{"bytes": ..., "path": ...}`, as the Hub's tables hold an image or a sound."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes | None)


def fields_of(sample: Any) -> dict[str, Any]:
    """A sample's fields that are not null. What is no dict is the one field "value"."""
    fields = sample if isinstance(sample, Mapping) else {"value": sample}
    return {str(name): value for name, value in fields.items() if value is not None and name not in _NOT_FIELDS}


def size_of(value: Any) -> int:
    """The bytes of a value once it is read. Text counts as UTF-8, and a Python number as 8."""
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    if isinstance(value, bytes | bytearray):
        return len(value)
    if isinstance(value, dict):
        return size_of(value["bytes"]) if is_stored_file(value) else sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        return 8 * len(value) if set(map(type, value)) <= {int, float} else sum(map(size_of, value))
    return 0 if value is None else 1 if isinstance(value, bool) else int(getattr(value, "nbytes", 8))


def binaries(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The bytes and stored files in a field, at any depth, each with its dotted name."""
    if isinstance(value, bytes) or is_stored_file(value):
        yield name, value
    elif isinstance(value, dict):
        for inner, each in value.items():
            yield from binaries(f"{name}.{inner}", each)
    elif isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float, str}:
        for each in value:
            yield from binaries(name, each)


def unwrapped(value: Any) -> Any:
    """Bytes without their list, if they are alone in one, as most of an `Example`'s are."""
    return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], bytes) else value


def as_bytes(value: Any) -> bytes:
    """A field as the content of a file: its own bytes, its text, or else JSON."""
    value = unwrapped(value)
    if is_stored_file(value) and value["bytes"] is not None:
        value = value["bytes"]
    if not isinstance(value, bytes | str):
        value = json.dumps(value, ensure_ascii=False, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    return value if isinstance(value, bytes) else value.encode(errors="backslashreplace")
