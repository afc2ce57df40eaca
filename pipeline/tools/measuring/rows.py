"""Measure the samples of one shard."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from shardline.sources.errors import DataError, ReadError, UsageError, cause_of, is_fatal
from shardline.sources.limits import Limits
from shardline.stages.base.buffers import Work
from shardline.stages.text.tokenize import Tokenize
from shardline.tools.findings import checking_decoder
from shardline.tools.jobs.progress import reached
from shardline.tools.measuring import media
from shardline.tools.measuring.request import Function, Request
from shardline.tools.shard import Shard

Row = dict[str, Any]

_TEXTS, _TEXT_BYTES = 1024, 1 << 20  # The tokenizer is called once either has gathered.
_MEASURES: dict[str, Callable[[str, bytes], Row]] = {"size": media.size, "duration": media.duration}


def measure_rows(request: Request, shard: Shard) -> list[Row]:
    """A row for each sample, in order. A row lacks the columns that are null."""
    rows = _Rows(request, shard.name)
    for sample in shard.keeping(request.fields(shard)).read():
        if isinstance(sample, ReadError):
            raise sample
        if isinstance(sample, DataError):
            raise type(sample)(f"{sample} A damaged shard cannot be measured. `shardline verify` lists all damage.")
        rows.add(sample)
        if shard.count:
            reached(len(rows.rows) / shard.count)
    rows.count_tokens()
    return rows.rows


@contextmanager
def _blamed(culprit: str) -> Iterator[None]:
    """Turn what one sample may cause into a `DataError` that starts with `culprit`."""
    try:
        yield
    except Exception as error:
        if is_fatal(error):
            raise
        raise DataError(f"{culprit}: {cause_of(error)}") from error


def _lengths(stage: Tokenize, texts: list[bytes]) -> list[int]:
    work = Work(np.zeros(len(texts), np.uint64), None, Limits())
    return [len(sample[stage.to]) for sample in stage.apply_all([{stage.field: text} for text in texts], work)]


class _Rows:
    def __init__(self, request: Request, shard: str) -> None:
        self._request, self._shard, self._built_in = request, shard, request.columns
        self.rows: list[Row] = []
        self._waiting: list[tuple[Row, bytes]] = []  # rows whose text has yet to be tokenized
        self._waiting_bytes = 0

    def add(self, sample: dict[str, Any]) -> None:
        row = {"key": sample["__key__"]}
        try:
            row["key"].encode()
        except UnicodeEncodeError:
            raise DataError(
                f"{self._shard}, key {row['key']!r}: the key is not UTF-8, so Parquet cannot hold it. "
                "`shardline reshard --rekey` numbers samples anew."
            ) from None
        self.rows.append(row)
        try:
            self._fill(row, sample)
        except DataError as error:
            self._fail(row, error)
        if len(self._waiting) >= _TEXTS or self._waiting_bytes >= _TEXT_BYTES:
            self.count_tokens()

    def _fill(self, row: Row, sample: dict[str, Any]) -> None:
        request = self._request
        if request.decodes:
            for field, data in sample.items():
                with _blamed(f"the field {field!r} does not decode"):
                    if decoder := checking_decoder(field):
                        decoder(data)
            row["decodes"] = True
        for option, choice in request.media.items():
            field = media.choose_field(sample, option, choice)
            with _blamed(f"the field {field!r} has no {option}"):
                row |= _MEASURES[option](field, sample[field])
        if request.function is not None:
            row |= self._call(request.function, sample)
        if request.tokens:
            field = media.named_field(sample, request.tokens.field)
            with _blamed(f"the field {field!r} does not decode"):
                text = media.unzipped(field, sample[field])
            self._waiting.append((row, text))
            self._waiting_bytes += len(text)

    def _call(self, function: Function, sample: dict[str, Any]) -> Row:
        with _blamed("the function failed"):
            columns = function(dict(sample))
        where = f"{self._shard}, key {sample['__key__']!r}"
        if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
            raise UsageError(
                f"{where}: the function gave a {type(columns).__name__}. Return a dict of values by column name."
            )
        if taken := [name for name in columns if name in self._built_in]:
            raise UsageError(f"{where}: the function gave the column {taken[0]!r}, which the table has. Rename it.")
        return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in columns.items()}

    def count_tokens(self) -> None:
        """Tokenize the texts that are waiting."""
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if waiting and self._request.tokens:
            self._count(self._request.tokens, waiting)

    def _count(self, stage: Tokenize, waiting: list[tuple[Row, bytes]]) -> None:
        try:
            with _blamed("the text cannot be tokenized"):
                lengths = _lengths(stage, [text for _, text in waiting])
        except DataError as error:
            if len(waiting) == 1:
                self._fail(waiting[0][0], error)
                return
        else:
            for (row, _), length in zip(waiting, lengths):
                row["tokens"] = length
            return
        for one in waiting:  # to learn which texts are at fault
            self._count(stage, [one])

    def _fail(self, row: Row, error: DataError) -> None:
        key, cause = row["key"], str(error).rstrip(".") + "."
        if not self._request.decodes:
            raise DataError(
                f"{self._shard}, key {key!r}: {cause} To mark such samples in the table and go on, pass "
                "decodes=True (--decodes)."
            ) from error
        row.clear()
        row.update(key=key, decodes=False, error=cause.encode(errors="backslashreplace").decode())
