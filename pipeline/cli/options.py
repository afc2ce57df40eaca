"""Arguments that several commands share. Each `add_x(parser)` has an `x(args)` that gives the function's keywords."""

from __future__ import annotations

import argparse
import json
import os
import pkgutil
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardline.sources.errors import UsageError


def positive(text: str) -> int:
    """An argument that is a whole number of at least 1."""
    if not re.fullmatch(r"\d[\d_]*(?<!_)", text) or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def imported(place: str, option: str, form: str) -> Any:
    """The object at MODULE:NAME. An error names the `option` that gave it, and the `form` that this takes."""
    if os.getcwd() not in sys.path:  # An installed command does not look there, as `python -m` does.
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(place)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"{option} cannot import {place!r}: {error}. Write it as {form}.") from None


def names(text: str) -> list[str]:
    """An argument of names with commas between them."""
    return [name.strip() for name in text.split(",") if name.strip()]


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d)?) *(?:([kmgt])(i?))?b?", text.lower())
    scale = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ") if match else 0
    if not match or float(match[1]) * scale < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 1GiB")
    return int(float(match[1]) * scale)


def add_storage(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-options", metavar="JSON", help="fsspec's storage options: a JSON object, or a file that holds one"
    )


def storage(args: argparse.Namespace) -> dict[str, Any]:
    text = args.storage_options
    if text is None:
        return {"storage_options": None}
    try:  # No message quotes the text, which may hold a secret.
        value = json.loads(text if text.lstrip().startswith("{") else Path(text).expanduser().read_bytes())
    except OSError as error:
        raise UsageError(f"--storage-options is neither a JSON object nor a readable file: {error.strerror}.") from None
    except ValueError as error:
        cause = f"{error.msg} at character {error.pos}" if isinstance(error, json.JSONDecodeError) else "not UTF-8"
        raise UsageError(f"--storage-options is not JSON: {cause}.") from None
    if not isinstance(value, dict):
        raise UsageError('--storage-options must be a JSON object, such as {"anon": true}.')
    return {"storage_options": value}


def add_shards(parser: argparse.ArgumentParser, index: bool = True) -> None:
    parser.add_argument("urls", nargs="+", metavar="URL", help="shards: files, folders, braces or globs")
    add_storage(parser)
    parser.add_argument("--no-end-marker", action="store_true", help="accept shards that lack tar's end marker")
    if index:
        group = parser.add_mutually_exclusive_group()
        group.add_argument("--index", metavar="FOLDER", default=True, help="the index, if not beside the shards")
        group.add_argument("--no-index", dest="index", action="store_false", help="look for no index")


def shards(args: argparse.Namespace) -> dict[str, Any]:
    index = {"index": args.index} if "index" in args else {}
    return {"urls": args.urls, "end_marker": not args.no_end_marker, **index, **storage(args)}


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.replace("-", "_").isidentifier():
        raise argparse.ArgumentTypeError("write it as NAME=VALUE")
    words = {"True": True, "False": False, "None": None, "\\t": "\t"}
    with suppress(ValueError):
        return name.replace("-", "_"), words[value] if value in words else json.loads(value)
    return name.replace("-", "_"), value


def add_format(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", metavar="NAME", help="shards, parquet, jsonl, tokens or another source (default: by the files)")
    told = "an option of that source, such as length=1024; VALUE is JSON, or else text"
    add("--option", dest="format_options", type=_option, action="append", metavar="NAME=VALUE", help=told)


def format(args: argparse.Namespace) -> dict[str, Any]:
    return {"format": args.format, "format_options": dict(args.format_options) if args.format_options else None}


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-j", "--workers", type=positive, metavar="N", help="tasks at a time (default: every core)")
    parser.add_argument("--ray", action="store_true", help="run on the Ray cluster at RAY_ADDRESS, or this machine's")


def workers(args: argparse.Namespace) -> dict[str, Any]:
    return {"workers": args.workers, "ray": args.ray, "progress": args.progress}


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="a folder, or a pattern such as data/train-%%06d.tar")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--shard-size", type=_size, metavar="SIZE", help="about so large a shard (default: 250MB)")
    group.add_argument("--shard-samples", type=positive, metavar="N", help="at most so many samples in a shard")
    group.add_argument("--shards", type=positive, metavar="N", help="so many shards")
    parser.add_argument("--compress", choices=["gz", "zst", "xz", "bz2"], help="compress the shards")
    parser.add_argument("--checksums", action="store_true", help="store a checksum of every field in the index")
    parser.add_argument("--seed", type=int, default=0, help="of the shuffle (default: 0)")
    parser.add_argument("--overwrite", action="store_true", help="replace OUT's shards, or another unfinished job")


def output(args: argparse.Namespace) -> dict[str, Any]:
    chosen = ("out", "shard_size", "shard_samples", "shards", "compress", "checksums", "seed", "overwrite")
    return {name: getattr(args, name) for name in chosen}


def add_images(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("images").add_argument
    add("--max-side", type=positive, metavar="PIXELS", help="shrink larger images")
    add("--quality", type=positive, default=90, help="of shrunk JPEG and WebP images (default: 90)")
    add("--mask-fields", type=names, metavar="FIELD,...", help="shrink these by the nearest pixel (default: by name)")
    add("--pixels", choices=["npy", "ppm"], help="store RGB pixels, which need no decoding")
    add("--pixel-fields", type=names, metavar="FIELD,...", help="the fields to store so (default: jpg, png and so on)")


def images(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("max_side", "quality", "pixels", "pixel_fields", "mask_fields")}
