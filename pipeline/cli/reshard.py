"""`shardline reshard`."""

from __future__ import annotations

import argparse

from shardline import tools
from shardline.cli import options
from shardline.cli.terminal import Result, counted, size
from shardline.sources.listing import decode_saved
from shardline.sources.storage import Storage, redact

_OWN = ("shuffle", "regroup", "rekey", "require", "fields", "skip_damaged", "work")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shards(parser)
    options.add_output(parser)
    add = parser.add_argument
    add("--shuffle", action="store_true", help="shuffle over the whole dataset")
    add("--regroup", action="store_true", help="join members that have one key but lie apart")
    add("--rekey", action="store_true", help="replace each key by the sample's number")
    add("--keep", metavar="FILE", help="only the keys in this file, one a line")
    add("--drop", metavar="FILE", help="not the keys in this file, one a line")
    add("--require", type=options.names, metavar="FIELD,...", help="only samples that have these fields")
    add("--fields", type=options.names, metavar="FIELD,...", help="only these fields")
    add("--skip-damaged", action="store_true", help="leave out what is damaged, and count it")
    add("--work", metavar="FOLDER", help="for the temporary copy of the data")
    options.add_images(parser)
    options.add_workers(parser)


def _keys(args: argparse.Namespace, url: str | None) -> set[str] | None:
    if url is None:
        return None
    with Storage(options.storage(args)["storage_options"]) as storage:
        lines = decode_saved(storage.read(url), redact(url)).replace("\r", "\n").split("\n")
    return {form for line in lines for form in (line, line.strip(), line.strip().strip('"')) if form}


def run(args: argparse.Namespace) -> Result:
    done = tools.reshard(
        **{name: getattr(args, name) for name in _OWN},
        keep=_keys(args, args.keep),
        drop=_keys(args, args.drop),
        **options.images(args),
        **options.shards(args),
        **options.output(args),
        **options.workers(args),
    )
    lines = [
        f"Wrote {counted(done.samples, 'sample')} into {counted(len(done.urls), 'shard')} ({size(done.size)}), "
        f"from {done.urls[0]} on."
    ]
    if done.filtered or any(value is not None for value in (args.keep, args.drop, args.require)):
        lines.append(f"Filtered out: {done.filtered:,}")
    if done.damaged:
        lines.append(f"Damaged samples or stretches skipped: {done.damaged:,}")
    return Result(done, lines)
