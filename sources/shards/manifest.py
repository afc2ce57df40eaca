"""One file that lists a folder's indexed shards. docs/indexing.md gives the format."""

from __future__ import annotations

import copy
import struct
import warnings
import zlib
from collections.abc import Iterable
from functools import partial

from shardline.sources.errors import NotFoundError, ReadError, ShardlineWarning, StaleIndexError, UsageError
from shardline.sources.shards import sidecar
from shardline.sources.shards.background import concurrently
from shardline.sources.shards.folders import SUFFIXES
from shardline.sources.shards.sidecar import REINDEX, Entry
from shardline.sources.storage import Storage, basename, join, redact
from shardline.sources.storage.patterns import natural

NAME = "shardline.manifest"
VERSION = 1

_MAGIC = b"SHLMANIF"
_HEADER = struct.Struct("<8sII")
_RECORD = struct.Struct("<QQIIQ")
_MAX_NAME = 1024
_MAX_INFLATED = 1 << 30
_ROUNDS, _ATTEMPTS = 50, 8


def encode(entries: Iterable[Entry]) -> bytes:
    """A manifest of `entries`, in the order in which their folder is listed."""
    ordered = sorted(entries, key=lambda entry: natural(entry.name))
    records = b"".join(_RECORD.pack(*entry[1:]) for entry in ordered)
    names = "".join(entry.name + "\0" for entry in ordered).encode("utf-8", "surrogateescape")
    body = _HEADER.pack(_MAGIC, VERSION, len(ordered)) + zlib.compress(records + names)
    return body + zlib.crc32(body).to_bytes(4, "little")


def decode(data: bytes, where: str) -> dict[str, Entry]:
    """The entries of a manifest by name, in its order."""
    damaged = StaleIndexError(f"{where} is damaged, or is not a shardline manifest. {REINDEX}")
    sealed = data[-4:] == zlib.crc32(data[:-4]).to_bytes(4, "little")
    if len(data) < _HEADER.size + 4 or not data.startswith(_MAGIC) or not sealed:
        raise damaged
    _, version, count = _HEADER.unpack_from(data)
    if version != VERSION:
        raise _NewerFormat(f"{where} has format version {version}. Upgrade shardline, or pass index=False.")
    inflater = zlib.decompressobj()
    try:
        body = inflater.decompress(data[_HEADER.size : -4], min(_MAX_INFLATED, 1 + count * 2 * _MAX_NAME))
    except zlib.error:
        raise damaged from None
    text = body[count * _RECORD.size :].decode("utf-8", "surrogateescape")
    names = text.split("\0")[:-1]
    # A name stays inside the manifest's folder: it cannot point at another path or host.
    if not inflater.eof or len(names) != count or "/" in text:
        raise damaged
    records = _RECORD.iter_unpack(body[: count * _RECORD.size])
    entries = {name: Entry(name, *record) for name, record in zip(names, records)}
    if len(entries) != count or entries.keys() & {"", ".", ".."} or not all(map(plausible, entries.values())):
        raise damaged
    return entries


class _NewerFormat(StaleIndexError):
    """Unlike a damaged manifest, this one must not be replaced."""


def plausible(entry: Entry) -> bool:
    """Whether the shard has room for its samples. The planner allocates by these counts."""
    room = entry.size << 12 if entry.flags & sidecar.COMPRESSED else entry.size >> 9
    return entry.samples <= room and entry.size < 1 << 50


def read_if_present(storage: Storage, url: str, stop: int | None = None) -> bytes | None:
    """The bytes at `url`, or None only if it is not found: a guess would make one rank plan differently."""
    try:
        return storage.read(url, 0, stop)
    except NotFoundError:
        return None
    except ReadError as error:
        raise ReadError(
            f"Cannot tell whether the shards have an index: {error} "
            "(if they have none, or the server refuses files that are missing, pass index=False)"
        ) from None


def load(storage: Storage, folder: str) -> dict[str, Entry] | None:
    """The entries of the folder's manifest, if it has one."""
    url = join(folder, NAME)
    data = read_if_present(storage, url)
    return None if data is None else decode(data, redact(url))


def sidecar_url(folder: str, name: str) -> str:
    """Where the sidecar of the shard `name` lies, in a folder of indexes."""
    return join(folder, name + sidecar.SUFFIX)


