"""Write samples into a numbered row of indexed shards."""

from __future__ import annotations

import os
import re
import threading
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardline.sources.arguments import check_maxima
from shardline.sources.errors import ShardlineWarning, UsageError
from shardline.sources.shards.manifest import NAME, names_in, update_manifest
from shardline.sources.shards.shard_file import END_BYTES, Packed, ShardFile, pack, remove_sidecar
from shardline.sources.shards.sidecar import Entry
from shardline.sources.storage import Storage, join, redact, sibling
from shardline.sources.storage.pending import ExistsError
from shardline.sources.storage.urls import split_query

_NUMBER = re.compile(r"%(0\d+)?d|\{0?(?::(0\d+)?d?)?\}|\{(\d+)\.\.(\d*)\}")


class _Pattern(NamedTuple):
    """A URL with a place for a number in its last segment. `width` is None if it has no such place."""

    head: str
    tail: str
    query: str
    width: int | None
    first: int
    last: int | None

    def url(self, number: int) -> str:
        return self.head + ("" if self.width is None else f"{number:0{self.width}d}") + self.tail + self.query

    def numbers(self, names: set[str]) -> list[int]:
        """The numbers of those file names that the pattern gives."""
        stem = self.head.rpartition("/")[2]
        if self.width is None:
            return [0] if stem in names else []
        form = re.compile(f"{re.escape(stem)}([0-9]+){re.escape(self.tail)}")
        digits = [match[1] for name in names if (match := form.fullmatch(name))]
        numbers = [int(text) for text in digits if text == f"{int(text):0{self.width}d}"]
        return sorted(n for n in numbers if n >= self.first and (self.last is None or n <= self.last))


def parse_pattern(pattern: str | os.PathLike[str]) -> _Pattern:
    path, query = split_query(os.fspath(pattern))
    folder, slash, name = path.rpartition("/")
    places = list(_NUMBER.finditer(name))
    rest = _NUMBER.sub("", name)
    if not name or len(places) > 1 or re.search(r"[{}]|%\d*[dis]", rest) or _NUMBER.search(folder):
        raise UsageError(
            f"Cannot number shards by {redact(pattern)}. Put one %06d, {{:06d}} or {{000000..}} in the "
            "file's name, as in data/train-%06d.tar."
        )
    if not places:
        return _Pattern(path, "", query, None, 0, 0)
    place = places[0]
    width = len(place[3]) if place[3] else int(place[1] or place[2] or 1)
    head, tail = folder + slash + name[: place.start()], name[place.end() :]
    return _Pattern(head, tail, query, width, int(place[3] or 0), int(place[4]) if place[4] else None)


def shard_url(pattern: str | os.PathLike[str], number: int) -> str:
    """The URL that `ShardWriter(pattern)` gives the shard that it writes after `number` others."""
    parsed = parse_pattern(pattern)
    if parsed.last is not None and parsed.first + number > parsed.last:
        raise UsageError(f"{redact(pattern)} has no name for shard {number}. Use a pattern such as train-%06d.tar.")
    return parsed.url(parsed.first + number)


