"""Decoding a sample's fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from shardline.sources.codecs import as_decoder, decoder_for
from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import DataError, LimitError, cause_of, is_fatal
from shardline.stages.base.arguments import check_function
from shardline.stages.base.buffers import Work
from shardline.stages.base.stage import SampleStage
from shardline.stages.samples import fields_of

Choice = Decoder | Callable[[bytes], Any] | None

_SPELLINGS = {"jpeg": "jpg", "jpg": "jpeg", "tif": "tiff", "tiff": "tif"}


@dataclass(frozen=True, eq=False, repr=False)
class Decode(SampleStage):
    """Decode each field by its extension, or as `decoders` says. See `Pipeline.decode`."""

    decoders: Mapping[str, Choice] | None = None
    allow_pickle: bool = False
    _chosen: dict[str, Choice] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for names, choice in (self.decoders or {}).items():
            check_function(f"decode({names}=...)", print if choice is None else choice)
            self._chosen.update(dict.fromkeys(names.split(";"), choice))

    @property
    def runs_user_code(self) -> bool:
        return any(choice is not None and not isinstance(choice, Decoder) for choice in self._chosen.values())

    def _decoder(self, name: str) -> Decoder | None:
        plain = name.removesuffix(".gz")
        extension = plain.rpartition(".")[2]
        for known in (name, plain, extension, _SPELLINGS.get(extension)):
            if known in self._chosen:
                choice = self._chosen[known]
                return None if choice is None else as_decoder(name, choice)
        return decoder_for(name, allow_pickle=self.allow_pickle)

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        samples = [sample.copy() if type(sample) is dict else dict(fields_of(sample)) for sample in values]
        for name in sorted(set().union(*samples), key=str):
            if not isinstance(name, str) or name.startswith("__") or (decoder := self._decoder(name)) is None:
                continue
            holders, seeds = samples, work.seeds
            blobs = [sample.get(name) for sample in samples]
            if set(map(type, blobs)) != {bytes}:
                has = [number for number, blob in enumerate(blobs) if isinstance(blob, bytes)]
                holders, blobs, seeds = (
                    [samples[n] for n in has],
                    [blobs[n] for n in has],
                    seeds[np.array(has, int)],
                )
            if holders:
                for sample, value in zip(holders, _decode(name, decoder, blobs, seeds, work)):
                    sample[name] = value
        return samples


def _decode(name: str, decoder: Decoder, blobs: list[Any], seeds: Any, work: Work) -> list[Any]:
    try:
        return decoder.decode_all(blobs, seeds, work.limits, partial(work.allocate, name, len(blobs)))
    except Exception as error:
        if is_fatal(error):
            raise
        kind = LimitError if isinstance(error, LimitError) else DataError
        raise kind(f"its field {name!r} does not decode: {cause_of(error)}") from error
