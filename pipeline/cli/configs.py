"""The arguments of the commands that take a config."""

from __future__ import annotations

import argparse
import os
import pkgutil
import sys
from typing import Any

from shardline.sources.errors import UsageError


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
        allow[name] = _imported(place) if equals else True
    return {"overrides": args.set, "allow": allow}


def _imported(place: str) -> Any:
    if os.getcwd() not in sys.path:  # An installed command does not look there, as `python -m` does.
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(place)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"--allow cannot import {place!r}: {error}. Write it as NAME=MODULE:FUNCTION.") from None
