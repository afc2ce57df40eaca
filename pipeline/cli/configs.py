"""The arguments of the commands that take a config."""

from __future__ import annotations

import argparse
from typing import Any

from shardline.cli.options import imported


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set", action="append", default=[], metavar="PATH=VALUE", help="override a value of the config"
    )
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="WHAT",
        help="let the config use NAME=MODULE:FUNCTION, or pipe:, allow_pickle, storage_options or a PROTOCOL://",
    )


def config(args: argparse.Namespace) -> dict[str, Any]:
    allow: dict[str, Any] = {}
    for text in args.allow:
        name, equals, place = text.partition("=")
        allow[name] = imported(place, "--allow", "NAME=MODULE:FUNCTION") if equals else True
    return {"overrides": args.set, "allow": allow}
