"""Find and read the index.json of MDS datasets."""

from __future__ import annotations

import glob
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any

import msgspec

from shardline.sources.codecs.text import parse_json
from shardline.sources.errors import DataError, NotFoundError, UsageError
from shardline.sources.formats.files import impostor
from shardline.sources.storage import Storage, Urls, redact
from shardline.sources.storage.patterns import split_patterns
from shardline.sources.storage.urls import basename, is_command, join, sibling

COMPRESSIONS = ("zstd", "gz", "bz2", "br", "snappy")
SUFFIXES = (".mds", *(f".mds.{kind}" for kind in COMPRESSIONS))
_INDEX, _VERSION, _THREADS = "index.json", 2, 16

Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)]


class Stored(msgspec.Struct):
    """One form of a shard: plain or compressed. `basename` is its path from the index's folder."""

    basename: str
    bytes: Size
    hashes: dict[str, str] = {}


class Shard(msgspec.Struct):
    """An entry of an index."""

    samples: Size
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[Size | None]
    raw_data: Stored
    zip_data: Stored | None = None
    compression: str | None = None

    @property
    def forms(self) -> list[Stored]:
        """The plain form, and then the compressed one if there is one."""
        return [self.raw_data, self.zip_data] if self.zip_data else [self.raw_data]


def list_shards(storage: Storage, urls: Urls) -> tuple[list[str], list[tuple[str, Shard]]]:
    """The indexes and single shards that `urls` names, and all their shards, each with the URL of its index."""
    found = [
        each for pattern in split_patterns(urls, storage.limits) for url in pattern for each in _files(storage, url)
    ]
    if not found:
        raise UsageError("The list of URLs is empty. Pass the folder of an MDS dataset, or a list of them.")
    homes = [sibling(url, _INDEX) if basename(url).endswith(SUFFIXES) else url for url in found]
    distinct = list(dict.fromkeys(homes))
    if len(distinct) == 1 or all(map(storage.is_local, distinct)):
        indexes = {url: _read(storage, url) for url in distinct}
    else:
        with ThreadPoolExecutor(_THREADS, "shardline-list") as pool:
            indexes = dict(zip(distinct, pool.map(partial(_read, storage), distinct)))
    named = {
        (home, form.basename): shard
        for home in ([] if found == homes else distinct)
        for shard in indexes[home]
        for form in shard.forms
    }
    shards: list[tuple[str, Shard]] = []
    askers: dict[str, str] = {}
    for url, home in zip(found, homes):
        if url != home and (home, basename(url)) not in named:
            raise DataError(f"{redact(home)} does not list {basename(url)}. Pass the folder of the index that does.")
        for shard in indexes[home] if url == home else [named[home, basename(url)]]:
            if (first := askers.setdefault(sibling(home, shard.raw_data.basename), url)) != url:
                raise UsageError(
                    f"{redact(first)} and {redact(url)} both give the shard {shard.raw_data.basename}, whose samples "
                    "would come twice. Pass only one of them."
                )
            shards.append((home, shard))
    if not shards:
        raise DataError(f"{redact(homes[0])} lists no shards. Did the writer get any samples?")
    return found, shards


def _files(storage: Storage, url: str) -> list[str]:
    """A folder stands for its index, so that a server need not list folders."""
    if is_command(url):
        raise UsageError(f"An MDS dataset is a folder, and cannot come from {redact(url)!r}. Pass the folder's URL.")
    if not basename(url).endswith((".json", *SUFFIXES)):
        url = join(url, _INDEX)
    return storage.expand(url, (".json", *SUFFIXES)) if glob.has_magic(url) else [url]


def _read(storage: Storage, url: str) -> list[Shard]:
    name = redact(url)
    try:
        data = storage.read(url)
    except NotFoundError:
        raise NotFoundError(
            f"There is no {name}. Pass the folder that MDSWriter wrote, once it has finished. "
            "For datasets in subfolders, end the URL with /*/index.json."
        ) from None
    if problem := impostor(data[:512]):
        raise DataError(f"{name} is {problem}")
    try:
        index = parse_json(data)
    except DataError as error:
        raise DataError(f"{name}: {error} Copy it again.") from None
    if not isinstance(index, dict) or not isinstance(index.get("shards"), list):
        raise DataError(f'{name} has no list of "shards", so it is not the index of an MDS dataset. Check the URL.')
    _check_version(name, index)
    return [_shard(f"{name}, shard {number}", entry) for number, entry in enumerate(index["shards"])]


def _check_version(where: str, entry: dict[str, Any]) -> None:
    if (version := entry.get("version")) != _VERSION:
        raise DataError(f"{where} has version {version!r}, and only {_VERSION} is read. Write the dataset again.")


def _shard(where: str, entry: Any) -> Shard:
    if isinstance(entry, dict):
        if (kind := entry.get("format")) != "mds":
            reader = {"json": "sl.jsonl", "csv": "sl.csv", "tsv": "sl.csv", "xsv": "sl.csv"}.get(str(kind))
            other = f", or read its data files with {reader}" if reader else ""
            raise DataError(f"{where} has the format {kind!r}, not 'mds'. Write it again with MDSWriter{other}.")
        _check_version(where, entry)
    try:
        shard = msgspec.convert(entry, Shard)
    except msgspec.ValidationError as error:
        raise DataError(f"{where} is damaged: {error}. Copy the index again.") from None
    names = shard.column_names
    if not len(set(names)) == len(names) == len(shard.column_encodings) == len(shard.column_sizes):
        raise DataError(f"{where} has columns whose names, encodings and sizes do not pair up. Copy the index again.")
    if shard.raw_data.bytes < 4 * shard.samples + 8:
        raise DataError(f"{where} has too few bytes for {shard.samples:,} samples. Copy the index again.")
    if shard.raw_data.bytes >= 1 << 32:
        raise DataError(
            f"{where} has {shard.raw_data.bytes:,} bytes, and the offsets of MDS overflow at 4 GiB. "
            "Write it again with a smaller size_limit."
        )
    if shard.zip_data and str(shard.compression).partition(":")[0] not in COMPRESSIONS:
        raise DataError(
            f"{where} has the unknown compression {shard.compression!r}. Use one of {', '.join(COMPRESSIONS)}."
        )
    for path in (form.basename for form in shard.forms):
        if {"", ".."} & set(path.split("/")) or "::" in path or "\0" in path:
            raise DataError(
                f"{where} names {redact(path)!r}, which is no file within the index's folder. "
                "Pass the folders that hold the shards, each with its own index."
            )
    return shard
