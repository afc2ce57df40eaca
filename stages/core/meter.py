"""What the engine counts for each stage."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(eq=False)
class Meter:
    """One stage's totals in this process.

    Attributes:
        items: What the stage has given.
        nbytes: For a source, the bytes of those items.
        busy: Seconds of the stage's own work, summed over workers.
        blocked: Seconds for which the caller's thread waited for the stage's threads or processes.
        skips: Samples lost to errors that `on_error` let pass.
        streak: Skips since the last success.
        last_skip: The message of the latest.
    """

    items: int = 0
    nbytes: int = 0
    busy: float = 0.0
    blocked: float = 0.0
    skips: int = 0
    streak: int = 0
    last_skip: str = ""

    def add(self, items: int, busy: float) -> None:
        """Count finished work."""
        self.items += items
        self.busy += busy
