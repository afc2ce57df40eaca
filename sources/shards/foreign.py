"""Sample counts from the user, or from the files that other tools leave beside shards."""

from __future__ import annotations

import json
import numbers
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from shardline.sources.errors import DataError, ShardlineWarning, StaleIndexError, UsageError
from shardline.sources.extras import require
from shardline.sources.shards.background import concurrently
from shardline.sources.shards.folders import Folder
from shardline.sources.shards.manifest import read_if_present
from shardline.sources.storage import Storage, basename, join, redact, refuse_command, sibling
from shardline.sources.storage.urls import local_path, scheme, split_query

Counts: TypeAlias = "int | Iterable[int] | Mapping[str, int] | str | os.PathLike[str]"

_FOLDER_FILES = ("sizes.json", "shardindex.json", "_info.json", "info.json", ".nv-meta/.info.json")
_FOUND_PER_SHARD = ("dali", "img2dataset")
_FEW_SHARDS = 1000  # beyond so many, a request for each must be asked for
_MAX_FILE = 256 << 20
_MAX_COUNT = 1 << 40


class Count(NamedTuple):
    """How many samples a shard is said to hold, and what said so."""

    samples: int
    origin: str


def _whole(value: Any, what: str) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,13}\s*", value):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError(f"the count of {what} is {value!r:.40}, not a whole number")
    number: Any = value
    if not 0 <= number < _MAX_COUNT or number % 1:
        raise ValueError(f"the count of {what} is {value!r:.40}, not a possible number of samples")
    return int(number)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found and found[name] != value:
            raise ValueError(f"{redact(name)!r} appears twice, with different values")
        found[name] = value
    return found


def _document(data: bytes, url: str) -> Any:
    if len(data) >= _MAX_FILE:
        raise ValueError("it is too large for a list of counts")
    if not data.strip():
        raise ValueError("it is empty")
    try:
        if not basename(url).lower().endswith((".yaml", ".yml")):
            return json.loads(data, object_pairs_hook=_unique)
        yaml = require("yaml", "config")
        try:
            return yaml.safe_load(data)
        except yaml.YAMLError as error:
            raise ValueError(f"it is not YAML ({' '.join(str(error).split())})") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}, at {error.doc[error.pos : error.pos + 3]!r}"
        raise ValueError(f"it is not plain JSON, without comments ({error.msg}: {place})") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not {error.encoding}: save it as UTF-8") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _wids(storage: Storage, url: str, document: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    for shard in document.get("shardlist") or ():
        yield shard["url"], shard["nsamples"]
    for dataset in (document.get("datasets") or ()) if depth == 0 else ():
        if source := dataset.get("source_url"):
            # Following an absolute one would send the user's credentials wherever the file says.
            if ":" in refuse_command(source, url) or source.startswith("/"):
                raise ValueError(f"its source_url {redact(source)} is not relative; pass that file itself")
            inner = sibling(url, source)
            dataset = _document(storage.read(inner, 0, _MAX_FILE), inner)
        yield from _wids(storage, url, dataset, 1)


