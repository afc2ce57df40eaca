"""`shardline preview`."""

from __future__ import annotations

import argparse

from shardline import tools
from shardline.cli import configs, options
from shardline.cli.terminal import Result, counted, size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shards(parser)
    options.add_format(parser)
    parser.epilog = "In place of the shards, give a config to see the samples after its stages."
    parser.add_argument("-o", "--out", default="preview.html", help="the page (default: preview.html)")
    parser.add_argument("-n", "--count", type=options.positive, default=48, help="samples to show (default: 48)")
    parser.add_argument("--shuffle", action="store_true", help="draw the samples from all over the shards")
    parser.add_argument("--overwrite", action="store_true", help="replace the page")
    configs.add_config(parser)


def run(args: argparse.Namespace) -> Result:
    keywords = options.shards(args) | options.format(args) | configs.config(args)
    urls = keywords.pop("urls")
    data = urls[0] if len(urls) == 1 else urls
    done = tools.preview(data, args.out, count=args.count, shuffle=args.shuffle, overwrite=args.overwrite, **keywords)
    return Result(done, [f"Wrote {counted(done.samples, 'sample')} to {done.out} ({size(done.size)})."])
