"""TFRecord files, and the `tf.train.Example` and `SequenceExample` messages in them."""

from __future__ import annotations

import os
import re
import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from shardline.sources.arguments import check_index
from shardline.sources.catalog import Catalog, Known, Reading, Run
from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.sources.formats import _tfrecord
from shardline.sources.formats.base import Format
from shardline.sources.formats.content import CHUNK_BYTES, ScannedCatalog, peek
from shardline.sources.formats.files import File, list_files, with_compressed
from shardline.sources.formats.offsets import with_index
from shardline.sources.formats.records import Framed
from shardline.sources.formats.searching import each_named
from shardline.sources.hashing import digest
from shardline.sources.storage import ByteStream, Storage, Urls
from shardline.sources.storage.patterns import natural
from shardline.sources.storage.urls import join, redact

_ENDINGS = (".tfrecord", ".tfrecords", ".tfrec")
_SUFFIXES = (*with_compressed(*_ENDINGS), *(ending + more for ending in _ENDINGS for more in (".z", ".zz", ".zlib")))
_NUMBERED = re.compile(r"([^.].*)-\d+-of-\d+(\.(gz|z|zz|zlib|zst|zstd|xz|bz2))?")
_HEADER, _FRAME = 12, 16
_RUN_RECORDS, _RUN_BYTES = 64, 1 << 20
_NUMPY = np.empty, np.dtype(np.float32), np.dtype(np.int64)
_FAULTS = {
    "checksum": "does not match its checksum. Copy the file again.",
    "twice": "has one name both in its context and among its feature lists. Read it with raw=True.",
}


@dataclass(frozen=True, kw_only=True)
class TfRecords(Format):
    """The `tf.train.Example`s of TFRecord files, as dicts. Every checksum is verified. It needs no TensorFlow.

    A feature's type never depends on how many values a record has. Numbers are a one-dimensional int64 or float32
    array. Strings are one `bytes`, which `.decode` takes. A feature without a kind is None. A `SequenceExample`
    gives its context, and for each feature list a list with such a value for each step.

    Args:
        urls: As for `sl.shards`. A folder gives its .tfrecord, .tfrecords and .tfrec files, and those named like
            train-00000-of-01024, compressed or not.
        columns: The features to give, in this order. A record that lacks one counts as damaged.
        lists: The string features that are lists of `bytes`, or True for all. Any other must have one value.
        scalars: The features that have one number, to be given as an `int` or a `float`.
        raw: Give each record's bytes, whatever they hold.
        index: As for `sl.records`. Once plain files are indexed, there is a `len()`, and they are shuffled in blocks.
        options: As for `sl.lines`.

    >>> import pathlib
    >>> record = "1200000000000000241f64250a100a0e0a056c6162656c12051a030a0107368c84b9"
    >>> _ = pathlib.Path("one.tfrecord").write_bytes(bytes.fromhex(record))
    >>> list(sl.tfrecords("one.tfrecord", scalars=["label"]))
    [{'label': 7}]
    """

    columns: Sequence[str] | None = None
    lists: Sequence[str] | bool = ()
    scalars: Sequence[str] = ()
    raw: bool = False
    index: bool | str | os.PathLike[str] = True

    suffixes = _SUFFIXES

    def __post_init__(self) -> None:
        check_index(self.index)
        for option in ("columns", "lists", "scalars"):
            given = getattr(self, option)
            if (option == "columns" and given is None) or (option == "lists" and given is True):
                continue
            names = [given] if isinstance(given, str) else () if option == "lists" and given is False else given
            if not hasattr(names, "__iter__") or not all(isinstance(name, str) for name in names):
                raise UsageError(f"{option} must be a list of features' names, not {given!r}.")
            object.__setattr__(self, option, tuple(dict.fromkeys(names)))
        if self.columns == ():
            raise UsageError("columns is empty. Name at least one feature, or pass None for all.")
        if self.raw and (self.columns or self.lists or self.scalars):
            raise UsageError("raw=True gives bytes, which have no features. Leave out columns, lists and scalars.")
        if not isinstance(self.lists, bool) and (both := set(self.lists) & set(self.scalars)):
            raise UsageError(f"{min(both)!r} is in both lists and scalars. Leave it out of one.")

    def open(self, storage: Storage, urls: Urls, known: Known | None) -> Catalog:
        files = list_files(storage, _find(storage, urls), None, _inspect)
        return with_index(_TfRecords(storage, files, self), self.index, known)


