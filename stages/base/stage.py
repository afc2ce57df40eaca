"""The contract between a stage and the engine: a stage describes one step, and the engine runs it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from shardline.sources.codecs.decoder import Decoder
from shardline.sources.errors import UsageError
from shardline.sources.hashing import Numbers, spread
from shardline.stages.base.arguments import OnError, brief, check_on_error
from shardline.stages.base.buffers import Work
from shardline.stages.base.credits import Credit, source_of
from shardline.stages.base.items import Items, as_list
from shardline.stages.base.randomness import current_scope
from shardline.stages.base.values import fingerprints

Level = Literal["lane", "rank", "either"]
"""A "lane" stage works on each lane apart, if no "rank" stage precedes it. A "rank" stage needs the lanes merged."""


class PipelineStage:
    """A frozen description of one step of a pipeline. Positions, threads and errors are the engine's.

    To write your own, subclass `sl.stages.SampleStage` or `sl.stages.WindowStage`. If neither fits, define
    `run` over the whole stream. Add an instance with `Pipeline.compose`:

    >>> class Twice(sl.PipelineStage):
    ...     def run(self, items):
    ...         for item in items:
    ...             yield item
    ...             yield item
    >>> list(sl.mock("a", 2).compose(Twice()))
    ['a', 'a', 'a', 'a']

    `run` is called once for each pass, in the caller's thread. A resume calls it from the start of the
    epoch and discards what was already delivered, so it must give the same items for the same input.
    The global generators and `sl.rng()` are seeded for that.
    """

    level: ClassVar[Level] = "either"

    def run(self, items: Iterator[Any]) -> Iterable[Any]:
        """Turn the items that come in into the items that go out."""
        raise UsageError(f"{type(self).__name__} must define run(self, items), which yields items.")

    def signature(self) -> str | None:
        """What of this stage fixes the order, or None if nothing does. A resume compares it."""
        return type(self).__name__

    def setting(self) -> Any:
        """JSON lists for what changes the order but may differ at a resume, such as a batch size."""
        return None

    def with_setting(self, setting: Any) -> PipelineStage:
        """The stage as it was when `setting` was saved."""
        return self

    def branches(self) -> tuple[tuple[PipelineStage, ...], ...]:
        """The pipelines that this stage draws from, if it is a mixture."""
        return ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(shown_fields(self))})"


def shown_fields(value: Any) -> list[str]:
    """A dataclass's fields as arguments, without those that have their defaults."""
    shown = []
    fields: Iterable[Any] = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    for field in sorted(fields, key=lambda field: field.default is not dataclasses.MISSING):
        own = getattr(value, field.name)
        if field.repr and field.default is dataclasses.MISSING:
            shown.append(brief(own))
        elif field.repr and brief(own) != brief(field.default):
            shown.append(f"{field.name}={brief(own)}")
    return shown


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fallible(PipelineStage):
    """A stage that can fail on one sample. Its `on_error` is the source's, unless it is given."""

    on_error: OnError | None = None

    def __post_init__(self) -> None:
        check_on_error(self.on_error)


class PartlyDone(Exception):
    """From a `stage` that has done all its values but those with `errors`, and need not be run again to find them."""

    def __init__(self, stage: object, results: list[Any], errors: dict[int, Exception]) -> None:
        super().__init__(*errors.values())
        self.stage, self.results, self.errors = stage, results, errors


