"""Which samples and fields are kept, and in what form."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardline.sources.errors import DataError, ReadError, ShardlineWarning
from shardline.stages.samples import own_name
from shardline.tools.jobs.journal import fingerprint
from shardline.tools.recoding import Recoding
from shardline.tools.resharding.spill import Sample

_LEADING = re.compile(r"^(?:\.?/)+")


def plain_key(key: str) -> str:
    """Without the "./" or "/" that `tar` puts in front, which the writer refuses."""
    return _LEADING.sub("", key) if key[:1] in "./" else key


def _place(sample: Sample, field: str) -> str:
    shard = f" in {sample['__url__']}" if "__url__" in sample else ""
    return f"The field {field!r} of {sample['__key__']!r}{shard}"


def as_set(names: Iterable[str] | None) -> frozenset[str] | None:
    return None if names is None else frozenset([names] if isinstance(names, str) else names)


@dataclass(frozen=True)
class Selection:
    """See `reshard`."""

    keep: frozenset[str] | None
    drop: frozenset[str] | None
    require: frozenset[str] | None
    fields: frozenset[str] | None
    where: Callable[[Sample], object] | None
    skip_damaged: bool
    recoding: Recoding

    def describe(self) -> list[Any]:
        sets = [None if names is None else sorted(names) for names in (self.keep, self.drop, self.require, self.fields)]
        return [*sets, fingerprint(self.where), self.skip_damaged, *filter(None, [self.recoding.describe()])]

    def apply(self, samples: Iterable[Sample | DataError], tally: Counter[str]) -> Iterator[Sample]:
        """The chosen samples. Others count in `tally` as "filtered" or "damaged"."""
        for sample in samples:
            if isinstance(sample, DataError):
                if not self.skip_damaged or isinstance(sample, ReadError):
                    hint = "" if "--regroup" in str(sample) else " To go on without it, pass skip_damaged=True."
                    raise type(sample)(f"{sample}{hint}")
                if "--regroup" in str(sample):  # skipping would drop the whole shard, which can be saved
                    raise sample
                tally["damaged"] += 1
                warnings.warn(str(sample), ShardlineWarning, stacklevel=1)
            elif self._wants(sample) and (fields := self._fields(sample)):
                yield self.recoding.apply({"__key__": plain_key(sample["__key__"]), **fields}, partial(_place, sample))
            else:
                tally["filtered"] += 1

    def _wants(self, sample: Sample) -> bool:
        keys = sample["__key__"], plain_key(sample["__key__"])
        return (
            (self.keep is None or not self.keep.isdisjoint(keys))
            and (self.drop is None or self.drop.isdisjoint(keys))
            and (self.require is None or all(own_name(sample, name) in sample for name in self.require))
            and (self.where is None or bool(self.where(dict(sample))))
        )

    def _fields(self, sample: Sample) -> Sample:
        kept = (name for name in sample if name not in ("__key__", "__url__"))
        wanted = sample if self.fields is None else {own_name(sample, name) for name in self.fields}
        return {name: sample[name] for name in kept if name in wanted}
