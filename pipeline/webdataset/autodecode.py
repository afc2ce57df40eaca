"""Decode fields with a chain of functions `(name, bytes)`, of which the first to give a value wins."""

from __future__ import annotations

import gzip
import io
import os
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from shardline.sources.codecs import decoder_for
from shardline.sources.codecs.gzipped import Gzipped
from shardline.sources.errors import DataError, UsageError
from shardline.sources.extras import require
from shardline.sources.image import pillow
from shardline.sources.limits import Limits
from shardline.sources.media.ffmpeg import OPEN_OPTIONS
from shardline.sources.storage import redact
from shardline.webdataset import tenbin
from shardline.webdataset.errors import also, like_original
from shardline.webdataset.utils import cbor, secure

FieldHandler = Callable[[str, Any], Any]
_LIMITS = Limits()


def _names(text: str) -> list[str]:
    return text.split()


IMAGE_EXTENSIONS = _names(
    "apng blp bmp bw cur dcx dds dib fit fits flc fli ftc ftu gbr gif icb icns ico iim im j2c j2k jfif jp2 jpc jpe "
    "jpeg jpf jpg jpx msp pbm pcd pcx pgm png pnm ppm psd pxr ras rgb rgba sgi tga tif tiff vda vst webp xbm xpm"
)
_AUDIO = _names("flac m4a mp3 ogg sox wav wma")
_VIDEO = _names("avi h264 mjpeg mov mp4 mpg ogv webm wmv")

pytorch_weights_only = True
"""Always in force unless pickles are allowed. Setting it has no effect."""

imagespecs = {
    prefix + mode + depth: (kind, "uint8" if depth else "float", mode)
    for prefix, kind in (("", "numpy"), ("torch", "torch"))
    for mode in ("l", "rgb", "rgba")
    for depth in ("8", "")
} | {"pil" + mode: ("pil", None, mode or "rgb") for mode in ("", "l", "rgb", "rgba")}
imagespecs["torch"] = imagespecs["torchrgb"]


def _extension(key: str) -> str:
    return key.rpartition(".")[2]


def pickles_allowed() -> bool:
    """Whether `WDS_ALLOW_PICKLE=1` lets data run code."""
    return os.environ.get("WDS_ALLOW_PICKLE") == "1" and not secure()


def _unsafe(extension: str, data: bytes) -> Any:
    try:
        return _codec(extension, pickles_allowed())(data)
    except (UsageError, DataError) as error:
        remedy = str(error).replace("pass allow_pickle=True to decode()", "set WDS_ALLOW_PICKLE=1")
        if remedy == str(error):
            raise
        raise UsageError(remedy) from error.__cause__  # a handler would skip every sample


@lru_cache
def _codec(extension: str, allow_pickle: bool = False) -> Any:
    return decoder_for(extension, allow_pickle=allow_pickle)


def torch_loads(data: bytes) -> Any:
    """Load what `torch.save` wrote: tensors and plain containers, unless `WDS_ALLOW_PICKLE=1`."""
    return _unsafe("pth", data)


def unpickle_loads(data: bytes) -> Any:
    """Load a pickle if `WDS_ALLOW_PICKLE=1`, and raise otherwise."""
    return _unsafe("pkl", data)


def tenbin_loads(data: bytes) -> Any:
    """The arrays of a `.ten` field."""
    return tenbin.decode_buffer(data)


def _loads(decode: Callable[[bytes, int, Limits], Any], data: bytes) -> Any:
    try:
        return decode(data, 0, _LIMITS)
    except DataError as error:
        raise like_original(error, ValueError) from error.__cause__


def cbor_loads(data: bytes) -> Any:
    """The value of a `.cbor` field."""
    return cbor().loads(data)


decoders: dict[str, Callable[[bytes], Any]] = {
    **{name: partial(_loads, _codec(name).decode) for name in _names("cls cls2 index inx id json jsn mp msg npy npz")},
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),  # a byte order mark stays, as it does there
    **{name: partial(_unsafe, name) for name in ("pkl", "pickle", "pyd", "pth")},
    **dict.fromkeys(("ten", "tb"), tenbin_loads),
    "cbor": cbor_loads,
}
"""The function for each extension that is decoded unasked. Add or replace entries as you like."""

npy_loads, npz_loads, msgpack_loads = (decoders[name] for name in ("npy", "npz", "mp"))


def basichandlers(key: str, data: bytes) -> Any:
    """Decode the extensions in `decoders`."""
    decoder = decoders.get(_extension(key))
    return decoder(data) if decoder else None


def call_extension_handler(key: str, data: bytes, f: Callable[[bytes], Any], extensions: Iterable[str]) -> Any:
    """`f(data)` if the name ends in one of the lower-case extensions, and otherwise None."""
    name = f".{key.lower()}"
    for extension in extensions:
        if name.endswith(f".{extension}"):
            return f(data)
    return None


def handle_extension(extensions: str, f: Callable[[bytes], Any]) -> FieldHandler:
    """Decode with `f` the fields that end in one of the space-separated extensions, such as "jpg seg.png"."""
    return partial(call_extension_handler, f=f, extensions=extensions.lower().split())


def _image(data: bytes) -> Any:
    """Shardline's usual formats, and then Pillow's others but EPS, which is a program."""
    try:
        return pillow.load(data, _LIMITS)[0]
    except pillow.UnknownFormatError as unknown:
        pil = require("PIL.Image", "image")
        pil.init()
        try:
            image = pil.open(io.BytesIO(data), formats=[name for name in pil.ID if name not in ("EPS", "IPTC")])
        except pil.UnidentifiedImageError:
            raise also(unknown, pil.UnidentifiedImageError) from None
        pillow.check_size(image.width, image.height, _LIMITS)
        return image
    except DataError as error:
        raise like_original(error, OSError) from error.__cause__