class SampleStage(Fallible):
    """A stage that turns one item into another. Define `apply`.

    The engine fuses it with its neighbours, runs it in the pool of `parallel`, seeds it, applies
    `on_error`, and resumes past it without calling it. The pipeline stays countable.

    >>> class Double(sl.stages.SampleStage):
    ...     def apply(self, value):
    ...         return 2 * value
    >>> list(sl.mock(21, 2).compose(Double()))
    [42, 42]
    """

    # If true, `apply` returns a list of any length.
    many: ClassVar[bool] = False
    # If false, user code finds the global generators as they are, which saves seeding them.
    seeded: ClassVar[bool] = True
    # False where `on_error` does not apply, because a failure would lose a whole batch.
    skippable: ClassVar[bool] = True
    # False for a stage that always runs in the caller, and so is not sent to worker processes.
    pooled: ClassVar[bool] = True
    # Tasks are sized by time. Since every sample has its own seed, their size changes no result.
    task_seconds: ClassVar[float] = 0.01
    # If true, a task waits for items until it has that size, however few of them come at a time.
    gathers: ClassVar[bool] = False

    @property
    def runs_user_code(self) -> bool:
        """If so, `apply` gets each item under seeded global generators, and the pool is of processes."""
        return type(self).apply_all is SampleStage.apply_all

    @property
    def holds_gil(self) -> bool:
        """Whether a built-in stage does so much in Python that processes serve it better than threads."""
        return False

    @property
    def reads_images(self) -> bool:
        """False for a built-in stage that only passes decoded images on, so that they may stay rows of their batch."""
        return True

    def chosen_decoders(self) -> Mapping[str, Decoder]:
        """The built-in decoders that it was given, by their fields."""
        return {}

    def waits_on(self, values: list[Any]) -> bool:
        """Whether a built-in stage would wait for a server on some of these, and so is best run on many at once."""
        return False

    def apply(self, value: Any) -> Any:
        """The item that `value` becomes."""
        scope = current_scope()
        return self.apply_all([value], Work(np.array([scope.seed], np.uint64), [scope.label], scope.limits))[0]

    def apply_all(self, values: list[Any], work: Work) -> list[Any]:
        """A built-in stage's way to do many at once. It has no side effects: it is redone to find a fault."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(self, value).")

    def signature(self) -> str | None:
        return type(self).__name__ if self.many else None


class WindowStage(PipelineStage):
    """A stage that turns each `window` items into any number of others. Define `window` and `run`.

    `run` gets a list, which is shorter at the end of the data. It runs in the caller's thread, for each lane apart,
    with `sl.rng()` and the global generators seeded for the window. Keep no state between windows: the engine
    keeps the position, and resumes by reading the open window again.

    >>> class SortWithin(sl.stages.WindowStage):
    ...     window = 3
    ...     def run(self, items):
    ...         return sorted(items, key=len)
    >>> list(sl.dataset(["ccc", "a", "bb", "ee", "d"]).compose(SortWithin()))
    ['a', 'bb', 'ccc', 'd', 'ee']
    """

    window: int

    level: ClassVar[Level] = "lane"

    def run(self, items: list[Any]) -> Iterable[Any]:  # type: ignore[override]
        """The items that one window becomes."""
        raise UsageError(f"{type(self).__name__} must define run(self, items), which returns the window's items.")

    @property
    def runs_user_code(self) -> bool:
        """If so, the global generators are seeded for each window."""
        return type(self).arrange is WindowStage.arrange

    def arrange(self, window: Items, seed: int) -> Items:
        """`run`, with the items' seeds and labels. A built-in stage defines this, to work on whole columns."""
        given, labels = as_list(window.values), as_list(window.labels)
        # An item that is passed on is known by the first of the window that looks like it, so an earlier `map` may
        # change. Whether two such items are one object depends on the pool, and must not count.
        first_alike, number_of = dict[int, int](), {id(value): number for number, value in enumerate(given)}
        alike = [first_alike.setdefault(mark, number) for number, mark in enumerate(fingerprints(given))]
        outputs = self.run(list(given))
        if not isinstance(outputs, Iterable) or isinstance(outputs, (dict, str, bytes)):
            raise UsageError(f"{self!r} must return or yield a window's items, not one {type(outputs).__name__}.")
        values = list(outputs)
        numbers = [number_of.get(id(value)) for value in values]
        made = iter(fingerprints([value for value, number in zip(values, numbers) if number is None]))
        marks = np.array([next(made) if number is None else alike[number] for number in numbers], int)
        labels = [None if number is None else labels[number] for number in numbers]
        credits = _credits(as_list(window.credits), numbers)
        return Items(values, spread(seed, np.arange(len(values))), labels, spread(window.digest(), marks), credits)

    def signature(self) -> str:
        return f"{type(self).__name__}(window={self.window})"


def _credits(given: list[Credit], numbers: list[int | None]) -> list[Credit]:
    """An item that is passed on keeps its credit, once. The first new one gets those of all that are not passed on."""
    passed, credits = set(numbers), []
    unspent: dict[int | None, Credit] = {None: [each for n, each in enumerate(given) if n not in passed]}
    unspent |= dict(enumerate(given))
    for number in numbers:
        credits.append(unspent.pop(number, ~source_of(given[number or 0])))
    return credits


class Reordering(WindowStage):
    """A built-in window stage that gives one item for each, in an order that the seed fixes. It keeps the count."""

    def origins(self, count: int, seed: int) -> Numbers:
        """For each item that goes out of a window of `count`, the number of the one that came in."""
        return np.arange(count)

    def arrange(self, window: Items, seed: int) -> Items:
        return window.pick(self.origins(len(window), seed))


class Composite(PipelineStage):
    """A built-in stage that the engine runs as several simpler ones."""

    def parts(self) -> tuple[PipelineStage, ...]:
        """Those stages, in order. This one may be among them."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class Part(SampleStage):
    """Per-sample work that a `Composite` needs before or after its own. Messages and counts go by the owner's name."""

    owner: Any

    # What it does, for `explain`.
    role: ClassVar[str]
    # Whether the items that it gives are those that the owner is counted for.
    counted: ClassVar[bool] = False
    # If true, a skipped item stays as a `HOLE`, so that windows begin and end where they would have.
    leaves_holes: ClassVar[bool] = False
    # If true, the items are groups, and this works on each of their members.
    on_members: ClassVar[bool] = False

    def __repr__(self) -> str:
        return repr(self.owner)


def is_part(stage: PipelineStage, that: str) -> bool:
    """Whether this is a `Part` with that trait. A user's stage may have an attribute of the same name."""
    return isinstance(stage, Part) and getattr(stage, that)


def parts(stage: PipelineStage) -> tuple[PipelineStage, ...]:
    """The stages as which the engine runs this one."""
    return stage.parts() if isinstance(stage, Composite) else (stage,)


def walk(stages: Sequence[PipelineStage]) -> list[PipelineStage]:
    """Every stage, those of a mixture's pipelines before the mixture. A stage's index here is its number."""
    return [inner for stage in stages for inner in (*walk(sum(stage.branches(), ())), stage)]
