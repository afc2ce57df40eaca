"""Ways to give Lightning a pipeline, run by two ranks under torchrun."""

import logging
from functools import partial
from pathlib import Path

import lightning
import torch
import train_lightning
from launching import trained_on
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from wirings import broken_and_resumed, counted, filtered, run_cases

import shardline as sl


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.logits, self.validated = nn.Parameter(torch.zeros(53)), []

    def training_step(self, batch):
        batch = batch[0] if isinstance(batch, list) else batch
        return nn.functional.cross_entropy(self.logits.expand(len(batch["labels"]), -1), batch["labels"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Validating(Model):
    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated.append(batch["labels"].tolist())


class Scheduled(Model):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return batches()


def batches():
    return counted().batched(4)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options.setdefault("enable_checkpointing", False)
    return lightning.Trainer(accelerator="cpu", devices=2, max_epochs=3, **quiet, **options)


def fit(build, every, model, options, case, name):
    """Saves every so many steps, or else at the end of each epoch."""
    path = Path(case, name, "latest.ckpt")
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        path.parent, path.stem, every_n_train_steps=every, enable_version_counter=False
    )
    fitting = trainer(callbacks=[saving], enable_checkpointing=True, **options)
    validated = batches() if model is Validating else None
    fitting.fit(model(), build(), validated, ckpt_path=path if path.exists() else None)


def resumed(build, every=5, stop=12, model=Model, **options):
    return lambda case: broken_and_resumed(partial(fit, build, every, model, options, case), stop)


def unbroken(build, **options):
    return lambda case: trained_on(trainer(**options).fit, Model(), build())


def example(case):
    arguments = ["data", "--accelerator=cpu", "--devices=2"]
    return broken_and_resumed(lambda name: train_lightning.main([*arguments, f"--output={case}/{name}"]), 12)


def validation(case):
    model = Validating()
    steps = trained_on(trainer(val_check_interval=4).fit, model, batches(), batches())
    return {"trained": steps, "validated": model.validated}


def loader(kind=DataLoader, build=batches, batch_size=None, **options):
    return lambda: kind(build(), batch_size=batch_size, **options)


def short_and_long():
    return [counted().batched(7), batches()]


def unsized():
    return counted("even").select(lambda sample: True).batched(4)


def all_ranks():
    return sl.trainers.AllRanks(filtered())


stateful, stateful_workers = loader(StatefulDataLoader), loader(StatefulDataLoader, num_workers=2)

CASES = {
    "example": example,
    "data_module": resumed(Data),
    "reloading": resumed(Data, reload_dataloaders_every_n_epochs=1),
    "last_step": resumed(batches, every=7),
    "epoch_end": resumed(batches, every=None),
    "max_steps": resumed(batches, max_steps=21),
    "max_steps_epoch_end": resumed(batches, every=None, max_steps=21),
    "accumulating": resumed(batches, every=3, accumulate_grad_batches=2),
    "scheduled": resumed(batches, model=Scheduled),
    "after_validation": resumed(batches, every=None, model=Validating),
    "after_early_validation": resumed(batches, every=None, model=Validating, val_check_interval=4),
    "validation": validation,
    "cycled": resumed(short_and_long, every=6, stop=8),
    "cycled_last_step": resumed(short_and_long, every=7, stop=8),
    "cycled_epoch_end": resumed(short_and_long, every=None, stop=8),
    "unequal_loaders": unbroken(loader(build=counted, batch_size=13)),
    "loader_middle": resumed(loader()),
    "loader_epoch_end": resumed(loader(), every=None),
    "loader_last_step": resumed(loader(), every=7),
    "loader_after_validation": resumed(loader(), every=None, model=Validating),
    "loader_batches": resumed(loader(build=counted, batch_size=4), every=None),
    "loader_limited": unbroken(loader(), limit_train_batches=3),
    "workers_middle": resumed(loader(num_workers=2)),
    "workers_epoch_end": resumed(loader(num_workers=2), every=None, model=Scheduled),
    "persistent_workers": resumed(loader(num_workers=2, persistent_workers=True), every=7),
    "workers_batch": unbroken(loader(build=counted, batch_size=4, num_workers=2)),
    "stateful": resumed(stateful),
    "stateful_scheduled": resumed(stateful, model=Scheduled),
    "stateful_last_step": resumed(stateful, every=7),
    "stateful_workers": resumed(stateful_workers),
    "stateful_workers_last_step": resumed(stateful_workers, every=7),
    "unsized": resumed(all_ranks, every=7, stop=9),
    "unsized_scheduled": resumed(all_ranks, every=7, stop=9, model=Scheduled, max_steps=15),
    "unsized_last_step": resumed(all_ranks, every=5, stop=7),
    "unsized_epoch_end": resumed(all_ranks, every=None, stop=7),
    "unsized_loader": resumed(loader(build=unsized), every=None, stop=7),
    "unsized_workers": resumed(
        loader(StatefulDataLoader, lambda: unsized().split_by_rank(False), num_workers=1), every=7, stop=9
    ),
    # Last, because rank 1 raises alone, and rank 0 waits for it until it has gone.
    "own_positions": resumed(filtered, every=7, stop=9),
}

if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    run_cases(CASES)