def _check_numbers(urls: list[str], wants_all: bool) -> None:
    """Shards that are named `train-00000-of-00003` say how many there should be."""
    sets: dict[str, list[tuple[int, int]]] = {}
    for url in dict.fromkeys(urls):
        if match := re.fullmatch(r"(.*)-(\d+)-of-(\d+)(\.[\w.]+)?", redact(url)):
            sets.setdefault(match[1], []).append((int(match[2]), int(match[3])))
    for stem, shards in sets.items():
        totals = sorted({total for _, total in shards})
        if len(totals) > 1 or len(set(shards)) < len(shards):
            raise UsageError(
                f"{stem}-* has shards of several runs, or some twice, so records would repeat. Name one set, as in "
                f"{stem}-*-of-{totals[-1]:05d}, or delete the others."
            )
        if wants_all and len(shards) < totals[0]:
            message = f"Only {len(shards):,} of the {totals[0]:,} shards {stem}-* are read. Are the others missing?"
            warnings.warn(message, ShardlineWarning, stacklevel=2)


def _find(storage: Storage, urls: Urls) -> list[str]:
    """TensorFlow numbers its shards at the end of the name, where no suffix tells them."""
    found = []
    for named in each_named(storage, urls, _SUFFIXES):
        numbered = {name: match[1] for name in named.names if (match := _NUMBERED.fullmatch(name))}
        if len(sets := sorted(set(numbered.values()))) > 1:
            raise UsageError(
                f"{redact(named.url)} holds several sets of shards, such as {sets[0]} and {sets[1]}, which may be "
                f"different splits. Name those that you want: {redact(join(named.url, sets[0]))}-*"
            )
        files = [*named.files, *(join(named.url, name) for name in numbered)]
        if not files:
            raise named.missing
        found += sorted(files, key=natural) if numbered else files
    # A list, braces or one file's name may be meant to take only some.
    wants_all = isinstance(urls, str | os.PathLike) and not {*"{["} & {*os.fspath(urls)} and found != [os.fspath(urls)]
    _check_numbers(found, wants_all)
    return found


def _inspect(file: File, head: bytes) -> File:
    """A length can look like a compression's magic number, so a sound checksum of it decides."""
    if _tfrecord.length(head) is not None:
        return file._replace(plain=True)
    return file._replace(plain=False) if _is_zlib(head) else file


def _is_zlib(head: bytes) -> bool:
    if len(head) < 2 or head[0] & 0x8F != 8 or (head[0] << 8 | head[1]) % 31 or _tfrecord.length(head) is not None:
        return False
    try:
        zlib.decompressobj().decompress(head, _HEADER)
    except zlib.error:
        return False
    return True


