"""Launching a script of cases on two ranks, and reading what they saw."""

from pathlib import Path

from launching import EVERYTHING, SIZES, check_epochs, check_resume, reports, run, torchrun
from shardsets import make_shards

HERE = Path(__file__).parent
EVEN = list(range(40))


def with_data(folder):
    make_shards(folder / "data", SIZES, images=True)
    make_shards(folder / "even", [10] * 4, index=False)
    return folder


def launch(script, folder):
    run([*torchrun(2), HERE / script], with_data(folder))
    return reports(folder)


def part(ranks, name):
    assert all(isinstance(rank, dict) for rank in ranks), ranks
    return [rank[name] for rank in ranks]


def check_run(ranks, saved_at, expected=EVERYTHING):
    """Three exact epochs in different orders, and a resume that takes the same steps."""
    check_epochs(part(ranks, "whole"), 3, expected)
    check_resume(part(ranks, "whole"), part(ranks, "resumed"), saved_at)
