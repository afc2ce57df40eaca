"""`shardline plan`."""

from __future__ import annotations

import argparse
from itertools import groupby

from shardline import tools
from shardline.cli import options
from shardline.cli.terminal import Result, counted, size, table

_KNOWN = {"offsets": "indexed", "counts": "with counts, read from end to end", "nothing": "without counts"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shards(parser)
    parser.add_argument("--world-size", type=options.positive, required=True, metavar="N", help="the number of ranks")
    parser.add_argument("--batch-size", type=options.positive, required=True, metavar="N", help="of one rank")
    parser.add_argument("--shuffle", type=options.positive, metavar="N", help="the shuffle window (default: none)")
    parser.add_argument("--lanes", type=options.positive, metavar="N", help="(default: the world size)")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    parser.add_argument("--epoch", type=int, default=0, help="(default: 0)")
    parser.add_argument("--counts", metavar="N|FILE", help="samples in each shard, where there is no index")
    ending = parser.add_mutually_exclusive_group()
    ending.add_argument("--drop-last", action="store_true", help="give only full batches")
    ending.add_argument("--pad", action="store_true", help="fill the last batch")
    parser.add_argument("--step", type=int, help="print the keys of this step, counted from 0")
    parser.add_argument("--rank", type=int, default=0, help="whose keys (default: 0)")


def run(args: argparse.Namespace) -> Result:
    chosen = ("world_size", "batch_size", "shuffle", "lanes", "seed", "epoch", "drop_last", "pad", "step", "rank")
    counts = int(args.counts) if args.counts and args.counts.isdecimal() else args.counts
    done = tools.plan(**options.shards(args), counts=counts, **{name: getattr(args, name) for name in chosen})
    if done.keys is not None:
        return Result(done, done.keys)
    about, rows = "" if done.exact else "~", [["ranks", "steps", "samples", "reads"]]
    for cells, alike in groupby(
        done.ranks,
        lambda rank: [
            f"{about}{rank.steps:,}",
            f"{about}{rank.samples:,}",
            "?" if rank.bytes is None else size(rank.bytes),
        ],
    ):
        first, *others = (rank.rank for rank in alike)
        rows.append([f"{first}-{others[-1]}" if others else str(first), *cells])
    head = f"{counted(done.shards, 'shard')}, {_KNOWN[done.known]}. In one epoch, each rank has:"
    return Result(done, [head, *table(rows), *(f"Warning: {warning}" for warning in done.warnings)])
