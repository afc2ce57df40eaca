"""`shardline pack`."""

from __future__ import annotations

import argparse

from shardline import tools
from shardline.cli import options
from shardline.cli.terminal import Result, counted, size

_OWN = (
    *("source", "layout", "compound", "classes", "shuffle", "work"),
    *("root", "files", "label_column", "text_column", "key_column"),
)
_LAYOUTS = {"classes": "a class for each folder", "stems": "files that share a stem", "listing": "a row each"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder, a zip, a listing (CSV, JSON Lines, Parquet), or another format")
    options.add_output(parser)
    options.add_format(parser)
    add("--layout", choices=list(_LAYOUTS), help="how SOURCE is arranged (default: told from it)")
    add("--compound", type=options.names, default=(), metavar="EXT,...", help="extensions with a dot, such as seg.png")
    add("--classes", metavar="FILE", help="number classes as this classes.json or list of names does")
    add("--no-shuffle", dest="shuffle", action="store_false", help="keep the order of the paths or rows")
    add("--work", metavar="FOLDER", help="for the temporary copy of another format's data (default: in OUT)")
    options.add_images(parser)
    options.add_storage(parser)
    options.add_workers(parser)
    add = parser.add_argument_group("for a listing").add_argument
    add("--root", metavar="FOLDER", help="where its paths start (default: its own folder); or a folder within a zip")
    add("--files", type=options.names, metavar="COLUMN,...", help="the columns that name files")
    add("--label-column", metavar="COLUMN", help="becomes the cls field")
    add("--text-column", metavar="COLUMN", help="becomes the txt field")
    add("--key-column", metavar="COLUMN", help="holds the keys")


def run(args: argparse.Namespace) -> Result:
    own = {name: getattr(args, name) for name in _OWN} | options.format(args)
    done = tools.pack(
        **own, **options.images(args), **options.output(args), **options.storage(args), **options.workers(args)
    )
    lines = [
        f"Packed {counted(done.samples, 'sample')} ({_LAYOUTS.get(done.layout, done.layout)}) into "
        f"{counted(len(done.urls), 'shard')} ({size(done.size)}), from {done.urls[0]} on."
    ]
    notes = {
        "Classes": len(done.classes),
        "Hidden files and folders passed over": done.hidden,
        "Other files left out": done.ignored,
        "Keys changed, for a dot or a repeat": done.renamed,
    }
    return Result(done, lines + [f"{what}: {count:,}" for what, count in notes.items() if count])
