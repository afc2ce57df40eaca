"""Runs the Ray Train example on a cluster that is already up. Its first attempt fails after twelve steps."""

import os

import ray.train
import ray.train.torch
import train_ray
from launching import Interrupted, outcome, report, trained_on
from torch import distributed
from torch.utils.data import DataLoader
from wirings import counted

FOLDER = os.getcwd()


def epochs(batches, loader=lambda batches: batches):
    prepared = ray.train.torch.prepare_data_loader(loader(batches))
    return [batch["labels"].tolist() for _ in range(3) for batch in prepared]


def state_under_its_loader(batches):
    next(iter(ray.train.torch.prepare_data_loader(DataLoader(batches, batch_size=None))))
    return batches.state_dict()


CASES = {
    "prepared_pipeline": epochs,
    "prepared_loader": lambda batches: epochs(batches, lambda data: DataLoader(data, batch_size=None)),
    "prepared_workers": lambda batches: epochs(batches, lambda data: DataLoader(data, batch_size=None, num_workers=2)),
    "state_under_its_loader": state_under_its_loader,
}


def watched(config):
    first = ray.train.get_checkpoint() is None
    seen = {"broken" if first else "resumed": trained_on(train_ray.train, config, stop=12 if first else None)}
    if first:
        seen |= {name: outcome(case, counted(f"{FOLDER}/data").batched(4)) for name, case in CASES.items()}
    for name, value in seen.items():
        report(name, value, distributed.get_rank(), FOLDER)
    distributed.barrier()
    if first:
        raise Interrupted


if __name__ == "__main__":
    ray.init(address=os.environ["RAY_ADDRESS"])  # With an address, it never starts a cluster of its own.
    train_ray.train = watched
    train_ray.main([f"{FOLDER}/data", "--workers=2"])
