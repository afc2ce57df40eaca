"""Ways to give transformers' Trainer a pipeline, run by two ranks under torchrun."""

from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import train_hf_trainer
from launching import trained_on
from torch import nn
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer
from wirings import broken_and_resumed, counted, filtered, run_cases

import shardline as sl


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(53))

    def forward(self, labels):
        logits = self.logits.expand(len(labels), -1)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class Combined(sl.trainers.HFTrainer, Seq2SeqTrainer):
    pass


def settings(folder, **options):
    usual = {"per_device_train_batch_size": 4, "num_train_epochs": 3, "save_steps": 5, "logging_strategy": "no"}
    return Seq2SeqTrainingArguments(str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **usual | options)


def train(case, name, build=counted, kind=sl.trainers.HFTrainer, **options):
    folder = Path(case, name)
    trainer = kind(Model(), settings(folder, **options), train_dataset=build())
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))


def resumed(stop=12, **options):
    return lambda case: broken_and_resumed(partial(train, case, **options), stop)


def unbroken(**options):
    return lambda case: trained_on(train, case, "whole", **options)


def changed(before, **after):
    def run(case):
        trained_on(train, case, "broken", stop=12, **before)
        dist.barrier()
        return trained_on(train, case, "broken", **after)

    return run


def example(case):
    return broken_and_resumed(lambda name: train_hf_trainer.main(["data", "--cpu", f"--output={case}/{name}"]), 12)


def metrics(results):
    return {"labels": sorted(results.label_ids.tolist())}


def evaluated(build):
    def run(case):
        trainer = sl.trainers.HFTrainer(Model(), settings(case), eval_dataset=build(), compute_metrics=metrics)
        return [trainer.evaluate()["eval_labels"] for _ in range(2)]

    return run


def whole():
    return counted().split_by_rank(False)


CASES = {
    "example": example,
    "batches": resumed(build=lambda: counted().batched(4)),
    "combined": resumed(kind=Combined),
    "last_step": resumed(save_steps=7),
    "epoch_end": resumed(save_strategy="epoch"),
    "accumulating": resumed(save_steps=3, gradient_accumulation_steps=2),
    "unsized": resumed(build=filtered, max_steps=15, save_steps=7, stop=9),
    "unsized_last_step": resumed(build=filtered, max_steps=15, stop=7),
    "other_batch_size": changed({}, per_device_train_batch_size=2),
    "afresh": changed({}, ignore_data_skip=True),
    "foreign_checkpoint": changed({"build": lambda: [{"labels": number} for number in range(53)]}),
    "plain": unbroken(kind=Trainer),
    "plain_workers": unbroken(kind=Trainer, dataloader_num_workers=1),
    "plain_sharded": unbroken(kind=Trainer, accelerator_config={"dispatch_batches": False}),
    "plain_unsplit": resumed(kind=Trainer, build=lambda: counted("even", counts=10).split_by_rank(False), save_steps=7),
    "evaluated": evaluated(whole),
    "evaluated_split": evaluated(counted),
}

if __name__ == "__main__":
    run_cases(CASES)
