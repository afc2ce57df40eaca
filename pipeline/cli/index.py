"""`shardline index`."""

from __future__ import annotations

import argparse

from shardline import tools
from shardline.cli import options
from shardline.cli.terminal import Result, counted, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shards(parser, index=False)
    parser.add_argument("--out", metavar="FOLDER", help="put the index there, for shards that are read-only")
    parser.add_argument("--checksums", action="store_true", help="store a checksum of every field")
    parser.add_argument("--overwrite", action="store_true", help="index anew the shards whose index still fits")
    options.add_workers(parser)


def run(args: argparse.Namespace) -> Result:
    done = tools.index(
        **options.shards(args),
        out=args.out,
        checksums=args.checksums,
        overwrite=args.overwrite,
        **options.workers(args),
    )
    line = f"Indexed {counted(done.samples, 'sample')} in {counted(done.shards, 'shard')} ({size(done.size)})."
    return Result(done, [line])
