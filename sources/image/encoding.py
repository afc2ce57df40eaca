"""Encode images for the writer, and make stored ones smaller."""

from __future__ import annotations

import io
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.sources.codecs.arrays import encode_npy
from shardline.sources.errors import DataError, UsageError
from shardline.sources.extras import require
from shardline.sources.image import deep, pillow
from shardline.sources.image.whole import pil, size
from shardline.sources.limits import Limits

_FORMATS = {
    **dict.fromkeys(("jpg", "jpeg"), "JPEG"),
    **dict.fromkeys(("tif", "tiff"), "TIFF"),
    **dict.fromkeys(("ppm", "pgm", "pbm", "pnm"), "PPM"),
    **{extension: extension.upper() for extension in ("png", "webp", "bmp", "gif")},
}
_OPTIONS: dict[str, dict[str, Any]] = {"JPEG": {"quality": 95}, "WEBP": {"lossless": True, "exact": True}}
# The modes that each format keeps, where Pillow would convert others without a word.
_KEPT_MODES = {
    "JPEG": ("1", "L", "RGB", "CMYK"),
    "WEBP": ("1", "L", "LA", "P", "RGB", "RGBA"),
    "BMP": ("1", "L", "P", "RGB"),
    "GIF": ("1", "L", "P", "RGB"),
    "PPM": ("1", "L", "RGB", "I;16"),
    "PNG": ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"),
}


def encode_image(value: Any, extension: str) -> bytes:
    """Encode a PIL image, an array (H, W) or (H, W, C), or a tensor (H, W) or (C, H, W).

    JPEG has quality 95 and WebP is lossless. PNG also takes `uint16`, and TIFF any number type.
    """
    kind = _FORMATS.get(extension.lower().lstrip("."))
    if kind is None:
        raise UsageError(f"{extension!r} is not an image extension. Use one of {', '.join(_FORMATS)}.")
    module = require("PIL.Image", "image")
    if isinstance(value, module.Image):
        return _save(value, kind)
    samples = _samples(value)
    channels = 1 if samples.ndim == 2 else samples.shape[2]
    if channels <= 4 and samples.dtype == np.uint8:
        return _save(module.fromarray(samples), kind)
    if channels == 1 and (samples.dtype == np.bool_ or (samples.dtype == np.uint16 and kind == "PNG")):
        return _save(module.fromarray(samples), kind)
    if kind == "PNG" and channels <= 4 and samples.dtype == np.uint16:
        return bytes(require("imagecodecs", deep.EXTRA).png_encode(samples))
    if kind == "TIFF" and samples.dtype.kind in "uif":
        return _save_tiff(samples, channels)
    raise UsageError(
        f"{kind} cannot hold {channels} channels of {samples.dtype}. Convert the image to uint8, or use "
        "png (uint16) or tiff (any number type). Arrays are (H, W, C); tensors are (C, H, W)."
    )


def _samples(value: Any) -> NDArray[Any]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = (value.permute(1, 2, 0) if value.ndim == 3 else value).numpy(force=True)
    if not isinstance(value, np.ndarray) or value.ndim not in (2, 3) or not value.size:
        what = f"an array of shape {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__
        raise UsageError(
            f"Cannot encode {what} as an image. Pass a PIL image, an array (H, W) or (H, W, C), "
            "a tensor (C, H, W), or bytes that are already encoded."
        )
    value = value[..., 0] if value.shape[2:] == (1,) else value
    return np.ascontiguousarray(value, value.dtype.newbyteorder("="))


def _save(image: Any, kind: str, **options: Any) -> bytes:
    if kind == "JPEG" and image.mode == "P":
        image = pillow.convert(image, "RGB")
    if image.mode not in _KEPT_MODES.get(kind, (image.mode,)):
        raise UsageError(f"{kind} cannot hold an image of mode {image.mode}. Convert it, or use png or tiff.")
    out = io.BytesIO()
    image.save(out, kind, **{**_OPTIONS.get(kind, {}), **options})
    return out.getvalue()


