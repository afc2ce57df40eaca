"""Packing documents into blocks of one length: cut wherever a block ends, or fitted in whole."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardline.sources.errors import DataError, StaleIndexError, UsageError
from shardline.sources.formats.token_blocks import boundaries_of
from shardline.sources.hashing import Numbers, permutation
from shardline.stages.base.arguments import brief, check_choice, check_count
from shardline.stages.base.buffers import Work
from shardline.stages.base.credits import with_tokens
from shardline.stages.base.items import HOLE, Items, Padding, as_list
from shardline.stages.base.stage import Composite, Fallible, Part, PipelineStage, SampleStage, WindowStage
from shardline.stages.columns import Column, Columns, check_column
from shardline.stages.grouping import Groups, best_fit, grouped
from shardline.stages.planned import Keys, Member, Plannable, wrong_length
from shardline.stages.samples import own_name
from shardline.stages.text.fields import (
    BOUNDS,
    DOCUMENTS,
    MASK,
    POSITIONS,
    SAMPLES,
    TOKENS,
    as_sample,
    check_number,
    name_in,
    own_mask,
    sequence,
    token_ids,
)

Fill = float | Sequence[float]
Document = tuple[Any, ...]
"""The tokens, then each per-token field."""

_TYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}
_HOLDS = {"b": "b", "i": "biu", "f": "biuf"}


class Tokens(NamedTuple):
    """Tokens in a row: a column for each field of a `Document`, and where a document or padding begins."""

    columns: list[NDArray[Any]]
    begins: NDArray[np.bool_]

    def part(self, start: int, stop: int | None = None) -> Tokens:
        """A copy of some of the tokens, so that a block that is kept does not keep a long document."""
        return Tokens([column[start:stop].copy() for column in self.columns], self.begins[start:stop].copy())

    @staticmethod
    def join(runs: Sequence[Tokens]) -> Tokens:
        """One run after another."""
        columns = [np.concatenate(parts) for parts in zip(*(run.columns for run in runs))]
        return Tokens(columns, np.concatenate([run.begins for run in runs]))


@dataclass(frozen=True, eq=False, repr=False)
class Packing(Fallible, Composite):
    """The base of the packing stages. `on_error` applies to a sample that is no document."""

    length: int
    _: KW_ONLY
    field: str = TOKENS
    bos: int | None = None
    eos: int | None = None
    pad_id: int = 0
    boundaries: bool = False
    per_token: Mapping[str, Fill] | None = None
    documents: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("The block's length", self.length)
        check_count("pad_id", self.pad_id, 0)
        for name, token in (("bos", self.bos), ("eos", self.eos)):
            check_count(f"{name}, a token's id,", 0 if token is None else token, 0)
        if not isinstance(self.per_token or {}, Mapping):
            raise UsageError('per_token maps each field to what fills it, as in per_token={"labels": -100}.')
        fills = {self.field: np.array([self.bos or 0, self.eos or 0, self.pad_id], np.int64)}
        for name, fill in (self.per_token or {}).items():
            if name in (self.field, MASK, SAMPLES, *((POSITIONS, BOUNDS) if self.boundaries else ())):
                raise UsageError(f"pack makes the field {name!r} itself. Leave it out of per_token, or rename yours.")
            fills[name] = _fills(name, fill)
        object.__setattr__(self, "_fills", fills)

    @property
    def fills(self) -> dict[str, NDArray[Any]]:
        """For each column: its values at a start token, at an end token and in padding, in its type."""
        fills: dict[str, NDArray[Any]] = vars(self)["_fills"]
        return fills

    @property
    def added(self) -> int:
        """How many tokens each document gains."""
        return (self.bos is not None) + (self.eos is not None)

    def parts(self) -> tuple[PipelineStage, ...]:
        return _Documents(self), self

    def document(self, sample: Mapping[str, Any]) -> Document:
        """The columns of a sample, or a `DataError`."""
        tokens = token_ids(sample[name_in(sample, self.field)], self.field)
        if (mask := own_mask(sample, len(tokens))) is not None and not mask.all():
            raise UsageError(
                f"A sample's {MASK} marks padding, which pack would take for text. Tokenize without padding, or cut "
                "it off first."
            )
        columns = [tokens]
        for name in self.per_token or ():
            column = sequence(sample[name_in(sample, name)], name)
            if column.shape != tokens.shape:
                raise DataError(f"it has {len(tokens)} tokens, but its field {name!r} has the shape {column.shape}")
            if len(column) and column.dtype.kind not in _HOLDS[self.fills[name].dtype.kind]:
                raise UsageError(
                    f"The field {name!r} holds {column.dtype}, but its value in per_token makes it "
                    f"{self.fills[name].dtype}. Write that value as the same kind of number: 0, 0.0 or False."
                )
            columns.append(column)
        return tuple(columns)

    def sizes(self, documents: Sequence[Document]) -> Numbers:
        """The tokens of each document, with its start and end tokens."""
        return np.array([len(document[0]) for document in documents], np.int64) + self.added

    def joined(self, documents: Sequence[Document]) -> Tokens:
        """Documents in a row, each between its start and end tokens."""
        columns, step, sizes = [], 1 + self.added, self.sizes(documents)
        for number, fills in enumerate(self.fills.values()):
            parts = ([fills[:1]] * (self.bos is not None) + [fills[1:2]] * (1 + (self.eos is not None))) * len(sizes)
            parts[self.bos is not None :: step] = [document[number] for document in documents]
            columns.append(np.concatenate(parts, dtype=fills.dtype, casting="unsafe"))
        begins = np.zeros(len(columns[0]), bool)
        begins[(np.cumsum(sizes) - sizes)[sizes > 0]] = True
        return Tokens(columns, begins)

    def blocks(self, run: Tokens) -> list[dict[str, Any]]:
        """The blocks of a run that is one or more whole blocks long, or is shorter and gets padded."""
        real, length = len(run.begins), int(self.length)
        if (missing := length - real) > 0:
            padding = [np.full(missing, fills[2]) for fills in self.fills.values()]
            run = Tokens.join([run, Tokens(padding, np.arange(missing) == 0)])
        mask = np.ones(len(run.begins), bool)
        mask[real:] = False
        fields = {name: column.reshape(-1, length) for name, column in zip((*self.fills, MASK), (*run.columns, mask))}
        if self.boundaries:
            fields |= boundaries_of(run.begins.reshape(-1, length))
        return [dict(zip(fields, rows)) for rows in zip(*fields.values())]


class _Documents(Part):
    """Turns each sample into a `Document`."""

    role, counted = "check each document", True

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        return [self.owner.document(as_sample(value, self.owner.field)) for value in values]


def _fills(name: str, fill: Fill) -> NDArray[Any]:
    values = list(fill) if isinstance(fill, (tuple, list)) else [fill] * 3
    if len(values) != 3:
        raise UsageError(f"per_token[{name!r}] is a number or (start, end, padding), not {brief(fill)}.")
    for value in values:
        check_number(f"per_token[{name!r}]", value)
    return np.array(values, _TYPES[np.array(values).dtype.kind])


@dataclass(frozen=True, eq=False, repr=False)
class Pack(Packing):
    """Join documents and cut them into blocks of `length` tokens. See `Pipeline.pack`."""

    last: Literal["pad", "drop"] = field(default="pad", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("last", self.last, ("pad", "drop"))

    def signature(self) -> str:
        return f"Pack({self.length}, bos={self.bos}, eos={self.eos}, last={self.last!r})"


@dataclass(frozen=True, eq=False, repr=False)
class PackWhole(Packing, Plannable, WindowStage):
    """Fit each `window` samples into blocks of `length` tokens, cutting none. See `Pipeline.pack`."""

    window: int = field(default=4096, kw_only=True)
    by: Column | None = field(default=None, kw_only=True)

    level, makes_batches = "either", False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("window", self.window)
        check_column("length", "" if self.by is None else self.by)

    def signature(self) -> str:
        planned = ", planned" * (self.by is not None)
        return f"PackWhole({self.length}, bos={self.bos}, eos={self.eos}, window={self.window}{planned})"

    def document(self, sample: Mapping[str, Any]) -> Document:
        """The columns, followed by a dict of the sample's other fields."""
        columns = super().document(sample)
        size = len(columns[0]) + self.added
        if size > self.length:
            raise DataError(
                f"it takes {size:,} tokens, and a block holds {self.length:,}. Use longer blocks, or shorten or "
                "split such samples first"
            )
        if not size:
            raise DataError("it has no token, so it would have no place in a block")
        packed = {own_name(sample, name) for name in self.fills}
        return (*columns, {name: value for name, value in sample.items() if name not in packed})

    def parts(self) -> tuple[PipelineStage, ...]:
        return (*super().parts(), _Blocks(self)) if self.by is None else (Member(self), _PlannedBlocks(self))

    def arrange(self, window: Items, seed: int) -> Items:
        sizes = self.sizes(window.values)
        bins = grouped(-sizes, self.cut)
        window = window.crediting(list(map(with_tokens, as_list(window.credits), sizes.tolist())))
        # The fit opens its bins from the longest sample down, which would be a cycle in the training data.
        shuffled = bins.picked(permutation(len(bins.sizes), seed))
        return Items.grouping([window.pick(np.sort(members)) for members in shuffled.each()])

    @property
    def planned_by(self) -> Column | None:
        return self.by

    def keys_in(self, chunks: Iterable[Columns]) -> Keys:
        keys = self.lengths_in(
            chunks, 0 if self.added else 1, int(self.length) - self.added, " beside bos and eos" * bool(self.added)
        )
        keys.values += self.added
        return keys

    def sort_keys(self, values: Numbers) -> Numbers:
        return -values

    def cut(self, ordered: Numbers, names: Sequence[Any] = (), lanes: int = 1) -> Groups:
        return best_fit(-ordered, int(self.length))

    def member(self, sample: Any, value: int, form: Any) -> Document:
        fields = as_sample(sample, self.field)
        if (length := len(token_ids(fields[name_in(fields, self.field)], self.field))) != value - self.added:
            raise StaleIndexError(f"{wrong_length(length, value - self.added)}. Count neither bos= nor eos=")
        return self.document(fields)


