"""The sizes past which input is refused, so that bad data cannot exhaust the machine."""

from __future__ import annotations

from dataclasses import dataclass

from shardline.sources.errors import LimitError


@dataclass(frozen=True)
class Limits:
    """Upper bounds on input. Pass `limits=sl.Limits(...)` to a source to change them.

    Attributes:
        member_bytes: One tar member, line or record.
        header_bytes: One PAX header, long name or sparse map, or a PNG's compressed XMP or EXIF.
        members_per_sample: Members that share one key.
        field_bytes: One field after decompression (`.gz`, `.npz`).
        image_pixels: Width times height of one image or video frame.
        brace_expansion: URLs that one pattern expands to.
        zstd_window_bytes: The memory that reading one zstd file takes. The default is the most that zstd
            allows, that of `zstd --long=31`.
    """

    member_bytes: int = 10 << 30
    header_bytes: int = 16 << 20
    members_per_sample: int = 100_000
    field_bytes: int = 2 << 30
    image_pixels: int = 1 << 28
    brace_expansion: int = 5_000_000
    zstd_window_bytes: int = 2 << 30

    def check(self, name: str, value: int, what: str) -> None:
        # For the readers, and no part of the API: `value` measures `what`, and must keep to the limit `name`.
        limit = getattr(self, name)
        if value > limit:
            raise LimitError(
                f"{what}: {value:,} is over the limit {name}={limit:,}. "
                f"If the data is sound, pass limits=sl.Limits({name}=...)."
            )
