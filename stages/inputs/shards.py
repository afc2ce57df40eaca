"""The source of tar shards."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardline.sources.catalog import Catalog, Known
from shardline.sources.errors import StateError, UsageError
from shardline.sources.lazy_fields import LazyFields
from shardline.sources.shards import open_shards
from shardline.sources.tar import TarOptions
from shardline.stages.base.arguments import check_count
from shardline.stages.base.source import Directive, Files, ResampleShards


@dataclass(frozen=True, eq=False, repr=False)
class ReadTar(Directive):
    """How a shard's members become samples. See `Pipeline.read_tar`."""

    fields: Collection[str] | None = None
    key: Callable[[str], tuple[str, str] | None] | None = None
    end_marker: bool = True
    lazy: Collection[str] | None = None

    def __post_init__(self) -> None:
        if (lazy := LazyFields.of(self.lazy)) and self.wanted is not None and (missing := lazy.unmatched(self.wanted)):
            raise UsageError(f"lazy= names {missing}, which fields= leaves out. Add that to fields=.")

    @property
    def wanted(self) -> frozenset[str] | None:
        """The names in `fields`."""
        names = [self.fields] if isinstance(self.fields, str) else self.fields
        return None if names is None else frozenset(";".join(names).replace(";", " ").split())


@dataclass(frozen=True, eq=False, repr=False)
class ListShards(Files):
    """WebDataset tar shards, with their index or counts if they have any. See `sl.shards`."""

    index: bool | str | os.PathLike[str] = field(default=True, kw_only=True, repr=False)
    counts: int | str | os.PathLike[str] | Collection[int] | Mapping[str, int] | None = field(
        default=None, kw_only=True, repr=False
    )
    block_bytes: int = field(default=2_000_000, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("block_bytes", self.block_bytes)

    def implied(self) -> tuple[Directive, ...]:
        return (ReadTar(),)

    def catalog(self, storage: Any, known: Known | None) -> Catalog:
        tar = self.find(ReadTar) or ReadTar()
        options = TarOptions(tar.wanted, tar.key, tar.end_marker, self.limits, lazy=LazyFields.of(tar.lazy))
        if options.lazy and self.find(ResampleShards):
            raise UsageError("Resampling reads whole shards, so no field can be lazy. Use .shuffle_shards().repeat().")
        if options.lazy and known == "nothing":
            raise StateError(
                "The checkpoint was made without an index, which lazy= needs, so the order would differ. Leave lazy= "
                "out until the epoch ends, or start the epoch afresh with set_epoch."
            )
        catalog = open_shards(
            storage,
            self.urls,
            options,
            index=self.index,
            counts=self.counts,
            known=known,
            block_bytes=self.block_bytes,
        )
        storage.pin(catalog.urls)  # Listing need not have touched every repository, and a state must name them all.
        return catalog
