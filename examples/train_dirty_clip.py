"""Train a small CLIP on image-text shards in which some images are damaged. Kill it, and run it again to go on.

    torchrun --nproc-per-node 2 examples/train_dirty_clip.py "data/train-{0000..0003}.tar"

The shards hold `jpg` and `txt`, and are indexed (shardline index URLS). A sample that cannot be decoded gives its
slot to a repeat of a good one, so every batch is full and all ranks take the same steps. The loss leaves the repeats
out. Each epoch trains on every good sample once, even if the run goes on with another number of ranks.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import shardline as sl

CAPTION_BYTES = 64


def with_tokens(sample):
    """The tokens are the caption's bytes, followed by zeros."""
    caption = sample["txt"].encode()[:CAPTION_BYTES].ljust(CAPTION_BYTES, b"\0")
    return sample | {"tokens": np.array(list(caption))}


def make_batches(args, device):
    return (
        sl.shards(args.shards, seed=0, fields=["jpg", "txt"], on_error="replace")
        .shuffle(1000)
        .decode(jpg=sl.image.random_resized_crop(args.image_size))
        .map(with_tokens)
        .batched(args.batch_size, pad=True)
        .parallel(2)
        .to_device(device, normalize="clip")
    )


class Model(nn.Module):
    """A convolutional tower for each of images and captions."""

    def __init__(self, width=64):
        super().__init__()
        self.images = nn.Sequential(nn.Conv2d(3, width, 4, 4), nn.GELU(), nn.Conv2d(width, width, 3, 2, 1))
        self.tokens = nn.Embedding(256, width, padding_idx=0)
        self.texts = nn.Sequential(nn.Conv1d(width, width, 5), nn.GELU(), nn.Conv1d(width, width, 3))
        self.log_scale = nn.Parameter(torch.tensor(1 / 0.07).log())

    def forward(self, images, tokens):
        images = nn.functional.normalize(self.images(images).mean((2, 3)))
        texts = nn.functional.normalize(self.texts(self.tokens(tokens).transpose(1, 2)).amax(2))
        return images * self.log_scale.exp().clamp(max=100), texts


def gathered(rows):
    """The rows of all ranks. Gradients reach this rank's own, scaled up because DDP averages them."""
    parts = [rows.new_empty(rows.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, rows.detach().contiguous())
    parts[dist.get_rank()] = rows.detach() + len(parts) * (rows - rows.detach())
    return torch.cat(parts)


def loss_of(model, batch):
    """The contrastive loss over the batches of all ranks. A repeat would be its own negative, so it is left out."""
    real = gathered(batch["__pad__"].int()) == 0
    images, texts = (gathered(features)[real] for features in model(batch["jpg"], batch["tokens"]))
    logits = images @ texts.T
    pairs = torch.arange(len(logits), device=logits.device)
    total = sum(nn.functional.cross_entropy(each, pairs, reduction="sum") for each in (logits, logits.T))
    return total / max(2 * len(pairs), 1)


def save(checkpoint, path):
    """Replace the file in one step, so that a kill leaves the old checkpoint or the new one."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def train(args, device):
    batches = make_batches(args, device)
    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    parts, step = {"model": model, "optimizer": optimizer, "data": batches}, 0
    if args.checkpoint.exists():
        checkpoint = torch.load(args.checkpoint, map_location=device)
        step = checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    def save_checkpoint():
        # "replace" keeps the pipeline countable, so rank 0's state restores any number of ranks.
        if dist.get_rank() == 0:
            save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, args.checkpoint)

    replicated = nn.parallel.DistributedDataParallel(model)
    for epoch in range(batches.epoch, args.epochs):
        batches.set_epoch(epoch)
        for batch in batches:
            loss = loss_of(replicated, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % args.save_every == 0:
                save_checkpoint()
                if dist.get_rank() == 0:
                    print(f"step {step}  loss {loss.item():.3f}")
        save_checkpoint()
        if dist.get_rank() == 0:
            print(f"epoch {epoch} ended at step {step}")


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=64, help="for each rank")
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--save-every", type=int, default=100, help="steps")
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
