"""Train an image classifier with PyTorch Lightning. Run it again to go on from the latest checkpoint.

    python examples/train_lightning.py "data/train-{0000..0003}.tar" --devices 2

The shards hold `jpg` and `cls`, and are indexed (shardline index URLS).
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import shardline as sl


class Classifier(lightning.LightningModule):
    def __init__(self, classes=1000):
        super().__init__()
        self.layer = nn.Linear(3 * 16 * 16, classes)

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.layer(images.flatten(1) / 255), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--output", type=Path, default=Path("checkpoints"))
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--devices", type=int, default=1)
    args = parser.parse_args(arguments)

    batches = (
        sl.shards(args.shards)
        .shuffle(1000)
        .decode(jpg=sl.image.random_resized_crop(16, flip=True))
        .to_tuple("jpg", "cls")
        .batched(4)
        .parallel(2)
    )
    saving = ModelCheckpoint(args.output, "latest", every_n_train_steps=5, enable_version_counter=False)
    trainer = lightning.Trainer(
        accelerator=args.accelerator, devices=args.devices, max_epochs=3, callbacks=[saving], logger=False
    )
    latest = args.output / "latest.ckpt"
    # The pipeline takes the DataLoader's place, so Lightning sets its epoch and saves its position.
    trainer.fit(Classifier(), batches, ckpt_path=latest if latest.exists() else None)


if __name__ == "__main__":
    main()
