"""Samples as HTML. Pictures and sounds are encoded afresh, and all else is escaped: no byte of data is markup."""

from __future__ import annotations

import base64
import hashlib
import html
import io
import json
import unicodedata
import wave
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardline.sources.extras import require
from shardline.tools.values import MEDIA, SOUNDS, VIDEOS, is_stored_file, sniff, unwrapped

_SIDE, _FRAMES, _SECONDS, _CHARACTERS, _VALUES, _IDS = 384, 4, 30, 2000, 64, 256
# Controls, and the marks that reverse the text around them. Joiners, which scripts and emoji need, stay.
_HIDDEN = ("Cc", "Cf", "Cs", "Zl", "Zp")
_KEPT = "\n\t\u200c\u200d"

_STYLE = """
:root { color-scheme: light dark; font: 14px/1.4 system-ui, sans-serif }
body { margin: 1.5rem }
h1 { font-size: 1.3rem; margin: 0 }
summary { cursor: pointer }
main { display: grid; gap: 1rem; margin-top: 1rem; grid-template-columns: repeat(auto-fill, minmax(16rem, 1fr)) }
article { border: 1px solid #8885; border-radius: 6px; padding: .75rem; min-width: 0; overflow: hidden }
h2 { font-size: 1rem; margin: 0; overflow-wrap: anywhere }
dl, dd, p { margin: 0 }
dt { font-weight: 600; margin-top: .5rem; overflow-wrap: anywhere }
dd dl { margin-left: .75rem }
p, pre { white-space: pre-wrap; overflow-wrap: anywhere; max-height: 14rem; overflow-y: auto }
small { display: block; opacity: .75; overflow-wrap: anywhere }
img { max-width: 100%; min-width: 6rem; max-height: 20rem; object-fit: contain; vertical-align: top }
.clip img { width: 50%; min-width: 0 }
audio { width: 100% }
.failed { color: #d33 }
"""


def page(description: str, cards: Sequence[str]) -> bytes:
    """The whole document."""
    digest = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; img-src data:; media-src data:; style-src 'sha256-{digest}'; "
        "base-uri 'none'; form-action 'none'"
    )
    title = f"{len(cards):,} sample{'' if len(cards) == 1 else 's'}"
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>shardline: {title}</title><style>{_STYLE}</style></head>\n<body><h1>{title}</h1>\n"
        f"<details><summary>Pipeline</summary><pre>{_escape(description)}</pre></details>\n"
        f"<main>\n{''.join(cards)}</main></body></html>\n"
    ).encode()


class Painter:
    """Draws samples.

    Args:
        statistics: The mean and deviation with which float images were normalised.
        columns: Whether fields are named as a table's columns are, so that "id" or "class" is no extension.
    """

    def __init__(self, statistics: tuple[Any, Any] | None = None, columns: bool = False) -> None:
        self._statistics, self._columns = statistics, columns

    def card(self, sample: Any, number: int) -> str:
        """One sample, whatever it is made of."""
        title, place = f"Sample {number}", ""
        if isinstance(sample, Mapping):
            sample = dict(sample)
            title, place = sample.pop("__key__", title), sample.pop("__url__", "")
        elif isinstance(sample, tuple):
            sample = sample if hasattr(sample, "sample_rate") else dict(enumerate(sample))
        body = self._fields(sample) if isinstance(sample, dict) else self._field("", sample)
        return f'<article><h2 dir="auto">{_escape(title)}</h2><small>{_escape(place)}</small>{body}</article>\n'

    def _fields(self, fields: Mapping[Any, Any]) -> str:
        rows = (f"<dt>{_escape(name)}</dt><dd>{self._field(str(name), value)}</dd>" for name, value in fields.items())
        return f"<dl>{''.join(rows)}</dl>"

    def _field(self, name: str, value: Any) -> str:
        if is_stored_file(value := unwrapped(value)):  # The path is only a name, and is never opened.
            path, data = str(value["path"] or ""), value["bytes"]
            return (_text("no bytes") if data is None else self._field(sniff(data) or path, data)) + _note(path)
        if self._columns and name.lower().rpartition(".")[2] not in MEDIA:
            name = ""
        try:
            return self._value(_decoded(name, value) if isinstance(value, bytes) else value)
        except Exception as error:  # A field that does not decode is what a preview is there to show.
            return f'<p class="failed">{_escape(f"{type(error).__name__}: {error}")}</p>'

    def _value(self, value: Any) -> str:
        if isinstance(value, bytes):
            return _bytes(value)
        if hasattr(value, "getbands"):
            return _picture(value) + _note(f"{value.width} × {value.height}, {value.mode}")
        if _is_sound(value):
            return _sound(_array(value[0]), int(value[1]))
        if _is_array(value):
            return self._numbers(_array(value), str(value.dtype).removeprefix("torch."))
        if isinstance(value, Mapping) and any(map(_is_rich, value.values())):
            return self._fields(value)
        if isinstance(value, (list, tuple)) and any(map(_is_rich, value)):
            return self._fields(dict(enumerate(value[:_VALUES])))
        return _text(json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, (dict, list)) else value)

    def _numbers(self, array: Any, dtype: str) -> str:
        if array.ndim == 0:
            return _text(array.item())
        about = f"{dtype} {' × '.join(map(str, array.shape))}"
        if array.ndim == 1 and array.dtype.kind in "iu":  # token ids
            return _text(" ".join(map(str, array[:_IDS].tolist())) + " …" * (len(array) > _IDS)) + _note(about)
        frames = _frames(array)
        if not frames:
            return _text(np.array2string(array, threshold=_VALUES, edgeitems=8, precision=4)) + _note(about)
        pillow, pictures, how = require("PIL.Image", "image"), [], ""
        for frame in frames:
            pixels, how = self._pixels(frame)
            pictures.append(_picture(pillow.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)))
        shown = f'<p class="clip">{"".join(pictures)}</p>' if len(pictures) > 1 else pictures[0]
        return shown + _note(about + how)

    def _pixels(self, frame: Any) -> tuple[Any, str]:
        """The frame in `uint8`, and what was done to get there."""
        if frame.dtype == np.uint8:
            return frame, ""
        values, how = np.nan_to_num(frame.astype(np.float32), posinf=0, neginf=0), ""
        if self._statistics and frame.dtype.kind == "f" and len(self._statistics[0]) in (1, frame.shape[2]):
            values, how = values * self._statistics[1] + self._statistics[0], ", normalisation undone"
        low, high = float(values.min()), float(values.max())
        if low < -0.02 or high > 1.02:  # Half precision rounds a little past the ends.
            values, how = (values - low) / ((high - low) or 1), f", stretched from {low:.3g} to {high:.3g}"
        return (values.clip(0, 1) * 255).round().astype(np.uint8), how


