"""Run a pipeline for a while, to see how fast it is and what holds it back."""

from __future__ import annotations

import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardline.sources.errors import UsageError

if TYPE_CHECKING:
    from shardline.config import Allow, Config, Overrides
    from shardline.pipeline import Pipeline
    from shardline.stats import Stats


@dataclass(frozen=True)
class Profile:
    """What `profile` saw. It prints as a report.

    Attributes:
        startup: Seconds until the first item. The other figures leave them out, and that item.
    """

    startup: float
    steps: int
    seconds: float
    stats: Stats

    def __str__(self) -> str:
        return (
            f"The first step came after {self.startup:,.2f} s. Then {self.steps:,} steps took {self.seconds:,.2f} s: "
            f"{self.steps / self.seconds:,.1f} a second.\n{self.stats}"
        )


def profile(
    config: Config | Pipeline,
    overrides: Overrides = (),
    *,
    allow: Allow = (),
    seconds: float = 10.0,
    steps: int | None = None,
    step_seconds: float = 0.0,
) -> Profile:
    """Iterate over a config's pipeline, through as many epochs as it takes, and return its statistics.

    Args:
        config: As for `sl.from_config`, with `overrides` and `allow`; or a pipeline, whose position stays.
        seconds: Stop after so long, or after `steps` if that is sooner.
        step_seconds: Sleep so long after each item, as a model's step would take. With 0 the loop
            always waits, and the report names the slowest stage.

    >>> config = {"shards": "data/train-{0000..0003}.tar", "global_batch_size": 32}
    >>> sl.tools.profile(config, steps=5).steps
    5
    """
    from shardline.config import from_config
    from shardline.pipeline import Pipeline
    from shardline.stages.base.arguments import check_count

    check_count("steps", 1 if steps is None else steps)
    if not (seconds > 0 and 0 <= step_seconds < 1e6):
        raise UsageError("seconds must be above 0, and step_seconds at least 0.")
    pipeline = config.compose() if isinstance(config, Pipeline) else from_config(config, overrides, allow=allow)
    began = time.perf_counter()
    with closing(pipeline), closing(_epochs(pipeline)) as items:
        next(items)
        before, start, taken = pipeline.stats(), time.perf_counter(), 0
        while not taken or (taken != steps and time.perf_counter() - start < seconds):
            if step_seconds:
                time.sleep(step_seconds)
            next(items)
            taken += 1
        elapsed = time.perf_counter() - start
    return Profile(start - began, taken, elapsed, pipeline.stats() - before)


def _epochs(pipeline: Pipeline) -> Generator[Any, None, None]:
    while True:
        empty = True
        for item in pipeline:
            empty = False
            yield item
        if empty:
            raise UsageError("An epoch of the pipeline gave nothing, so there is nothing to profile.")
