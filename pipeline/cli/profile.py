"""`shardline profile`."""

from __future__ import annotations

import argparse

from shardline import tools
from shardline.cli import configs, options
from shardline.cli.terminal import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML, TOML or JSON file")
    configs.add_config(parser)
    parser.add_argument("--seconds", type=float, default=10.0, help="how long to run (default: 10)")
    parser.add_argument("--steps", type=options.positive, metavar="N", help="stop sooner, after so many steps")
    parser.add_argument("--step-seconds", type=float, default=0.0, metavar="S", help="the time of the model's step")


def run(args: argparse.Namespace) -> Result:
    done = tools.profile(
        args.config, **configs.config(args), seconds=args.seconds, steps=args.steps, step_seconds=args.step_seconds
    )
    stats = done.stats
    data = {"startup": done.startup, "steps": done.steps, "seconds": done.seconds, "waited": stats.waited}
    verdict = {"bottleneck": stats.bottleneck, "advice": stats.advice}
    return Result({**data, **verdict, "stages": [row._asdict() for row in stats.stages]}, str(done).split("\n"))
