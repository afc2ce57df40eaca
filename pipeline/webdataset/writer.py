"""Write samples to a tar, or to numbered tars."""

from __future__ import annotations

import importlib
import io
import os
import tarfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from shardline.sources import compression
from shardline.sources.codecs import encode
from shardline.sources.codecs.gzipped import compress
from shardline.sources.errors import UsageError
from shardline.sources.extras import require
from shardline.sources.image.encoding import encode_image
from shardline.sources.shards.headers import header
from shardline.sources.shards.shard_file import END_BYTES, remove_sidecar
from shardline.sources.storage import Storage, redact
from shardline.sources.storage.pending import exists_error
from shardline.webdataset import tenbin
from shardline.webdataset.errors import like_original
from shardline.webdataset.gopen import gopen
from shardline.webdataset.utils import cbor

Sample = dict[str, Any]
_COMPRESSIONS = {True: "gzip", "gz": "gzip", "bz2": "bzip2", "xz": "xz"}


def imageencoder(image: Any, format: str = "PNG") -> bytes:
    """Encode a PIL image, or an array of `uint8` or of floats from 0 to 1. JPEG has quality 100."""
    if isinstance(image, np.ndarray) and image.dtype.kind == "f":
        if not (image.min() > -0.001 and image.max() < 1.001):
            raise UsageError(f"An image of floats lies in 0 to 1, not in {image.min()} to {image.max()}.")
        image = (image.clip(0, 1) * 255.0).astype(np.uint8)
    if format.lower() not in ("jpg", "jpeg", "img", "image"):
        return encode_image(image, format)
    picture = require("PIL.Image", "image").fromarray(image) if isinstance(image, np.ndarray) else image
    picture.save(file := io.BytesIO(), "JPEG", quality=100)
    return file.getvalue()


def torch_dumps(data: Any) -> bytes:
    """The bytes of `torch.save`, for any object."""
    importlib.import_module("torch").save(data, file := io.BytesIO())
    return file.getvalue()


def numpy_dumps(data: Any) -> bytes:
    """The bytes of an npy file."""
    return encode("npy", data)


def numpy_npz_dumps(data: Mapping[str, Any]) -> bytes:
    """The bytes of an npz file."""
    return encode("npz", data)


def tenbin_dumps(x: Any) -> bytes:
    """The bytes of a `.ten` file, for an array or a list of them."""
    return tenbin.encode_buffer(x if isinstance(x, list) else [x])


def cbor_dumps(x: Any) -> Any:
    """The bytes of a CBOR value."""
    return cbor().dumps(x)


def mp_dumps(x: Any) -> bytes:
    """The bytes of a msgpack value."""
    return encode("mp", x)


def bytestr(data: Any) -> bytes:
    """Bytes as they are, and anything else as its text."""
    return data if isinstance(data, bytes) else str(data).encode()


_OWN_ENCODERS = {
    **dict.fromkeys(("txt", "text", "transcript", "html", "htm"), partial(encode, "txt")),
    **{name: partial(encode, name) for name in ("json", "jsn", "mp", "msg", "msgpack", "npy", "npz", "pyd", "pickle")},
}


def make_handlers() -> dict[str, Callable[[Any], bytes]]:
    """A new dict of encoders by extension. Shardline's own take the extensions that it lacks."""
    images = ("jpg", "jpeg", "png", "pbm", "pgm", "ppm", "tif", "tiff")
    return {
        **_OWN_ENCODERS,
        **{name: partial(imageencoder, format=name) for name in images},
        **dict.fromkeys(("img", "image"), partial(imageencoder, format="jpg")),
        **dict.fromkeys(("ten", "tenbin", "tb"), tenbin_dumps),
        **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), bytestr),
        "pth": torch_dumps,
        "cbor": cbor_dumps,
    }


default_handlers = make_handlers()
"""The encoders that writers use. Add or replace entries as you like."""


def add_handlers(d: dict[str, Any], keys: str | Iterable[str], value: Callable[[Any], bytes]) -> None:
    """Make `value` the encoder of each of the extensions, which a string separates by spaces."""
    d.update(dict.fromkeys(keys.split() if isinstance(keys, str) else keys, value))


