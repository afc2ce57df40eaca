"""Find the row of each sample, given the ids of both."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardline.sources.extras import require
from shardline.sources.hashing import Numbers
from shardline.sources.joins.ids import concatenated

_Edits = tuple[tuple[str, str, str], ...]  # each: text without which it does nothing, a pattern, its replacement


class Form(NamedTuple):
    """A way in which a table may spell the ids, as the edits after which both sides are equal."""

    of_rows: _Edits = ()
    of_samples: _Edits = ()


_EXTENSION, _ZEROS = (".", r"\.[^./]*$", ""), ("0", r"^0+([0-9]+)$", r"\1")
_SHORT_EXTENSION = (".", r"\.[a-z][a-z0-9]{1,4}$", "")
_NEMO = Form((_EXTENSION, ("/", "/", "_"), (".", r"\.", "_")))
# A manifest's further segments of one recording are rows for the same member, and so duplicates.
_NEMO_SEGMENTS = Form((*_NEMO.of_rows, ("-sub", r"-sub[0-9]+$", "")))
_FORMS = (Form(), Form((_EXTENSION,)), Form(((".", r"\.[^/]*$", ""),)), _NEMO, Form((_ZEROS,), (_ZEROS,)))


def forms_for(on: str) -> Sequence[Form]:
    """The forms to try for this column of ids. Of two that match as many samples, the earlier one is taken."""
    return (_FORMS[0], _NEMO_SEGMENTS, *_FORMS[1:]) if on == "audio_filepath" else _FORMS


def edited(ids: Any, edits: _Edits) -> Any:
    compute = require("pyarrow.compute", "parquet")
    for sign, pattern, replacement in edits:
        if re.search(re.escape(sign).encode(), ids.buffers()[2] or b""):  # far quicker than the edit
            ids = compute.replace_substring_regex(ids, pattern, replacement)
    return ids


class Match(NamedTuple):
    """Which samples and rows have the same id. An id is known by the first sample that has it.

    Attributes:
        of_samples: For each sample, the first sample with its id, or -1 if it has none.
        of_rows: For each row, the first sample with its id, or -1.
        rows_each: For each sample, how many rows have its id.
    """

    form: Form
    of_samples: Numbers
    of_rows: Numbers
    rows_each: Numbers

    def rows(self, last: bool) -> Numbers:
        """For each sample, its first or its last row, or -1."""
        used = np.flatnonzero(self.of_rows >= 0)
        chosen = np.full(len(self.of_samples) + 1, -1 if last else len(self.of_rows))
        (np.maximum if last else np.minimum).at(chosen, self.of_rows[used], used)
        return np.where(self.rows_each > 0, chosen[self.of_samples], -1)

    def all_rows(self, counts: Sequence[int]) -> Iterator[Numbers]:
        """For each run of so many samples: all the rows of one after another, and -1 for a sample without any."""
        by_id = np.argsort(self.of_rows, kind="stable")
        firsts = self.of_rows[by_id].searchsorted(self.of_samples)
        for start, stop in pairwise([0, *accumulate(counts)]):
            each = self.rows_each[start:stop]
            widths = np.maximum(each, 1)
            places = np.repeat(firsts[start:stop] - (np.cumsum(widths) - widths), widths) + np.arange(widths.sum())
            rows, present = np.full(len(places), -1), np.repeat(each > 0, widths)
            rows[present] = by_id[places[present]]
            yield rows

    def repeats(self) -> Numbers:
        """The samples whose id an earlier sample has."""
        return np.flatnonzero((self.of_samples != np.arange(len(self.of_samples))) & (self.of_samples >= 0))


def best_match(samples: Any, rows: Any, forms: Sequence[Form]) -> Match:
    """The match under the form that gives the most samples a row, and makes no two samples' ids alike.

    Where some ids match as they are, the table spells them so, and a near miss is another id: "Node.js" is not "Node".
    """
    best = _match(samples, rows, forms[0])
    repeats, is_exact = len(best.repeats()), best.rows_each.any()
    for form in forms[1:]:
        found = np.count_nonzero(best.rows_each)
        if found >= len(samples) - samples.null_count:
            break
        if form.of_samples and _is_padded(samples) == _is_padded(rows):
            continue  # If both sides write leading zeros, "07" and "007" are different ids.
        # Of numbers that are padded to one width, the greatest have no leading zero, and so match as they are.
        if is_exact and not (form.of_samples and _has_one_width(samples if _is_padded(samples) else rows)):
            continue
        theirs, ours = edited(rows, form.of_rows), edited(samples, form.of_samples)
        if theirs is not rows or ours is not samples:
            match = _match(ours, theirs, form)
            if np.count_nonzero(match.rows_each) > found and len(match.repeats()) == repeats:
                best = match
    return best


def near_misses(samples: Any, rows: Any, match: Match) -> Any:
    """The ids of the rows without a sample that differ from a sample's only in case or by an extension."""
    pyarrow, compute = require("pyarrow", "parquet"), require("pyarrow.compute", "parquet")
    if not len(strays := rows.filter(match.of_rows < 0).drop_null()):
        return strays
    ours, theirs = (compute.ascii_lower(ids.cast(pyarrow.large_string(), safe=False)) for ids in (samples, strays))
    alike = [compute.is_in(ids, value_set=ours) for ids in (theirs, edited(theirs, (_SHORT_EXTENSION,)))]
    return strays.filter(compute.or_(*alike))


def _is_padded(ids: Any) -> bool:
    compute = require("pyarrow.compute", "parquet")
    return any(compute.match_substring_regex(some, _ZEROS[1]).true_count for some in (ids[:100], ids))


def _has_one_width(ids: Any) -> bool:
    """Whether all ids are numbers, and those with a leading zero are as short as any."""
    compute = require("pyarrow.compute", "parquet")
    if compute.match_substring_regex(ids, "[^0-9]").true_count:
        return False
    lengths = compute.binary_length(ids)
    return bool(compute.max(lengths.filter(compute.match_substring_regex(ids, _ZEROS[1]))) == compute.min(lengths))


def _match(samples: Any, rows: Any, form: Form) -> Match:
    compute = require("pyarrow.compute", "parquet")
    firsts = compute.index_in(concatenated([samples, rows]), value_set=samples, skip_nulls=True).fill_null(-1)
    of_samples, of_rows = np.split(firsts.to_numpy(), [len(samples)])
    counts = np.bincount(of_rows[of_rows >= 0], minlength=len(samples) + 1)  # The last one, 0, is for -1.
    return Match(form, of_samples, of_rows, counts[of_samples])
