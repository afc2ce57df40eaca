"""The orientation that an image's metadata gives: EXIF's, or else XMP's, as Pillow's `exif_transpose` has it."""

from __future__ import annotations

import re
from typing import Any

from shardline.sources.extras import require

TAG, XMP_TAG = 0x0112, 700

_IN_XMP = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')


def in_exif(exif: bytes | None) -> Any:
    """The orientation tag's value, or None if there is none."""
    if not exif:
        return None
    tags = require("PIL.Image", "image").Exif()
    try:
        tags.load(exif)
        return tags.get(TAG)
    except Exception:  # Broken metadata, which fails in many ways, does not spoil a sound picture.
        return None


def choose(tag: Any, xmp: Any) -> int:
    """The orientation, 1 to 8, given the value of the EXIF tag and the XMP packet. Either may be None."""
    if tag is None and xmp:
        xmp = xmp[0] if isinstance(xmp, tuple) else xmp
        xmp = xmp.encode(errors="replace") if isinstance(xmp, str) else xmp
        if isinstance(xmp, bytes) and (found := _IN_XMP.search(xmp)):
            tag = int(found[1])
    return int(tag) if tag in range(1, 9) else 1
