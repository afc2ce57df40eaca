"""Train an image classifier with DistributedDataParallel. Kill it at any time, and run it again to go on.

    torchrun --nproc-per-node 3 examples/train_ddp.py "data/train-{0000..0003}.tar"

The shards hold `jpg` and `cls`, and are indexed (shardline index URLS). On as many ranks, the result is that
of an unbroken run, bit for bit. On another number of ranks, the epoch still holds each sample once.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardline as sl


def save(checkpoint, path):
    """Replace the file in one step, so that a kill leaves the old checkpoint or the new one."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def train(args, device):
    batches = (
        sl.shards(args.shards, seed=0)
        .shuffle(1000)
        .decode(jpg=sl.image.random_resized_crop(16, flip=True))
        .to_tuple("jpg", "cls")
        .batched(args.batch_size)
        .parallel(2)
        .to_device(device, normalize="imagenet")
    )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, args.classes)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    parts, step = {"model": model, "optimizer": optimizer, "data": batches}, 0
    if args.checkpoint.exists():
        checkpoint = torch.load(args.checkpoint, map_location=device)
        step = checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    def save_checkpoint():
        # The pipeline is countable, so rank 0's state restores every rank.
        if dist.get_rank() == 0:
            save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, args.checkpoint)

    # Without this option, DDP regroups the gradients after its first step, and a resume rounds differently.
    replicated = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    for epoch in range(batches.epoch, args.epochs):
        batches.set_epoch(epoch)
        for images, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(replicated(images), labels).backward()
            optimizer.step()
            step += 1
            if step % args.save_every == 0:
                save_checkpoint()
        save_checkpoint()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} ended at step {step}")


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=4, help="for each rank")
    parser.add_argument("--save-every", type=int, default=5, help="steps")
    return parser.parse_args(arguments)


def main():
    args, device = parse(), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
