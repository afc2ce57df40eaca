"""`shardline verify`."""

from __future__ import annotations

import argparse

from shardline import tools
from shardline.cli import options
from shardline.cli.terminal import Result, as_flags, counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shards(parser)
    options.add_format(parser)
    parser.add_argument("--decode", action="store_true", help="also decode every field")
    parser.add_argument("--work", metavar="FOLDER", help="for unfinished results (default: ~/.cache/shardline)")
    options.add_workers(parser)


def run(args: argparse.Namespace) -> Result:
    done = tools.verify(
        **options.shards(args), **options.format(args), decode=args.decode, work=args.work, **options.workers(args)
    )
    lines = [
        f"{f.kind}: {f.shard}{'' if f.key is None else f', key {f.key!r}'}: {as_flags(f.message)}"
        for f in done.findings
    ]
    read = f"{counted(done.shards, 'shard')} of {counted(done.samples, 'sample')}"
    read += f", read as {done.format}" if done.format else ""
    lines.append(f"{counted(len(done.findings), 'finding')} in {read}.")
    return Result(done, lines, int(bool(done.findings)))
