"""Zephon, on the recipe of the `lanes` suite. `choices` there lists the settings that are tried."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import MixtureSpec, StaticMixtureWorkSource

from benchmarks.suites.lanes import BATCH, EOS, LANES, LENGTH, WEIGHTS, keep


class FastestCall:
    """The tokenizer's fastest call, which shardline uses too. Zephon's own way, by transformers, does more work."""

    def __init__(self, path: Path, arrays: bool) -> None:
        self.tokenizer, self.arrays = Tokenizer.from_file(str(path)), arrays

    def __call__(self, texts: list[str], **_: Any) -> dict[str, Any]:
        ids = [each.ids for each in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        return {"input_ids": [np.array(each, np.int64) for each in ids] if self.arrays else ids}


def _filter(document: dict[str, Any]) -> dict[str, Any] | None:
    return document if keep(document) else None


def packed(folder: Path, settings: dict[str, Any]) -> Iterator[Any]:
    os.environ["TOKENIZERS_PARALLELISM"] = str(settings["tokenizer threads"]).lower()
    datasets = [Dataset.from_path(name, str(folder / name)) for name in WEIGHTS]
    work = StaticMixtureWorkSource(
        datasets, MixtureSpec(WEIGHTS), chunk_size=settings["chunk_size"], exhausted_policy="repeat"
    )
    pipeline = (
        Pipeline(work)
        .fetch(parallelism=settings["other workers"], max_batch=settings["fetch batch"])
        .map_transform(_filter, parallelism=settings["other workers"])
        .tokenize(
            FastestCall(folder / "tokenizer.json", settings["arrays"]),
            field="text",
            add_attention_mask=False,
            special_tokens="eos",
            eos_token_id=EOS,
            parallelism=settings["tokenize workers"],
        )
        .pack_flat(LENGTH, algorithm="wrap", emit_positions=False, parallelism=settings["other workers"])
        .batch(BATCH)
        .options(canonical_replicas=LANES, runner=settings["runner"], mtp_mode=settings["mtp_mode"])
    )
    return (batch.to_training()["input_ids"] for batch in pipeline)