class ImageHandler:
    """Decodes images to the form that a key of `imagespecs` names. EXIF orientation is not applied."""

    def __init__(self, imagespec: str, extensions: Collection[str] = IMAGE_EXTENSIONS) -> None:
        if imagespec.lower() not in imagespecs:
            raise UsageError(f"{imagespec!r} is no image spec. Choose from: {', '.join(imagespecs)}.")
        self.imagespec, self.extensions = imagespec.lower(), extensions

    def __call__(self, key: str, data: bytes) -> Any:
        if _extension(key).lower() not in self.extensions:
            return None
        kind, element, mode = imagespecs[self.imagespec]
        image = _image(data).convert(mode.upper())
        if kind == "pil":
            return image
        pixels = np.asarray(image)
        if kind == "torch" and pixels.ndim == 3:
            pixels = pixels.transpose(2, 0, 1)
        pixels = pixels.copy() if element == "uint8" else pixels.astype(np.float32, order="C") / 255
        return torch.from_numpy(pixels) if kind == "torch" else pixels


imagehandler = ImageHandler


def torch_audio(key: str, data: bytes) -> Any:
    """Decode a sound to a float tensor of (channels, time) and its sample rate."""
    if _extension(key) not in _AUDIO:
        return None
    samples, rate = _codec("wav")(data)
    return torch.from_numpy(samples), rate


def torch_video(key: str, data: bytes) -> Any:
    """Decode a video to (frames, height, width, 3) of `uint8`, its sound as (channels, time), and their rates."""
    if _extension(key) not in _VIDEO:
        return None
    frames, sound, av = torch.from_numpy(_codec("mp4")(data)), torch.empty(1, 0), require("av", "video")
    with av.open(io.BytesIO(data), container_options=OPEN_OPTIONS, metadata_errors="replace") as file:
        rates = {"video_fps": float(file.streams.video[0].average_rate or 0)}
        if file.streams.audio:
            rates["audio_fps"], planar = file.streams.audio[0].rate, av.AudioResampler("fltp")
            pieces = [piece.to_ndarray() for frame in file.decode(audio=0) for piece in planar.resample(frame)]
            sound = torch.from_numpy(np.concatenate(pieces, axis=1)) if pieces else sound
    return frames, sound, rates


@dataclass
class Continue:
    """A handler's result that hands a new name and new bytes to the handlers after it."""

    key: str
    data: Any


def gzfilter(key: str, data: bytes) -> Continue | None:
    """Decompress a `.gz` field for the handlers that follow."""
    if not key.endswith(".gz"):
        return None
    try:
        return Continue(key.removesuffix(".gz"), Gzipped()(data))
    except DataError as error:
        kind = EOFError if data.startswith(b"\x1f\x8b") else gzip.BadGzipFile
        raise like_original(error, kind, zlib.error) from None


default_pre_handlers: list[FieldHandler] = [gzfilter]
default_post_handlers: list[FieldHandler] = [basichandlers]


class DecodingError(DataError):
    """The field `k` of the sample `key` in the shard `url` did not decode. `__cause__` says why."""

    def __init__(self, url: Any = None, key: Any = None, k: Any = None, sample: Any = None) -> None:
        super().__init__(redact(str(url)))  # a DataLoader rebuilds an error from its text alone
        self.url, self.key, self.k, self.sample = url, key, k, sample

    def __str__(self) -> str:
        if self.k is None:
            return str(self.url)
        return f"{redact(str(self.url))}, key {self.key!r}: the field {self.k!r} does not decode: {self.__cause__}"

    def __repr__(self) -> str:
        return f"DecodingError({str(self)!r})"


class Decoder:
    """Decodes a sample's fields.

    Args:
        handlers: Functions `(name, bytes)` that return None for a field that is not theirs.
        pre: Handlers to ask first; by default `gzfilter`.
        post: Handlers to ask last; by default `basichandlers`.
        only: The fields to decode, as a list or a space-separated string.
        partial: Whether fields that are decoded already pass through.
    """

    def __init__(
        self,
        handlers: Iterable[FieldHandler],
        pre: Iterable[FieldHandler] | None = None,
        post: Iterable[FieldHandler] | None = None,
        only: str | Iterable[str] | None = None,
        partial: bool = False,
    ) -> None:
        pre, post = default_pre_handlers if pre is None else pre, default_post_handlers if post is None else post
        self.handlers = [*pre, *handlers, *post]
        if not all(map(callable, self.handlers)):
            raise UsageError("decode takes image specs, such as 'pil', and functions of (name, bytes).")
        self.only = None if only is None else set(only.split() if isinstance(only, str) else only)
        self.partial = partial

    def decode1(self, key: str, data: Any) -> Any:
        """The value of one field: its bytes, if no handler takes it."""
        key = "." + key
        for handler in self.handlers:
            value = handler(key, data)
            if isinstance(value, Continue):
                key, data = value.key, value.data
            elif value is not None:
                return value
        return data

    def decode(self, sample: dict[str, Any]) -> dict[str, Any]:
        """A new sample with decoded fields."""
        decoded = dict(sample)
        for name, data in sample.items():
            try:
                if name.startswith("__"):
                    decoded[name] = data.decode() if isinstance(data, bytes) else data
                elif self.only is not None and name not in self.only:
                    continue
                elif isinstance(data, bytes):
                    decoded[name] = self.decode1(name, data)
                elif not self.partial:
                    raise TypeError(f"it is a {type(data).__name__} already. Pass partial=True to keep it")
            except (UsageError, ImportError):
                raise
            except Exception as error:
                raise DecodingError(sample.get("__url__"), sample.get("__key__"), name, sample) from error
        return decoded

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        return self.decode(sample)


default_decoder = Decoder([])
