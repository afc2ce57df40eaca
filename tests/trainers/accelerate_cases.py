"""Ways to give Accelerate a pipeline, run by two ranks under torchrun."""

from functools import partial
from pathlib import Path

import torch
import train_accelerate
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader
from wirings import broken_and_resumed, counted, filtered, run_cases

import shardline as sl
import shardline.webdataset as wds


def example(case):
    return broken_and_resumed(lambda name: train_accelerate.main(["data", "--cpu", f"--output={case}/{name}"]), 12)


def epochs(loader):
    return [batch["labels"].tolist() for _ in range(3) for batch in loader]


def prepare(loader, **options):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options)).prepare(loader)


def prepared(build, batch_size=4, workers=0, **options):
    return lambda case: epochs(prepare(DataLoader(build(), batch_size=batch_size, num_workers=workers), **options))


def dropin(splitter):
    samples = wds.WebDataset(sorted(map(str, Path("even").glob("*.tar"))), shardshuffle=False, nodesplitter=splitter)
    return samples.map(lambda sample: {"labels": int(sample["cls"])})


def whole():
    return counted("even").split_by_rank(False)


def state_under_its_loader(case):
    pipeline = whole()
    items = iter(prepare(DataLoader(pipeline, batch_size=4), dispatch_batches=False))
    next(items)
    return pipeline.state_dict()


def resume_under_its_loader(case):
    pipeline = whole()
    next(iter(pipeline))
    pipeline.load_state_dict(pipeline.state_dict())
    return epochs(prepare(DataLoader(pipeline, batch_size=4)))


def loop(build, case, name):
    accelerator, batches, folder = Accelerator(cpu=True), build(), Path(case, name)
    accelerator.register_for_checkpointing(batches)
    if saved := folder.exists():
        accelerator.load_state(folder)
    step = 0
    for epoch in range(batches.epoch, 3):
        batches.set_epoch(epoch)
        for batch in batches:
            torch.nn.functional.cross_entropy(torch.zeros(len(batch["labels"]), 53), batch["labels"])
            if (step := step + 1) == 7 and not saved:
                accelerator.save_state(folder)


def skipping(case):
    pipeline = counted().batched(4)
    rest = Accelerator(cpu=True).skip_first_batches(DataLoader(pipeline, batch_size=None), 2)
    return {"whole": epochs(counted().batched(4))[:7], "resumed": [batch["labels"].tolist() for batch in rest]}


CASES = {
    "example": example,
    "prepared_pipeline": lambda case: epochs(prepare(counted().batched(4))),
    "unprepared_loader": lambda case: epochs(DataLoader(counted().batched(4), batch_size=None)),
    "dispatched": prepared(counted),
    "dispatched_batches": prepared(lambda: counted().batched(4), batch_size=None),
    "dispatched_workers": prepared(counted, workers=2),
    "sharded": prepared(counted, dispatch_batches=False),
    "sharded_workers": prepared(counted, workers=2, dispatch_batches=False),
    "split_batches": prepared(counted, split_batches=True),
    "dropin": prepared(partial(dropin, wds.split_by_node), dispatch_batches=False),
    "dropin_unsplit": prepared(partial(dropin, None), dispatch_batches=False),
    "stateful": prepared(whole, use_stateful_dataloader=True),
    "unsplit_dispatched": prepared(whole),
    "unsplit_sharded": prepared(whole, dispatch_batches=False),
    "unsplit_sharded_workers": prepared(whole, workers=1, dispatch_batches=False),
    "state_under_its_loader": state_under_its_loader,
    "resume_under_its_loader": resume_under_its_loader,
    "skipping": skipping,
    "all_ranks": lambda case: broken_and_resumed(partial(loop, lambda: sl.trainers.AllRanks(filtered()), case), 9),
    # Last, because rank 1 raises alone, and rank 0 waits for it until it has gone.
    "own_positions": lambda case: broken_and_resumed(partial(loop, filtered, case), 9),
}

if __name__ == "__main__":
    run_cases(CASES)
