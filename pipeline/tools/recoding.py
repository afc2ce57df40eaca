"""How `pack` and `reshard` change a sample's images: shrinking them, and storing their pixels."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.tools.packing.naming import IMAGES

_IMAGES = IMAGES | {"jpeg", "tif"}


@dataclass(frozen=True)
class Recoding:
    """The options of `pack` that have these names."""

    max_side: int | None
    quality: int
    pixels: str | None
    pixel_fields: Sequence[str] | None

    def __post_init__(self) -> None:
        if (self.max_side is not None and self.max_side < 1) or not 1 <= self.quality <= 100:
            raise UsageError(f"max_side must be positive and quality 1 to 100, not {self.max_side} and {self.quality}.")
        if self.pixels not in ("npy", "ppm") and (self.pixels is not None or self.pixel_fields is not None):
            raise UsageError(f'To store pixels, pixels must be "npy" or "ppm", not {self.pixels!r}.')
        if self.pixel_fields is not None:
            names = [self.pixel_fields] if isinstance(self.pixel_fields, str) else self.pixel_fields
            object.__setattr__(self, "pixel_fields", sorted(name.lower() for name in names))

    def describe(self) -> Any:
        """What tells this work from another, for a job that is continued."""
        shrinking = self.max_side and (self.max_side, self.quality)
        return (shrinking, self.pixels, self.pixel_fields) if self.pixels else shrinking

    def apply(self, sample: dict[str, Any], place: Callable[[str], str]) -> dict[str, Any]:
        """The sample with its images changed. `place` says where a field came from."""
        if not (self.max_side or self.pixels):
            return sample
        changed, origins = {}, dict[str, str]()
        for field, data in sample.items():
            stem, dot, extension = field.lower().rpartition(".")
            stored = self.pixels and field.lower() in (_IMAGES if self.pixel_fields is None else self.pixel_fields)
            name = f"{stem}{dot}{self.pixels}" if stored else field
            if origins.setdefault(name, field) != field:
                raise UsageError(
                    f"The fields {origins[name]!r} and {field!r} of {sample['__key__']!r} would both become {name!r}. "
                    "Name the images to store with pixel_fields (--pixel-fields), or choose the other format."
                )
            may_be_mask = bool(stem) or sum(other.lower().rpartition(".")[2] in _IMAGES for other in sample) > 1
            is_changed = stored or (self.max_side and extension in _IMAGES)
            changed[name] = self._recoded(data, bool(stored), may_be_mask, place(field)) if is_changed else data
        if self.pixel_fields and changed.keys() == sample.keys() and not {*self.pixel_fields} & sample.keys():
            message = f"Some samples have none of the pixel_fields {self.pixel_fields}, so their images stay encoded."
            warnings.warn(message, ShardlineWarning, stacklevel=1)
        return changed

    def _recoded(self, data: bytes, stored: bool, may_be_mask: bool, place: str) -> bytes:
        from shardline.sources.image.encoding import shrink, stored_pixels

        try:
            if stored:
                return stored_pixels(data, str(self.pixels), self.max_side)
            return shrink(data, self.max_side or 0, self.quality, may_be_mask)
        except (DataError, OSError, ValueError) as error:
            message = f"{place} cannot be {'decoded' if stored else 'shrunk'}, and is packed as it is: {error}"
            warnings.warn(message, ShardlineWarning, stacklevel=1)
            return data
