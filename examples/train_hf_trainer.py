"""Train an image classifier with transformers' Trainer. Run it again to go on from the latest checkpoint.

    torchrun --nproc-per-node 2 examples/train_hf_trainer.py "data/train-{0000..0003}.tar" --cpu

The shards hold `jpg` and `cls`, and are indexed (shardline index URLS).
"""

import argparse
from pathlib import Path

from torch import nn
from transformers import TrainingArguments

import shardline as sl


class Classifier(nn.Module):
    def __init__(self, classes=1000):
        super().__init__()
        self.layer = nn.Linear(3 * 16 * 16, classes)

    def forward(self, pixel_values, labels):
        logits = self.layer(pixel_values.flatten(1) / 255)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--output", type=Path, default=Path("checkpoints"))
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args(arguments)

    samples = (
        sl.shards(args.shards)
        .shuffle(1000)
        .decode(jpg=sl.image.random_resized_crop(16, flip=True))
        .rename(pixel_values="jpg", labels="cls")
        .parallel(2)
    )
    settings = TrainingArguments(
        str(args.output),
        per_device_train_batch_size=4,
        num_train_epochs=3,
        save_steps=5,
        use_cpu=args.cpu,
        report_to="none",
    )
    trainer = sl.trainers.HFTrainer(Classifier(), settings, train_dataset=samples)
    trainer.train(resume_from_checkpoint=any(args.output.glob("checkpoint-*")))


if __name__ == "__main__":
    main()
