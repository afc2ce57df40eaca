"""What is to be measured: the columns that this gives, and the fields that it needs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardline.sources.errors import UsageError
from shardline.stages.base.arguments import brief
from shardline.stages.text.tokenize import Native, Tokenize, choose_encoder, plain_tokenizer
from shardline.tools.jobs.journal import fingerprint
from shardline.tools.measuring import media
from shardline.tools.shard import Shard

Function = Callable[[dict[str, Any]], Mapping[str, Any]]

# Each option's columns, with their Arrow types.
_COLUMNS = {
    "size": {"width": "int64", "height": "int64"},
    "duration": {"duration": "float64", "frames": "int64", "sample_rate": "int64"},
    "tokens": {"tokens": "int64"},
    "decodes": {"decodes": "bool", "error": "string"},
}


def tokenizing(tokenizer: Any, field: str, add_special_tokens: bool, batched: bool) -> Tokenize:
    """The stage of `Pipeline.tokenize`. Its tokenizer is loaded now, so that workers need no file and no Hub."""
    if isinstance(choose_encoder(tokenizer, add_special_tokens, batched), Native):
        tokenizer = plain_tokenizer(tokenizer)
    return Tokenize(tokenizer, field, add_special_tokens=add_special_tokens, batched=batched)


@dataclass(frozen=True)
class Request:
    """The options of `measure` that decide a row."""

    size: bool | str
    duration: bool | str
    tokens: Tokenize | None
    decodes: bool
    function: Function | None

    def __post_init__(self) -> None:
        for option, choice in (("size", self.size), ("duration", self.duration)):
            if not isinstance(choice, bool | str) or choice == "":
                raise UsageError(f"{option} is True, False or the name of a field, not {brief(choice)}.")
        if self.function is not None and not callable(self.function):
            raise UsageError(f"function takes a sample and returns a dict of columns. It is {brief(self.function)}.")

    @property
    def columns(self) -> dict[str, str]:
        """The Arrow type of each column but the function's."""
        chosen = [columns for option, columns in _COLUMNS.items() if getattr(self, option)]
        return {"key": "string"} | {name: kind for columns in chosen for name, kind in columns.items()}

    @property
    def media(self) -> dict[str, bool | str]:
        """Those of `size` and `duration` that were asked for."""
        return {option: choice for option in ("size", "duration") if (choice := getattr(self, option))}

    def fields(self, shard: Shard) -> frozenset[str] | None:
        """The fields to read from this shard, or None for all."""
        if self.decodes or self.function is not None:
            return None
        named = [choice for choice in self.media.values() if isinstance(choice, str)]
        named += [self.tokens.field] if self.tokens else []
        wanted = {name for alternatives in named for name in alternatives.split(";")}
        if by_extension := [option for option, choice in self.media.items() if choice is True]:
            indexed = shard.indexed()
            if indexed is None or not shard.count:  # Only an index tells the fields' names in advance.
                return None
            samples = indexed.table(0, shard.count).members(0, shard.count)
            present = {member.field for members in samples for member in members}
            wanted |= {field for field in present for option in by_extension if media.suits(option, field)}
        return frozenset(wanted)

    def describe(self) -> dict[str, Any]:
        """For a journal: values that change when the rows would."""
        tokens = None
        if stage := self.tokens:
            specials = stage.add_special_tokens, getattr(stage.tokenizer, "encode_special_tokens", False)
            tokens = _identity(stage.tokenizer), stage.field, specials, stage.batched
        plain = {"size": self.size, "duration": self.duration, "decodes": self.decodes}
        return plain | {"tokens": tokens, "function": _identity(self.function)}


def _identity(function: Any) -> tuple[str | None, str | None]:
    """A fingerprint, and the source of the function's module: an imported function pickles as its name alone."""
    inner, source = function.func if isinstance(function, partial) else function, None
    module = inspect.getmodule(inner)
    if module is not None and module.__name__ != "__main__":
        with suppress(OSError, TypeError):  # It has no source.
            source = inspect.getsource(module)
    return fingerprint(function), source
