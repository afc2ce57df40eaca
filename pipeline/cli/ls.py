"""`shardline ls`."""

from __future__ import annotations

import argparse
from itertools import islice

from shardline.cli import options
from shardline.cli.terminal import Result
from shardline.tools.inspecting import Listed, ls


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shards(parser)
    options.add_format(parser)
    parser.add_argument("-l", "--long", action="store_true", help="also show each sample's shard and fields")
    parser.add_argument("-n", "--limit", type=options.positive, metavar="N", help="stop after so many samples")


def run(args: argparse.Namespace) -> Result:
    samples = islice(ls(**options.shards(args), **options.format(args)), args.limit)
    return Result(samples, (_long(sample) if args.long else sample.key for sample in samples))


def _long(sample: Listed) -> str:
    return f"{sample.key}  {sample.shard}  " + " ".join(f"{name}:{size}" for name, size in sample.fields.items())
