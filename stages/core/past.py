"""What earlier layouts of this epoch delivered, so that a new layout gets exactly the rest.

A state lists its epoch's layouts and how many steps each ran. Each is bound again without I/O, as
one generation, and its steps are traced back through the stages by `Flow.retire`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from shardline.stages.planning.order import Order
from shardline.stages.planning.spans import complement, union

_ORDERS_KEPT = 32


class Past:
    """Records by flow name and generation. A flow sees only those of earlier generations."""

    def __init__(self) -> None:
        self._records: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self._orders: dict[tuple[str, tuple[int, ...]], Order] = {}

    def add(self, name: str, generation: int, record: Any) -> None:
        """Keep one reader's record."""
        self._records[name][generation].append(record)

    def before(self, name: str, generation: int) -> list[list[Any]]:
        """The readers' records of each earlier generation that has any, oldest first."""
        return [self._records[name][number] for number in self._generations(name, generation)]

    def remaining(self, name: str, generation: int, plan: Callable[[], Order]) -> Order:
        """What is left of a source's order. Its records are (order, delivered positions in it)."""
        key = (name, self._generations(name, generation))
        if key not in self._orders:
            # All lanes share one order, but an endless source must not keep one for every cycle.
            if len(self._orders) >= _ORDERS_KEPT:
                del self._orders[next(iter(self._orders))]
            if earlier := self.before(name, generation):
                order: Order = earlier[-1][0][0]
                delivered = union(spans for _, spans in earlier[-1])
                self._orders[key] = order.select(complement(delivered, order.size))
            else:
                self._orders[key] = plan()
        return self._orders[key]

    def _generations(self, name: str, generation: int) -> tuple[int, ...]:
        return tuple(sorted(number for number in self._records.get(name, ()) if number < generation))
