"""Sources that are read by index: map-style datasets, with the stage that loads their samples, and the mock."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardline.sources.catalog import Catalog, Drawing, Known, Reading, Run
from shardline.sources.errors import UsageError
from shardline.sources.hashing import Numbers
from shardline.stages.base.arguments import check_choice, check_count
from shardline.stages.base.buffers import Work
from shardline.stages.base.source import Listed
from shardline.stages.base.stage import SampleStage
from shardline.stages.subset import Subset


@dataclass(frozen=True, eq=False, repr=False)
class Indices(Listed):
    """The indices below `size`, or below its length. See `sl.dataset`."""

    size: int | Sized
    share: Literal["contiguous", "strided"] = field(default="contiguous", kw_only=True)
    drop_last: bool = field(default=False, kw_only=True)
    pad: bool = field(default=False, kw_only=True)
    run_length: int = field(default=1, kw_only=True)
    weights: Any = field(default=None, kw_only=True)
    draws: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.size, Sized):
            check_count("The size", self.size, 0)
        check_choice("share", self.share, ("contiguous", "strided"))
        check_count("run_length", self.run_length)
        check_count("draws", self.draws or 0, 0)
        if self.drop_last and self.pad:
            raise UsageError("drop_last and pad are two ways to give the ranks equal shares. Choose one.")
        if self.run_length > 1 and (self.share == "strided" or self.weights is not None):
            raise UsageError("Runs of successive indices need share='contiguous', and no weights.")
        if self.draws is not None and self.weights is None:
            raise UsageError("draws= goes with weights=. To set an epoch's length without them, use .with_epoch(n).")

    def catalog(self, storage: Any, known: Known | None) -> Catalog:
        size = len(self.size) if isinstance(self.size, Sized) else int(self.size)
        facts: dict[str, Any] = {"share": self.share, "drop_last": bool(self.drop_last), "pad": bool(self.pad)}
        if self.weights is None:
            return _Range(size, int(self.run_length), facts)
        if self.find(Subset):
            raise UsageError("Weighted draws cannot keep to a subset. Give the other samples a weight of 0.")
        drawing = Drawing.of(size if self.draws is None else int(self.draws), _checked(self.weights, size))
        facts["weights"] = hashlib.blake2b(drawing.sums.tobytes(), digest_size=8).hexdigest()
        catalog = _Range(size, 1, facts | {"draws": drawing.size})
        catalog.drawing = drawing
        return catalog


def _checked(weights: Any, size: int) -> NDArray[np.float64]:
    try:
        array = np.asarray(weights.detach().cpu().double() if hasattr(weights, "detach") else weights, np.float64)
    except (TypeError, ValueError):
        raise UsageError(f"weights must be numbers, one for each sample, not a {type(weights).__name__}.") from None
    if array.shape != (size,):
        raise UsageError(f"weights must have one number for each of the {size} samples, but has shape {array.shape}.")
    if len(bad := np.flatnonzero(~np.isfinite(array) | (array < 0))):
        raise UsageError(f"weights[{bad[0]}] is {array[bad[0]]}. A weight must be finite and not negative.")
    if not array.any():
        raise UsageError("No sample has a weight above 0, so none can be drawn.")
    return array


class _Range(Catalog):
    """A sample is its index, and so is its key. They stay arrays, so that no Python runs for each."""

    names = ("the dataset",)

    def __init__(self, size: int, block: int, facts: dict[str, Any]) -> None:
        self.counts, self.block, self._facts = np.array([size], np.int64), block, {"samples": size, **facts}

    def describe(self) -> dict[str, Any]:
        return self._facts

    def read(self, part: int, rows: Numbers) -> Reading:
        return Reading(iter([Run(rows, rows, 0)]))

    def keys(self, part: int, rows: Numbers) -> list[Any]:
        return list(rows.tolist())


@dataclass(frozen=True, eq=False, repr=False)
class Mock(Listed):
    """`length` copies of one sample. See `sl.mock`."""

    sample: Any = field(repr=False)
    length: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("The length", self.length, 0)

    def catalog(self, storage: Any, known: Known | None) -> Catalog:
        return _Copies(self.sample, int(self.length))


class _Copies(_Range):
    names = ("the mock",)

    def __init__(self, sample: Any, length: int) -> None:
        super().__init__(length, 1, {})
        # A later stage may assign to a field. The fields themselves are shared, which is the point.
        self._copy = partial(copy.copy, sample) if isinstance(sample, (dict, list)) else lambda: sample

    def read(self, part: int, rows: Numbers) -> Reading:
        return Reading(
            Run([self._copy() for _ in range(len(keys))], keys, 0)
            for keys in np.split(rows, range(256, len(rows), 256))
        )


@dataclass(frozen=True, eq=False, repr=False)
class Load(SampleStage):
    """Replace each index by `dataset[index]`. See `sl.dataset`."""

    dataset: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = [kind.__name__ for kind in type(self.dataset).__mro__]
        if "IterableDataset" in kinds or not (isinstance(self.dataset, Sized) and hasattr(self.dataset, "__getitem__")):
            raise UsageError(f"A {kinds[0]} cannot be read by index and len(). Read it with sl.iterable.")
        if isinstance(self.dataset, (str, bytes)):
            raise UsageError(
                "sl.dataset takes a dataset or a sequence. For files, use sl.shards, sl.lines or the like."
            )

    @property
    def runs_user_code(self) -> bool:
        return type(self.dataset) not in (list, tuple, range, np.ndarray)

    def apply(self, value: Any) -> Any:
        return self.dataset[value]

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        return [self.dataset[index] for index in values]
