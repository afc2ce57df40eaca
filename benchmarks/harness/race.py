"""Throughput of several contenders on one job, by the same rule for each.

Each contender gets a fresh process. It builds its loader (timed to the first batch) and finishes that pass
untimed, while its output is checked and its memory watched. Then the contenders take turns at whole passes.
Between its turns a contender is frozen with all its children, so a loader that works ahead does that work on
its own clock. A server cannot be frozen with it, so where the network sets the pace a race is `cold`: each
timed pass includes building a new loader.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.contenders import AUGMENTED, CONTENDERS, Job
from benchmarks.harness import checks, memory, passes, tuning
from benchmarks.harness.bench import Bench
from benchmarks.harness.environments import NotRun, environment
from benchmarks.harness.process import Failed, Process
from benchmarks.harness.results import Line, Table

TURN_SECONDS = 0.7
PEAK = "peak MB"


@dataclass
class Race:
    """A piece of work and its contenders.

    Attributes:
        cores: How many to run on; all by default.
        tuned: Whether to use each contender's best worker count, and not the job's.
        thorough: Also watch the memory of a later pass, and check crops on the calibration card.
        changes: By contender, fields of the job that differ for it.
        notes: By contender, what its line should say.
    """

    name: str
    title: str
    job: Job
    contenders: Sequence[str]
    cores: int | None = None
    tuned: bool = False
    cold: bool = False
    thorough: bool = False
    changes: dict[str, dict[str, Any]] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    expected: dict[int, Any] = field(default_factory=dict, init=False)

    def prepare(self, bench: Bench) -> None:
        """Install the rivals and convert their data."""
        datasets = [self.job.dataset]
        datasets += [tuning.trial_data(bench, self.job.recipe)] if self.tuned and not bench.quick else []
        datasets += [bench.data.cards()] if self.thorough else []
        for name in self.contenders:
            if name in bench.contenders and "rival" in CONTENDERS[name].role:
                with suppress(NotRun):  # the race will list it, with the reason
                    environment(CONTENDERS[name].env)
                    for dataset in datasets:
                        tuning.assign(bench, name, replace(self.job, dataset=dataset))

    def run(self, bench: Bench) -> Table:
        """Measure. A contender that fails or gives wrong output gets no figure."""
        entrants = [_Entrant(self, bench, name) for name in self.contenders if name in bench.contenders]
        with ExitStack() as stack:
            for entrant in entrants:
                entrant.attempt(entrant.settle)
            for path in {path for entrant in entrants for path in entrant.job.dataset.paths}:
                _warm(path)
            for entrant in entrants:
                entrant.attempt(entrant.spawn, stack)
            for entrant in entrants:
                entrant.attempt(entrant.await_imports)
            for entrant in entrants:
                entrant.attempt(entrant.start)
            for number in range(bench.rounds):
                for entrant in entrants[:: -1 if number % 2 else 1]:
                    entrant.attempt(entrant.turn)
            for entrant in entrants:
                if self.thorough and CONTENDERS[entrant.line.name].role != "limit":
                    entrant.attempt(entrant.inspect)
            for entrant in entrants:
                if entrant.process:
                    entrant.process.dismiss()
        data = self.job.dataset
        shards = f"{data.shards} shards" if data.shards > 1 else "one shard"
        method = f"{data.count:,} samples in {shards}, {data.nbytes / 1e6:,.0f} MB"
        if self.job.recipe not in ("raw", "evaluate"):
            method += f"; a window of {self.job.window:,} in all"
        if self.job.recipe != "raw":
            method += f"; batches of {self.job.batch}"
        method += "; whole passes" + (", each from a cold start" if self.cold else ", after the first")
        lines = [entrant.line for entrant in entrants]
        baseline = "webdataset" if "webdataset" in self.contenders else self.contenders[-1]
        return Table(self.name, self.title, "samples/s", baseline, method, lines)


def _warm(path: Any) -> None:
    """Bring a shard into the page cache, or the first contender's first batch would pay for the disk."""
    with open(path, "rb", buffering=0) as file:
        while file.read(1 << 22):
            pass


