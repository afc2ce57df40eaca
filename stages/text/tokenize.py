"""Turning text into token ids, with every kind of tokenizer behind one call."""

from __future__ import annotations

import dataclasses
import os
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from shardline.sources.codecs.text import Text
from shardline.sources.errors import DataError, UsageError
from shardline.sources.extras import require
from shardline.stages.base.arguments import brief
from shardline.stages.base.buffers import Work
from shardline.stages.base.stage import SampleStage
from shardline.stages.text.fields import TOKENS, name_in, token_ids

Encoder = Callable[[list[Any]], list[Any]]


def choose_encoder(tokenizer: Any, add_special_tokens: bool, batched: bool) -> Encoder:
    """The encoder for what the user gave. Nothing is loaded or imported yet."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(tokenizer).__mro__}
    if isinstance(tokenizer, str) and "://" in tokenizer:
        raise UsageError("tokenize takes a name on the Hugging Face Hub or a local path, not a URL. Download it first.")
    if isinstance(tokenizer, (str, os.PathLike)) or "tokenizers" in libraries:
        return Native(tokenizer, add_special_tokens)
    if "transformers" in libraries and hasattr(tokenizer, "convert_tokens_to_ids"):
        kind = Native if hasattr(tokenizer, "backend_tokenizer") else Slow
        return kind(tokenizer, add_special_tokens)
    if not callable(tokenizer):
        raise UsageError(
            "tokenize takes a Hugging Face tokenizer, its name, the path of a tokenizer.json, or a function such "
            f"as encoding.encode, not {brief(tokenizer)}."
        )
    return Function(tokenizer, batched)


class Native:
    """A private copy of a `tokenizers.Tokenizer`, made on first use in each process. It releases the GIL."""

    def __init__(self, tokenizer: Any, add_special_tokens: bool) -> None:
        self._given, self._special = tokenizer, add_special_tokens
        self._encode: Any = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        # A tokenizer's own pickle leaves this setting out.
        return _unpickled, (self._given, self._special, getattr(self._given, "encode_special_tokens", False))

    def __call__(self, texts: list[Any]) -> list[Any]:
        with self._lock:
            if self._encode is None:
                tokenizer = plain_tokenizer(self._given)
                self._encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
        _check_strings(texts)
        encodings = self._encode(texts, add_special_tokens=self._special)
        return [np.fromiter(encoding.ids, np.int32, len(encoding)) for encoding in encodings]


def _unpickled(tokenizer: Any, add_special_tokens: bool, encode_special_tokens: bool) -> Native:
    if encode_special_tokens:
        tokenizer.encode_special_tokens = True
    return Native(tokenizer, add_special_tokens)


class Slow:
    """A transformers tokenizer that is written in Python."""

    def __init__(self, tokenizer: Any, add_special_tokens: bool) -> None:
        self._tokenizer, self._special = tokenizer, add_special_tokens

    def __call__(self, texts: list[Any]) -> list[Any]:
        _check_strings(texts)
        encoded = self._tokenizer(texts, add_special_tokens=self._special, padding=False, truncation=False)
        return list(encoded[TOKENS])


class Function:
    """A user's function of one text, or of a list of them."""

    def __init__(self, function: Callable[[Any], Any], batched: bool) -> None:
        self._function, self.batched = function, batched

    def __call__(self, texts: list[Any]) -> list[Any]:
        if not self.batched:
            return [self._function(text) for text in texts]
        results = self._function(texts)
        columns = results.values() if isinstance(results, Mapping) else [results]
        if wrong := [len(column) for column in columns if len(column) != len(texts)]:
            raise UsageError(f"With batched=True, the function gave {wrong[0]} results for {len(texts)} texts.")
        return [dict(zip(results, row)) for row in zip(*columns)] if isinstance(results, Mapping) else list(results)


def _check_strings(texts: list[Any]) -> None:
    # A tokenizer would take a list of two strings for a pair, and say nothing.
    for text in texts:
        if not isinstance(text, str):
            raise DataError(f"its text is a {type(text).__name__}, not a str")


def _check_surrogates(texts: list[Any]) -> None:
    for text in texts:
        if isinstance(text, str) and (found := re.search("[\ud800-\udfff]", text)):
            raise DataError(
                f"character {found.start():,} of its text is the lone surrogate {found[0]!r}, which is half of a "
                'character such as an emoji. Mend the text, or map it through text.encode(errors="replace").decode()'
            )


def plain_tokenizer(given: Any) -> Any:
    """A tokenizer whose result depends on the one text alone, and holds all of it."""
    kind = require("tokenizers", "text").Tokenizer
    if isinstance(given, (str, os.PathLike)):
        tokenizer = _load(kind, given)
    else:
        try:
            tokenizer = kind.from_str(getattr(given, "backend_tokenizer", given).to_str())
        except Exception as error:
            raise UsageError(f"The tokenizer cannot be copied ({error}). Pass a function that calls it.") from error
        settings = ("split_special_tokens", "encode_special_tokens")
        tokenizer.encode_special_tokens = any(getattr(given, name, False) for name in settings)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    for randomness in ("dropout", "alpha"):
        if getattr(tokenizer.model, randomness, None):
            setattr(tokenizer.model, randomness, None)
    return tokenizer


def _load(kind: Any, given: str | os.PathLike[str]) -> Any:
    """Only a tokenizer.json is ever read, so no code of the tokenizer's author runs."""
    name, path = os.fspath(given), Path(given).expanduser()
    file = path / "tokenizer.json" if path.is_dir() else path
    local = not isinstance(given, str) or path.exists() or name.endswith(".json") or name.startswith(("/", ".", "~"))
    try:
        if local:
            return kind.from_str(Text()(file.read_bytes()))
        repository, _, revision = name.partition("@")
        return kind.from_pretrained(repository, revision=revision or "main")
    except ImportError:
        raise
    except Exception as error:
        where = f"the file {file}" if local else f"{name!r}, which is no local path, on the Hugging Face Hub"
        raise UsageError(
            f"Cannot load a tokenizer from {where}: {type(error).__name__}: {str(error).rstrip('.')}. Name a "
            "tokenizer.json, or a folder or repository that holds one, or load the tokenizer yourself and pass it."
        ) from error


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
        try:
            results = self._encoder([Text()(text) if isinstance(text, bytes) else text for text in texts])
        except (TypeError, UnicodeError):
            _check_surrogates(texts)  # A tokenizer only calls such a text a wrong type.
            raise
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
