"""Which codec a field's name stands for."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardline.sources.codecs import arrays, objects, tensors, text
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.codecs.gzipped import GZIP_MAGIC, Gzipped, compress
from shardline.sources.codecs.stacks import Room
from shardline.sources.errors import UsageError
from shardline.sources.hashing import Seeds
from shardline.sources.limits import Limits
from shardline.sources.storage.lazy import LazyFile


class _Codec(NamedTuple):
    decoder: Callable[[bool], Decoder]  # given allow_pickle
    encode: Callable[[Any, str], bytes]  # given the value and the extension


def _plain(decoder: Decoder, encoder: Callable[[Any], bytes]) -> _Codec:
    return _Codec(lambda _: decoder, lambda value, _: encoder(value))


# The media modules import this package, so they are imported on first use.
def _image() -> _Codec:
    from shardline.sources.image import tensor
    from shardline.sources.image.encoding import encode_image

    return _Codec(lambda _: tensor(), encode_image)


def _audio() -> _Codec:
    from shardline.sources.audio import encode_audio, waveform

    return _Codec(lambda _: waveform(), encode_audio)


def _video() -> _Codec:
    from shardline.sources.video import encode_video, frames

    return _Codec(lambda _: frames(), encode_video)


_FAMILIES: dict[str, Callable[[], _Codec]] = {
    "txt text transcript": lambda: _plain(text.Text(), text.encode_text),
    "cls cls2 class count index inx id": lambda: _plain(text.Integer(), text.encode_integer),
    "json jsn": lambda: _plain(text.Json(), text.encode_json),
    "npy": lambda: _plain(arrays.Npy(), arrays.encode_npy),
    "npz": lambda: _plain(arrays.Npz(), arrays.encode_npz),
    "msgpack mp msg": lambda: _plain(objects.Msgpack(), objects.encode_msgpack),
    "safetensors": lambda: _plain(tensors.Safetensors(), tensors.encode_safetensors),
    "pt pth": lambda: _Codec(tensors.Torch, lambda value, _: tensors.encode_torch(value)),
    "pkl pickle pyd": lambda: _Codec(objects.Pickle, lambda value, _: objects.encode_pickle(value)),
    "jpg jpeg png webp tif tiff bmp gif ppm pgm pbm": _image,
    "wav flac mp3 ogg opus": _audio,
    "mp4 m4v mov mkv webm avi": _video,
}
_CODECS = {extension: codec for names, codec in _FAMILIES.items() for extension in names.split()}


@dataclass(frozen=True)
class Function(Decoder):
    """A user's function of a field's bytes, or of its `LazyFile`."""

    function: Callable[[bytes], Any]

    @property
    def reads_ranges(self) -> bool:
        return True

    def decode(self, data: bytes, seed: int, limits: Limits) -> Any:
        return self.function(data)

    def decode_all(self, fields: Sequence[bytes], seeds: Seeds, limits: Limits, room: Room) -> list[Any]:
        # Not map(): a StopIteration from the function would end it early, and lose the other fields.
        return [self.function(data) for data in fields]


def _split(field: str) -> tuple[str, bool]:
    """The extension that gives the format, and whether `.gz` follows it."""
    rest, _, last = field.lower().rpartition(".")
    return (rest.rpartition(".")[2], True) if last == "gz" else (last, False)


def decoder_for(field: str, *, allow_pickle: bool = False) -> Decoder | None:
    """The decoder for a field's last extension, in any letter case, or None to leave it as bytes.

    | Extension | Value |
    |---|---|
    | txt, text, transcript | `str`, from UTF-8 or UTF-16, without a byte order mark |
    | cls, cls2, class, count, index, inx, id | `int` |
    | json, jsn | what `json.loads` gives |
    | npy, npz | a writable array, a dict of them; never Python objects |
    | msgpack, mp, msg | the value |
    | safetensors | a dict of tensors |
    | pt, pth | tensors in plain containers; any object with `allow_pickle` |
    | pkl, pickle, pyd | any object with `allow_pickle`; without it, an error |
    | jpg, jpeg, png, webp, tif, tiff, bmp, gif, ppm, pgm, pbm | as `sl.image.tensor()` |
    | wav, flac, mp3, ogg, opus | as `sl.audio.waveform()` |
    | mp4, m4v, mov, mkv, webm, avi | as `sl.video.frames()` |

    A further `.gz` is undone first, whatever comes before it.
    """
    extension, gzipped = _split(field)
    decoder = _CODECS[extension]().decoder(allow_pickle) if extension in _CODECS else None
    return Gzipped(decoder) if gzipped else decoder


def as_decoder(field: str, choice: Decoder | Callable[[bytes], Any]) -> Decoder:
    """The user's `choice` for `field` as a `Decoder`. If the field ends in `.gz`, that is undone first."""
    if not callable(choice):
        raise UsageError(f"The decoder for {field!r} must be a function of bytes, not {choice!r}.")
    decoder = choice if isinstance(choice, Decoder) else Function(choice)
    return Gzipped(decoder) if _split(field)[1] and not isinstance(decoder, Gzipped) else decoder


def encode(field: str, value: Any) -> bytes:
    """The bytes that `decoder_for(field)` reads as `value`: the same bytes for the same value.

    Bytes and a `LazyFile` are taken as encoded, as is a `str` that holds a JSON object or array in a JSON field.
    A `.gz` field is compressed unless its bytes are gzip already. A field with an unknown extension takes
    bytes or a `str`. Of a view, only the view is stored. Arrays become lists in JSON and msgpack, and
    tensors in pt and safetensors.

    Raises:
        UsageError: If the format cannot hold the value.
    """
    extension, gzipped = _split(field)
    if isinstance(value, bytes | bytearray | memoryview | LazyFile):
        data = bytes(value)
        return compress(data) if gzipped and not data.startswith(GZIP_MAGIC) else data
    try:
        if extension in _CODECS:
            data = _CODECS[extension]().encode(value, extension)
        elif isinstance(value, str):
            data = value.encode()
        else:
            raise TypeError("its extension names no format. Pass bytes, or end the name in .json or .npy")
    except (
        TypeError,
        ValueError,
        OverflowError,
        AttributeError,
        RuntimeError,
        pickle.PicklingError,
    ) as error:
        raise UsageError(
            f"Cannot write this {type(value).__name__} to the field {field!r}: {str(error).rstrip('.')}."
        ) from error
    return compress(data) if gzipped else data
