"""Train an image classifier with Hugging Face Accelerate. Run it again to go on from the latest checkpoint.

    torchrun --nproc-per-node 2 examples/train_accelerate.py "data/train-{0000..0003}.tar" --cpu

The shards hold `jpg` and `cls`, and are indexed (shardline index URLS).
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

import shardline as sl


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--output", type=Path, default=Path("checkpoints"))
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args(arguments)

    accelerator = Accelerator(cpu=args.cpu)
    # No DataLoader and no prepare(): the pipeline divides the data among the ranks and moves it to the device.
    batches = (
        sl.shards(args.shards)
        .shuffle(1000)
        .decode(jpg=sl.image.random_resized_crop(16, flip=True))
        .to_tuple("jpg", "cls")
        .batched(4)
        .parallel(2)
        .to_device(accelerator.device, normalize="imagenet")
    )
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 1000))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
    accelerator.register_for_checkpointing(batches)

    step = max((int(path.name.removeprefix("step-")) for path in args.output.glob("step-*")), default=0)
    if step:
        accelerator.load_state(args.output / f"step-{step}")
    for epoch in range(batches.epoch, 3):
        batches.set_epoch(epoch)
        for images, labels in batches:
            optimizer.zero_grad()
            accelerator.backward(nn.functional.cross_entropy(model(images), labels))
            optimizer.step()
            step += 1
            if step % 5 == 0:
                # A checkpoint gets its name only when every rank has written its part.
                accelerator.save_state(args.output / "partial")
                accelerator.wait_for_everyone()
                if accelerator.is_main_process:
                    (args.output / "partial").rename(args.output / f"step-{step}")
                accelerator.wait_for_everyone()


if __name__ == "__main__":
    main()
