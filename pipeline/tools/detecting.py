"""Tell which format some URLs hold, and open them as a catalog. Whatever is in doubt is left to the tar reader."""

from __future__ import annotations

import inspect
import re
import tarfile
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any

import numpy as np

from shardline import formats
from shardline.sources.catalog import Catalog
from shardline.sources.compression import Decompressed, detect
from shardline.sources.errors import DataError, ShardlineError, UsageError
from shardline.sources.shards import SUFFIXES as TARS
from shardline.sources.storage import Storage, Urls, basename, join, redact
from shardline.sources.storage.urls import WEB, scheme
from shardline.tools.values import MEDIA

FormatOptions = Mapping[str, Any] | None

TOKEN_BLOCK = 2048  # the tools' `length` for token files, unless one is given

_SEEN = 2000  # the files of a tree that are looked at
_HEAD = 512
# These often lie beside the data, as captions, labels or notes.
_TEXT = {"lines", "jsonl", "csv"}
_NOTES = re.compile(r"(readme|licen[cs]e|copying|notice|changelog|sha\d*sums?|md5sums?)(\..*)?|[._].*")
_OF_TARS = re.compile(r"\.(tar|tgz|tzst|txz|tbz2?)(\W|$)")
_MDS_SHARD = re.compile(r"\.mds(\.\w+)?$")
_NUMBERED = re.compile(r"-\d{5}-of-\d{5}(\.gz)?$")
_MSGPACK = re.compile(r"\.(msgpack|mp|msg)(\.\w+)?$")
_MAGIC = {rb"PAR1|ARROW1\0\0": "parquet", rb"PK\x03\x04": "files"}


def format_of(storage: Storage, urls: Urls, format: str | None = None) -> str | None:
    """A name in `sl.formats.names()`, or None for tar shards. `urls` must not be an iterator, which this would use up.

    Args:
        format: The answer, if the user gave it. "shards" means tar.

    Raises:
        UsageError: If the files are of several formats.
    """
    if format is not None:
        if format not in (known := ["shards", *formats.names()]):
            raise UsageError(f"There is no format {format!r}. Choose from: {', '.join(known)}.")
        return None if format == "shards" else format
    given = urls if isinstance(urls, list | tuple) else [urls]
    if any(isinstance(url, str) and url.lower().endswith(TARS) for url in given):
        return None
    try:
        found = storage.expand(urls, ("",))  # which leaves folders as they are
        if not all(map(storage.seekable, found)) or any(_OF_TARS.search(basename(url).lower()) for url in found):
            return None
        inside = _inside(storage, found[0])
        kinds = _of_files(storage, found) if inside is None else _of_folder(storage, found[0], inside)
    except (ShardlineError, OSError):  # Reading meets it again, and reports it.
        return None
    if len(kinds) > 1:
        choices = " or ".join(f"--format {kind}" for kind in sorted(kinds))
        raise UsageError(f"The format of {redact(found[0])} is not clear. Pass {choices} (format= in Python).")
    return kinds.pop() if kinds else None


def _inside(storage: Storage, url: str) -> list[str] | None:
    """What a folder holds, or None if it is no folder that can be listed."""
    with suppress(ShardlineError, OSError):
        if scheme(url) not in WEB or url.endswith("/"):
            return storage.listdir(url) or None
    return None


def _of_folder(storage: Storage, folder: str, inside: list[str]) -> set[str]:
    names = [basename(url).lower() for url in inside]
    if any(map(_OF_TARS.search, names)):
        return set()
    if "index.json" in names and _is_mds_index(storage, join(folder, "index.json")):
        return {"mds"}
    urls = inside
    if not any(_by_name(name) - _TEXT - {"files"} for name in names):  # Classes and partitions lie in subfolders.
        base = len(join(folder, ""))
        visible = (url for url in storage.walk(folder) if "/." not in url[base - 1 :])
        urls = list(islice(visible, _SEEN))
        if any(_OF_TARS.search(basename(url).lower()) for url in urls):
            return set()
    return _of_files(storage, urls, in_folder=True)


def _of_files(storage: Storage, urls: Sequence[str], in_folder: bool = False) -> set[str]:
    """The formats that these files may be. None, if they may be tar."""
    if not in_folder and (index := _mds_index(urls[0])) and _is_mds_index(storage, index):
        return {"mds"}
    names = {url: basename(url).lower() for url in urls}
    if len(urls) > 1 or in_folder:
        names = {url: name for url, name in names.items() if not _NOTES.fullmatch(name)}
    claims = {url: _by_name(name) for url, name in names.items()}
    votes = Counter(kind for kinds in claims.values() for kind in kinds)
    loose = votes.pop("files", 0)
    # Images may each have several captions or arrays beside them, and tables may have a logo.
    if loose and all(
        count <= 4 * loose if kind in {*_TEXT, "tokens"} else count < loose for kind, count in votes.items()
    ):
        kinds = {"files"}
    else:
        # A .json file beside others describes them.
        data = {kind for url, each in claims.items() if not names[url].endswith(".json") for kind in each} - {"files"}
        kinds = data - _TEXT or data or set(votes)
    if len(kinds) > 1 and "tokens" in kinds and any(name.endswith(".idx") for name in names.values()):
        kinds = {"tokens"}
    if not names or (in_folder and not kinds):
        return set()
    head = _head(storage, next((url for url, each in claims.items() if each & kinds), urls[0]))
    if head is None or _is_tar(head):
        return set()
    by_content = {kind for magic, kind in _MAGIC.items() if re.match(magic, head)}
    if not kinds and not by_content and _is_tfrecord(head):
        return {"tfrecords"}
    return kinds or by_content


