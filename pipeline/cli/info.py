"""`shardline info`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from shardline.cli import options
from shardline.cli.terminal import Result, size, table
from shardline.tools.inspecting import Info, info


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shards(parser)
    options.add_format(parser)
    parser.add_argument(
        "--no-fields", dest="fields", action="store_false", help="only count, which may need no reading"
    )
    options.add_workers(parser)


def run(args: argparse.Namespace) -> Result:
    found = info(**options.shards(args), **options.format(args), fields=args.fields, **options.workers(args))
    return Result(found, _lines(found))


def _lines(found: Info) -> Iterator[str]:
    counts, sizes = [s.samples for s in found.shards] or [0], [s.size for s in found.shards] or [0]
    traits = {"indexed": "indexed", "checksums": "with checksums", "compressed": "compressed"}
    told = ", ".join(f"{sum(getattr(s, name) for s in found.shards):,} {words}" for name, words in traits.items())
    if found.format:
        yield f"format   {found.format}"
    yield f"shards   {len(found.shards):,} ({told})"
    yield f"samples  {found.samples:,} ({min(counts):,} to {max(counts):,} in a shard)"
    spread = f" ({size(min(sizes))} to {size(max(sizes))} in a shard)"
    yield f"size     {size(found.size)}{spread if any(sizes) or not found.size else ''}"
    yield ""
    rows = [
        [name, f"{f.present:,}", f"{f.missing:,}", *map(size, (f.size, f.smallest, f.size / f.present, f.largest))]
        for name, f in found.fields.items()
    ]
    yield from table([["field", "present", "missing", "total", "smallest", "mean", "largest"], *rows])
