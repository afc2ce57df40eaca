"""The source of any `Format`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from shardline.sources.catalog import Catalog, Known
from shardline.sources.formats.base import Format, warn_of_splits
from shardline.stages.base.source import Files
from shardline.stages.base.stage import shown_fields


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Formatted(Files):
    """Files of some format. It goes by the name of that, in messages and in states."""

    format: Format = field(repr=False)

    def catalog(self, storage: Any, known: Known | None) -> Catalog:
        warn_of_splits(self.urls, catalog := self.format.open(storage, self.urls, known))
        return catalog

    def signature(self) -> str:
        return super().signature().replace("Formatted", type(self.format).__name__, 1)

    def __repr__(self) -> str:
        shown = [super().__repr__().removeprefix("Formatted(")[:-1], *shown_fields(self.format)]
        return f"{type(self.format).__name__}({', '.join(shown)})"