def require_ratio(table: Table, name: str, other: str, at_least: float) -> None:
    """Record a target for one line against another, or against "the fastest rival"."""
    what = f"{name} / {other}"
    if other == "the fastest rival":
        rivals = [line for line in table.lines if "rival" in CONTENDERS[line.name].role and line.values]
        if rivals:
            other = max(rivals, key=lambda line: line.median or 0).name
            what += f" ({other}, of the {len(rivals)} that ran)"
    table.require(what, table.ratio(name, other), at_least=at_least)


class _Entrant:
    """One contender's way through a race."""

    def __init__(self, race: Race, bench: Bench, name: str) -> None:
        self.race, self.bench, self.contender = race, bench, CONTENDERS[name]
        self.job = replace(race.job, **race.changes.get(name, {}))
        self.line = Line(name, [], note=race.notes.get(name, self.contender.note))
        self.process: Process | None = None
        self.out = False

    def attempt(self, step: Callable[..., None], *args: Any) -> None:
        if self.out:
            return
        try:
            step(*args)
        except (NotRun, Failed, checks.WrongOutput) as error:
            self.out = True
            failed = not isinstance(error, NotRun)
            if failed:
                print(f"{self.race.name}/{self.line.name}: {error}", file=sys.stderr)
            self.line = Line(self.line.name, [], note=str(error).splitlines()[-1][:200], failed=failed)
            if self.process:
                self.process.freeze()

    def _call(self, function: Callable[..., Any], *args: Any, watched: bool = False) -> Any:
        if self.process is None:
            raise Failed("the process was never started")
        self.process.thaw()
        self.process.send(function, *args)
        result = self.process.receive(self._watch) if watched else self.process.receive()
        self.process.freeze()
        return result

    def _watch(self) -> None:
        total, mapped = memory.measure(member.pid for member in self.process.family()) if self.process else (0, 0)
        if total > self.line.columns.get(PEAK, 0):
            self.line.columns |= {PEAK: total, "of it files": mapped}

    def _remark(self, text: str) -> None:
        self.line.note = "; ".join(filter(None, [self.line.note, text]))

    def settle(self) -> None:
        if self.job.base and not self.contender.http:
            raise NotRun("reads from disk and object stores, not from a plain HTTP server")
        environment(self.contender.env)
        self.job = tuning.assign(self.bench, self.line.name, self.job)
        if self.race.tuned:
            self.job = tuning.best(self.bench, self.line.name, self.job)
            self.line.columns["workers"] = self.job.workers
            if len(self.contender.variants) > 1 and self.job.recipe != "small":
                self._remark(", ".join(f"{key} {self.job.options[key]}" for key in self.contender.variants[0]))

    def spawn(self, stack: ExitStack) -> None:
        self.process = stack.enter_context(self.bench.process(self.contender.env, self.race.cores))
        self.process.send(passes.load, self.contender, self.job)

    def await_imports(self) -> None:
        if self.process:
            self.process.receive()
            self.process.freeze()

    def start(self) -> None:
        first = self._call(passes.begin, self.contender, self.job)
        if self.contender.role != "limit":
            self.line.columns["first batch ms"] = first * 1000
        start = time.perf_counter()
        kept = self._call(passes.check, watched=True)
        if time.perf_counter() - start < 2 * TURN_SECONDS and not self.race.cold:
            # A loader this fast has filled its queues during the check. No turn may inherit them.
            self._call(passes.rate, 0)
        if self.job.recipe in AUGMENTED:
            files = self.bench.data.photo_files
            if not self.race.expected:
                self.race.expected = self.bench.call(checks.augmented_by_pillow, self.job.recipe, files)
            self.line.columns["distance"] = checks.augmentation(kept, self.race.expected, files)
        elif kept:
            self.line.columns["pixel error"] = checks.pixels(kept, self.bench.data.photo_files)

    def turn(self) -> None:
        self.line.values.append(self._call(passes.rate, 0 if self.bench.quick else TURN_SECONDS, self.race.cold))
        self._watch()

    def inspect(self) -> None:
        self._call(passes.rate, 0, watched=True)
        cards = replace(self.job, dataset=self.bench.data.cards(), base="")
        self._call(passes.begin, self.contender, tuning.assign(self.bench, self.line.name, cards))
        checks.crop_statistics(self._call(passes.read_cards))
