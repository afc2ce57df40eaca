"""Lhotse on its Shar format, as its tutorial shows it: a sampler in each worker, which reads its own shards."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from lhotse import CutSet
from lhotse.dataset import AudioSamples, DynamicBucketingSampler, IterableDatasetWrapper, make_worker_init_fn
from lhotse.dataset.sampling.dynamic_bucketing import estimate_duration_buckets


class Sounds(torch.utils.data.Dataset):
    """A batch of cuts as (keys, transcripts, padded sounds, lengths).

    `AudioSamples` is Lhotse's own way. It pads each cut by mixing it with silence, which `direct` spares it.
    """

    def __init__(self, direct: bool) -> None:
        self.direct, self.load = direct, AudioSamples()

    def __getitem__(self, cuts: CutSet) -> Any:
        if self.direct:
            each = [torch.from_numpy(cut.load_audio()[0]) for cut in cuts]
            sounds, lengths = torch.nn.utils.rnn.pad_sequence(each, True), torch.tensor(list(map(len, each)))
        else:
            sounds, lengths = self.load(cuts)
        return [cut.id for cut in cuts], [cut.supervisions[0].text for cut in cuts], sounds, lengths


def speech(folder: Path, seconds: int, window: int, workers: int, buckets: int, direct: bool) -> Any:
    torch.set_num_threads(1)
    files = {
        "cuts": sorted(map(str, folder.glob("cuts.*.jsonl.gz"))),
        "recording": sorted(map(str, folder.glob("recording.*.tar"))),
    }
    sampler = DynamicBucketingSampler(
        CutSet.from_shar(files, split_for_dataloading=True, shuffle_shards=True),
        max_duration=seconds,
        duration_bins=estimate_duration_buckets(CutSet.from_shar({"cuts": files["cuts"]}), buckets),
        buffer_size=window,
        shuffle=True,
        rank=0,
        world_size=1,
    )
    return torch.utils.data.DataLoader(
        IterableDatasetWrapper(Sounds(direct), sampler),
        batch_size=None,
        num_workers=workers,
        persistent_workers=workers > 0,
        worker_init_fn=make_worker_init_fn(rank=0, world_size=1),
    )
