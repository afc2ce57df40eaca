"""`shardline get`."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

from shardline.cli import options
from shardline.cli.terminal import Result, size
from shardline.sources.errors import DataError, UsageError
from shardline.sources.storage import Storage
from shardline.sources.storage.pending import exists_error
from shardline.stages.samples import own_name
from shardline.tools.inspecting import get
from shardline.tools.values import as_bytes

_SHOWN = 200  # characters of a text field


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("key", metavar="KEY")
    options.add_shards(parser)
    options.add_format(parser)
    parser.add_argument("--field", metavar="NAME", help="only this field: its bytes go to stdout")
    parser.add_argument("--out", metavar="FOLDER", help="save each field there as a file")
    parser.add_argument("--overwrite", action="store_true", help="replace files in FOLDER")


def run(args: argparse.Namespace) -> Result:
    sample = get(args.key, **options.shards(args), **options.format(args), progress=args.progress)
    args.field = args.field and own_name(sample, args.field)
    key, shard = sample.pop("__key__"), sample.pop("__url__")
    sample = {name: as_bytes(value) for name, value in sample.items()}
    if args.field is not None:
        if args.field not in sample:
            raise DataError(f"The sample {key!r} has no field {args.field!r}. It has: {', '.join(sample)}.")
        sample = {args.field: sample[args.field]}
    fields: dict[str, dict[str, Any]] = {
        name: {"size": len(data), "text": _text(data)} for name, data in sample.items()
    }
    data = {"key": key, "shard": shard, "fields": fields}
    if args.out is not None:
        paths = _save(key, sample, args.out, args.overwrite)
        return Result(data | {"files": paths}, paths)
    if args.field is None:
        return Result(data, [f"{key}  {shard}", *(_line(name, **about) for name, about in fields.items())])
    if args.json or not sys.stdout.isatty():
        return Result(data, sample[args.field])
    if (text := fields[args.field]["text"]) is None:
        raise UsageError(f"The field {args.field!r} is not text. Redirect the output to a file, or pass --out.")
    return Result(data, text.splitlines())


def _text(data: bytes) -> str | None:
    try:
        return None if b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return None


def _line(name: str, text: str | None, **about: int) -> str:
    shown = "" if text is None else "  " + text[:_SHOWN] + "..." * (len(text) > _SHOWN)
    return f"  {name}  {size(about['size'])}{shown}"


def _save(key: str, sample: dict[str, bytes], folder: str, overwrite: bool) -> list[str]:
    # Only the base name: a key may hold "..", or start at the root. So may a column's name.
    paths = [os.path.join(folder, f"{key.rpartition('/')[2]}.{name.replace('/', '_')}") for name in sample]
    for path in paths:
        if os.path.lexists(path) and not overwrite:
            raise exists_error(path)
    with Storage() as storage:
        for path, data in zip(paths, sample.values()):
            with storage.create(path, overwrite) as file:
                file.write(data)
    return paths
