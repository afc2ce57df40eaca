"""Turning text into token ids."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from shardline.sources.codecs.text import Text
from shardline.sources.errors import DataError
from shardline.stages.base.buffers import Work
from shardline.stages.base.stage import SampleStage
from shardline.stages.text.encoders import Encoder, Function, Native, choose_encoder
from shardline.stages.text.fields import TOKENS, name_in, token_ids


@dataclass(frozen=True, eq=False, repr=False)
class Tokenize(SampleStage):
    """Replace each text by its token ids. See `Pipeline.tokenize`."""

    tokenizer: Any
    field: str = "text;txt"
    _: KW_ONLY
    to: str = TOKENS
    keep: bool = False
    add_special_tokens: bool = True
    batched: bool = False
    _encoder: Encoder = dataclasses.field(init=False, repr=False)

    # The tokenizer's own threads share a task's documents, and wait for the longest.
    task_seconds: ClassVar[float] = 0.25
    gathers: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "_encoder", choose_encoder(self.tokenizer, self.add_special_tokens, self.batched))

    @property
    def runs_user_code(self) -> bool:
        return isinstance(self._encoder, Function) and not self.batched

    @property
    def holds_gil(self) -> bool:
        return not isinstance(self._encoder, Native)

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        names = [name_in(value, self.field) if isinstance(value, Mapping) else None for value in values]
        texts = [value if name is None else value[name] for value, name in zip(values, names)]
        results = self._encoder([Text()(text) if isinstance(text, bytes) else text for text in texts])
        if not isinstance(self._encoder, Native):
            results = [self._checked(result) for result in results]
        return [self._placed(*each) for each in zip(values, names, results)]

    def _checked(self, result: Any) -> Any:
        if not isinstance(result, Mapping):
            return _compact(getattr(result, "ids", result))
        fields = dict(result)
        ids = fields.pop(name_in(fields, f"{self.to};{TOKENS}"))
        return {self.to: _compact(ids), **fields}

    def _placed(self, value: Any, name: str | None, result: Any) -> Any:
        if name is None:
            return result
        sample = dict(value)
        if not self.keep:
            del sample[name]
        sample.update(result if isinstance(result, dict) else {self.to: result})
        return sample


def _compact(result: Any) -> NDArray[np.int32]:
    ids = token_ids(result, "the function's result")
    compact = ids.astype(np.int32)
    if (compact != ids).any():
        raise DataError("the function gave a token id that does not fit 32 bits")
    return compact