def load_entry(storage: Storage, folder: str, name: str) -> Entry | None:
    """A shard's entry as its sidecar gives it, if it has one."""
    url = sidecar_url(folder, name)
    data = read_if_present(storage, url, sidecar.HEADER_BYTES)
    if data is None:
        return None
    entry = sidecar.parse_header(data, name, redact(url))
    if not plausible(entry):
        raise StaleIndexError(f"{redact(url)} counts more samples than its shard can hold. {REINDEX}")
    return entry


def unindexed(name: str) -> Entry:
    """The entry of a shard without a sidecar. A reader that cannot list the folder must still hear of it."""
    return Entry(name, 0, 0, sidecar.UNINDEXED, 0, 0)


def update_manifest(storage: Storage, folder: str, entries: Iterable[Entry] = (), *, shards: str | None = None) -> None:
    """Make the manifest in `folder` agree with the shards and sidecars that exist, and with `entries`.

    Any number of processes may do this at once, with no lock. Each one writes, then lists the folder and
    reads the manifest again until the two agree, so the last to write repairs whatever it overwrote.

    Args:
        storage: Reaches the folder.
        folder: Holds the sidecars.
        entries: Those of the shards that the caller has just written or indexed.
        shards: The folder that holds the shards, if it is another one.
    """
    mine = {entry.name: entry for entry in entries}
    for attempt in range(_ROUNDS):
        stored = _load_unless_damaged(storage, folder)  # before the listing, which must be the newer
        held = {**(stored or {}), **mine}
        names, indexed = _inventory(storage, folder, shards, set(held))
        # An entry that still differs after one write may be another writer's, and newer: ask its sidecar.
        disputed = {name for name in mine if attempt and (stored or {}).get(name, mine[name]) != mine[name]}
        asked = [name for name in indexed if held.get(name) in (None, unindexed(name)) or name in disputed]
        for name, entry in zip(asked, concurrently(partial(_entry_if_sound, storage, folder), asked)):
            held[name] = mine[name] = entry
        wanted = {name: held[name] if name in indexed else unindexed(name) for name in names}
        if wanted == stored or not (wanted or storage.exists(join(folder, NAME))):
            return
        with storage.create(join(folder, NAME), overwrite=True) as file:
            file.write(encode(wanted.values()))
    warnings.warn(
        f"Other writers keep changing {redact(folder)}, so its manifest may lag behind. The last one to "
        "close completes it, and so does: shardline index URLS",
        ShardlineWarning,
        stacklevel=2,
    )


def _entry_if_sound(storage: Storage, folder: str, name: str) -> Entry:
    try:
        with _current(storage) as view:
            return load_entry(view, folder, name) or unindexed(name)
    except StaleIndexError:  # reported to whoever opens that shard
        return unindexed(name)


def _load_unless_damaged(storage: Storage, folder: str) -> dict[str, Entry] | None:
    failures = 0
    while True:
        try:
            with _current(storage) as view:
                return load(view, folder)
        except _NewerFormat:
            raise
        except StaleIndexError:
            return None
        except ReadError:  # another writer may have replaced it in the middle of the read
            if (failures := failures + 1) == _ATTEMPTS:
                raise


def _current(storage: Storage) -> Storage:
    """A storage that sees files as they are now. `storage` holds to the version that it saw first."""
    view = copy.copy(storage)
    view.cache = None
    return view


def names_in(storage: Storage, folder: str) -> set[str]:
    """The names of what lies in a folder, which need not exist."""
    try:
        return {basename(url) for url in storage.listdir(folder)}
    except NotFoundError:
        return set()


def _inventory(storage: Storage, folder: str, shards: str | None, heard_of: set[str]) -> tuple[set[str], set[str]]:
    """The names of the shards that exist, and of those among them that have a sidecar."""
    listed = names_in(storage, folder)
    indexed = {name.removesuffix(sidecar.SUFFIX) for name in listed if name.endswith(sidecar.SUFFIX)}
    if shards is not None and shards != folder:
        try:
            listed = {basename(url) for url in storage.listdir(shards)}
        except (ReadError, UsageError):  # HTTP, or a bucket that may be read but not listed
            return indexed | heard_of, indexed
    others = {name for name in listed if name.lower().endswith(SUFFIXES) and not name.startswith(".")}
    return others | (indexed & listed), indexed & listed
