"""Which formats Pillow is asked to read, and what to say of a file that it does not know."""

from __future__ import annotations

import re

from shardline.sources.extras import require

USUAL = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM")

# Left out: EPS and WMF, which are programs; IPTC, which may wrap one; and those that Pillow only recognises.
# HEIF and JXL come from plugins. The last line has no signatures, so it is tried last.
_OTHERS = """
    AVIF HEIF JXL JPEG2000 BLP DIB CUR PCX DCX DDS FITS FLI FPX FTEX GBR ICNS ICO MCIDAS MIC MSP PIXAR PSD QOI
    SGI SUN XBM XPM XVTHUMB
    IM IMT PCD SPIDER TGA
"""

# Patterns for the start of a file.
JPEG_2000 = rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  "
AVIF = rb"(?s)....ftyp(?:....){0,12}?avi[fs]"

# How a file starts, what it is then, Pillow's name for the codec if it has one, and the remedy.
_KINDS = (
    (AVIF, "an AVIF image", "avif", "Run: pip install 'pillow>=11.3'"),
    (JPEG_2000, "a JPEG 2000 image", "jpg_2000", "Install a Pillow that has OpenJPEG, as PyPI's wheels do."),
    (rb"(?s)RIFF....WEBP", "a WebP image", "webp", "Install a Pillow that has libwebp, as PyPI's wheels do."),
    (
        rb"(?s)....ftyp(?:hei[cxms]|hev[cxms]|mif1|msf1)",
        "a HEIC image",
        "HEIF",
        "Run: pip install pillow-heif, and call pillow_heif.register_heif_opener() in each process that decodes.",
    ),
    (
        rb"\xff\x0a|\0\0\0\x0cJXL ",
        "a JPEG XL image",
        "JXL",
        "Run: pip install pillow-jxl-plugin, and import pillow_jxl in each process that decodes.",
    ),
    (rb"%!PS|\xc5\xd0\xd3\xc6", "PostScript", None, "It is a program, and is never run. Convert it or skip it."),
)


def others() -> list[str]:
    """The rarer formats that this Pillow and its plugins read. The first call imports all of Pillow's own."""
    pil = require("PIL.Image", "image")
    pil.init()
    return [name for name in _OTHERS.split() if name in pil.OPEN]


def _is_installed(codec: str) -> bool:
    features = require("PIL.features", "image")
    return bool(features.check(codec)) if codec in {*features.modules, *features.codecs} else codec.upper() in others()


def why_unreadable(data: bytes) -> str | None:
    """What this file is and how to read it, if its format is known and nothing here decodes it."""
    for start, kind, codec, remedy in _KINDS:
        if re.match(start, data):
            if codec is None:
                return f"This is {kind}. {remedy}"
            return None if _is_installed(codec) else f"This is {kind}, and Pillow lacks its codec. {remedy}"
    return None
