"""gzip, zstd, xz and bzip2 as streams: found by content, read to the trailer, in bounded memory."""

from __future__ import annotations

import bz2
import io
import lzma
import re
import zlib
from collections.abc import Generator, Iterator
from typing import Any, Protocol

from shardline.sources.errors import DataError, LimitError, UsageError
from shardline.sources.extras import require
from shardline.sources.limits import Limits

SUFFIXES = {
    ".gz": "gzip",
    ".tgz": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".tzst": "zstd",
    ".xz": "xz",
    ".txz": "xz",
    ".bz2": "bzip2",
    ".tbz2": "bzip2",
}
HEAD_BYTES = 10  # what `detect` needs

_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # pzstd starts with a skippable frame
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),  # text may well start with "BZh"
}
_UNSUPPORTED = {
    "lz4": re.compile(rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18"),
    "lzma": re.compile(rb"\x5d\0\0..\xff{8}", re.DOTALL),
    "lzip": re.compile(rb"LZIP\x01"),
    "lzop": re.compile(rb"\x89LZO\0"),
    "compress (.Z)": re.compile(rb"\x1f\x9d[\x89-\x90]"),
}
_ZSTD_WINDOWS = 1 << 10, 1 << 31  # the least and the most that the library can be set to
_INPUT_BYTES = 1 << 19  # zlib copies whatever input a call leaves over
_OUTPUT_BYTES = 1 << 20


class Pieces(Protocol):
    """The part of a `ByteStream` that decompression needs."""

    def piece(self) -> memoryview: ...

    def close(self) -> None: ...


class Compressor(Protocol):
    """Write what `compress` returns for each piece, then what `flush` returns."""

    def compress(self, data: bytes, /) -> bytes: ...

    def flush(self) -> bytes: ...


class CompressionError(DataError):
    """Compressed data is cut or damaged. Nothing after that point can be read."""


class _WindowError(CompressionError, LimitError):
    """Compressed data needs more memory than the limit allows."""


def detect(head: bytes) -> str | None:
    """Name the compression of data whose first `HEAD_BYTES` or more are `head`, if it has one."""
    return next((kind for kind, magic in _MAGIC.items() if magic.match(head)), None)


def unsupported(head: bytes) -> str | None:
    """What a file is, and the remedy, if it starts like a compression that is not read."""
    kind = next((kind for kind, magic in _UNSUPPORTED.items() if magic.match(head)), None)
    return kind and f"compressed with {kind}. Recompress it with gzip, zstd, xz or bzip2"


def from_suffix(name: str) -> str | None:
    """Name the compression that a file name asks a writer for. Readers go by content instead."""
    return SUFFIXES.get("." + name.rpartition(".")[2].lower()) if "." in name else None


def compressor(kind: str, level: int | None = None) -> Compressor:
    """Return a streaming compressor whose output holds no time or name: the same input, the same bytes."""
    if kind == "gzip":
        return zlib.compressobj(6 if level is None else level, wbits=31)
    if kind == "xz":
        return lzma.LZMACompressor(preset=level)
    if kind == "bzip2":
        return bz2.BZ2Compressor(9 if level is None else level)
    if kind == "zstd":
        zstd = require("zstandard", "zstd").ZstdCompressor(3 if level is None else level, write_checksum=True)
        packer: Compressor = zstd.compressobj()
        return packer
    raise UsageError(f"Unknown compression {kind!r}. Choose from: {', '.join(_MAGIC)}.")


class Decompressed(io.RawIOBase):
    """The content of `stream`, decompressed if it is compressed. Closing it closes `stream`.

    Nothing is read before the first call. A cut or damaged stream raises `CompressionError`, at the
    latest in place of the end.

    Args:
        stream: The raw bytes, from their start.
        name: The file's name for messages, free of credentials.
        head: Bytes that were already taken from the start of `stream`.
        limits: `zstd_window_bytes` applies.
    """

    def __init__(self, stream: Pieces, name: str, head: bytes = b"", limits: Limits = Limits()) -> None:  # noqa: B008
        self._stream, self._name, self._limits = stream, name, limits
        self._input = _Input(stream, head)
        self._output: Iterator[bytes] | None = None
        self._kind: str | None = None
        self._detected = False
        self._left = memoryview(b"")
        self._failure: CompressionError | None = None

    @property
    def kind(self) -> str | None:
        """The compression that was found, or None for plain bytes."""
        if not self._detected:
            self._kind, self._detected = detect(self._input.peek(HEAD_BYTES)), True
        return self._kind

    def piece(self) -> memoryview:
        """The next bytes, valid until the next call; empty at the end."""
        if self._left:
            left, self._left = self._left, memoryview(b"")
            return left
        kind = self.kind
        if kind is None:
            return self._input.take(1 << 62)
        if self._failure:
            raise self._failure
        if self._output is None:
            self._output = self._zstd_frames() if kind == "zstd" else _members(self._input, kind)
        try:
            return memoryview(next(self._output, b""))
        except _Broken as error:
            self._failure = CompressionError(
                f"{self._name}: the {kind} data is {error}, near byte {self._input.taken:,} of the file. "
                "Copy or download the file again."
            )
            raise self._failure from None
        except CompressionError as error:
            self._failure = error
            raise

    def _zstd_frames(self) -> Iterator[bytes]:
        zstandard = require("zstandard", "zstd")
        framed, (least, most) = _ZstdFraming(self._input), _ZSTD_WINDOWS
        allowed = min(max(self._limits.zstd_window_bytes, least), most)
        codec = zstandard.ZstdDecompressor(max_window_size=allowed)
        reader = codec.stream_reader(framed, _INPUT_BYTES, read_across_frames=True)
        try:
            while output := reader.read(_OUTPUT_BYTES):
                yield output
        except zstandard.ZstdError as error:
            if framed.window > allowed and "too much memory" in str(error):
                higher = f", or pass limits=sl.Limits(zstd_window_bytes={framed.window})" * (framed.window <= most)
                raise _WindowError(
                    f"{self._name}: its zstd window of {framed.window:,} bytes is over the limit "
                    f"zstd_window_bytes={allowed:,}. Compress the data again with a smaller --long{higher}."
                ) from None
            if "Dictionary mismatch" in str(error):
                raise CompressionError(
                    f"{self._name} was compressed with a zstd dictionary. Decompress it with `zstd -d -D DICTIONARY`."
                ) from None
            raise _Broken(f"damaged ({error})") from None
        if not framed.between_frames:
            raise _Broken("cut short")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece, target = self.piece(), memoryview(buffer).cast("B")
        n = min(len(piece), len(target))
        target[:n], self._left = piece[:n], piece[n:]
        return n

    def skip(self, n: int) -> None:
        """Pass over `n` bytes of content, or all that is left."""
        while n > 0 and (piece := self.piece()):
            self._left, n = piece[n:], n - len(piece)

    def close(self) -> None:
        self._output = iter(())
        self._stream.close()
        super().close()


class _Broken(Exception):
    """Says how the data is broken. The caller knows where."""


class _Input:
    """The raw bytes, in portions of the taker's choice."""

    def __init__(self, stream: Pieces, head: bytes) -> None:
        self._stream, self._held = stream, memoryview(head)
        self.taken = 0

    def peek(self, n: int) -> bytes:
        while len(self._held) < n:
            self._held = held = memoryview(bytes(self._held))  # the next piece may overwrite it
            piece = self._stream.piece()
            if not piece:
                break
            self._held = memoryview(b"".join([held, piece])) if held else piece
        return bytes(self._held[:n])

    def take(self, most: int) -> memoryview:
        held = self._held or self._stream.piece()
        part, self._held = held[:most], held[most:]
        self.taken += len(part)
        return part


def _members(source: _Input, kind: str) -> Iterator[bytes]:
    """Decompress one gzip member, xz stream or bzip2 stream after another."""
    data: bytes | memoryview = source.take(_INPUT_BYTES)
    while data:
        codec: Any = (
            zlib.decompressobj(31)
            if kind == "gzip"
            else lzma.LZMADecompressor(lzma.FORMAT_XZ)
            if kind == "xz"
            else bz2.BZ2Decompressor()
        )
        while not codec.eof:
            try:
                output = codec.decompress(data, _OUTPUT_BYTES)
            except (zlib.error, lzma.LZMAError, OSError) as error:
                raise _Broken(f"damaged ({error})") from None
            data = getattr(codec, "unconsumed_tail", b"")  # the other two keep it themselves
            if output:
                yield output
            if not (codec.eof or data or len(output) == _OUTPUT_BYTES):
                data = source.take(_INPUT_BYTES)
                if not data:
                    raise _Broken("cut short")
        data = codec.unused_data.lstrip(b"\0")  # tar and tape drives pad with zeros
        while not data and (more := source.take(_INPUT_BYTES)):
            data = bytes(more).lstrip(b"\0")


class _ZstdFraming:
    """Follows the frames that pass through it.

    zstandard's only reader with bounded output takes the end of its input for the end of a frame.

    Attributes:
        window: The most memory that a frame so far has asked for.
    """

    def __init__(self, source: _Input) -> None:
        self._source, self.window = source, 0
        self._steps = self._follow()
        self._skip, self._need = next(self._steps)
        self._field = b""

    @property
    def between_frames(self) -> bool:
        return self._at_magic and not self._skip and not self._field

    def read(self, size: int) -> bytes:
        while data := bytes(self._source.take(size)):
            if frames := self._without_padding(data):
                return frames
        return b""

    def _without_padding(self, data: bytes) -> bytes:
        at = 0
        while at < len(data):
            skipped = min(self._skip, len(data) - at)
            self._skip, at = self._skip - skipped, at + skipped
            if self.between_frames and data[at : at + 1] == b"\0":  # tar and tape drives pad with zeros
                data = data[:at] + data[at:].lstrip(b"\0")
            part = data[at : at + self._need - len(self._field)]
            self._field, at = self._field + part, at + len(part)
            if len(self._field) == self._need:
                self._skip, self._need = self._steps.send(int.from_bytes(self._field, "little"))
                self._field = b""
        return data

    def _follow(self) -> Generator[tuple[int, int], int, None]:
        """Yield (bytes to pass over, bytes of the next number), and receive that number."""
        skip = 0
        while True:
            self._at_magic = True
            magic = yield skip, 4
            self._at_magic = False
            if magic >> 4 == 0x184D2A5:
                skip = yield 0, 4
                continue
            flags = yield 0, 1
            dictionary_bytes = (0, 1, 2, 4)[flags & 3]
            if flags >> 5 & 1:  # a single segment, whose window is its content's size
                window = (yield dictionary_bytes, 1 << (flags >> 6)) + 256 * (flags >> 6 == 1)
                skip = 0
            else:
                code = yield 0, 1
                window = (8 + (code & 7)) << (7 + (code >> 3))
                skip = dictionary_bytes + (0, 2, 4, 8)[flags >> 6]
            self.window = max(self.window, window)
            block = 0
            while not block & 1:
                block = yield skip, 3
                skip = 1 if block >> 1 & 3 == 1 else block >> 3
            skip += flags & 4  # the checksum