def _pairs(storage: Storage, url: str, document: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(document, dict):
        raise ValueError("it does not map shard names to counts; a total, as in __len__, is not enough")
    if "shardlist" in document or "datasets" in document:
        yield from _wids(storage, url, document)
    elif "shard_counts" in document:
        yield from document["shard_counts"].items()
    elif "splits" in document:
        for name, split in document["splits"].items():
            if len(split["filenames"]) != len(split["shard_lengths"]):
                raise ValueError(f"in the split {name!r}, filenames and shard_lengths differ in length")
            yield from zip(split["filenames"], split["shard_lengths"])
    else:
        yield from document.items()


def _parse(storage: Storage, url: str, data: bytes) -> list[tuple[str, int]]:
    """The (path, count) pairs of a file of any known layout. Raises `ValueError` with the cause."""
    try:
        pairs = _pairs(storage, url, _document(data, url))
        return [(name.strip(), _whole(count, repr(redact(name)))) for name, count in pairs]
    except KeyError as error:
        raise ValueError(f"an entry lacks {error}") from None
    except (AttributeError, TypeError):
        raise ValueError("its layout is not that of wids, open_clip, timm or Energon") from None


def _segments(path: str) -> list[str]:
    head = split_query(path)[0].replace("\\", "/")
    return [segment for segment in head.split("/") if segment not in ("", ".", "..")]


def _match(pairs: Iterable[tuple[str, int]], folder: Folder) -> list[int | None]:
    """Each shard's count: that of the path which agrees furthest with its own, from the end."""
    place = os.path.abspath(local_path(folder.url)) if scheme(folder.url) == "file" else folder.url
    above = _segments(place)[::-1]
    best: dict[str, tuple[int, set[int]]] = {}
    for path, count in pairs:
        if path.startswith("pipe:"):  # only a name is taken from it
            path = next((word for word in path.split() if ".tar" in word or ".tgz" in word), "").strip("'\"")
        *parents, name = _segments(path) or [""]
        shared = next((i for i, (a, b) in enumerate(zip(parents[::-1], [*above, ""])) if a != b), len(parents))
        # An absolute path may be where the data once lay. Another relative one means another shard.
        if shared == len(parents) or not folder.url or re.match(r"[/\\]|\w+:", path):
            score = 2 * shared + (shared == len(parents))
            if score > best.get(name, (-1,))[0]:
                best[name] = (score, set())
            if score == best[name][0]:
                best[name][1].add(count)
    for name in folder.names:
        if name in best and len(best[name][1]) > 1:
            raise ValueError(f"it gives {name} several counts: {sorted(best[name][1])}")
    return [min(best[name][1]) if name in best else None for name in folder.names]


def _dali(data: bytes) -> int:
    match = re.match(rb"(?:\xef\xbb\xbf)?\s*v1\.\d+[ \t]+(\d+)[ \t]*(?:[\r\n]|$)", data)
    if not match:
        raise ValueError("it does not begin as DALI's index does: v1.2, a space and the number of samples")
    return _whole(match[1].decode(), "its shard")


def _img2dataset(data: bytes) -> int:
    document = _document(data, "stats.json")
    if not isinstance(document, dict) or "successes" not in document:
        raise ValueError("it lacks 'successes'")
    return _whole(document["successes"], "its shard")


def _energon(data: bytes) -> int:
    if len(data) % 8 or not data:
        raise ValueError("it is not a row of 8-byte offsets")
    return len(data) // 8 - 1


# For each tool that writes a file per shard: its name, how much of it to read, and its parser.
_PER_SHARD: dict[str, tuple[Callable[[str], str], int, Callable[[bytes], int]]] = {
    "dali": (lambda name: os.path.splitext(name)[0] + ".idx", 64, _dali),
    "img2dataset": (lambda name: os.path.splitext(name)[0] + "_stats.json", _MAX_FILE, _img2dataset),
    "energon": (lambda name: name + ".idx", _MAX_FILE, _energon),
}


def _per_shard(storage: Storage, folder: Folder, tool: str) -> list[Count]:
    name_of, length, parse = _PER_SHARD[tool]

    def count(name: str) -> Count:
        url = join(folder.url, name_of(name))
        data = read_if_present(storage, url, length)
        try:
            if data is None:
                raise ValueError("it is missing")
            return Count(parse(data), redact(url))
        except ValueError as error:
            raise ValueError(f"{redact(url)}: {error}") from None

    return list(concurrently(count, folder.names))


def _by_name(pairs: list[tuple[str, int]], folder: Folder, origin: str) -> list[Count]:
    found = _match(pairs, folder)
    if None in found:
        raise ValueError(f"it has no count for {folder.names[found.index(None)]}")
    return [Count(count or 0, origin) for count in found]


def probes(folder: Folder) -> list[tuple[str, int]]:
    """The files to look for beside shards that have no index, each with how much of it to read."""
    wanted = [(name, _MAX_FILE) for name in _FOLDER_FILES]
    if len(folder.names) <= _FEW_SHARDS:
        wanted += [(_PER_SHARD[tool][0](folder.names[0]), _PER_SHARD[tool][1]) for tool in _FOUND_PER_SHARD]
    return [(join(folder.url, name), length) for name, length in wanted]


def found_counts(storage: Storage, folder: Folder, answers: Sequence[bytes | None]) -> list[Count] | None:
    """The counts of a folder's shards, from the first usable answer to `probes`."""
    complaints = []
    for (url, _), kind, data in zip(probes(folder), (*_FOLDER_FILES, *_FOUND_PER_SHARD), answers):
        if data is None or (
            kind == "info.json" and b"shard_lengths" not in data.replace(b"\0", b"")
        ):  # a name anyone may use
            continue
        try:
            if kind in _PER_SHARD:
                return _per_shard(storage, folder, kind)
            return _by_name(_parse(storage, url, data), folder, redact(url))
        except (ValueError, DataError) as error:
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise
            complaints.append(str(error) if kind in _PER_SHARD else f"{redact(url)}: {error}")
    if complaints:
        warnings.warn(
            f"Sample counts were found but not used. {'; '.join(complaints)}. Without counts there is no "
            "len() and ranks may end unevenly. Correct the file, run `shardline index URLS`, or pass "
            "index=False.",
            ShardlineWarning,
            stacklevel=2,
        )
    return None


def given_counts(storage: Storage, folders: list[Folder], counts: Counts) -> list[Count]:
    """Each shard's count, from the argument `counts=`."""
    total = sum(len(folder.parts) for folder in folders)
    is_file = isinstance(counts, str | os.PathLike) and counts not in _PER_SHARD
    origin = redact(counts) if isinstance(counts, str | os.PathLike) and is_file else "counts="
    try:
        if not isinstance(counts, str | os.PathLike | Mapping):
            values = list(counts) if isinstance(counts, Iterable) else [counts] * total
            if len(values) != total:
                raise ValueError(f"it has {len(values):,} numbers for {total:,} shards")
            return [Count(_whole(value, f"shard {n}"), origin) for n, value in enumerate(values)]
        pairs = None
        if isinstance(counts, Mapping):
            pairs = [(os.fspath(name), _whole(n, repr(redact(name)))) for name, n in counts.items()]
        elif is_file:
            pairs = _parse(storage, os.fspath(counts), storage.read(os.fspath(counts), 0, _MAX_FILE))
        placed: dict[int, Count] = {}
        for folder in folders:
            if pairs is None and not folder.searchable:
                raise ValueError("no file can be found beside a command or a presigned URL")
            found = _per_shard(storage, folder, str(counts)) if pairs is None else _by_name(pairs, folder, origin)
            placed.update(zip(folder.parts, found))
        return [placed[part] for part in range(total)]
    except ValueError as error:
        raise UsageError(f"Cannot take sample counts from {origin}: {error}.") from None


def wrong_count(shard: str, count: Count, found: str) -> StaleIndexError:
    """The error for a shard that holds `found` samples."""
    return StaleIndexError(
        f"{count.origin} gives {shard} {count.samples:,} samples, but it holds {found}. Correct that count, "
        "index the shards (shardline index URLS), or read them without counts (index=False, no counts=)."
    )
