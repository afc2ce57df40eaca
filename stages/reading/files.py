"""What every source of files has in common."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardline.sources.errors import UsageError
from shardline.sources.storage import Cache, Transport, Urls, redact
from shardline.stages.reading.source import Source


@dataclass(frozen=True, eq=False, repr=False)
class Files(Source):
    """A source that reads `urls` through a `Storage`."""

    urls: Urls = field(repr=False)
    storage_options: Mapping[str, Any] | None = field(default=None, kw_only=True, repr=False)
    cache: Cache | str | os.PathLike[str] | None = field(default=None, kw_only=True, repr=False)
    transport: Transport | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.urls, (str, os.PathLike)):
            return
        try:
            urls = [os.fspath(url) for url in self.urls]
        except TypeError:
            raise UsageError(f"Expected a path, a URL or a list of them, not {type(self.urls).__name__}.") from None
        # A set's order differs from process to process, and ranks must agree.
        object.__setattr__(self, "urls", tuple(sorted(urls) if isinstance(self.urls, (set, frozenset)) else urls))

    def storage_settings(self) -> dict[str, Any]:
        return {
            "options": self.storage_options,
            "cache": self.cache,
            "transport": self.transport,
            "limits": self.limits,
        }

    def __repr__(self) -> str:
        urls = [self.urls] if isinstance(self.urls, (str, os.PathLike)) else list(self.urls)
        shown = [repr(redact(os.fspath(url))) for url in urls[:1]] + [f"and {len(urls) - 1} more"] * (len(urls) > 1)
        name, _, rest = super().__repr__().partition("(")
        return f"{name}({' '.join(shown)}{'' if rest == ')' else ', '}{rest}"