def encode_based_on_extension1(data: Any, tname: str, handlers: Mapping[str, Any]) -> Any:
    """The bytes of the field `tname`. If the name starts with "_", `data` is returned as it is."""
    if tname.startswith("_"):
        return data
    plain = tname.removesuffix(".gz")
    extension = plain.rpartition(".")[2].lower()
    handler = handlers.get(extension)
    if isinstance(data, str):
        data = data.encode()
    elif handler and handler is not _OWN_ENCODERS.get(extension) and not isinstance(data, bytes):
        data = handler(data)
    try:
        data = encode(plain, data)  # shardline's own encoders run here, where an error can name the field
    except UsageError as error:
        raise like_original(error, ValueError, TypeError) from error.__cause__
    return data if plain == tname else compress(data)


def encode_based_on_extension(sample: Sample, handlers: Mapping[str, Any]) -> Sample:
    """The sample with bytes in every field whose name does not start with "_"."""
    return {name: encode_based_on_extension1(value, name, handlers) for name, value in sample.items()}


def make_encoder(spec: Any) -> Callable[[Sample], Sample]:
    """The function for `encoder=`: True, False, a dict of encoders by extension, or a function of a sample."""
    if spec is True or isinstance(spec, dict):
        return partial(encode_based_on_extension, handlers=default_handlers if spec is True else spec)
    if spec and not callable(spec):
        raise UsageError(f"encoder is True, False, a dict or a function, not {spec!r}.")
    return spec or dict


def _compression(fileobj: Any, compress: bool | str | None) -> str | None:
    if compress is None and isinstance(fileobj, str | os.PathLike):
        return compression.from_suffix(os.fspath(fileobj))
    return _COMPRESSIONS.get(compress, str(compress)) if compress else None