def _by_name(name: str) -> set[str]:
    """The formats with the longest suffix that fits."""
    if name.rpartition(".")[2] in MEDIA and not any(name.endswith(formats.named(n).suffixes) for n in _users()):
        return {"files"}
    fits = [
        (len(end), kind)
        for kind in formats.names()
        for end in formats.named(kind).suffixes
        if end and name.endswith(end)
    ]
    if not fits:
        return {"mds"} if _MDS_SHARD.search(name) else {"tfrecords"} if _NUMBERED.search(name) else set()
    kinds = {kind for length, kind in fits if length == max(fits)[0]}
    return kinds & set(_users()) or kinds


def _users() -> list[str]:
    return list(formats._registered)


def _mds_index(url: str) -> str | None:
    """Where MDS would have its index, if `url` is that or a folder on the web."""
    name = basename(url)
    return url if name == "index.json" else join(url, "index.json") if scheme(url) in WEB and "." not in name else None


def _is_mds_index(storage: Storage, url: str) -> bool:
    with suppress(ShardlineError, OSError):
        return bool(re.search(rb'"(column_encodings|raw_data)"', storage.read(url, 0, 1 << 16)))
    return False


def _head(storage: Storage, url: str) -> bytes | None:
    """The first bytes, decompressed. None for a pipe or a device, which a look would use up."""
    if storage.stat(url).size is None:
        return None
    if detect(head := storage.read(url, 0, _HEAD)) is None:
        return head
    head = b""
    with suppress(DataError), closing(Decompressed(storage.open(url, 0, 1 << 20), redact(url))) as stream:
        while len(head) < _HEAD and (piece := stream.piece()):
            head += piece[:_HEAD]
    return head[:_HEAD]


def _is_tar(head: bytes) -> bool:
    """The oldest headers have no magic word, but do have a checksum."""
    with suppress(tarfile.TarError):
        return bool(tarfile.TarInfo.frombuf(head, "utf-8", "replace"))
    return head[257:262] == b"ustar"


def _is_tfrecord(head: bytes) -> bool:
    """Whether a length comes first, and then its masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in head[:8]:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return head[8:12] == (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def options_for(storage: Storage, urls: Urls, name: str, given: FormatOptions) -> dict[str, Any]:
    """The options that were given, checked, with the tools' own defaults."""
    kind, options = formats.named(name), dict(given or {})
    taken = inspect.signature(kind).parameters
    if unknown := options.keys() - taken.keys():
        has = f"Its options are: {', '.join(taken)}." if taken else "It has none."
        raise UsageError(f"The format {name!r} has no option {min(unknown)!r}. {has}")
    if name == "tokens" and not options.get("documents"):
        options.setdefault("length", TOKEN_BLOCK)
    if name == "records" and all(map(_MSGPACK.search, map(basename, storage.expand(urls, (*kind.suffixes, ".bin"))))):
        options.setdefault("prefix", "msgpack")
    if lacking := [each.name for each in taken.values() if each.default is each.empty and each.name not in options]:
        raise UsageError(f"The format {name!r} needs --option {lacking[0]}=VALUE (format_options= in Python).")
    return options


def open_source(storage: Storage, urls: Urls, name: str, options: FormatOptions = None) -> Catalog:
    """The catalog that the source `name` would read with these options."""
    return formats.named(name)(**options_for(storage, urls, name, options)).open(storage, urls, None)


def samples_of(catalog: Catalog, part: int, rows: range | None = None) -> Generator[tuple[Any, Any], None, None]:
    """Each (key, value) of a part, or of some rows of a counted one. A `DataError` stands in for a damaged value.

    One that loses the rest of the part comes last, with None for its key.
    """
    try:
        if catalog.counts is None:
            reading = catalog.scan(part, 0)
        elif rows := range(catalog.counts[part]) if rows is None else rows:
            reading = catalog.read(part, np.arange(rows.start, rows.stop))
        else:
            return
        with closing(reading):
            for run in reading:
                yield from zip(run.keys.tolist() if isinstance(run.keys, np.ndarray) else run.keys, run.values)
    except DataError as error:
        yield None, error
