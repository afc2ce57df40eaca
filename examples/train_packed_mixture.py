"""Train a small language model on a filtered, packed mixture of texts. Kill it, and run it again to go on.

    torchrun --nproc-per-node 2 examples/train_packed_mixture.py --source web "web/*.jsonl.gz" 3 \\
        --source code "code/*.jsonl" 1

Each line of the files has a "text". The weights are shares of the tokens, for as long as a source lasts. Each epoch
trains on every token once, even if the run goes on with another number of ranks. Every number of ranks that divides
--lanes gets the same global batches, if the ranks times --batch-size stay the same.
"""

import argparse
import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardline as sl

END, VOCABULARY, IGNORED = 256, 257, -100


def utf8(text):
    """The tokens are bytes. `tokenize` also takes a Hugging Face tokenizer, or its name."""
    return list(text.encode())


def make_pipeline(args, device):
    sources = {
        name: sl.jsonl(files, seed=0, lanes=args.lanes, elastic=True)
        .shuffle(1000)
        .select(lambda document: len(document["text"]) >= args.shortest)
        .tokenize(utf8)
        for name, files, _ in args.source
    }
    return (
        sl.mix(sources, {name: float(weight) for name, _, weight in args.source}, by="input_ids")
        .pack(args.length, eos=END, boundaries=True, documents=True)
        .batched(args.batch_size)
        .end_together("last")
        .to_device(device)
    )


class Model(nn.Module):
    """A transformer in which a token attends only to its own document."""

    def __init__(self, length, width=64, heads=2, depth=2):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(length, width)
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
        self.head, self.heads = nn.Linear(width, VOCABULARY), heads

    def forward(self, ids, positions):
        document = (positions == 0).cumsum(1)
        visible = (document[:, :, None] == document[:, None, :]).tril()
        hidden = self.tokens(ids) + self.positions(positions)
        return self.head(self.layers(hidden, ~visible.repeat_interleave(self.heads, 0)))


def loss_of(model, batch):
    """This rank's part of the loss, such that DDP's average weighs the tokens of all ranks alike."""
    ids, positions = batch["input_ids"], batch["position_ids"]
    # A rank that has run out repeats a batch, marked in "__pad__", so that it still takes part in the step.
    unwanted = ~batch["attention_mask"] | (positions == 0) | batch["__pad__"]
    targets = ids.masked_fill(unwanted, IGNORED)[:, 1:].flatten()
    dist.all_reduce(count := (targets != IGNORED).sum())
    total = nn.functional.cross_entropy(model(ids, positions)[:, :-1].flatten(0, 1), targets, reduction="sum")
    return total * dist.get_world_size() / count.clamp(min=1)


def contents(model, optimizer, batches, step):
    """What a checkpoint holds. Loading fills it in place."""
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "data": batches, "step": step}


def save(checkpoint, folder):
    """All ranks write, and only then does the checkpoint get its name, so that a kill leaves no half of one."""
    older = list(folder.glob("step-*"))
    dcp.save(checkpoint, checkpoint_id=folder / "partial")
    if dist.get_rank() == 0:
        (folder / "partial").rename(folder / f"step-{checkpoint['step']:09}")
        for path in older:
            shutil.rmtree(path)
    dist.barrier()


def train(args, device):
    pipeline = make_pipeline(args, device)
    # After a filter, each rank has a position of its own. AllRanks merges them into one state.
    batches = sl.trainers.AllRanks(pipeline)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model(args.length).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    step = saved = 0
    if latest := max(args.checkpoints.glob("step-*"), default=None):
        dcp.load(checkpoint := contents(model, optimizer, batches, step), checkpoint_id=latest)
        set_state_dict(model, optimizer, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"])
        step = saved = checkpoint["step"]

    for epoch in range(batches.epoch, args.epochs):
        batches.set_epoch(epoch)
        for batch in batches:
            loss = loss_of(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if loss.item() > args.spike:
                print(f"step {step}  loss {loss.item():.3f} in {batch['__documents__']}")
            if step % args.save_every == 0:
                save(contents(model, optimizer, batches, saved := step), args.checkpoints)
                if dist.get_rank() == 0:
                    print(f"step {step}  loss {loss.item():.3f}")
        if step > saved:
            save(contents(model, optimizer, batches, saved := step), args.checkpoints)
        consumed = pipeline.consumed(batches.state_dict())  # Every rank must ask for the state.
        if dist.get_rank() == 0:
            print(f"epoch {epoch} ended at step {step}")
            for name, used in consumed.items():
                print(f"  {name}: {used.tokens} tokens, {used.samples} documents read")


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", nargs=3, action="append", required=True, metavar=("NAME", "FILES", "WEIGHT"))
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"), help="a folder that all ranks see")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lanes", type=int, default=24, help="a multiple of each number of ranks that you may use")
    parser.add_argument("--shortest", type=int, default=20, help="leave out documents of fewer characters")
    parser.add_argument("--length", type=int, default=256, help="tokens in a block")
    parser.add_argument("--batch-size", type=int, default=12, help="blocks for each rank")
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--spike", type=float, default=8.0, help="name the documents of a batch with a higher loss")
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
