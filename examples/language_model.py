"""Train a small language model on a weighted mixture of prose and code.

    python examples/language_model.py
    python examples/language_model.py --tokenizer openai-community/gpt2 --end-token "<|endoftext|>"

The text ships with Python: its reference manual, and the source of its standard library.
"""

import argparse
import json
import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import nn

import shardline as sl


def write_corpus(folder):
    """Write prose.jsonl and code.jsonl, and return all their texts."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-c]*.py"))
    corpus = {"prose": list(topics.values()), "code": [module.read_text("utf-8") for module in modules]}
    for name, texts in corpus.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return corpus["prose"] + corpus["code"]


def train_tokenizer(texts, end_token):
    """A byte-level BPE."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1024, special_tokens=[end_token], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def make_batches(folder, tokenizer, eos, length, batch_size, steps):
    # Each source is packed before the mixture, so the weights are shares of tokens, not of documents.
    sources = {
        name: sl.jsonl(folder / f"{name}.jsonl")
        .shuffle(1000)
        .tokenize(tokenizer)
        .pack(length, eos=eos, boundaries=True)
        .shuffle(1000)
        for name in ("prose", "code")
    }
    mixture = sl.mix(sources, {"prose": 3, "code": 1}, until="never", tag="source")
    return mixture.batched(batch_size).with_epoch(steps).parallel(2)


class Model(nn.Module):
    """One transformer layer, in which a token attends only to its own document."""

    def __init__(self, vocabulary, length, width=64, heads=2):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.layer = nn.TransformerEncoderLayer(width, heads, 2 * width, dropout=0, batch_first=True)
        self.head, self.heads = nn.Linear(width, vocabulary), heads

    def forward(self, ids, positions):
        document = (positions == 0).cumsum(1)
        visible = (document[:, :, None] == document[:, None, :]).tril()
        hidden = self.tokens(ids) + self.positions(positions)
        return self.head(self.layer(hidden, ~visible.repeat_interleave(self.heads, 0)))


def train(model, batches):
    """Yield each step's loss, and the sources of its blocks."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for batch in batches:
        ids, positions = batch["input_ids"], batch["position_ids"]
        # Neither padding nor a document's first token is predicted.
        targets = ids.masked_fill(~batch["attention_mask"] | (positions == 0), -100)
        loss = nn.functional.cross_entropy(model(ids, positions)[:, :-1].flatten(0, 1), targets[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item(), batch["source"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", help="a name on the Hugging Face Hub (default: train one)")
    parser.add_argument("--end-token", default="<|endoftext|>")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        texts = write_corpus(Path(name))
        tokenizer = (
            Tokenizer.from_pretrained(args.tokenizer) if args.tokenizer else train_tokenizer(texts, args.end_token)
        )
        if (eos := tokenizer.token_to_id(args.end_token)) is None:
            parser.error(f"The tokenizer has no {args.end_token}. Name its end token with --end-token.")
        batches = make_batches(Path(name), tokenizer, eos, args.length, args.batch_size, args.steps)
        losses, sources = [], []
        for loss, names in train(Model(tokenizer.get_vocab_size(), args.length), batches):
            losses.append(loss)
            sources += names
            if len(losses) % 20 == 1:
                print(f"step {len(losses):4}  loss {loss:.2f}")
    print(f"last loss {losses[-1]:.2f}; {sources.count('prose') / len(sources):.0%} of the blocks were prose")
    return losses, sources


if __name__ == "__main__":
    main()
