"""Turn file names into keys and fields that read back as they were written."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

_UNSAFE = re.compile(r"[\x00-\x1f\x7f]")
_SPELLINGS = {"jpeg": "jpg", "jpe": "jpg", "jfif": "jpg", "tif": "tiff"}

IMAGES = frozenset({"jpg", "png", "webp", "tiff", "bmp", "gif", "ppm", "pgm", "pbm"})
IMAGE_EXTENSIONS = IMAGES | {"jpeg", "tif"}  # With the spellings that others' shards keep.
KNOWN = IMAGES | {
    *("avif", "heic", "dcm", "nii", "nii.gz", "pdf", "txt", "json", "npy", "npz", "pt", "safetensors"),
    *("wav", "flac", "mp3", "ogg", "opus", "m4a", "mp4", "m4v", "mov", "mkv", "webm", "avi"),
}


class File(NamedTuple):
    """A field that is read from a file when its shard is written."""

    url: str
    size: int
    version: str


class Planned(NamedTuple):
    """A sample to be. `key` is the one it would like, which `unique_keys` may change."""

    key: str
    fields: dict[str, File | bytes]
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


def _safe(key: str) -> str:
    *folders, name = _UNSAFE.sub("_", key).split("/")
    folders = [folder for folder in folders if folder not in ("", ".", "..")]
    if folders and folders[0].startswith("__") and folders[0].endswith("__"):  # readers skip it as metadata
        folders[0] += "-"
    return "/".join([*folders, name.replace(".", "_") or "_"])


def unique_keys(wanted: Sequence[str]) -> list[str]:
    """Keys without dots, of which no two are equal. One that is fit as it is stays with its first owner."""
    keys = [_safe(key) for key in wanted]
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
