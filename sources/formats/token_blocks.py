"""Token files as blocks of one length, in the form that `pack` gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardline.sources.catalog import Reading, Run
from shardline.sources.formats import _gather
from shardline.sources.formats.base import FileCatalog
from shardline.sources.formats.spans import Spans
from shardline.sources.formats.token_file import TokenFile
from shardline.sources.hashing import Numbers
from shardline.sources.storage import Storage

TOKENS, MASK, POSITIONS, BOUNDS = "input_ids", "attention_mask", "position_ids", "cu_seqlens"
_RUN_TOKENS = 1 << 17


def boundaries_of(begins: NDArray[np.bool_]) -> dict[str, NDArray[Any]]:
    """Position ids and cumulative lengths, for a matrix with a row for each block."""
    count, length = begins.shape
    columns = np.arange(length, dtype=np.int64)
    rows, starts = np.divmod(np.flatnonzero(begins | (columns == 0)), length)
    bounds = np.full((count, length + 1), length, np.int32)
    bounds[rows, np.arange(len(rows)) - np.searchsorted(rows, rows)] = starts
    sizes = np.diff(rows * length + starts, append=count * length)
    return {POSITIONS: columns - np.repeat(starts, sizes).reshape(count, length), BOUNDS: bounds}


@dataclass(frozen=True)
class TokenOptions:
    """How tokens become samples. See `sl.tokens`."""

    length: int | None = None
    _: KW_ONLY
    dtype: Any = None
    eos: int | None = None
    bos: int | None = None
    boundaries: bool = False
    overlap: bool = False
    last: Literal["pad", "drop"] = "pad"
    pad_id: int = 0
    documents: bool = False
    run_length: int | None = None
    vocab_size: int | None = None
    idx: bool | None = None


class Blocks(FileCatalog):
    """Block r of a file starts at its token r * length."""

    def __init__(
        self, storage: Storage, found: Sequence[TokenFile], facts: dict[str, Any], options: TokenOptions
    ) -> None:
        self._found, self._options, self._step = found, options, int(options.length or 0)
        self._width = self._step + options.overlap
        if options.last == "drop":
            counts = [max(each.tokens - options.overlap, 0) // self._step for each in found]
        else:
            counts = [max(-((options.overlap - each.tokens) // self._step), min(each.tokens, 1)) for each in found]
        super().__init__(storage, [each.file for each in found], facts, counts)

    def read(self, part: int, rows: Numbers) -> Reading:
        found, starts = self._found[part], rows.astype(np.int64) * self._step
        if self.storage.is_direct(found.file.url):
            return Reading(self._runs(part, starts, self._gathered(found, starts)))
        spans = self._spans(found, starts)
        return Reading(self._runs(part, starts, self._cut(found, spans)), spans.close)

    def _spans(self, found: TokenFile, starts: Numbers) -> Spans:
        stops = np.minimum(starts + self._width, found.tokens)
        return Spans(self.storage, found.file, found.byte(starts), found.byte(stops))

    def _cut(self, found: TokenFile, spans: Spans) -> Iterator[NDArray[Any]]:
        """Matrices with a row for each span. Zeros follow the file's end."""
        width, most = found.dtype.itemsize, _RUN_TOKENS // self._width + 1
        with closing(spans):
            for piece in spans:
                data = piece.data.ljust(int(piece.starts[-1]) + self._width * width, b"\0")
                shape = len(data) // width - self._width + 1, self._width
                windows = np.ndarray(shape, found.dtype, data, strides=(width, width))
                for first in range(0, len(piece.starts), most):
                    yield windows[piece.starts[first : first + most] // width]

    def _gathered(self, found: TokenFile, starts: Numbers) -> Iterator[NDArray[Any]]:
        """The same from a local file, with one call for each matrix."""
        most, offsets, size = _RUN_TOKENS // self._width + 1, found.byte(starts), found.file.size or 0
        with self.storage.open(found.file.url, size, size) as stream:
            descriptor = stream.descriptor
            found.file.check_size(stream.size)
            for first in range(0, len(starts), most):
                own = offsets[first : first + most]
                ids = np.empty((len(own), self._width), found.dtype)
                if descriptor is not None and _gather.gather(descriptor, own, ids):
                    stream.read(1)  # It reads nothing, but raises if the file has changed.
                    self.storage.count({"bytes": ids.nbytes})
                    yield ids
                else:  # The file's last block, or a fault, which the storage retries or explains.
                    yield from self._cut(found, self._spans(found, starts[first : first + most]))

    def _runs(self, part: int, starts: Numbers, matrices: Iterator[NDArray[Any]]) -> Iterator[Run]:
        found = self._found[part]
        keys = (starts // self._step + found.file.first_key).tolist()
        done = 0
        for stored in matrices:
            own = starts[done : done + len(stored)]
            fields = self._fields(found, stored, own)
            values: list[Any]
            if self._options.boundaries:
                values = [dict(zip(fields, rows)) for rows in zip(*fields.values())]
            else:
                values = [{TOKENS: ids, MASK: mask} for ids, mask in zip(*fields.values())]
            if damaged := not found.holds_ids(stored):
                for row, ids in enumerate(stored):
                    values[row] = values[row] if found.holds_ids(ids) else found.wrong_id(ids, int(own[row]))
            yield Run(values, keys[done : done + len(own)], sum(f.nbytes for f in fields.values()), (), damaged)
            done += len(own)

    def _fields(self, found: TokenFile, stored: NDArray[Any], starts: Numbers) -> dict[str, NDArray[Any]]:
        options, ids, mask = self._options, stored.astype(np.int64), np.ones(stored.shape, bool)
        if int(starts[-1]) + self._width > found.tokens:
            mask = np.arange(self._width) < (found.tokens - starts)[:, None]
            ids[~mask] = options.pad_id
        if not options.boundaries:
            return {TOKENS: ids, MASK: mask}
        begins = np.zeros(stored.shape, bool) if options.bos is None else stored == options.bos
        if options.eos is not None:
            begins[:, 1:] = stored[:, :-1] == options.eos
        elif options.bos is None and found.documents:
            for row, start in zip(begins, starts.tolist()):
                row[found.documents.starts_in(start, start + self._width) - start] = True
        begins &= mask
        begins[:, 1:] |= mask[:, 1:] != mask[:, :-1]  # Padding is one more document.
        return {TOKENS: ids, MASK: mask} | boundaries_of(begins)
