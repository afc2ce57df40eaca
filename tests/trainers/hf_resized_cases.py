"""transformers' Trainer on a filtered, packed pipeline. The argument names the run: "broken" or "resumed"."""

import os
import sys

import torch
from launching import report, trained_on
from torch import nn
from transformers import TrainerCallback, TrainingArguments

import shardline as sl


class Model(nn.Module):
    """The labels that reach its loss are the real tokens of the step."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(300))

    def forward(self, input_ids, attention_mask, **others):
        repeat = torch.as_tensor(others.get("__pad__", False))
        labels = input_ids[attention_mask & ~repeat]
        loss = nn.functional.cross_entropy(self.logits.expand(len(labels), -1), labels)
        return {"loss": loss if len(labels) else 0 * self.logits.sum()}


class OneEpoch(TrainerCallback):
    def on_epoch_end(self, args, state, control, **others):
        control.should_training_stop = True


def tokens(sample):
    """Sample number i has a few of the token i."""
    number = int(sample["cls"])
    return {"input_ids": [number] * (1 + number * number % 7)}


def train(until, resume):
    documents = sl.shards("data", index=False).shuffle(8).select(lambda sample: int(sample["cls"]) % 5).map(tokens)
    options = {"max_steps": 1000, "save_steps": 5, "logging_strategy": "no", "remove_unused_columns": False}
    settings = TrainingArguments(until, use_cpu=True, report_to="none", disable_tqdm=True, **options)
    batches = documents.pack(6).batched(2).end_together(until)
    trainer = sl.trainers.HFTrainer(Model(), settings, train_dataset=batches, callbacks=[OneEpoch()])
    trainer.train(resume_from_checkpoint=resume)


if __name__ == "__main__":
    resume = sys.argv[1] == "resumed"
    for until in ("first", "last"):
        steps = trained_on(train, until, resume, stop=None if resume else 7)
        report(f"{sys.argv[1]} {until}", steps, os.environ["RANK"])
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
