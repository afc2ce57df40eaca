"""Write one shard and its sidecar."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from shardline.sources import compression
from shardline.sources.codecs import encode
from shardline.sources.errors import NotFoundError, UsageError
from shardline.sources.shards import sidecar
from shardline.sources.shards.headers import header
from shardline.sources.shards.sidecar import Entry
from shardline.sources.storage import Storage, basename, redact, with_suffix
from shardline.sources.tar import split_name

END_BYTES = 1024
_ZEROS = bytes(END_BYTES)
_FLUSH_BYTES = 1 << 20
_PLAIN_KEY = re.compile(r"(?:[A-Za-z0-9][\w-]*/)*[A-Za-z0-9][\w-]*", re.ASCII)


class Packed(NamedTuple):
    """A sample that is ready to write: a (field, header, data) for each member, and its size in the tar."""

    key: str
    members: list[tuple[str, bytes, bytes]]
    size: int


def pack(sample: Mapping[str, Any]) -> Packed:
    """Encode a sample. `UsageError` if it would not read back as it is."""
    if not isinstance(sample, Mapping):
        raise UsageError(f"A sample is a dict with '__key__' and fields, not {type(sample).__name__}.")
    key = sample.get("__key__")
    if not isinstance(key, str):
        raise UsageError(f"A sample needs a str under '__key__', such as '000123', not {key!r:.80}.")
    if not _PLAIN_KEY.fullmatch(key) and (fault := _key_fault(key)):
        raise UsageError(f"The key {key!r} {fault}. Choose another key.")
    stem, members, size = key.encode("utf-8", "surrogateescape"), [], 0
    for field, value in sample.items():
        try:
            suffix = _suffix(field)
            if suffix is None:
                continue
            data = encode(field, value)
        except UsageError as error:
            raise UsageError(f"Cannot write the sample {key!r}. {error}") from error.__cause__
        head = header(stem + suffix, len(data))
        members.append((field, head, data))
        size += len(head) + len(data) + -len(data) % 512
    if not members:
        raise UsageError(f"The sample {key!r} has no fields, and would vanish from a tar. Give it one.")
    return Packed(key, members, size)


def _text_fault(text: str) -> str | None:
    try:
        survives = text.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape") == text
    except UnicodeError:
        survives = False
    if not survives:
        return "cannot be written as UTF-8"
    return "holds a NUL or a line break" if "\0" in text or "\n" in text else None


def _key_fault(key: str) -> str | None:
    *folders, name = key.split("/")
    if not name or {"", ".", ".."} & set(folders):
        return "is empty, or is not a plain relative path"
    if "." in name:
        return "has a dot in its base name, where readers cut a member's name into key and field"
    if fault := _text_fault(key):
        return fault
    if split_name(key + ".bin") != (key, "bin") or re.match(r"__[^/]*__/", key):
        return "names a file that readers skip or rename"
    return None


@lru_cache(maxsize=1024)
def _suffix(field: object) -> bytes | None:
    """What follows the key in a member's name, or None for `__key__`, `__url__` and their like."""
    if not isinstance(field, str):
        raise UsageError(f"A field's name is a str, not {field!r:.80}.")
    if len(field) > 4 and field.startswith("__") and field.endswith("__"):
        return None
    if field != field.lower():
        raise UsageError(f"The field {field!r} would read back as {field.lower()!r}. Name it in lower case.")
    if not field or _text_fault(field) or split_name("key." + field) != ("key", field):
        raise UsageError(f"The field {field!r} cannot end a file's name. Choose one such as 'jpg'.")
    return b"." + field.encode("utf-8", "surrogateescape")


class ShardFile:
    """A shard that is being written. Nothing has its name before `commit`."""

    def __init__(self, storage: Storage, url: str, *, overwrite: bool, index: bool, checksums: bool) -> None:
        self.url = url
        self.samples = 0
        self.offset = 0  # in the uncompressed tar
        self._storage, self._index, self._checksums, self._overwrite = storage, index, checksums, overwrite
        kind = compression.from_suffix(basename(url))
        self._compressor = compression.compressor(kind) if kind else None
        self._file = storage.create(url, overwrite=overwrite)
        self._builder = sidecar.Builder()
        self._keys: set[str] = set()
        self._pieces: list[bytes] = []
        self._flushed = self._stored = 0

    def add(self, sample: Packed) -> None:
        if sample.key in self._keys:
            raise UsageError(
                f"The key {sample.key!r} is already in {redact(self.url)}. Readers would merge the two "
                "samples or take them for an unsorted archive. Give each sample its own key."
            )
        self._keys.add(sample.key)
        offset, members = self.offset, []
        for field, head, data in sample.members:
            size = len(data)
            offset += len(head)
            members.append((field, offset, size, zlib.crc32(data) if self._checksums else 0))
            offset += size + -size % 512
            self._pieces += head, data, _ZEROS[: -size % 512]
        if self._index:
            self._builder.add(sample.key, self.offset, offset, members)
        self.offset = offset
        self.samples += 1
        if offset - self._flushed >= _FLUSH_BYTES:
            self._flush()

    def _flush(self) -> None:
        data, self._pieces, self._flushed = b"".join(self._pieces), [], self.offset
        try:
            self._stored += self._file.write(self._compressor.compress(data) if self._compressor else data)
        except BaseException:  # with bytes missing from its middle, it must never be committed
            self.discard()
            raise

    def commit(self) -> Entry:
        """Give the shard its name, then write its sidecar."""
        try:
            self._pieces.append(_ZEROS)
            self._flush()
            if self._compressor:
                self._stored += self._file.write(self._compressor.flush())
            if self._overwrite:  # first, so that a crash leaves no index that describes another shard
                remove_sidecar(self._storage, self.url)
            self._file.commit()
        finally:
            self.discard()
        flags = sidecar.COMPRESSED * bool(self._compressor) | sidecar.CHECKSUMS * self._checksums
        entry, data = self._builder.finish(basename(self.url), self._stored, flags)
        if self._index:
            with self._storage.create(with_suffix(self.url, sidecar.SUFFIX), overwrite=True) as file:
                file.write(data)
        elif not self._overwrite:  # one may be left from a shard that was deleted
            remove_sidecar(self._storage, self.url)
        return entry._replace(samples=self.samples)

    def discard(self) -> None:
        self._file.discard()


def remove_sidecar(storage: Storage, url: str) -> None:
    """Delete the sidecar beside a shard, if there is one."""
    if storage.exists(beside := with_suffix(url, sidecar.SUFFIX)):
        with suppress(NotFoundError):
            storage.remove(beside)


def write_shard(
    storage: Storage,
    url: str,
    samples: Iterable[Mapping[str, Any]],
    *,
    overwrite: bool = False,
    index: bool = True,
    checksums: bool = False,
) -> Entry:
    """Write `samples` as one shard with its sidecar, and return the entry to pass to `update_manifest`.

    The bytes are those that `ShardWriter` gives. After an error, nothing is left under the shard's name.
    """
    file = ShardFile(storage, url, overwrite=overwrite, index=index, checksums=checksums)
    try:
        for sample in samples:
            file.add(pack(sample))
        return file.commit()
    finally:
        file.discard()