def _inflated(file: File, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """What TensorFlow's ZLIB option wrote: deflate without gzip's wrapper."""
    codec, taken = zlib.decompressobj(), 0
    try:
        for data in chunks:
            taken += len(data)
            while data:
                codec = zlib.decompressobj() if codec.eof else codec
                output = codec.decompress(data, CHUNK_BYTES)
                data = codec.unused_data if codec.eof else codec.unconsumed_tail
                yield output
        yield codec.flush()
        problem = "" if codec.eof else "cut short"
    except zlib.error as error:
        problem = f"damaged ({error})"
    if problem:
        raise DataError(f"{file.name}: the zlib data is {problem}, near byte {taken:,} of the file. Copy it again.")


def _views(file: File, stream: ByteStream, position: int) -> Iterator[Any]:
    """A plain file's chunks, each valid until the next. `Content` would copy them twice, which images feel."""
    view = memoryview(bytearray(2 * CHUNK_BYTES))
    while count := stream.readinto(view):
        file.check_size(stream.size)
        position += count
        yield view[:count]
    file.check_size(position)


class _TfRecords(Framed):
    def __init__(self, storage: Storage, files: Sequence[File], options: TfRecords) -> None:
        lists: frozenset[str] | Literal[True] = options.lists is True or frozenset(options.lists or ())
        form = [options.raw, options.columns, lists is True or sorted(lists), sorted(options.scalars)]
        ScannedCatalog.__init__(self, storage, files, {"format": "tfrecords", "features": digest(form)})
        self._limits, self._columns = storage.limits, options.columns
        self._form = options.raw, options.columns and frozenset(options.columns), lists, frozenset(options.scalars)

    def scan(self, part: int, cursor: int) -> Reading:
        file = self.files[part]
        if not file.plain or not (offset := max(0, cursor - file.first_key)) < (file.size or 0):
            return super().scan(part, cursor)
        stream = self.storage.open(file.url, offset, file.size)
        return Reading(self._runs(file, _views(file, stream, offset), offset), stream.close)

    def _runs(self, file: File, chunks: Iterator[bytes], offset: int) -> Iterator[Run]:
        if not file.plain:
            head, chunks = peek(chunks)
            chunks = filter(None, _inflated(file, chunks)) if _is_zlib(head) else chunks
        yield from super()._runs(file, chunks, offset)

    def _parse(self, file: File, chunks: Iterator[bytes], key: int) -> Iterator[tuple[list[Any], list[int]]]:
        """A chunk holds few images, so those of several make a run."""
        values: list[Any] = []
        edges = [key]
        try:
            for more, their_edges in self._by_chunk(file, chunks, key):
                values += more
                edges += their_edges[1:]
                if len(values) >= _RUN_RECORDS or edges[-1] - edges[0] >= _RUN_BYTES or not file.size:
                    yield values, edges
                    values, edges = [], edges[-1:]
        except DataError:
            yield values, edges
            raise
        yield values, edges

    def _by_chunk(self, file: File, chunks: Iterator[bytes], key: int) -> Iterator[tuple[list[Any], list[int]]]:
        held: list[bytes] = []
        size, needed = 0, _HEADER
        for chunk in chunks:
            size += len(chunk)
            if size < needed:
                held.append(bytes(chunk))
                continue
            data = b"".join([*held, chunk])
            values, edges, faults = _tfrecord.records(data, key, self._limits.member_bytes, *self._form, _NUMPY)
            for number in faults:
                values[number] = self._error(_place(file, edges[number]), values[number])
            if self._columns:
                values = [self._selected(value, self._columns, file, key) for value, key in zip(values, edges)]
            yield values, edges
            rest, key = data[edges[-1] - key :], edges[-1]
            held, size, needed = [rest], len(rest), _HEADER
            if size >= _HEADER:
                needed = _FRAME + self._length(file, key, rest)
                if file.plain and key - file.first_key + needed > (file.size or 0):
                    break
                if needed > self._limits.member_bytes:
                    self._limits.check("member_bytes", needed - _FRAME, _place(file, key))
        if size:
            raise DataError(
                f"{_place(file, key)} needs {needed:,} bytes, which the file does not have. "
                "It is cut short: copy it again, and see that its writer was closed."
            )

    def _length(self, file: File, key: int, header: bytes) -> int:
        if (length := _tfrecord.length(header)) is None:
            cause = "is damaged or is no TFRecord file" if key == file.first_key else "is damaged"
            raise DataError(
                f"{_place(file, key)} has a length that does not match its checksum, so the rest of the file "
                f"cannot be read. The file {cause}: copy it again."
            )
        return length

    def _error(self, place: str, fault: Exception) -> DataError:
        if isinstance(fault, LookupError):
            # Not a DataError, or on_error would skip all the sound records that have several values.
            name, count = fault.args
            remedy = "Take it out of scalars" if name in self._form[3] else f"Pass lists=[{name!r}] or lists=True"
            raise UsageError(f"{place} has {count:,} values of {name!r}, not one. {remedy}, or choose other columns.")
        return DataError(f"{place} {_FAULTS.get(str(fault), 'is not a tf.train.Example. Read it with raw=True.')}")

    def _selected(self, sample: Any, columns: Sequence[str], file: File, key: int) -> Any:
        try:
            return sample if isinstance(sample, DataError) else {name: sample[name] for name in columns}
        except KeyError as error:
            return DataError(f"{_place(file, key)} has no feature {error}. Leave out columns= to see those it has.")


def _place(file: File, key: int) -> str:
    return f"{file.name}, the record at byte {key - file.first_key:,}{'' if file.plain else ' of its content'}"
