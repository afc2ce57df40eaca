"""What the trainers' cases share. Two ranks take seven steps in an epoch of the 53 samples."""

import os

import torch.distributed as dist
from launching import outcome, report, trained_on

import shardline as sl


def counted(urls="data", **options):
    return sl.shards(urls, **options).shuffle(8).decode(jpg=None).map(lambda sample: {"labels": sample["cls"]})


def filtered():
    """Batches without a length: five steps on each rank, as the filter keeps everything of 40 samples."""
    return counted("even").select(lambda sample: True).batched(4).end_together()


def broken_and_resumed(train, stop):
    """The steps of an unbroken run, and those of a run that goes on after one that stopped. `train` takes a name."""
    whole = trained_on(train, "whole")
    assert len(trained_on(train, "broken", stop=stop)) == stop
    dist.barrier()
    return {"whole": whole, "resumed": outcome(trained_on, train, "broken")}


def run_cases(cases):
    for name, case in cases.items():
        report(name, outcome(case, name), os.environ["RANK"])
