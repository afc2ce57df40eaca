"""The options that all image decoders share."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import UsageError

Colour = tuple[int, int, int]


@dataclass(frozen=True, repr=False, kw_only=True)
class ImageDecoder(Decoder):
    """A decoder of images. `random_resized_crop` explains the options."""

    truncated: bool = False
    background: Colour | None = None

    def __repr__(self) -> str:
        # Descriptions are stored and compared, so an option at its default leaves no trace.
        shown = [field for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        shown.sort(key=lambda field: field.kw_only is True)
        return f"{type(self).__name__}({', '.join(f'{field.name}={getattr(self, field.name)!r}' for field in shown)})"


def colour(background: Sequence[int] | None) -> Colour | None:
    """The user's `background`, checked."""
    if background is None:
        return None
    try:
        red, green, blue = map(operator.index, background)
    except (TypeError, ValueError):
        red = green = blue = -1
    if not all(0 <= value <= 255 for value in (red, green, blue)):
        raise UsageError(f"background must be (red, green, blue), whole numbers from 0 to 255, not {background!r}.")
    return red, green, blue
