"""Runs an example under torchrun, and reports each batch that reaches its loss.

Its arguments: the example, a name for the reports, the steps after which to stand still, and the example's own.
"""

import importlib
import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from launching import report

FIELDS = ("__key__", "__pad__", "__documents__", "input_ids", "attention_mask")


def plain(value):
    return value.tolist() if isinstance(value, torch.Tensor) else value


if __name__ == "__main__":
    module, name, stall = sys.argv[1:4]
    del sys.argv[1:4]
    example, steps = importlib.import_module(module), itertools.count()
    loss_of = example.loss_of

    def watching(model, batch):
        if next(steps) == int(stall):  # So that the kill comes at a known place.
            report("pid", os.getpid(), dist.get_rank())
            time.sleep(170)
        loss = loss_of(model, batch)
        seen = {field: plain(batch[field]) for field in FIELDS if field in batch}
        report(name, seen | {"rank": dist.get_rank(), "loss": loss.item()}, dist.get_rank())
        return loss

    example.loss_of = watching
    example.main()
