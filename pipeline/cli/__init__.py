"""The `shardline` command. Each command is a thin call of a function in `shardline.tools`.

A command is one module of this package, listed in `COMMANDS` and imported only when it is chosen. It has:

    def add_arguments(parser: argparse.ArgumentParser) -> None
    def run(args: argparse.Namespace) -> terminal.Result

`options` adds the arguments that commands share. `--json` and `--quiet` are added to all, and `args.progress` is
the callback for long work. A command prints nothing itself: `main` prints its result or its error, escaped.
"""

from __future__ import annotations

import argparse
import importlib
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from shardline import __version__
from shardline.cli import terminal
from shardline.sources.errors import ShardlineError, UsageError

__all__ = ["main"]

COMMANDS = {
    "pack": "Pack a folder, a zip, a listing or another format into shuffled, indexed shards.",
    "index": "Index shards, text or records, without changing them.",
    "info": "Count samples, bytes and fields.",
    "ls": "List samples with their shards and fields.",
    "get": "Show or save the sample with a key.",
    "verify": "Find damage, duplicate keys, split samples and stale indexes.",
    "reshard": "Rewrite shards: even sizes, shuffled, filtered, regrouped or compressed.",
    "measure": "Write a table of each sample's size, duration, tokens or other columns.",
    "preview": "Write an HTML page of samples.",
    "plan": "Show each rank's steps and bytes, or the keys of one step.",
    "profile": "Run a config's pipeline and name its bottleneck.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        from shardline.sources.storage.urls import scrub  # only now, since --help must be quick

        raise UsageError(f"{scrub(message, '')}. See: {self.prog} --help")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="shardline", description="Prepare and inspect datasets: tar shards and other formats.")
    parser.add_argument("--version", action="version", version=f"shardline {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv and argv[0] == name:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print the result as JSON")
            command.add_argument("-q", "--quiet", action="store_true", help="show no progress")
            command.set_defaults(run=module.run)
    args, others = parser.parse_known_args(argv)
    if others:  # a value may be a secret, so only the names of flags are shown
        shown = " ".join(flag[0] if (flag := re.match(r"--[\w-]+|-\w", word)) else "***" for word in others)
        raise UsageError(f"Unrecognized arguments: {shown}. See: shardline {args.command} --help")
    return args


def _run(argv: Sequence[str]) -> int:
    args = _parse(argv)
    with terminal.StatusLine() as status, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: status.say(
            f"shardline: warning: {terminal.as_flags(str(message))}"
        )
        args.progress = None if args.quiet else status.show
        result: terminal.Result = args.run(args)
        status.clear()
        terminal.emit(result, args.json)
    return result.status


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 1 for bad data or a failure, 2 for bad usage."""
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would fail again on exit
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        terminal.complain("interrupted.")
        return 128 + signal.SIGINT
    except Exception as error:
        if os.environ.get("SHARDLINE_TRACEBACK"):
            raise
        if isinstance(error, ShardlineError | OSError | ImportError):
            terminal.complain(str(error))
        else:
            terminal.complain(f"{type(error).__name__}: {error} (SHARDLINE_TRACEBACK=1 shows where)")
        return 2 if isinstance(error, UsageError) else 1