class ShardWriter:
    """Writes samples into tar shards, with their index. The same samples give the same bytes.

    A shard gets its name only when it is whole. If the `with` block fails, the open shard is dropped and
    the finished ones stay. Any number of writers may share a folder, each with a pattern of its own.

    Args:
        pattern: A path or fsspec URL with `%06d`, `{:06d}` or `{000000..}` in the file's name. Without a
            number it names a single shard, to which no limit applies. `.gz`, `.tgz`, `.zst`, `.xz` or
            `.bz2` at its end compresses.
        max_count: The most samples in a shard.
        max_bytes: The most bytes in a shard, before compression. A larger sample gets a shard to itself.
        append: Continue after the pattern's highest existing shard.
        overwrite: Replace the pattern's shards. `close` deletes old ones that follow the last new one.
        index: Write a sidecar for each shard, and the folder's manifest.
        checksums: Put a checksum of every field in the sidecars. Readers then verify them.
        storage_options: For fsspec.

    Attributes:
        urls: The shards that are finished, without credentials.
        samples: How many samples `write` has taken.

    Raises:
        FileExistsError: If a shard of the pattern exists, and neither `append` nor `overwrite` is set.

    Examples:
        >>> with sl.ShardWriter("squares/part-%03d.tar", max_count=2) as writer:
        ...     for n in range(3):
        ...         writer.write({"__key__": f"{n:04d}", "cls": n * n})
        >>> writer.urls
        ['squares/part-000.tar', 'squares/part-001.tar']
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        max_count: int | None = 100_000,
        max_bytes: float | None = 1_000_000_000,
        *,
        append: bool = False,
        overwrite: bool = False,
        index: bool = True,
        checksums: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._file: ShardFile | None = None
        self._closed = True
        check_maxima(max_count=max_count, max_bytes=max_bytes)
        if append and overwrite:
            raise UsageError("Pass append=True or overwrite=True, not both.")
        if checksums and not index:
            raise UsageError("Checksums are kept in the index. Leave out index=False or checksums=True.")
        self.urls: list[str] = []
        self.samples = 0
        self._pattern, self._storage = parse_pattern(pattern), Storage(storage_options)
        single = self._pattern.width is None
        self._max_count = max_count if max_count and not single else float("inf")
        self._max_bytes = max_bytes if max_bytes and not single else float("inf")
        self._overwrite, self._index, self._checksums = overwrite, index, checksums
        self._entries: list[Entry] = []
        self._last_key: str | None = None
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._folder = sibling(self._pattern.url(0), "") or "./"
        self._existing = self._pattern.numbers(names_in(self._storage, self._folder))
        if self._existing and not (overwrite or (append and not single)):
            raise ExistsError(
                f"{redact(self._pattern.url(self._existing[0]))} exists. Pass append=True with a numbered "
                "pattern to add shards, overwrite=True to replace them, or another pattern."
            )
        self._number = self._existing[-1] + 1 if append and self._existing else self._pattern.first
        self._closed = False

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a sample: a `__key__` and its fields, each bytes or a value that its extension can encode.

        Raises:
            UsageError: If it would not read back the same. Nothing of it is written, and writing may go on.
        """
        packed = pack(sample)
        if os.getpid() != self._pid:
            raise UsageError("A ShardWriter belongs to one process. Give each its own, with its own pattern.")
        with self._lock:
            if self._closed:
                raise UsageError("This ShardWriter is closed.")
            if packed.key == self._last_key:
                raise UsageError(f"The key {packed.key!r} comes twice in a row. Give each sample its own key.")
            try:
                self._add(packed)
            except BaseException as error:
                if not isinstance(error, UsageError) or isinstance(error, OSError):
                    self._finish(complete=False)  # going on would hide that the open shard is lost
                raise
            self._last_key = packed.key
            self.samples += 1

    def _add(self, sample: Packed) -> None:
        if self._file and self._file.offset + sample.size + END_BYTES > self._max_bytes:
            self._commit()
        if self._file is None:
            if self._pattern.last is not None and self._number > self._pattern.last:
                raise UsageError(f"The pattern ends at shard {self._pattern.last}. Leave its range open: {{000..}}.")
            self._file = ShardFile(
                self._storage,
                self._pattern.url(self._number),
                overwrite=self._overwrite,
                index=self._index,
                checksums=self._checksums,
            )
        self._file.add(sample)
        if self._file.samples >= self._max_count:
            self._commit()

    def _commit(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            self._entries.append(file.commit())
            self.urls.append(redact(file.url))
            self._number += 1

    def close(self) -> None:
        """Finish the last shard and update the manifest. A writer without samples writes no shard."""
        with self._lock:
            self._finish(complete=True)

    def _finish(self, complete: bool) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        try:
            if complete:
                self._commit()
                self._remove_old()
        finally:
            if self._file is not None:
                self._file.discard()
            try:
                if (self._entries and self._index) or self._storage.exists(join(self._folder, NAME)):
                    update_manifest(self._storage, self._folder, self._entries if self._index else ())
            finally:
                self._storage.close()

    def _remove_old(self) -> None:
        """Without this, a shorter dataset would end in the old one's samples."""
        following = self._number
        for number in self._existing if self._overwrite else ():
            # A number that outgrows its width, after a gap, may be another pattern's: "w1%d" and "w11%d".
            if number == following or following < number < 10 ** (self._pattern.width or 0):
                remove_sidecar(self._storage, self._pattern.url(number))
                self._storage.remove(self._pattern.url(number))
                following = number + 1

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        with self._lock:
            self._finish(complete=kind is None)

    def __del__(self) -> None:
        if not getattr(self, "_closed", True) and self.samples and os.getpid() == self._pid:
            warnings.warn(
                f"A ShardWriter was not closed: its last {self._file.samples if self._file else 0} samples "
                "are lost, and the manifest was not updated. Use it in a `with` block, or call close().",
                ShardlineWarning,
                stacklevel=1,
            )
