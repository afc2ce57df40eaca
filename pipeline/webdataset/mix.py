"""Take from several datasets. Unless `longest`, the first one to run out ends the mixture."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from shardline.sources.errors import UsageError


class RoundRobin(IterableDataset[Any]):
    """One item from each dataset in turn."""

    def __init__(self, datasets: Sequence[Iterable[Any]], longest: bool = False) -> None:
        self.datasets, self.longest = datasets, longest

    def __iter__(self) -> Iterator[Any]:
        turns = deque(map(iter, self.datasets))
        while turns:
            source = turns.popleft()
            try:
                yield next(source)
                turns.append(source)
            except StopIteration:
                if not self.longest:
                    return


class RandomMix(IterableDataset[Any]):
    """Each item from a dataset that the `random` module draws, with the weights `probs`."""

    def __init__(
        self, datasets: Sequence[Iterable[Any]], probs: Sequence[float] | None = None, longest: bool = False
    ) -> None:
        if probs is not None and len(probs) != len(datasets):
            raise UsageError(f"There are {len(datasets)} datasets but {len(probs)} weights.")
        self.datasets, self.probs, self.longest = datasets, probs, longest

    def __iter__(self) -> Iterator[Any]:
        sources = [iter(dataset) for dataset in self.datasets]
        weights = [1.0] * len(sources) if self.probs is None else list(self.probs)
        while any(weights):
            (at,) = random.choices(range(len(sources)), weights)
            try:
                yield next(sources[at])
            except StopIteration:
                if not self.longest:
                    return
                del sources[at], weights[at]


def round_robin_shortest(*sources: Iterator[Any]) -> Iterator[Any]:
    """`RoundRobin`, over iterators."""
    return iter(RoundRobin(sources))


def round_robin_longest(*sources: Iterator[Any]) -> Iterator[Any]:
    """`RoundRobin` with `longest`, over iterators."""
    return iter(RoundRobin(sources, longest=True))


def random_samples(
    sources: Sequence[Iterator[Any]], probs: Sequence[float] | None = None, longest: bool = False
) -> Iterator[Any]:
    """`RandomMix`, over iterators."""
    return iter(RandomMix(sources, probs, longest))
