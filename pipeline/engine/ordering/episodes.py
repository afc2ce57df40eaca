"""Where a source's episodes begin, as far as that is known without reading a sample, and which frames get a window."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from shardline.engine.ordering.spans import Spans, union
from shardline.sources.catalog import Catalog
from shardline.sources.hashing import Numbers
from shardline.stages.columns import Columns, chunks_of, codes_in
from shardline.stages.frames import EpisodeWindows, comes_again
from shardline.stages.selection import Selection


class Episodes(NamedTuple):
    """Episode e has the frames from `edges[e]` up to `edges[e + 1]`, and they have the value `names[e]`."""

    edges: Numbers
    names: list[Any]


_found: WeakKeyDictionary[Catalog, dict[str, Episodes | None]] = WeakKeyDictionary()


def find_episodes(catalog: Catalog, field: str) -> Episodes | None:
    """Those that the catalog's column of this name shows, if it has one. The column is read once."""
    found = _found.setdefault(catalog, {})
    if field not in found:
        found[field] = _from_column(catalog, field)
    return found[field]


def _from_column(catalog: Catalog, field: str) -> Episodes | None:
    if not isinstance(catalog, Selection) and field not in catalog.column_names():
        return None
    known, starts, rows, last = dict[Any, int](), dict[int, int](), 0, -1
    for columns in _chunks(catalog):
        if field not in columns or columns[field].dtype.kind in "mM":  # A sample has a time as another type.
            return None
        codes = codes_in(columns, field, f"windows(episode={field!r})", known)
        for row in np.flatnonzero(np.diff(codes, prepend=last)).tolist():
            if (last := int(codes[row])) in starts:
                raise comes_again(repr(list(known)[last]), columns.sample(row))
            starts[last] = rows + row
        rows += columns.rows
    values = list(known)
    return Episodes(np.array([*starts.values(), rows], np.int64), [values[code] for code in starts])


def _chunks(catalog: Catalog) -> Iterator[Columns]:
    if isinstance(catalog, Selection):
        yield from catalog.chunks()
        return
    for parts in chunks_of(catalog):
        if rows := int(catalog.bounds[parts.stop] - catalog.bounds[parts.start]):
            yield Columns(catalog, parts, np.ones(rows, bool))


class Anchors:
    """The frames that get a window, numbered in their stored order. No window reaches across one of `edges`.

    Attributes:
        bounds: Between edges e and e + 1 lie the windows from `bounds[e]` up to `bounds[e + 1]`.
    """

    def __init__(self, stage: EpisodeWindows, edges: Numbers) -> None:
        self._edges, self._step, self._reach = edges, int(stage.step), stage.reach()
        before, after = (0, 0) if stage.pad else self._reach
        self._firsts = edges[:-1] + before
        self._counts = np.maximum(-((self._firsts + after - edges[1:]) // self._step), 0)
        self.bounds: Numbers = np.concatenate([[0], np.cumsum(self._counts)]).astype(np.int64)
        self.size = int(self.bounds[-1])

    def frames(self, windows: Numbers) -> Numbers:
        """The number of each window's own frame."""
        episodes = np.searchsorted(self.bounds, windows, "right") - 1
        frames: Numbers = self._firsts[episodes] + (windows - self.bounds[episodes]) * self._step
        return frames

    def before(self, frames: Numbers) -> Numbers:
        """How many windows have their own frame before each of these."""
        episodes = np.searchsorted(self._edges[:-1], frames, "right") - 1
        begun = -((self._firsts[episodes] - frames) // self._step)
        counts: Numbers = self.bounds[episodes] + begun.clip(0, self._counts[episodes])
        return counts

    def needed(self, frames: Numbers) -> Spans:
        """All that the windows about these frames hold."""
        episodes, (before, after) = np.searchsorted(self._edges, frames, "right") - 1, self._reach
        starts = np.maximum(frames - before, self._edges[episodes])
        return union([np.stack([starts, np.minimum(frames + after + 1, self._edges[episodes + 1])], axis=1)])
