"""Plan every sample's place, then write each shard in a task."""

from __future__ import annotations

import hashlib
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from shardline.sources.errors import DataError, ReadError, ShardlineWarning, UsageError
from shardline.sources.hashing import derive, permutation
from shardline.sources.shards.background import THREADS, concurrently
from shardline.sources.storage import Storage, basename, join, redact
from shardline.sources.storage.urls import local_path
from shardline.tools.jobs.destination import Destination, Sizing, same_place, tar_size
from shardline.tools.jobs.journal import dumps, loads
from shardline.tools.jobs.progress import Report, reached
from shardline.tools.jobs.runner import Runner
from shardline.tools.packing import labels
from shardline.tools.packing.listings import Columns, Listing
from shardline.tools.packing.naming import File, Planned, unique_keys
from shardline.tools.packing.trees import read_tree
from shardline.tools.recoding import Recoding

_LISTINGS = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx", ".xls")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


@dataclass(frozen=True)
class Packed:
    """What `pack` wrote.

    Attributes:
        urls: The shards.
        samples: How many they hold.
        size: Their bytes.
        layout: "classes", "stems" or "listing".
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


def pack(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    layout: str | None = None,
    compound: Sequence[str] = (),
    classes: Sequence[str] | str | os.PathLike[str] | None = None,
    root: str | os.PathLike[str] | None = None,
    files: Sequence[str] | None = None,
    label_column: str | None = None,
    text_column: str | None = None,
    key_column: str | None = None,
    max_side: int | None = None,
    quality: int = 90,
    pixels: Literal["npy", "ppm"] | None = None,
    pixel_fields: Sequence[str] | None = None,
    mask_fields: Sequence[str] | None = None,
    shuffle: bool = True,
    shard_size: int | None = None,
    shard_samples: int | None = None,
    shards: int | None = None,
    compress: str | None = None,
    checksums: bool = False,
    seed: int = 0,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    workers: int | None = None,
    ray: bool = False,
    progress: Report | None = None,
) -> Packed:
    """Pack loose files into shuffled, indexed shards. The same call continues a run that was killed.

    The bytes depend on the source and these options, never on `workers` or `ray`.

    Args:
        source: A folder, or a CSV, JSON Lines or Parquet listing.
        out: A folder, or a pattern as for `ShardWriter`.
        layout: "classes" for a class in each subfolder, "stems" for files that share a stem, or "listing". By default
            it is told from the source.
        compound: Extensions that hold a dot, such as "seg.png". Other dots belong to the stem.
        classes: The class names in the order of their numbers, or a file of them, such as another pack's
            `classes.json`. By default the names found, sorted.
        root: The folder that a listing's paths start from, if not its own.
        files: The listing's columns that name files.
        label_column: Its column for the `cls` field.
        text_column: Its column for the `txt` field.
        key_column: Its column of keys.
        max_side: Shrink images so that no side is longer.
        quality: Of shrunk JPEG and WebP images.
        pixels: Store images as RGB pixels, which need no decoding, in a field with this extension.
        pixel_fields: The fields to store so. By default those named as a bare image extension, such as "jpg".
        mask_fields: The fields to shrink by the nearest pixel. By default those named like "seg.png" or "mask.png".
        shuffle: False keeps the order of the paths or rows.
        shard_size: About so many bytes in a shard, before images are changed and compression. By default 250 MB.
        shard_samples: Or at most so many samples in a shard.
        shards: Or so many shards.
        compress: "gz", "zst", "xz" or "bz2".
        checksums: Store a checksum of every field in the index.
        seed: Of the shuffle.
        overwrite: Replace the output's shards, or another job that is unfinished there.
        storage_options: For fsspec, for both the source and the output.
        workers: How many tasks run at a time. By default one for each core.
        ray: Run them on the Ray cluster that this process is connected to, or else the one at `RAY_ADDRESS`.
        progress: Called, from any thread, with a tuple of `action`, `unit`, `done`, `total` and `rate`.

    Examples:
        >>> import pathlib
        >>> for name in ("loose/cat/1.txt", "loose/dog/1.txt"):
        ...     pathlib.Path(name).parent.mkdir(parents=True)
        ...     _ = pathlib.Path(name).write_text(name)
        >>> done = sl.tools.pack("loose", "packed")
        >>> done.samples, done.classes
        (2, ['cat', 'dog'])
    """
    sizing, source = Sizing(shard_size, shard_samples, shards), os.fspath(source)
    recoding = Recoding(max_side, quality, pixels, pixel_fields, mask_fields)
    columns = Columns([files] if isinstance(files, str) else files, label_column, text_column, key_column)
    tally: Counter[str] = Counter()
    with (
        Storage(storage_options) as storage,
        Runner(workers, ray, progress) as runner,
        Destination(storage, out, compress, checksums, overwrite) as destination,
    ):
        layout, planned = _find(storage, source, layout, compound, root, columns, destination, tally)
        given = None if classes is None else labels.load(storage, classes)
        places = {s.label: s.place or redact(source) for s in reversed(planned) if s.label is not None}
        numbers, names = labels.number(places, given, layout == "listing")
        if layout == "classes" and given is None and names and {name.lower() for name in names} <= _SPLITS:
            message = f"The classes are {names}, which look like splits. If they are, pack each folder by itself."
            warnings.warn(message, ShardlineWarning, stacklevel=2)
        tasks, counts = _plan(planned, numbers, derive(seed, "pack") if shuffle else None, sizing, destination, tally)
        job = {
            "files, order or sizes": [hashlib.blake2b(task).hexdigest() for task in tasks],
            "shrinking": recoding.describe(),
            "classes": names,
        }
        destination.claim(job, [destination.prefix + labels.FILE])
        entries = destination.write(runner, partial(_produce, storage, recoding), tasks, counts)
        _record(storage, join(destination.folder, destination.prefix + labels.FILE), names)
    urls, size = [redact(join(destination.folder, e.name)) for e in entries], sum(e.size for e in entries)
    return Packed(urls, len(planned), size, layout, names, tally["hidden"], tally["ignored"], tally["renamed"])


def _find(
    storage: Storage,
    source: str,
    layout: str | None,
    compound: Sequence[str],
    root: str | os.PathLike[str] | None,
    columns: Columns,
    destination: Destination,
    tally: Counter[str],
) -> tuple[str, list[Planned]]:
    if layout not in (None, "classes", "stems", "listing"):
        raise UsageError(f'layout is "classes", "stems", "listing" or None, not {layout!r}.')
    if storage.is_local(source):
        is_listing = not os.path.isdir(local_path(source))
    else:
        is_listing = not storage.seekable(source) or basename(source).lower().endswith(_LISTINGS)
    if layout == "listing" or (layout is None and is_listing):
        layout, planned = (
            "listing",
            Listing(storage, source, None if root is None else os.fspath(root), columns).samples(),
        )
    elif root is not None or any(value is not None for value in vars(columns).values()):
        raise UsageError(f"{redact(source)} is a folder. A root and columns apply only to a listing.")
    elif (out := same_place(storage, destination.folder)) == same_place(storage, source):
        raise UsageError(f"The shards cannot go into {redact(source)} itself. Choose another folder.")
    else:
        endings = [ending.lower().lstrip(".") for ending in ([compound] if isinstance(compound, str) else compound)]
        layout, planned = read_tree(storage, source, layout, sorted(endings, key=len, reverse=True), out, tally)
    if not planned:
        raise DataError(f"{redact(source)} holds no samples.")
    return layout, planned


def _plan(
    planned: list[Planned],
    numbers: Mapping[str, int],
    seed: int | None,
    sizing: Sizing,
    destination: Destination,
    tally: Counter[str],
) -> tuple[list[bytes], list[int]]:
    """Each shard's samples, serialised, and their number."""
    samples = []
    for key, (wanted, fields, label, _) in zip(unique_keys([sample.key for sample in planned]), planned):
        if label is not None:
            if "cls" in fields:
                raise DataError(
                    f"{wanted}.cls lies in a class's folder, which gives it a cls too. Use the stems layout."
                )
            fields["cls"] = b"%d" % numbers[label]
        tally["renamed"] += key != wanted
        samples.append((key, fields))
    if seed is not None:
        samples = [samples[at] for at in permutation(len(samples), seed).tolist()]
    sizes = np.array([tar_size(v.size if isinstance(v, File) else len(v) for v in f.values()) for _, f in samples])
    ends = np.cumsum(sizes)
    middles = ends - sizes // 2
    bounds = destination.bounds(sizing, len(samples), int(ends[-1]), lambda byte: int(middles.searchsorted(byte)))
    return [dumps(samples[start:stop]) for start, stop in pairwise(bounds)], np.diff(bounds).tolist()


