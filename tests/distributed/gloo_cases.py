"""Cases that four ranks of a real gloo group run one after the other. No variable says which rank is which."""

import multiprocessing
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from launching import outcome, report
from shardsets import numbers, stop_after
from torch.utils.data import DataLoader

import shardline as sl

RANKS = 4


def steps(items):
    return [numbers(item) for item in items]


def counted(urls="data", **options):
    return sl.shards(urls, **options).shuffle(8).batched(2)


def uneven(**options):
    return sl.shards("data", index=False, **options).shuffle(8).batched(2)


def without_agreement(rank):
    return steps(uneven())


def until_first(rank):
    return steps(uneven().end_together("first"))


def until_last(rank):
    return [[numbers(batch), bool(batch["__pad__"])] for batch in uneven().end_together("last")]


def resumed_together(rank):
    """Whether a resume gives the rest of the epoch, at each step. Each rank must have a first step for "first"."""
    same = []
    for until in ("first", "last"):

        def build(until=until):
            return sl.shards("full", index=False).shuffle(8).batched(2).end_together(until)

        whole = list(build())
        for stop in range(1, len(whole) + 1):
            (before, state), resumed = stop_after(build(), stop), build()
            resumed.load_state_dict(state)
            same.append([until, before + list(resumed) == whole])
    return same


def until_first_with_samples_everywhere(rank):
    plain = sl.shards("full", index=False).batched(2)
    return steps(plain), steps(plain.end_together("first"))


def timeout(rank):
    group = dist.new_group([0, 1], timeout=timedelta(seconds=120))
    result = outcome(steps, uneven(group=group).end_together(timeout=0.2)) if rank == 0 else None
    dist.barrier()
    return result


def leaving_early(rank):
    """Rank 1 takes one step only."""
    group = dist.new_group([0, 1])
    dist.barrier()
    if rank > 1:
        return dist.barrier()
    batches = iter(sl.shards("full", index=False, group=group).batched(2).end_together(timeout=1.5))
    next(batches)
    result = outcome(list, batches) if rank == 0 else None
    dist.barrier()
    return result


def no_backend(rank):
    """On a GPU machine such a group calls its backend "undefined", and NCCL's takes no tensor of the CPU."""
    refuse = mock.Mock(side_effect=RuntimeError("No backend type associated with device type cpu"))
    with mock.patch.multiple(dist, get_backend=lambda group=None: "undefined", all_reduce=refuse), torch.device("meta"):
        return [each["__key__"] for each in sl.shards("full", index=False).end_together("first")]


def tensor_parallel(rank):
    """Ranks 0 and 1 hold one model between them, and ranks 2 and 3 another."""
    group = [dist.new_group([part, part + 2]) for part in range(2)][rank % 2]
    return {
        "direct": steps(counted(group=group)),
        "agreed": steps(batch for batch in uneven(group=group).end_together("last") if not batch["__pad__"]),
    }


def rank_0_first(rank, pipeline):
    """Lets rank 0 post its plan before the others compare theirs with it."""
    if rank:
        dist.barrier()
    try:
        return len(steps(pipeline))
    finally:
        if not rank:
            dist.barrier()


def other_seed(rank):
    return rank_0_first(rank, counted(seed=int(rank == 2)))


def other_shards(rank):
    return rank_0_first(rank, counted("data/s-{000..002}.tar" if rank == 3 else "data/s-{000..003}.tar"))


def extra_pipelines_on_rank_0(rank):
    train = counted(seed=1)
    if rank == 0:
        counted(seed=2)
        next(iter(counted("full", seed=3)))
        steps(counted(seed=4).split_by_rank(False))
        next(iter(train.map(len)))
    dist.barrier()
    return steps(train), steps(counted(seed=5))


def spawned_workers(rank):
    """Starting an interpreter is slow, so only the last rank does."""
    pipeline = counted()
    pipeline.set_epoch(1)
    if rank == RANKS - 1:
        return steps(DataLoader(pipeline, batch_size=None, num_workers=1, multiprocessing_context="spawn"))
    return steps(pipeline)


def through_checkpoint(build, key, folder):
    import torch.distributed.checkpoint as dcp

    saved, fresh = build(), build()
    for pipeline in (saved, whole := build()):
        pipeline.set_epoch(2)
    items = iter(saved)
    before = steps(next(items) for _ in range(2))
    dcp.save({key: saved}, checkpoint_id=folder)
    dcp.load({key: fresh}, checkpoint_id=folder)
    return before + steps(fresh), steps(whole)


def filtered():
    return sl.shards("data").shuffle(8).select(lambda sample: int(sample["cls"]) % 5).batched(2)


def checkpoint_countable(rank):
    return through_checkpoint(counted, "data", "countable")


def checkpoint_uncountable(rank):
    return through_checkpoint(filtered, "data", "common")


def checkpoint_by_rank(rank):
    return through_checkpoint(filtered, f"data{rank}", "own")


def all_ranks(rank):
    saved, fresh = sl.trainers.AllRanks(filtered()), sl.trainers.AllRanks(filtered())
    before, state = stop_after(saved, 2)
    dist.broadcast_object_list(states := [state])
    fresh.load_state_dict(states[0])
    return steps(before) + steps(fresh), steps(filtered())


CASES = [
    without_agreement,
    until_first,
    until_first_with_samples_everywhere,
    until_last,
    resumed_together,
    timeout,
    leaving_early,
    no_backend,
    tensor_parallel,
    other_seed,
    other_shards,
    extra_pipelines_on_rank_0,
    spawned_workers,
    checkpoint_countable,
    checkpoint_uncountable,
    checkpoint_by_rank,
    all_ranks,
]


def main(rank):
    early, disagreeing = counted(), counted(seed=int(rank == 1))
    alone = len(early), len(disagreeing)
    store = f"file://{Path('store').resolve()}"
    dist.init_process_group("gloo", store, timedelta(seconds=120), RANKS, rank)
    report("measured_early", [alone[0], len(early), steps(early)], rank)
    report("other_seed_measured_early", outcome(rank_0_first, rank, disagreeing), rank)
    for case in CASES:
        report(case.__name__, outcome(case, rank), rank)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch.distributed.checkpoint

    counted()
    ranks = [multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