class TarWriter:
    """Writes samples to one tar. The same samples give the same bytes.

    Args:
        fileobj: A URL for `gopen`, or an open file, which is then left open.
        user: With `group`, `mode`, `mtime` and `format`, what the headers say. By default they are shardline's.
        compress: True, "gz", "bz2" or "xz". By default the name's ending decides.
        encoder: See `make_encoder`.
        keep_meta: Also write the fields whose names start with "_".
    """

    def __init__(
        self,
        fileobj: Any,
        user: str | None = None,
        group: str | None = None,
        mode: int | None = None,
        compress: bool | str | None = None,
        encoder: Any = True,
        keep_meta: bool = False,
        mtime: float | None = None,
        format: int | str | None = None,
    ) -> None:
        self.encoder, self.keep_meta = make_encoder(encoder), keep_meta
        self._owned = isinstance(fileobj, str | os.PathLike)
        kind = _compression(fileobj, compress)
        self._compressor = compression.compressor(kind) if kind else None
        given = {"uname": user, "gname": group, "mode": mode, "mtime": mtime}
        self._attributes = {name: value for name, value in given.items() if value is not None}
        self._format: Any = getattr(tarfile, format) if isinstance(format, str) else format
        self._last_key, self._closed = "", False
        self.stream = gopen(fileobj, "wb") if self._owned else fileobj
        if self._owned and os.path.isfile(fileobj):  # an index of the file that was here would now mislead
            with Storage() as storage:
                remove_sidecar(storage, os.fspath(fileobj))

    @staticmethod
    def tarmode(fileobj: Any, compress: bool | str | None = None) -> str:
        """The mode in which `tarfile.open` would compress as this class does, such as "w|gz"."""
        kind = _compression(fileobj, compress) or ""
        return "w|" + {"gzip": "gz", "bzip2": "bz2", "zstd": "zst"}.get(kind, kind)

    def _header(self, name: str, size: int) -> bytes:
        if not self._attributes and self._format is None:
            return header(name.encode("utf-8", "surrogateescape"), size)
        info = tarfile.TarInfo(name)
        for attribute, value in {"size": size, **self._attributes}.items():
            setattr(info, attribute, value)
        return info.tobuf(tarfile.PAX_FORMAT if self._format is None else self._format)

    def _check(self, key: Any) -> None:
        if self._closed:
            raise UsageError("The writer is closed.")
        if not isinstance(key, str) or not (base := key.rpartition("/")[2]):
            raise UsageError(f"A sample needs a str under '__key__', such as '000123', not {key!r:.80}.")
        if "." in base:
            raise UsageError(f"The key {key!r} has a dot, where readers cut it short. Choose another key.")
        if key == self._last_key:
            raise UsageError(f"The key {key!r} comes twice in a row, and readers would merge the two samples.")

    def write(self, obj: Sample) -> int:
        """Write one sample, whole or not at all, and return the size of its fields."""
        sample = self.encoder(obj)
        self._check(sample.get("__key__"))
        key, size, pieces = sample["__key__"], 0, []
        for name in sorted(sample):
            if name == "__key__" or (name.startswith("_") and not self.keep_meta):
                continue
            data = sample[name].encode() if isinstance(sample[name], str) else sample[name]
            if not isinstance(data, bytes | bytearray | memoryview):
                raise UsageError(f"The field {name!r} of {key!r} is a {type(data).__name__}, not bytes.")
            data = bytes(data)
            pieces += [self._header(f"{key}.{name}", len(data)), data, bytes(-len(data) % 512)]
            size += len(data)
        if not pieces:
            raise UsageError(f"The sample {key!r} has no fields, and would vanish from a tar. Give it one.")
        self._put(b"".join(pieces))
        self._last_key = key
        return size

    def _put(self, data: bytes) -> None:
        self.stream.write(self._compressor.compress(data) if self._compressor else data)

    def close(self) -> None:
        """End the tar."""
        if self._closed:
            return
        self._closed = True
        try:
            self._put(bytes(END_BYTES))
            if self._compressor:
                self.stream.write(self._compressor.flush())
        finally:
            if self._owned:
                self.stream.close()

    def __enter__(self) -> TarWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ShardWriter:
    """Writes samples to the tars `pattern % number`, each up to `maxcount` samples or `maxsize` bytes of fields.

    `post` is called with each finished name, and `opener` turns a name into a file. A local shard that
    exists is refused unless `overwrite`. Other keywords go to `TarWriter`.
    """

    def __init__(
        self,
        pattern: str,
        maxcount: int = 100_000,
        maxsize: float = 3e9,
        post: Callable[[str], Any] | None = None,
        start_shard: int = 0,
        verbose: int = 1,
        opener: Callable[[str], Any] | None = None,
        *,
        overwrite: bool = False,
        **kw: Any,
    ) -> None:
        self.pattern, self.maxcount, self.maxsize, self.post = os.fspath(pattern), maxcount, maxsize, post
        self.shard, self.verbose, self.opener, self.overwrite, self.kw = start_shard, verbose, opener, overwrite, kw
        self.tarstream: TarWriter | None = None
        self.fname, self.total, self.count, self.size = "", 0, 0, 0
        self.next_stream()

    def next_stream(self) -> TarWriter:
        """Finish the open shard, and begin the next."""
        self.finish()
        self.fname = self.pattern % self.shard
        if not self.overwrite and os.path.isfile(self.fname) and os.path.getsize(self.fname):
            raise exists_error(self.fname)
        if self.verbose:
            print(f"# writing {redact(self.fname)}, after {self.total} samples")
        self.tarstream = TarWriter(self.opener(self.fname) if self.opener else self.fname, **self.kw)
        self.shard, self.count, self.size = self.shard + 1, 0, 0
        return self.tarstream

    def write(self, obj: Sample) -> None:
        """Write one sample."""
        writer = self.tarstream
        if writer is None or self.count >= self.maxcount or self.size >= self.maxsize:
            writer = self.next_stream()
        self.size += writer.write(obj)
        self.count, self.total = self.count + 1, self.total + 1

    def finish(self) -> None:
        """Finish the open shard."""
        writer, self.tarstream = self.tarstream, None
        if writer is not None:
            writer.close()
            if self.opener:
                writer.stream.close()
            if self.post:
                self.post(self.fname)

    close = finish

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
