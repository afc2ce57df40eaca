"""How `pack` and `reshard` change a sample's images: shrinking them, and storing their pixels."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import Any

from shardline.sources.codecs.text import parse_json
from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.sources.loose.naming import IMAGE_EXTENSIONS

_MASK_NAME = re.compile(r"(^|[._ -])(masks?|seg|segm|segmentation|labels?|labelids|panoptic|instances?)[._ -]")
_COORDINATES = re.compile(r"(^|_)(b?box(es)?|keypoints|landmarks|polygons?|segmentation)$", re.IGNORECASE)


@dataclass(frozen=True)
class Recoding:
    """The options of `pack` that have these names."""

    max_side: int | None
    quality: int
    pixels: str | None
    pixel_fields: Sequence[str] | None
    mask_fields: Sequence[str] | None

    def __post_init__(self) -> None:
        if (self.max_side is not None and self.max_side < 1) or not 1 <= self.quality <= 100:
            raise UsageError(f"max_side must be positive and quality 1 to 100, not {self.max_side} and {self.quality}.")
        if self.pixels not in ("npy", "ppm") and (self.pixels is not None or self.pixel_fields is not None):
            raise UsageError(f'To store pixels, pixels must be "npy" or "ppm", not {self.pixels!r}.')
        for option in ("pixel_fields", "mask_fields"):
            if (names := getattr(self, option)) is not None:
                object.__setattr__(self, option, sorted(map(str.lower, [names] if isinstance(names, str) else names)))

    def describe(self) -> Any:
        """What tells this work from another, for a job that is continued."""
        shrinking, others = self.max_side and (self.max_side, self.quality), astuple(self)[2:]
        return (shrinking, *others) if any(each is not None for each in others) else shrinking

    def apply(self, sample: dict[str, Any], place: Callable[[str], str]) -> dict[str, Any]:
        """The sample with its images changed. `place` says where a field came from."""
        if not (self.max_side or self.pixels):
            return sample
        changed, origins = {}, dict[str, str]()
        for field, data in sample.items():
            stem, dot, extension = field.lower().rpartition(".")
            name = f"{stem}{dot}{self.pixels}" if self._is_stored(field) else field
            if origins.setdefault(name, field) != field:
                raise UsageError(
                    f"The fields {origins[name]!r} and {field!r} of {sample['__key__']!r} would both become {name!r}. "
                    "Name the images to store with pixel_fields (--pixel-fields), or choose the other format."
                )
            try:
                is_changed = self._is_stored(field) or (self.max_side and extension in IMAGE_EXTENSIONS)
                changed[name] = self._recoded(sample, field) if is_changed else data
            except (DataError, OSError, ValueError) as error:
                changed[name], what = data, "decoded" if self._is_stored(field) else "shrunk"
                _warn(f"{place(field)} cannot be {what}, and is packed as it is: {error}")
        if self.max_side:
            _check_coordinates(sample, self.max_side)
        if self.pixel_fields and not any(map(self._is_stored, sample)):
            _warn(f"Some samples have none of the pixel_fields {self.pixel_fields}, so their images stay encoded.")
        return changed

    def _is_mask(self, field: str) -> bool:
        if self.mask_fields is None:
            return bool(_MASK_NAME.search(field.lower())) and not field.lower().endswith(("jpg", "jpeg"))
        return field.lower() in self.mask_fields

    def _is_stored(self, field: str) -> bool:
        if self.pixel_fields is None:
            return bool(self.pixels) and field.lower() in IMAGE_EXTENSIONS and not self._is_mask(field)
        return field.lower() in self.pixel_fields

    def _recoded(self, sample: dict[str, Any], field: str) -> bytes:
        from shardline.sources.image.encoding import looks_like_mask, shrink, stored_pixels

        if self._is_stored(field):
            return stored_pixels(sample[field], str(self.pixels), self.max_side)
        shrunk = shrink(sample[field], self.max_side or 0, self.quality, self._is_mask(field))
        images = [name for name in sample if name.lower().rpartition(".")[2] in (*IMAGE_EXTENSIONS, "npy")]
        unnamed = self.mask_fields is None and not any(map(self._is_mask, images))
        if unnamed and len(images) > 1 and shrunk is not sample[field] and looks_like_mask(sample[field]):
            _warn(
                f"The field {field!r} may hold masks, and shrinking blends their values. Name the masks with "
                "mask_fields (--mask-fields), or give that no names if there are none."
            )
        return shrunk


def _check_coordinates(sample: dict[str, Any], max_side: int) -> None:
    """Refuse to shrink an image whose JSON has places in pixels: its layout is unknown, so they cannot follow."""
    from shardline.sources.image.whole import size

    name, longest = None, 0
    for field, data in sample.items():
        extension = field.lower().rpartition(".")[2]
        with suppress(DataError, ValueError, RecursionError):  # What cannot be read is packed as it is.
            if extension == "json":
                name = name or _in_pixels(parse_json(data), field.rpartition(".")[0])
            elif extension in IMAGE_EXTENSIONS:
                longest = max(longest, *size(data))
    if name and longest > max_side:
        raise UsageError(
            f"{sample['__key__']!r} has {name!r} in pixels, which would not fit its image once that is shrunk. Leave "
            "max_side (--max-side) out, or store the coordinates as fractions of the image's size."
        )


def _in_pixels(value: Any, name: str) -> str | None:
    """The name of some coordinates in `value` that are too large to be fractions."""
    if isinstance(value, dict):
        inner = [(each, name if key in ("x", "y", "w", "h") else key) for key, each in value.items()]
    elif isinstance(value, list):
        inner = [(each, name) for each in value]
    else:  # A keypoint's visibility goes up to 2.
        return name if isinstance(value, (int, float)) and value > 2 and _COORDINATES.search(name) else None
    return next(filter(None, (_in_pixels(*each) for each in inner)), None)


def _warn(message: str) -> None:
    warnings.warn(message, ShardlineWarning, stacklevel=1)
