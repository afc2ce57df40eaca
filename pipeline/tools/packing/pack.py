"""Tell whether a source is loose files or another format's data, and pack it as that."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, Literal

from shardline.sources.errors import DataError, ShardlineWarning, UsageError
from shardline.sources.hashing import derive
from shardline.sources.loose.finding import LISTINGS, Rules
from shardline.sources.storage import Storage, basename, redact
from shardline.sources.storage.urls import local_path, split_query
from shardline.tools.detecting import FormatOptions, format_of
from shardline.tools.jobs.destination import Destination, Sizing
from shardline.tools.jobs.progress import Report
from shardline.tools.jobs.runner import Runner
from shardline.tools.packing.data import Source, pack_data
from shardline.tools.packing.job import Job, Packed
from shardline.tools.packing.loose import pack_files
from shardline.tools.recoding import Recoding
from shardline.tools.values import MEDIA

_LOOKED_AT = 5000  # files of a folder
_TEXT = ("csv", "jsonl", "lines")


def pack(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    format_options: FormatOptions = None,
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
    work: str | os.PathLike[str] | None = None,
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
    """Pack loose files, or any source, into shuffled, indexed shards. The same call continues a run that was killed.

    The bytes depend on the source and these options, never on `workers` or `ray`.

    Args:
        source: A folder, a zip, a CSV, JSON Lines or Parquet listing, or the files of another source.
        out: A folder, or a pattern as for `ShardWriter`.
        format: The source whose samples to pack, such as "jsonl". MDS, TFRecord, token files, and Parquet files
            that hold bytes are known without it.
        format_options: That source's own options, such as {"length": 1024}.
        layout: "classes" for a class in each subfolder, "stems" for files that share a stem, or "listing". By default
            it is told from the source.
        compound: Extensions that hold a dot, such as "seg.png". Other dots belong to the stem.
        classes: The class names in the order of their numbers, or a file of them, such as another pack's
            `classes.json`. By default the names found, sorted.
        root: The folder that a listing's paths start from, if not its own, or the folder to pack within a zip.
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
        work: For another format, a folder with room for an uncompressed copy of the data, as for `reshard`.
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
    columns: dict[str, Any] = {"label_column": label_column, "text_column": text_column, "key_column": key_column}
    rules = Rules(layout=layout, compound=compound, classes=classes, root=root, files=files, **columns)
    with (
        Storage(storage_options) as storage,
        Runner(workers, ray, progress) as runner,
        Destination(storage, out, compress, checksums, overwrite) as destination,
    ):
        job = Job(storage, runner, destination, sizing, recoding, derive(seed, "pack") if shuffle else None)
        if data := _as_data(storage, source, rules, format, format_options):
            with closing(data.catalog):
                return pack_data(job, data, rules, None if work is None else os.fspath(work), ray)
        if format_options:
            raise UsageError(f"{redact(source)} is taken as loose files. For format_options, name a format (--format).")
        return pack_files(job, source, rules)


def _loose(url: str, name: str | None) -> Any:
    message = f"Each file of {redact(url)} becomes a sample. To pack their rows instead, pass --format {name}."
    warnings.warn(message, ShardlineWarning, stacklevel=2)


def _as_data(storage: Storage, url: str, rules: Rules, format: str | None, options: FormatOptions) -> Source | None:
    """None for a folder, a listing or a zip of loose files."""
    is_loose = bool(rules.layout or rules.compound or rules.root or rules.files is not None)
    if format not in (None, "files"):
        if (name := format_of(storage, url, format)) is None:
            raise UsageError("Tar shards are packed already. To shuffle or resize them, use reshard.")
        if is_loose:
            raise UsageError(f"layout, compound, root and files apply to loose files, not to the format {name!r}.")
        return Source(storage, url, name, options)
    is_there = storage.is_local(url) and os.path.exists(local_path(url))
    is_pattern = not is_there and bool(re.search(r"\*|\{.*\}", split_query(url)[0]))
    ending = os.path.splitext(basename(url))[1].lower()
    is_folder = os.path.isdir(local_path(url)) if is_there else not is_pattern and (not ending or url.endswith("/"))
    if format or is_loose or not storage.seekable(url):
        return None
    try:
        name = format_of(storage, url)
    except UsageError:
        if is_pattern:
            raise
        return None
    if is_pattern and name in _TEXT:
        raise UsageError(f"A listing is one file. To pack the rows of {redact(url)} as they are, pass --format {name}.")
    # A table or a record that lies among pictures or sounds is about them, but a dataset may have a logo.
    files = islice(storage.walk(url), _LOOKED_AT) if is_folder and name not in (None, "files", *_TEXT) else ()
    media = [file for file in files if basename(file).lower().rpartition(".")[2] in MEDIA]
    if len(media) > 2 or len({file.rpartition("/")[0] for file in media}) > 1:
        return None if name == "tokens" else _loose(url, name)
    if name is None or name in ("files", *_TEXT) or (is_folder and name not in ("mds", "tfrecords", "parquet")):
        return _loose(url, name) if is_folder and name in ("jsonl", "csv") else None
    if name == "parquet" and not is_pattern and not options and (is_folder or ending in (*LISTINGS, "")):
        try:
            table = Source(storage, url, name, None)
            return table if table.survey(Rules()).has_files else _loose(url, name) if is_folder else None
        except DataError:
            if is_folder:
                raise
            return None  # A listing's reader meets the damage too.
    return Source(storage, url, name, options)
