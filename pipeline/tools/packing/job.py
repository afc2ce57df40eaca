"""What packing does alike for every source: claim the output, write it, and record the classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardline.sources.loose import labels
from shardline.sources.storage import Storage, join, redact
from shardline.tools.jobs.destination import Destination, Produce, Sizing
from shardline.tools.jobs.runner import Runner
from shardline.tools.recoding import Recoding


@dataclass(frozen=True)
class Packed:
    """What `pack` wrote.

    Attributes:
        urls: The shards.
        samples: How many they hold.
        size: Their bytes.
        layout: "classes", "stems" or "listing", or else the source's format, such as "parquet".
        classes: The name of each class, by its number.
        hidden: How many hidden files and folders were passed over.
        ignored: How many other files were left out. A warning gives the reason.
        renamed: How many keys were changed, because they held a dot or were taken.
    """

    urls: list[str]
    samples: int
    size: int
    layout: str
    classes: list[str]
    hidden: int
    ignored: int
    renamed: int


@dataclass(frozen=True)
class Job:
    """One call of `pack`. `seed` is that of the shuffle, or None for no shuffle."""

    storage: Storage
    runner: Runner
    destination: Destination
    sizing: Sizing
    recoding: Recoding
    seed: int | None

    def claim(self, facts: Mapping[str, Any]) -> None:
        """Begin the job whose result these facts decide, or continue it."""
        self.destination.claim(facts, [self.destination.prefix + labels.FILE])

    def write(
        self,
        produce: Produce,
        tasks: Sequence[Any],
        bounds: list[int],
        layout: str,
        classes: list[str],
        tally: Counter[str],
    ) -> Packed:
        """Write a shard for each task, which has the samples between two `bounds`."""
        storage, folder = self.storage, self.destination.folder
        entries = self.destination.write(self.runner, produce, tasks, np.diff(bounds).tolist())
        url = join(folder, self.destination.prefix + labels.FILE)
        if classes:
            with storage.create(url, overwrite=True) as file:
                file.write(labels.encode(classes))
        elif storage.exists(url):  # those of the dataset that was replaced
            storage.remove(url)
        urls, size = [redact(join(folder, entry.name)) for entry in entries], sum(entry.size for entry in entries)
        return Packed(urls, bounds[-1], size, layout, classes, tally["hidden"], tally["ignored"], tally["renamed"])
