"""TorchCodec under a DataLoader: on plain paths from disk, and on fsspec files from a server."""

from __future__ import annotations

import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import fsspec
import torch
from torch.utils.data import DataLoader, Dataset
from torchcodec.decoders import AudioDecoder, VideoDecoder
from torchcodec.transforms import CenterCrop, Resize

from benchmarks.contenders import SIDE
from benchmarks.data.recordings import FPS, HEIGHT, WIDTH
from benchmarks.data.utterances import RATE
from benchmarks.harness.clips import FRAMES, SECONDS, STRIDE, ClipJob, Loader

COVER = SIDE, round(WIDTH * SIDE / HEIGHT)


class Clips(Dataset):
    """It is told the files' size and the frames' shape, so it spends no request or opening on them."""

    def __init__(self, job: ClipJob) -> None:
        self.job, self.settings, self.size = job, job.settings, job.file.stat().st_size

    @cached_property
    def filesystem(self) -> Any:
        return fsspec.filesystem("http", skip_instance_cache=True)

    @cached_property
    def pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.job.batch)

    def __getitems__(self, names: list[str]) -> list[tuple[Any, str]]:
        """With the setting `threads`, the files of a batch wait for the server together."""
        return list((self.pool.map if self.settings.get("threads") else map)(self.__getitem__, names))

    def __getitem__(self, name: str) -> tuple[Any, str]:
        read = self._frames if self.job.is_video else self._sound
        path = f"{self.job.root}/{name}"
        if not self.job.base:
            return read(path), name
        options = {option: self.settings[option] for option in ("block_size", "cache_type")}
        with self.filesystem.open(path, size=self.size, **options) as file:
            return read(file), name

    def _start(self, starts: int, rate: int) -> int:
        return random.randrange(starts) if self.job.start is None else round(self.job.start * rate)

    def _frames(self, source: Any) -> Any:
        inside = self.settings["resize"] == "decoder"
        decoder = VideoDecoder(
            source,
            dimension_order="NHWC",
            seek_mode="approximate",  # "exact" reads the whole file first
            num_ffmpeg_threads=self.settings["ffmpeg_threads"],
            transforms=[Resize(COVER), CenterCrop((SIDE, SIDE))] if inside else None,
        )
        span = (FRAMES - 1) * STRIDE + 1
        starts = sorted(self._start(len(decoder) - span + 1, FPS) for _ in range(self.job.each))
        found = [decoder.get_frames_in_range(start, start + span, STRIDE).data for start in starts]
        found = found if inside else list(map(_resized, found))
        return torch.stack(found) if self.job.each > 1 else found[0]

    def _sound(self, source: Any) -> Any:
        decoder = AudioDecoder(source)
        start = self._start(int((decoder.metadata.duration_seconds - SECONDS) * RATE), RATE) / RATE
        return decoder.get_samples_played_in_range(start, start + SECONDS).data[0]


def _resized(frames: Any) -> Any:
    scaled = torch.nn.functional.interpolate(frames.permute(0, 3, 1, 2), COVER, mode="bilinear", antialias=True)
    left = (COVER[1] - SIDE) // 2
    return scaled.permute(0, 2, 3, 1)[:, :, left : left + SIDE]


def clips(job: ClipJob) -> Loader:
    """The workers live from pass to pass."""
    order: list[str] = []
    workers = job.settings["workers"]
    loader = DataLoader(Clips(job), job.batch, sampler=order, num_workers=workers, persistent_workers=True)

    def one_pass(names: list[str]) -> Iterator[Any]:
        order[:] = random.sample(names, len(names))
        return iter(loader)

    return one_pass
