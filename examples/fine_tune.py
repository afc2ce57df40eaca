"""Fine-tune a small language model on chats, with the loss on the assistant's tokens only.

    python examples/fine_tune.py

Each chat's tokens are counted once, into a table. Whole chats are packed into blocks by that table, so the number of
steps is known before training starts, and the learning rate reaches zero with the last one. The chats, the tokenizer
and the model are made here, so that nothing is downloaded.
"""

import argparse
import json
import random
import tempfile
from functools import partial

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import nn

import shardline as sl

IGNORED = -100  # the label that cross_entropy passes over
MARKERS = ["<|pad|>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima", "Norway": "Oslo", "Cuba": "Havana"}


def make_chats(count):
    """Chats of one to four questions, some with a system prompt."""
    rng, chats = random.Random(0), []
    for _ in range(count):
        chat = [{"role": "system", "content": "Answer in one sentence."}] if rng.random() < 0.3 else []
        for country in rng.sample(list(CAPITALS), rng.randint(1, 4)):
            chat.append({"role": "user", "content": f"What is the capital of {country}?"})
            chat.append({"role": "assistant", "content": f"It is {CAPITALS[country]}."})
        chats.append(chat)
    return chats


def train_tokenizer(chats):
    """A byte-level BPE, with a token for each marker."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(special_tokens=MARKERS, show_progress=False)
    tokenizer.train_from_iterator((turn["content"] for chat in chats for turn in chat), trainer)
    return tokenizer


def apply_template(tokenizer, sample):
    """Each turn as <|role|>content<|end|>. The assistant's content is learnt, and its end, so that the model stops."""
    ids, labels = [], []
    for turn in json.loads(sample["json"]):
        content = [*tokenizer.encode(turn["content"]).ids, tokenizer.token_to_id("<|end|>")]
        ids += [tokenizer.token_to_id(f"<|{turn['role']}|>"), *content]
        labels += [IGNORED, *(content if turn["role"] == "assistant" else [IGNORED] * len(content))]
    return {"input_ids": ids, "labels": labels}


def write_shards(folder, chats, tokenizer):
    """Returns the shards, and a table of each chat's tokens. Another template or tokenizer needs a new table."""
    with sl.ShardWriter(f"{folder}/chats-%03d.tar", max_count=100) as writer:
        for number, chat in enumerate(chats):
            writer.write({"__key__": f"{number:06d}", "json": chat})

    def count_tokens(sample):
        return {"tokens": len(apply_template(tokenizer, sample)["input_ids"])}

    sl.tools.measure(writer.urls, f"{folder}/tokens.parquet", function=count_tokens, workers=1)
    return writer.urls, f"{folder}/tokens.parquet"


def make_batches(urls, table, tokenizer, length, batch_size):
    return (
        sl.shards(urls, seed=0)
        .join(table, columns=["tokens"])
        .where(lambda columns: columns["tokens"] <= length)  # A longer chat would have to be cut.
        .shuffle(1000)
        .map(partial(apply_template, tokenizer))
        .pack(length, whole=True, length="tokens", boundaries=True, per_token={"labels": IGNORED})
        .batched(batch_size)
        .parallel(2)
    )


class Model(nn.Module):
    """One transformer layer, in which a token attends only to its own chat."""

    def __init__(self, vocabulary, length, width=64, heads=2):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.layer = nn.TransformerEncoderLayer(width, heads, 2 * width, dropout=0, batch_first=True)
        self.head, self.heads = nn.Linear(width, vocabulary), heads

    def forward(self, ids, positions):
        chat = (positions == 0).cumsum(1)
        visible = (chat[:, :, None] == chat[:, None, :]).tril()
        hidden = self.tokens(ids) + self.positions(positions)
        return self.head(self.layer(hidden, ~visible.repeat_interleave(self.heads, 0)))


def train(model, batches, epochs):
    """Yield each step's loss, and the learning rate after it."""
    steps, optimizer = epochs * len(batches), torch.optim.AdamW(model.parameters(), lr=1e-2)
    # A tenth of the steps warms up, and the rate then falls to zero.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(10 * (step + 1), steps - step) / steps)
    for _ in range(epochs):
        for batch in batches:
            scores = model(batch["input_ids"], batch["position_ids"])
            loss = nn.functional.cross_entropy(scores[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            yield loss.item(), schedule.get_last_lr()[0]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=4)
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    chats, losses, rates = make_chats(300), [], []
    tokenizer = train_tokenizer(chats)
    with tempfile.TemporaryDirectory() as folder:
        batches = make_batches(*write_shards(folder, chats, tokenizer), tokenizer, args.length, args.batch_size)
        print(f"{len(batches)} steps in each epoch")
        for loss, rate in train(Model(tokenizer.get_vocab_size(), args.length), batches, args.epochs):
            losses.append(loss)
            rates.append(rate)
            if len(losses) % len(batches) == 0:
                print(f"step {len(losses):4}  loss {loss:.3f}  learning rate {rate:.4f}")
    return losses, rates


if __name__ == "__main__":
    main()
