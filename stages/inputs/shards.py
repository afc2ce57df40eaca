"""The source of tar shards."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardline.sources.catalog import Catalog, Known
from shardline.sources.shards import open_shards
from shardline.sources.tar import TarOptions
from shardline.stages.base.arguments import check_count
from shardline.stages.base.source import Directive, Files


@dataclass(frozen=True, eq=False, repr=False)
class ReadTar(Directive):
    """How a shard's members become samples. See `Pipeline.read_tar`."""

    fields: Collection[str] | None = None
    key: Callable[[str], tuple[str, str] | None] | None = None
    end_marker: bool = True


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
        names = [tar.fields] if isinstance(tar.fields, str) else tar.fields
        fields = None if names is None else frozenset(";".join(names).replace(";", " ").split())
        options = TarOptions(fields=fields, key=tar.key, end_marker=tar.end_marker, limits=self.limits)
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
