"""Which sources an item is made of, so that what the training loop consumes can be counted by source.

A source goes by its stage's number. An item's credit is one of these:

- `n`, for one sample of source n, or `~n` for an item of that source that is no new sample, such as a repeat;
- (source, samples, tokens);
- a list or an array of credits, for an item that was made of several.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

Credit = Any


def source_of(credit: Credit) -> int:
    """The item's source, or the first of its sources."""
    while not isinstance(credit, (int, np.integer)):
        credit = credit[0] if len(credit) else 0
    return int(credit if credit >= 0 else ~credit)


def with_tokens(credit: Credit, tokens: int, is_new: bool = True) -> Credit:
    """The credit of a sample, or of some of its tokens. Only its first token makes it a new sample."""
    if isinstance(credit, int):
        return source_of(credit), int(is_new and credit >= 0), tokens
    return [credit, (source_of(credit), 0, tokens)] if is_new else (source_of(credit), 0, tokens)


def divided(credit: Credit, parts: int) -> Sequence[Credit]:
    """A credit for each part of an item. The rows of a batch get their own back; otherwise the first gets all."""
    if isinstance(credit, (list, np.ndarray)) and len(credit) == parts:
        return list(credit) if isinstance(credit, list) else credit.tolist()
    if isinstance(credit, tuple) and credit[1:] == (parts, 0):
        return [credit[0]] * parts
    return [credit, *[~source_of(credit)] * (parts - 1)][:parts]


class Tally:
    """Adds up credits, for a pipeline of so many stages."""

    def __init__(self, stages: int) -> None:
        self._samples, self._tokens, self._arrays = [0] * stages, [0] * stages, np.zeros(stages, np.int64)

    def add(self, credit: Credit) -> None:
        """Count a credit."""
        for each in credit if isinstance(credit, list) else [credit]:
            if isinstance(each, tuple):
                self._samples[each[0]] += each[1]
                self._tokens[each[0]] += each[2]
            elif isinstance(each, np.ndarray):
                self._arrays += np.bincount(each[each >= 0], minlength=len(self._arrays))
            elif isinstance(each, list):
                self.add(each)
            elif each >= 0:
                self._samples[each] += 1

    def totals(self, more: Credit) -> dict[int, tuple[int, int]]:
        """(samples, tokens) by source, with one `more` credit that is not kept."""
        whole = copy.deepcopy(self)
        whole.add(more)
        both = zip((whole._arrays + whole._samples).tolist(), whole._tokens)
        return {source: own for source, own in enumerate(both) if any(own)}