def _record(storage: Storage, url: str, classes: list[str]) -> None:
    if classes:
        with storage.create(url, overwrite=True) as file:
            file.write(labels.encode(classes))
    elif storage.exists(url):  # those of the dataset that was replaced
        storage.remove(url)


def _produce(storage: Storage, recoding: Recoding, task: bytes) -> Iterator[dict[str, Any]]:
    """The samples of one shard."""
    planned = loads(task)

    def load(plan: tuple[str, dict[str, Any]]) -> dict[str, Any]:
        key, fields = plan
        sample: dict[str, Any] = {"__key__": key}
        for field, value in fields.items():
            sample[field] = value if isinstance(value, bytes) else _read(storage, value[0])
        return recoding.apply(
            sample, lambda field: key if isinstance(fields[field], bytes) else redact(fields[field][0])
        )

    for start in range(0, len(planned), THREADS):
        reached(start / len(planned))
        some = planned[start : start + THREADS]
        remote = any(isinstance(value, list) and "://" in value[0] for value in some[0][1].values())
        yield from concurrently(load, some) if remote else map(load, some)


def _read(storage: Storage, url: str) -> bytes:
    if not url.startswith("/"):
        return storage.read(url)
    try:  # `Storage.read` would cost more than a small file does
        with open(url, "rb", buffering=0) as file:
            return file.readall()
    except OSError as error:
        raise ReadError(f"Cannot read {url}: {error.strerror}.") from None