def _decoded(name: str, data: bytes) -> Any:
    """By the extension in its name; or by its content, as for a column, or a field that a tuple left nameless."""
    from shardline.sources import video
    from shardline.sources.codecs import decoder_for

    for kind in (name, sniff(data)):
        if (extension := kind.lower().rpartition(".")[2]) in VIDEOS:
            return video.clip(_FRAMES, stride=8, start="center")(data)
        if decoder := decoder_for("wav" if extension in SOUNDS else kind):
            return decoder(data)
    return data


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _is_rich(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_rich, value.values() if isinstance(value, dict) else value[:_VALUES]))
    return _is_array(value) or hasattr(value, "getbands") or isinstance(value, bytes) or _is_sound(value)


def _is_sound(value: Any) -> bool:
    if not (isinstance(value, tuple) and len(value) == 2 and _is_array(value[0])):
        return False
    return "float" in str(value[0].dtype) and value[0].ndim in (1, 2) and np.ndim(value[1]) == 0 and value[1] >= 1000


def _array(value: Any) -> Any:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    return np.asarray(value)


def _frames(array: Any) -> list[Any]:
    """The pictures in an array, each (height, width, channels): one, a few of a clip's, or none."""
    if array.dtype.kind not in "biuf" or not array.size:
        return []
    if array.ndim == 4:
        chosen = np.unique(np.linspace(0, len(array) - 1, _FRAMES).astype(int))
        return [frame for number in chosen for frame in _frames(array[number])]
    if array.ndim == 2 and min(array.shape) >= 16:
        return [array[..., None]]
    if array.ndim == 3 and array.shape[0] in (1, 3, 4):
        return [array.transpose(1, 2, 0)]
    return [array] if array.ndim == 3 and array.shape[2] in (1, 3, 4) else []


def _picture(image: Any) -> str:
    small, file = image.convert("RGBA" if image.has_transparency_data else "RGB"), io.BytesIO()
    small.thumbnail((_SIDE, _SIDE))
    small.info.clear()
    kind = "png" if small.mode == "RGBA" or max(small.size) <= 96 else "jpeg"
    small.save(file, kind, quality=90)
    return f'<img alt="an image field" src="data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}">'


def _sound(samples: Any, rate: int) -> str:
    channels, file = np.atleast_2d(samples), io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        mono = np.nan_to_num(channels[:, : _SECONDS * rate].mean(axis=0)).clip(-1, 1)
        writer.writeframes((mono * 32767).astype(np.int16).tobytes())
    seconds = channels.shape[1] / rate
    about = f"{seconds:,.1f} s at {rate:,} Hz" + f", the first {_SECONDS} s" * (seconds > _SECONDS)
    about += f", {len(channels)} channels mixed" * (len(channels) > 1)
    source = base64.b64encode(file.getvalue()).decode()
    return f'<audio controls src="data:audio/wav;base64,{source}"></audio>{_note(about)}'


def _bytes(data: bytes) -> str:
    text = data[: 4 * _CHARACTERS].decode(errors="replace")
    binary = "\0" in text or "\ufffd" in text[:-1]
    return _text(data[:32].hex(" ") if binary else text) + _note(f"{len(data):,} bytes")


def _text(value: Any) -> str:
    return f'<p dir="auto">{_escape(value)}</p>'


def _note(text: str) -> str:
    return f"<small>{_escape(text)}</small>"


def _escape(value: Any) -> str:
    text = str(value)
    shown = "".join(
        c.encode("unicode_escape").decode() if c not in _KEPT and unicodedata.category(c) in _HIDDEN else c
        for c in text[:_CHARACTERS]
    )
    return html.escape(shown) + "…" * (len(text) > _CHARACTERS)
