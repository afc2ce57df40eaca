"""Run open_clip's and timm's readers on the drop-in and on `webdataset`, and write what they give as JSON.

    python their_readers.py FOLDER

The slow imports are made once. Each package then gets a fork of its own, in which the readers are imported.
"""

import json
import multiprocessing
import random
import sys
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pandas  # noqa: F401
import timm.data  # noqa: F401
import torch
from open_clip.model_traits import CLIP_TRAITS
from open_clip_train.params import parse_args

FOLDER = sys.argv[1]
URLS = f"{FOLDER}/s-{{0..4}}.tar"


def pixels(image):
    return torch.tensor(zlib.crc32(np.asarray(image).tobytes()))


def tokenize(text):
    return torch.tensor([int(text.split()[-1])])


def from_open_clip(build, workers, train=True, options=()):
    args = parse_args(
        [f"--train-data={URLS}", f"--val-data={URLS}", "--train-num-samples=24", "--batch-size=2", *options]
    )
    args.workers, args.world_size = workers, 1
    torch.manual_seed(0)
    info = build(args, pixels, train, tokenizer=tokenize)
    epochs = []
    for epoch in range(2):
        info.set_epoch(epoch)
        epochs.append([pair for b in info.dataloader for pair in zip(b["text"].tolist(), b["image"].tolist())])
    return epochs


class Timm(torch.utils.data.IterableDataset):
    def __init__(self, reader):
        self.reader = reader

    def __iter__(self):
        return ((target, int(pixels(image))) for image, target in self.reader)


def from_timm(reader_class, workers, split="train", **options):
    torch.manual_seed(0)
    reader = reader_class(FOLDER, split=split, sample_shuffle_size=8, sample_initial_size=4, **options)
    reader.set_loader_cfg(workers)
    epochs = []
    for epoch in range(2):
        reader.set_epoch(epoch)
        epochs.append(list(torch.utils.data.DataLoader(Timm(reader), batch_size=None, num_workers=workers)))
    return epochs


def run(which):
    if which == "ours":
        import shardline.webdataset

        shardline.webdataset.install()
    import webdataset
    from open_clip_train.data import get_wds_dataset
    from open_clip_train.legacy_data import get_wds_dataset_legacy
    from timm.data.readers.reader_wds import ReaderWds

    # open_clip leaves its sample shuffle unseeded. Only a generator is put in.
    shuffle = webdataset.shuffle
    webdataset.shuffle = lambda **options: shuffle(**{"rng": random.Random(0), **options})
    current = partial(get_wds_dataset, model_traits=CLIP_TRAITS)
    results = {
        "package": [webdataset.__name__, webdataset.__version__],
        "open_clip val": from_open_clip(current, 0, train=False),
        "open_clip train": from_open_clip(current, 0),
        "open_clip workers": from_open_clip(current, 2),
        "open_clip resampled": from_open_clip(current, 2, options=["--dataset-resampled"]),
        "open_clip legacy": from_open_clip(get_wds_dataset_legacy, 0),
        "timm val": from_timm(ReaderWds, 0),
        "timm train": from_timm(ReaderWds, 0, is_training=True, batch_size=4),
        "timm workers": from_timm(ReaderWds, 2, is_training=True, batch_size=4),
        "timm pattern": from_timm(ReaderWds, 0, split="s-{0..1}.tar|12", target_key="id"),
        "timm filenames": [ReaderWds(FOLDER).filenames() for _ in range(2)],
    }
    Path(FOLDER, which).write_text(json.dumps(results))


if __name__ == "__main__":
    for which in ("ours", "theirs"):
        process = multiprocessing.get_context("fork").Process(target=run, args=(which,))
        process.start()
        process.join()
        assert process.exitcode == 0, which
