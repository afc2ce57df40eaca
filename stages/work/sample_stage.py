"""The base of the stages that work on one item at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from shardline.stages.core.context import Context
from shardline.stages.core.faults import OnError, check_on_error
from shardline.stages.core.flow import Flow
from shardline.stages.core.randomness import current_scope
from shardline.stages.core.stage import PipelineStage, Upstream
from shardline.stages.work.apply import Apply
from shardline.stages.work.program import Work


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SampleStage(PipelineStage):
    """A stage that turns one item into another. Define `apply`.

    The engine fuses it with its neighbours, runs it in the pool of `parallel`, seeds it, applies
    `on_error`, and resumes past it without calling it. The pipeline stays countable.

    >>> class Double(sl.stages.SampleStage):
    ...     def apply(self, value):
    ...         return 2 * value
    >>> list(sl.mock(21, 2).compose(Double()))
    [42, 42]
    """

    on_error: OnError | None = None

    takes_span = True
    # If true, `apply` returns a list of any length: a filter's has at most one item.
    many: ClassVar[bool] = False
    # If false, user code finds the global generators as they are, which saves seeding them.
    seeded: ClassVar[bool] = True
    # False where `on_error` does not apply, because a failure would lose a whole batch.
    skippable: ClassVar[bool] = True
    # Whether a shuffle that directly follows it is done before it, so that the window holds what is small.
    deferred: ClassVar[bool] = False
    # False for a stage that always runs in the caller, and so is not sent to worker processes.
    pooled: ClassVar[bool] = True
    # Tasks are sized by time. Since every sample has its own seed, their size changes no result.
    task_seconds: ClassVar[float] = 0.01
    # If true, a pool's task waits for items until it has that size, however few of them come at a time.
    gathers: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_on_error(self.on_error)

    @property
    def runs_user_code(self) -> bool:
        """If so, `apply` gets each item under seeded global generators, and the pool is of processes."""
        return type(self).apply_all is SampleStage.apply_all

    @property
    def holds_gil(self) -> bool:
        """Whether a built-in stage does so much in Python that processes serve it better than threads."""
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

    def flow(self, upstream: Upstream, context: Context) -> Flow:
        return Apply.after(upstream(context.but(span=None) if self.many else context), self, context)
