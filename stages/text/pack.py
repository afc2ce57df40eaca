"""Packing that cuts a stream of documents into blocks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from shardline.stages.base.arguments import check_choice
from shardline.stages.text.packing import Packing


@dataclass(frozen=True, eq=False, repr=False)
class Pack(Packing):
    """Join documents and cut them into blocks of `length` tokens. See `Pipeline.pack`."""

    last: Literal["pad", "drop"] = field(default="pad", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("last", self.last, ("pad", "drop"))

    def signature(self) -> str:
        return f"Pack({self.length}, bos={self.bos}, eos={self.eos}, last={self.last!r})"
