"""Cases that real gloo groups of several sizes run, one group after the other. The arguments name the groups."""

import multiprocessing
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launching import outcome, report

import shardline as sl

LANES, SAVED_AT = 4, 2
SHAPES = [(ending, until) for ending in ("batched", "bucket") for until in ("first", "last")]


def wanted(sample):
    return int(sample["cls"]) % 5


def tokens(sample):
    """Sample number i has a few of the token i."""
    number = int(sample["cls"])
    return {"input_ids": [number] * (1 + number * number % 7)}


def documents(**options):
    return sl.shards("data", index=False, **options).shuffle(8).select(wanted).map(tokens)


def elastic(ending, until):
    """A global step has 8 blocks, or a micro-batch for each lane."""
    source = documents(lanes=LANES, elastic=True)
    batches = source.pack(6).batched(8 // dist.get_world_size()) if ending == "batched" else source.bucket(12, window=8)
    return sl.trainers.AllRanks(batches.end_together(until))


def plain():
    return sl.trainers.AllRanks(documents().pack(6).batched(2))


def rows(batches):
    """The real tokens of each row of each batch. A repeated batch has no rows."""
    return [
        [ids[mask].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"])]
        * (not torch.as_tensor(batch.get("__pad__", False)).all())
        for batch in batches
    ]


def saving(batches, folder):
    """The batches up to the checkpoint, and those after it."""
    items = iter(batches)
    before = rows(next(items) for _ in range(SAVED_AT))
    dcp.save({"data": batches}, checkpoint_id=folder)
    return before, rows(items)


def loading(batches, folder):
    dcp.load({"data": batches}, checkpoint_id=folder)
    return rows(batches)


def save():
    for ending, until in SHAPES:
        yield f"{ending} {until}", outcome(saving, elastic(ending, until), f"{ending}-{until}")
    yield "plain", outcome(saving, plain(), "plain")


def whole():
    for ending, until in SHAPES:
        yield f"{ending} {until}", outcome(rows, elastic(ending, until))


def load():
    for ending, until in SHAPES:
        yield f"{ending} {until}", outcome(loading, elastic(ending, until), f"{ending}-{until}")
    yield from load_plain()


def load_plain():
    yield "plain", outcome(loading, plain(), "plain")


def save_released():
    """This uses released names only, since it runs under the released engine."""
    yield "version", plain().state_dict()["version"]
    yield "plain", outcome(saving, plain(), "released")


def load_released():
    yield "plain", outcome(loading, plain(), "released")


def main(group, rank):
    cases, size = group.split(":")
    dist.init_process_group(
        "gloo", f"file://{Path(f'store-{cases}-{size}').resolve()}", timedelta(seconds=60), int(size), rank
    )
    for name, value in globals()[cases]():
        report(f"{group} {name}", value, rank)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    rows(plain())  # What this imports, the forked ranks need not import again.
    for group in sys.argv[1:]:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=main, args=(group, rank)) for rank in range(int(group.split(":")[1]))]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            sys.exit(f"A rank of {group} failed.")
