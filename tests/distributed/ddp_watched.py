"""Runs the DDP example under torchrun, and reports what it trained on."""

import os
import sys
import time

import torch.distributed as dist
import train_ddp
from launching import report, trained_on


def train(name, stop=None):
    args = train_ddp.parse([*sys.argv[2:], f"--checkpoint={name}.pt"])
    report(name, trained_on(train_ddp.train, args, "cpu", stop=stop), dist.get_rank())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if sys.argv[1] == "fewer":
        train("fewer")
        dist.destroy_process_group()
        sys.exit()
    train("whole")

    # The second run stands still inside its 9th step, so that the kill comes at a known place.
    loss, calls = train_ddp.nn.functional.cross_entropy, iter(range(8))

    def stalling(logits, labels):
        if next(calls, None) is None:
            report("pid", os.getpid(), dist.get_rank())
            time.sleep(170)
        return loss(logits, labels)

    train_ddp.nn.functional.cross_entropy = stalling
    train("killed")
