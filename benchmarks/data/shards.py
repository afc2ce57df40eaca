"""The standard datasets, written by webdataset's own writer."""

from __future__ import annotations

import functools
import json
import os
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks.data import photos
from benchmarks.data.dataset import Dataset, checksum, shard_name, small_fields


class Datasets:
    """Each is made on first use. Sizes grow with the cores, so that a pass takes about as long anywhere."""

    def __init__(
        self,
        cached: Callable[[str, Callable[[Path], object]], Path],
        cores: int,
        quick: bool,
        own_photos: Path | None,
    ) -> None:
        self._cached, self._quick, self.own_photos = cached, quick, own_photos
        # WebDataset deals whole shards, so their number divides by each worker count that is tried.
        self._shards = 2 if quick else 6 * cores

    @functools.cached_property
    def photo_files(self) -> list[Path]:
        """Sample n of a photo dataset holds file n, counting round."""
        if self.own_photos:
            return photos.find(self.own_photos.resolve())
        count = 44 if self._quick else 1000
        return photos.find(self._cached(f"cuts-{count}", lambda folder: photos.write_cuts(folder, count)))

    def photos(self, shards: int | None = None, per_shard: int | None = None, spoiled: bool = False) -> Dataset:
        """Samples of `jpg` and `cls`. If `spoiled`, one in a hundred is bad: see `photos.spoil`."""
        files = self.photo_files
        tag = zlib.crc32(repr([(file.name, file.stat().st_size) for file in files]).encode())

        def members(number: int) -> dict[str, bytes]:
            content = files[number % len(files)].read_bytes()
            return {"jpg": photos.spoil(content, number) if spoiled else content}

        kind = f"{'spoiled' if spoiled else 'photos'}-{tag:08x}"
        return self._written(kind, shards or self._shards, per_shard or (64 if self._quick else 192), members)

    def pixels(self, side: int | None = None) -> Dataset:
        """Like `photos`, with `npy` for `jpg`: all the pixels, or a square of this side, as TurboLoader stores them."""
        source = self.photos()

        def members(number: int) -> dict[str, bytes]:
            return {"npy": photos.as_npy(self.photo_files[number % len(self.photo_files)], side)}

        kind = f"pixels-{side}-of-{source.folder.name}"
        return replace(self._written(kind, source.shards, source.count // source.shards, members), image="npy")

    def cards(self) -> Dataset:
        """Like `photos`, with the calibration card for every picture."""
        card = functools.cache(photos.calibration_card)
        return self._written("cards", self._shards, 128 if self._quick else 64, lambda _: {"jpg": card()})

    def small(self, per_shard: int | None = None) -> Dataset:
        """Samples of `json`, `txt` and `cls`."""

        def members(number: int) -> dict[str, bytes]:
            metadata, text = small_fields(number)
            return {"json": json.dumps(metadata).encode(), "txt": text.encode()}

        return self._written("small", self._shards, per_shard or (128 if self._quick else 1024), members)

    def repeated(self, dataset: Dataset, times: int) -> Dataset:
        """So many times the shards, as hard links, which take no room on disk or in the page cache."""

        def link(folder: Path) -> None:
            for number, path in enumerate(dataset.paths * times):
                os.link(path, folder / shard_name(number))

        folder = self._cached(f"{dataset.folder.name}-times-{times}", link)
        return Dataset(folder, dataset.shards * times, dataset.count * times, dataset.checksum * times)

    def _written(self, kind: str, shards: int, per_shard: int, members: Callable[[int], dict[str, bytes]]) -> Dataset:
        def write(folder: Path) -> None:
            import webdataset

            total = 0
            for shard in range(shards):
                with webdataset.TarWriter(str(folder / shard_name(shard))) as writer:
                    for number in range(shard * per_shard, (shard + 1) * per_shard):
                        sample = {"__key__": f"{number:08}", **members(number), "cls": b"%d" % number}
                        total += checksum(sample)
                        writer.write(sample)
            (folder / ".checksum").write_text(str(total))

        folder = self._cached(f"{kind}-{shards}x{per_shard}", write)
        return Dataset(folder, shards, shards * per_shard, int((folder / ".checksum").read_text()))