def _save_tiff(samples: NDArray[Any], channels: int) -> bytes:
    out = io.BytesIO()
    require("tifffile", deep.EXTRA).imwrite(
        out,
        samples,
        photometric="rgb" if channels in (3, 4) else "minisblack",
        planarconfig="contig" if channels > 1 else None,
        metadata=None,
        software=False,
    )
    return out.getvalue()


def _within(sides: tuple[int, int], max_side: int) -> tuple[int, int] | None:
    """The size to shrink to, if this one has a longer side."""
    width, height = sides
    if (longest := max(width, height)) <= max_side:
        return None
    return max(1, round(width * max_side / longest)), max(1, round(height * max_side / longest))


def stored_pixels(data: bytes, kind: str, max_side: int | None) -> bytes:
    """The upright image's RGB bytes as an "npy" or "ppm" file, with no side longer than `max_side`."""
    image = pil()(data)
    if max_side and (target := _within(image.size, max_side)):
        image = image.resize(target, require("PIL.Image", "image").Resampling.BICUBIC)
    return encode_npy(np.asarray(image)) if kind == "npy" else _save(image, "PPM")


def shrink(data: bytes, max_side: int, quality: int = 90, is_mask: bool = False) -> bytes:
    """The image, upright and in its own format, with no side longer than `max_side`.

    An image that already fits is returned as it is. `quality` is for JPEG and WebP. A palette image
    keeps its indices, by taking the nearest pixel. So does one that `is_mask`.
    Only the first frame of an animation is kept.
    """
    if max_side < 1 or not 1 <= quality <= 100:
        raise UsageError(f"max_side must be positive and quality 1 to 100, not {max_side} and {quality}.")
    if (target := _within(size(data), max_side)) is None:
        return data
    kind = "TIFF" if deep.is_deep_tiff(data) else str(pillow.open_header(data, Limits())[0].format)
    if kind not in (*_FORMATS.values(), "MPO"):
        raise DataError(f"{kind} images are read, but not written.")
    samples = deep.read(data, Limits())
    if samples is not None:
        return encode_image(_shrink_bands(samples.values, target, is_mask), kind)
    image = pil(None)(data)
    if is_mask:
        image = image.resize(target, require("PIL.Image", "image").Resampling.NEAREST)
    elif image.mode[0] == "I":
        image = require("PIL.Image", "image").fromarray(
            _shrink_bands(np.asarray(image, np.uint16)[..., None], target)[..., 0]
        )
    else:
        image = image.resize(target, require("PIL.Image", "image").Resampling.BICUBIC)
    if kind in ("JPEG", "MPO", "WEBP"):
        return _save(image, "WEBP" if kind == "WEBP" else "JPEG", quality=quality, lossless=is_mask)
    return _save(image, kind)


def looks_like_mask(data: bytes) -> bool:
    """Whether an image without a palette is lossless and made of flat regions, as a mask or a drawing is."""
    if not data.startswith((b"\x89PNG", b"II*", b"MM\0*", b"BM", b"P5", b"P6")):
        return False
    image = pil(None)(data)
    same = np.atleast_3d(np.diff(np.asarray(image), axis=1) == 0).all(2)
    return bool(image.mode not in ("P", "1") and same.sum() >= 0.75 * same.size)


def _shrink_bands(samples: NDArray[Any], target: tuple[int, int], nearest: bool = False) -> NDArray[Any]:
    """Bilinear, band by band in floating point, which cannot overshoot the dtype's range."""
    if nearest:
        rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(samples.shape, target[::-1]))
        return np.asarray(samples[np.ix_(rows, columns)])
    module = require("PIL.Image", "image")
    bands = [module.fromarray(band.astype(np.float32)) for band in np.moveaxis(samples, 2, 0)]
    small = np.stack([np.asarray(band.resize(target, module.Resampling.BILINEAR)) for band in bands], axis=2)
    return (small if samples.dtype.kind == "f" else np.rint(small)).astype(samples.dtype)
