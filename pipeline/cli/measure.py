"""`shardline measure`."""

from __future__ import annotations

import argparse
from typing import Any

from shardline import tools
from shardline.cli import options
from shardline.cli.terminal import Result, counted

_OWN = ("out", "size", "duration", "tokens", "text_field", "add_special_tokens", "decodes", "overwrite")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_shards(parser)
    parser.add_argument("out", metavar="OUT", help="a folder for a table for each shard, or one .parquet file")
    parser.add_argument("--overwrite", action="store_true", help="replace tables that exist")
    add = parser.add_argument_group("columns").add_argument
    field: dict[str, Any] = {"nargs": "?", "const": True, "default": False, "metavar": "FIELD"}
    add("--size", **field, help="width and height of an image (default field: by extension)")
    add("--duration", **field, help="duration, frames and sample_rate of a sound or video (default field: likewise)")
    add("--tokens", metavar="TOKENIZER", help="tokens, by a tokenizer.json, its folder or a name on the Hub")
    add("--text-field", default="text;txt", metavar="FIELD", help="the text for --tokens (default: text or txt)")
    add("--no-special-tokens", dest="add_special_tokens", action="store_false", help="count no [CLS] and the like")
    add("--decodes", action="store_true", help="decodes and error: decode every field, and mark samples that fail")
    add("--function", metavar="MODULE:NAME", help="the columns of the dict that this returns for a sample")
    options.add_workers(parser)


def run(args: argparse.Namespace) -> Result:
    done = tools.measure(
        **{name: getattr(args, name) for name in _OWN},
        function=None if args.function is None else options.imported(args.function, "--function", "MODULE:NAME"),
        **options.shards(args),
        **options.workers(args),
    )
    where = done.urls[0] if len(done.urls) == 1 else f"{len(done.urls):,} tables, from {done.urls[0]} on"
    lines = [f"Wrote {counted(done.samples, 'row')} of {', '.join(done.columns)} into {where}."]
    if args.decodes:
        lines.append(f"Samples that failed: {done.failed:,}")
    return Result(done, lines)
