"""Turn file names into keys and fields that read back as they were written."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from shardline.sources.storage import redact
from shardline.sources.storage.urls import WEB, scheme, split_query

_UNSAFE = re.compile(r"[\x00-\x1f\x7f]")
_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
_ACCENTED = re.compile(r"(?:(?<!%)(?<!%.)[A-Za-z])?(?:%[89A-F][0-9A-F])+")  # in a web address, with the letter before
_SPELLINGS = {"jpeg": "jpg", "jpe": "jpg", "jfif": "jpg", "tif": "tiff"}

IMAGES = frozenset({"jpg", "png", "webp", "tiff", "bmp", "gif", "ppm", "pgm", "pbm"})
IMAGE_EXTENSIONS = IMAGES | {"jpeg", "tif"}  # With the spellings that others' shards keep.
KNOWN = IMAGES | {
    *("avif", "heic", "dcm", "nii", "nii.gz", "pdf", "txt", "json", "npy", "npz", "pt", "safetensors"),
    *("wav", "flac", "mp3", "ogg", "opus", "m4a", "mp4", "m4v", "mov", "mkv", "webm", "avi"),
}


UNKNOWN = -1


class File(NamedTuple):
    """A field that is read from a file. Its size is `UNKNOWN` and its version empty if nothing has told them."""

    url: str
    size: int
    version: str


class Member(NamedTuple):
    """A field that is read from a zip, in which its header and its `stored` bytes lie from `start` to `stop`."""

    url: str
    size: int
    crc: int
    name: str
    start: int
    stop: int
    stored: int
    method: int
    name_crc: int


Stored = File | Member


def place(file: Stored) -> str:
    """For messages."""
    return f"{redact(file.url)}, {file.name}" if isinstance(file, Member) else redact(file.url)


def restored(value: bytes | list[Any]) -> Stored | bytes:
    """A field as it was before msgpack made a list of it."""
    return value if isinstance(value, bytes) else File(*value) if len(value) == 3 else Member(*value)


class Planned(NamedTuple):
    """A sample to be. `key` is the one it would like, which `unique_keys` may change."""

    key: str
    fields: dict[str, Stored | bytes]
    label: str | None = None
    place: str = ""  # in a listing


def split_extension(path: str, compound: Sequence[str] = ()) -> tuple[str, str]:
    """The path without its extension, and the field that the extension names. That is "" if there is none."""
    start = path.rfind("/") + 1
    for extension in compound:
        if path.lower().endswith("." + extension) and len(path) - len(extension) - 1 > start:
            return path[: -len(extension) - 1], extension
    dot = path.rfind(".", start + 1)
    field = path[dot + 1 :].lower()
    if dot < 0 or not field.isalnum():
        return path, ""
    if field == "gz" and (inner := split_extension(path[:dot]))[1].isalpha():
        return inner[0], inner[1] + ".gz"
    return path[:dot], _SPELLINGS.get(field, field)


def spellings(url: str) -> list[str]:
    """The URL, and then as a disk may spell its accents."""
    if url.isascii() and "%" not in url:
        return [url]
    head, query = split_query(url)
    if scheme(url) not in WEB:
        return list(dict.fromkeys([url, *(unicodedata.normalize(form, url) for form in _FORMS)]))

    def respelled(form: Literal["NFC", "NFD"]) -> str:
        return _ACCENTED.sub(lambda found: quote(unicodedata.normalize(form, unquote(found[0]))), head) + query

    return list(dict.fromkeys([url, *map(respelled, _FORMS)]))


def column_field(column: str, extension: str) -> str:
    """The field of a column that cannot go by its extension alone."""
    return re.sub(r"\W+", "_", column.strip().lower()) + "." + extension


def safe_key(key: str) -> str:
    """A key that readers give back as it is."""
    *folders, name = _UNSAFE.sub("_", key).split("/")
    folders = [folder for folder in folders if folder not in ("", ".", "..")]
    if folders and folders[0].startswith("__") and folders[0].endswith("__"):  # readers skip it as metadata
        folders[0] += "-"
    return "/".join([*folders, name.replace(".", "_") or "_"])


def unique_keys(wanted: Sequence[str]) -> list[str]:
    """Keys without dots, of which no two are equal. One that is fit as it is stays with its first owner."""
    keys = [safe_key(key) for key in wanted]
    taken = set(keys)
    if len(taken) == len(keys):
        return keys
    repeats: dict[str, int] = {}
    for at in sorted(range(len(keys)), key=lambda at: keys[at] != wanted[at]):
        key = keys[at]
        repeats[key] = repeats.get(key, 0) + 1
        if repeats[key] > 1:
            while f"{key}_{repeats[key]}" in taken:
                repeats[key] += 1
            keys[at] = f"{key}_{repeats[key]}"
            taken.add(keys[at])
    return keys
