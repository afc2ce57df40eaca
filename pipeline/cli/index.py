"""`shardline index`."""

from __future__ import annotations

import argparse

from shardline import tools
from shardline.cli import options
from shardline.cli.terminal import Result, counted, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shards(parser, index=False)
    options.add_format(parser)
    parser.add_argument("--out", metavar="FOLDER", help="put the index there, for shards that are read-only")
    parser.add_argument("--checksums", action="store_true", help="store a checksum of every field")
    parser.add_argument("--overwrite", action="store_true", help="index anew the shards whose index still fits")
    options.add_workers(parser)


def run(args: argparse.Namespace) -> Result:
    done = tools.index(
        **options.shards(args),
        **options.format(args),
        out=args.out,
        checksums=args.checksums,
        overwrite=args.overwrite,
        **options.workers(args),
    )
    if done.format and not done.shards:
        return Result(done, [f"Nothing to do: sl.{done.format} counts its samples without an index."])
    files = counted(done.shards, "file" if done.format else "shard")
    return Result(done, [f"Indexed {counted(done.samples, 'sample')} in {files} ({size(done.size)})."])