class _Blocks(Part):
    """Turns each bin into its block. That takes several times the memory, so it waits until the block is due."""

    role, pooled, skippable = "fill the blocks", False, False

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        stage = self.owner
        blocks = [stage.blocks(stage.joined(g.values))[0] | {SAMPLES: [each[-1] for each in g.values]} for g in values]
        return (
            [b | {DOCUMENTS: names_of(as_list(g.labels))} for b, g in zip(blocks, values)]
            if stage.documents
            else blocks
        )


class _PlannedBlocks(_Blocks):
    """The same for a planned bin, in the pool. Padding takes the place of a sample that was to be replaced."""

    pooled, counted = True, True

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        bins = [group.members.pick(group.members.present()) for group in values]
        blocks = iter(super().apply_all([members for members in bins if members], work))
        return [next(blocks) if members else HOLE for members in bins]


def names_of(labels: list[Any]) -> list[Any]:
    """Labels as users see them: (file, key), or an index in a dataset."""
    own = (label.of if isinstance(label, Padding) else label for label in labels)
    return [tuple(label[:2]) if isinstance(label, tuple) else label for label in own]


@dataclass(frozen=True, eq=False, repr=False)
class Varlen(SampleStage):
    """Join the cumulative lengths of a batch's blocks. See `Pipeline.varlen`."""

    skippable = False

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        return [_joined(batch) for batch in values]


def _joined(batch: Any) -> dict[str, Any]:
    import torch

    if isinstance(batch, Mapping) and (stored := own_name(batch, BOUNDS)) != BOUNDS:
        batch = {BOUNDS if name == stored else name: value for name, value in batch.items()}
    if not isinstance(batch, Mapping) or getattr(batch.get(BOUNDS), "ndim", 0) != 2:
        raise UsageError("varlen needs batches of blocks. Put .pack(length, boundaries=True).batched(size) before it.")
    sizes = np.diff(np.asarray(batch[BOUNDS])).ravel()
    bounds = np.concatenate([[0], np.cumsum(sizes[sizes > 0])]).astype(np.int32)
    return {**batch, BOUNDS: torch.from_numpy(bounds), "max_seqlen": int(sizes.max(initial=0))}
