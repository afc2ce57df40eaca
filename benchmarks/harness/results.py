"""Tables of measurements and targets, as text and as JSON."""

from __future__ import annotations

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

VERSION = 1


@dataclass
class Line:
    """One contender or case. Without values, `note` says why; `failed` if that was a fault."""

    name: str
    values: list[float]
    columns: dict[str, float] = field(default_factory=dict)
    note: str = ""
    failed: bool = False

    @property
    def median(self) -> float | None:
        return statistics.median(self.values) if self.values else None


@dataclass
class Verdict:
    """A target and how it went. `met` is None if it was not measured."""

    what: str
    value: float | None
    target: str
    met: bool | None


@dataclass
class Table:
    """The result of one piece of work. `name` is its key in the results file.

    With `baseline`, the name of a line, each line also shows its ratio to that one.
    """

    name: str
    title: str
    unit: str
    baseline: str | None = None
    method: str = ""
    lines: list[Line] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)

    def add(self, name: str, values: Sequence[float], columns: dict[str, float] | None = None, note: str = "") -> Line:
        """Record a line's measurements, one a round."""
        self.lines.append(Line(name, list(values), columns or {}, note))
        return self.lines[-1]

    def skip(self, name: str, reason: str, failed: bool = False) -> None:
        """List a line as not run."""
        self.lines.append(Line(name, [], note=reason, failed=failed))

    def ratio(self, name: str, other: str | None, column: str | None = None) -> float | None:
        """One line's median, or one of its columns, over another's; None if either is missing."""
        values = {line.name: line.columns.get(column) if column else line.median for line in self.lines}
        above, below = values.get(name), values.get(other or "")
        return above / below if above is not None and below else None

    def require(
        self, what: str, value: float | None, *, at_least: float | None = None, at_most: float | None = None
    ) -> None:
        """Record a target."""
        bounds = [(">=", at_least), ("<=", at_most)]
        target = " and ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)
        met = None
        if value is not None:
            met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
        self.verdicts.append(Verdict(what, value, target, met))

    def render(self) -> str:
        """The table as aligned text."""
        extra = list(dict.fromkeys(column for line in self.lines for column in line.columns))
        rows = [["", self.unit, "spread", "ratio" if self.baseline else "", *extra]]
        for line in self.lines:
            spread = f"{figure(min(line.values))}-{figure(max(line.values))}" if line.values[1:] else ""
            median = figure(line.median) or ("FAILED" if line.failed else "not run")
            numbers = [self.ratio(line.name, self.baseline), *map(line.columns.get, extra)]
            rows.append([line.name, median, spread, *map(figure, numbers)])
        widths = [max(map(len, column)) for column in zip(*rows)]
        text = [f"\n{self.title}", *([self.method] if self.method else [])]
        for (name, *cells), note in zip(rows, ["", *(line.note for line in self.lines)]):
            padded = [cell.rjust(width) for cell, width in zip(cells, widths[1:])]
            text.append("  ".join(["", name.ljust(widths[0]), *padded, note]).rstrip())
        for verdict in self.verdicts:
            word = {True: "met", False: "MISSED", None: "not measured"}[verdict.met]
            text.append(f"  {word}: {verdict.what} = {figure(verdict.value) or '?'}, target {verdict.target}")
        return "\n".join(text)


def figure(value: float | None) -> str:
    """Three significant digits, or the whole number if it has more."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def load(path: Path) -> dict[str, Any]:
    """The tables of a results file, by name."""
    stored = json.loads(path.read_text(encoding="utf-8"))
    if stored.get("version") != VERSION:
        raise ValueError(f"{path} is not a version {VERSION} results file. Run the benchmarks again.")
    return dict(stored["tables"])


def save(path: Path, table: Table, conditions: dict[str, Any]) -> None:
    """Add or replace one table. Each has its own conditions, as a file may hold several runs."""
    tables = load(path) if path.exists() else {}
    tables[table.name] = asdict(table) | {"conditions": conditions}
    for stored, line in zip(tables[table.name]["lines"], table.lines):
        stored.update(median=line.median, ratio=table.ratio(line.name, table.baseline))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": VERSION, "tables": tables}, indent=1) + "\n", encoding="utf-8")
